"""Builds streams, and folds them under every way of cutting their bytes."""

import json
import random

from asgi_recorder._apis import dialect_for_path, dialect_named, new_folder
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._build.body_reader import BodyReader

LIMIT = 2 * 2**20
DONE = b"data: [DONE]\n\n"


def frame(event, named=False, ascii=False):
    data = json.dumps(event, ensure_ascii=ascii, separators=(",", ":")).encode()
    return (b"event: %b\n" % event["type"].encode() if named else b"") + b"data: %b\n\n" % data


def sse(*events, named=False, ascii=False):
    return b"".join(event if isinstance(event, bytes) else frame(event, named, ascii) for event in events)


def chunk(delta=None, index=0, finish=None, **choice):
    choice = {"index": index, "delta": delta or {}, "finish_reason": finish, **choice}
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def text(content, **choice):
    return chunk({"content": content}, **choice)


def call(index=None, id=None, name=None, arguments=None, **more):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    fields = {key: value for key, value in {"index": index, "id": id}.items() if value is not None}
    return chunk({"tool_calls": [{**fields, "function": function, **more}]})


def cut_at_random(data, rng, longest=400):
    position = 0
    while position < len(data):
        size = rng.randint(1, rng.choice([4, 40, longest]))
        yield data[position : position + size]
        position += size


def sse_folder(api, limit):
    return new_folder(dialect_named(api), SseFolder, limit)


def feed(api, pieces, limit=LIMIT, on_delta=None):
    folder = sse_folder(api, limit)
    folder.signals.on_delta = on_delta
    for piece in pieces:
        folder.feed(piece)
    folder.finish()
    return folder


def outcome(folder):
    return folder.reply(), folder.signals.has_token, folder.signals.closed, folder.signals.error, folder.truncated


def fold(api, data, limit=LIMIT):
    """The folder after `data`, once bytewise, random and watched folds are seen to agree with it."""
    whole = feed(api, [data], limit)
    bytewise = (data[i : i + 1] for i in range(len(data)))
    assert outcome(feed(api, bytewise, limit)) == outcome(whole)
    assert outcome(feed(api, cut_at_random(data, random.Random(1), 5000), limit)) == outcome(whole)
    assert outcome(feed(api, [data], limit, on_delta=lambda delta: None)) == outcome(whole)
    return whole


def message(*events):
    return fold("chat", sse(*events)).reply()["choices"][0]["message"]


def deltas(api, data):
    seen = []
    feed(api, [data], on_delta=seen.append)
    return [tuple(delta) for delta in seen]


def reader_for(path, content_type, status=200, limit=LIMIT):
    return BodyReader(dialect_for_path(path.partition("?")[0]), limit, {b"content-type": content_type.encode()}, status)


def body_after(path, content_type, pieces, status=200, on_delta=None):
    """What a record would keep of a reply in any framing, whose pieces are each read as they come."""
    reader = reader_for(path, content_type, status)
    for piece in pieces:
        reader.read([1.0, piece], on_delta=on_delta)
    body = reader.finish(on_delta)
    return body.data, body.streamed, body.closed, body.error, body.is_cut
