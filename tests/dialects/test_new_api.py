"""An invented API, with a binary framing, that is defined and registered in this file alone."""

import asyncio
import json

import pytest

from asgi_recorder import Record
from asgi_recorder._apis import DIALECTS, register
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.folding import values
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Text, Turn
from tests.support.asgi import call, get, host, listed, recorded, subscribe


class LengthPrefixed(StreamFolder):
    """One byte of length, then that many bytes of JSON."""

    held = b""

    @staticmethod
    def recognizes(content_type, start):
        return content_type == b"application/x-oracle"

    @property
    def unfinished_bytes(self):
        return len(self.held)

    def feed(self, data):
        self.held += data
        while self.held and len(self.held) > (length := self.held[0]):
            frame, self.held = self.held[1 : length + 1], self.held[length + 1 :]
            if not self.take(json.loads(frame)):
                self.keep(frame)

    def finish(self):
        if self.held:
            self.keep(self.held[1:])


class OracleFold(Fold):
    @staticmethod
    def claims(event):
        return "word" in event or "spent" in event

    def apply(self, event):
        if "word" in event:
            self.head.node("prophecy", values.Text).add(event["word"])
            self.signals.token("text", event["word"])
        elif "spent" in event:
            self.head.set("spent", event["spent"])
            self.signals.closed = True
        return self.claims(event)

    def reply(self):
        return self.head.value()


class Oracle(Dialect):
    name = "oracle"
    paths = (Path(":consult"),)
    headers = ("oracle-version",)
    query = ("temple",)
    key_header = ("oracle-key", "")
    framings = (LengthPrefixed,)
    folds = (OracleFold,)
    input_keys = ("plea",)

    def requested_model(self, path, request):
        return path.rpartition("/")[2].removesuffix(":consult")

    def preview(self, request):
        return request["plea"]

    def usage(self, reply):
        return dict(zip(("input_tokens", "output_tokens"), reply["spent"], strict=True)) if "spent" in reply else None

    def finish_reasons(self, reply):
        return ["silence"] if "spent" in reply else []

    def request_turns(self, request, content):
        return [Turn("user", [Text(request["plea"])])]

    def claims_reply(self, reply):
        return "prophecy" in reply

    def reply_turns(self, reply, request, content):
        return [Turn("assistant", [Text(reply["prophecy"])])]


def framed(*events):
    return b"".join(bytes([len(data)]) + data for data in (json.dumps(event).encode() for event in events))


STREAM = framed({"word": "Know "}, {"word": "thyself."}, {"spent": [3, 2]})
REQUEST = {
    "target": "/oracles/pythia:consult?temple=delphi&key=secret",
    "body": b'{"plea": "Who am I?", "offering": 1.50}',
    "headers": {"oracle-version": "7", "oracle-key": "secret"},
}


@pytest.fixture
def registered():
    register(Oracle())
    yield
    del DIALECTS["oracle"]


def oracle(*steps):
    return recorded(host(*steps, content_type="application/x-oracle"))


async def test_until_it_is_registered_it_is_not_recorded():
    _, app = oracle(STREAM)
    await call(app, **REQUEST)
    assert await listed(app) == [] and (await get(app, "?api=oracle")).status == 400


@pytest.mark.parametrize("size", [1, 7, len(STREAM)])
async def test_it_is_selected_folded_counted_listed_shown_as_turns_and_exported(registered, size):
    _, app = oracle(*(STREAM[start : start + size] for start in range(0, len(STREAM), size)))
    await call(app, **REQUEST)
    await call(app, "GET", REQUEST["target"])

    (record,) = map(Record.from_dict, await listed(app, "?api=oracle"))
    assert (record.model, record.state, record.finish_reason) == ("pythia", "completed", "silence")
    assert record.streamed and record.ttft_ms is not None
    assert json.loads(record.response) == {"prophecy": "Know thyself.", "spent": [3, 2]}
    assert (record.headers, record.query) == ({"oracle-version": "7"}, {"temple": "delphi"})

    total = (await get(app, "/stats")).json()["total"]
    assert (total["count"], total["input_tokens"], total["output_tokens"]) == (1, 3, 2)
    assert [row["preview"] for row in await listed(app, "?summary=true&q=know+thyself")] == ["Who am I?"]
    assert b"<option>oracle</option>" in (await get(app, "/ui")).body

    turns = (await get(app, f"/{record.id}/turns")).json()
    assert [(turn["role"], turn["parts"][0]["text"]) for turn in turns] == [
        ("user", "Who am I?"),
        ("assistant", "Know thyself."),
    ]

    exports = {name: (await get(app, f"/export?format={name}")).body.decode() for name in ("jsonl", "markdown", "curl")}
    assert Record.from_dict(json.loads(exports["jsonl"])) == record
    assert (
        '{"offering":1.50}' in exports["markdown"] and "**Assistant**\n\n```text\nKnow thyself." in exports["markdown"]
    )
    assert "oracle-key:${API_KEY" in exports["curl"] and "oracle-version: 7" in exports["curl"]
    assert "secret" not in str(exports)


async def test_its_tokens_come_live_and_its_errors_and_unknown_frames_are_kept(registered):
    go_on = asyncio.Event()
    _, app = oracle(framed({"word": "Know "}), go_on.wait, framed({"smoke": 1}, {"error": "The oracle sleeps."}))
    async with subscribe(app, "?live=true") as live:
        task = asyncio.create_task(call(app, **REQUEST))
        assert (await live.until("delta"))[-1].data["text"] == "Know "
        go_on.set()
        record = (await live.next("new_request")).record
    await task
    assert (record["state"], json.loads(record["error"])) == ("failed", {"error": "The oracle sleeps."})
    assert json.loads(record["response"]) == {"prophecy": "Know ", "unrecognized_events": '{"smoke": 1}'}
