"""A raw reply is cut into events that give its bytes back."""

import base64
import json
import random

import pytest

from asgi_recorder._apis.folding.aws import CONTENT_TYPE as AWS
from asgi_recorder._apis.folding.aws import write_frame
from asgi_recorder._apis.folding.events import event_bytes, split_events
from tests.dialects.generated import with_wrong_bytes
from tests.support.parts import shared

CHUNK = {":event-type": "chunk", ":message-type": "event"}


def joined(content_type, events):
    return b"".join(event_bytes(content_type, event) for event in events)


@pytest.mark.parametrize(
    ("content_type", "events"),
    [
        ("text/event-stream; charset=utf-8", ["event: a\r\ndata: 1\r\n\r\n", ": ping\n\n\n", "data: \u2028\r\r", "da"]),
        ("text/event-stream", ["data: é\n\n", "data: \udcc3"]),
        ("application/x-ndjson", ['{"a":1}\n', '{"a":2}\n', '{"a']),
        ("application/json", ['{"a":1}\n', '{"a":2}\n']),
        ("application/json", ['[{"a":{"b":"}\\""}}', '\n,\r\n{"a":2}', "\n]"]),
        ("application/json", ['[{"a":1}', ',{"a":"}']),
        ("application/json", ['{\n"a":{}\n\n}\n']),
        ("application/json", []),
    ],
)
def test_a_body_is_cut_after_each_event(content_type, events):
    body = "".join(events).encode(errors="surrogateescape")
    assert split_events(content_type, body) == events
    assert joined(content_type, events) == body


def test_an_aws_frame_is_json_that_can_be_read_and_edited():
    def frame(text):
        return write_frame(CHUNK, b'{"bytes":"%b","p":"ab"}' % base64.b64encode(text))

    first, spaced, torn = split_events(AWS, frame(b'{"n":1.50}') + write_frame({}, b'{"a": 1}') + frame(b"x")[:20])
    assert json.loads(first) == {"headers": CHUNK, "payload": {"bytes": '{"n":1.50}', "p": "ab"}}
    assert json.loads(spaced) == {"headers": {}, "payload": '{"a": 1}'}
    assert event_bytes(AWS, torn) == frame(b"x")[:20]
    assert event_bytes(AWS, first.replace("1.50", "200")) == frame(b'{"n":200}')


@pytest.mark.parametrize("event", ["", "1", "{}", '{"headers":[],"payload":""}', '{"base64":"?"}'])
def test_a_text_that_is_no_aws_frame_is_refused(event):
    with pytest.raises(ValueError, match="must be JSON with"):
        event_bytes(AWS, event)


@pytest.mark.parametrize("folder", ["traffic", "other-apis"])
def test_recorded_replies_come_back_byte_for_byte_also_when_spoilt(folder):
    rng = random.Random(0)
    for path in sorted(shared(folder).glob("*.json")):
        case = json.loads(path.read_text("utf-8"))
        body = base64.b64decode(case["response_base64"]) if "response_base64" in case else case["response"].encode()
        kind = case["content_type"]
        assert not any(event.startswith('{"base64"') for event in split_events(kind, body))
        for data in (body, body[: rng.randrange(len(body))], with_wrong_bytes(rng, body)):
            assert joined(kind, split_events(kind, data)) == data, path.name
