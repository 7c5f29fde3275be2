"""Which content each stub of a body stands for, however the body is written and cut."""

import base64
import json
import random

import pytest

from asgi_recorder._apis import dialect_for_path
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._wire.keeper import MAX_CONTENTS, MediaKeeper
from asgi_recorder._wire.stubs import Missing

PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)


def picture(seed, size=3000):
    """All of one size have the same stub."""
    return PNG + random.Random(seed).randbytes(size - len(PNG))


def b64(content):
    return base64.b64encode(content).decode()


def read(body, step=None, path="/v1/chat/completions", is_stream=False, limit=2**20, media_limit=2**20):
    headers = {b"content-type": b"text/event-stream" if is_stream else b"application/json"}
    readers = [BodyReader(dialect_for_path(path), limit, headers, 200, most) for most in (media_limit, 0)]
    for reader in readers:
        for start in range(0, len(body), step or len(body)):
            reader.read([0.0, body[start : start + (step or len(body))]])
            reader.decoded()
    kept, plain = (reader.finish() for reader in readers)
    assert kept.data == plain.data and not plain.media
    return [cut.kept.content or cut.kept.missing for cut in kept.media]


def images(*texts):
    return json.dumps({"images": [f"data:image/png;base64,{text}" for text in texts]}).encode()


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


@pytest.mark.parametrize("step", [None, 1, 7, 1500])
@pytest.mark.parametrize(
    "write",
    [
        lambda content: images(b64(content)),
        lambda content: images(b64(content).rstrip("=")),
        lambda content: images(base64.urlsafe_b64encode(content).decode()),
        lambda content: images(base64.encodebytes(content).decode()),
        lambda content: images(b64(content)).replace(b"/", b"\\/").replace(b"+", b"\\u002B").replace(b"=", b"\\u003d"),
        lambda content: json.dumps({"arguments": json.dumps({"image": b64(content)})}).encode(),
    ],
)
def test_base64_is_read_however_it_is_written(write, step):
    content = b"\xff\xd8\xff\xef\xfb\xff" + random.Random(0).randbytes(2999)
    assert read(write(content), step) == [content]


def test_contents_with_one_stub_are_told_apart_by_their_order():
    contents = [picture(0), picture(1), picture(0), picture(2, 4000)]
    assert read(images(*map(b64, contents)), 999) == contents


def test_where_some_of_them_were_shortened_away_none_is_guessed():
    found = read(images(*(b64(picture(seed)) for seed in range(150)), b64(picture(0, 4000))), limit=12_000)
    assert set(found[:-1]) == {Missing.AMBIGUOUS} and found[-1] == picture(0, 4000)


def test_the_newest_that_fit_are_kept():
    contents = [picture(0, 3000), picture(1, 4000), picture(2, 9000), picture(3, 4001), picture(3, 4001)]
    found = read(images(*map(b64, contents)), 500, media_limit=8500)
    assert found == [Missing.TOO_LARGE, contents[1], Missing.TOO_LARGE, contents[3], contents[3]]


def test_of_very_many_none_is_kept():
    found = read(images(*[b64(PNG)] * (MAX_CONTENTS + 1)), limit=2**22)
    assert set(found) == {Missing.TOO_LARGE}


@pytest.mark.parametrize(
    "body",
    [images(b64(picture(0)))[:2000], images(b64(picture(0)) + "A"), images(b64(picture(0))[:2000] + "%2BAAA")],
)
def test_a_part_is_not_passed_off_as_the_whole(body):
    assert read(body) == [Missing.UNREADABLE]


@pytest.mark.parametrize("size", [10, 500, 2002])
@pytest.mark.parametrize("is_padded", [True, False])
def test_a_streams_fragments_of_audio_are_joined(size, is_padded):
    sound = random.Random(0).randbytes(5000)
    whole = sound if is_padded else b64(sound)
    fragments = [whole[start : start + size] for start in range(0, len(whole), size)]
    deltas = [{"audio": {"data": b64(fragment) if is_padded else fragment}} for fragment in fragments]
    assert read(sse(*({"choices": [{"index": 0, "delta": delta}]} for delta in deltas)), 4096, is_stream=True) == [
        sound
    ]


def test_an_image_that_a_stream_sends_twice_is_kept_once_and_its_previews_are_not():
    items = [{"type": "image_generation_call", "id": f"ig_{n}", "result": b64(picture(n))} for n in (0, 1)]
    preview = {"type": "response.image_generation_call.partial_image", "partial_image_b64": b64(picture(9))}
    events = [{"type": "response.created", "response": {"output": []}}]
    for index, item in enumerate(items):
        events.append(preview | {"output_index": index, "item_id": item["id"]})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": {"status": "completed", "output": items}})
    assert read(sse(*events), 1000, "/v1/responses", is_stream=True) == [picture(0), picture(1)]


@pytest.mark.parametrize("limit", [0, 2**20])
def test_bytes_that_are_handed_over_get_the_stub_of_their_base64(limit):
    keeper, content = MediaKeeper(limit), picture(0, 3001)
    incoming = keeper.open()
    for start in range(0, len(content), 50):
        incoming.add_bytes(content[start : start + 50])
    incoming.close()
    assert str(incoming.stub) == f"{b64(content)[:100]}...[truncated {len(b64(content)) - 100} chars]"
    found = keeper.finish(images(incoming.stub), is_whole_stream=False)
    assert [cut.kept.content for cut in found] == [content] * bool(limit)
