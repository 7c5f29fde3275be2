"""Runs in the many shapes that clients give a growing history, for the tests and the benchmark of sharing."""

import itertools
import json
import random
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.asgi import call, chat_stream, frame, read_request

_PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}
_MARK = {"cache_control": {"type": "ephemeral"}}
_WORDS = ["".join(letters) for letters in itertools.product("bdklmnrst", "aeiou", "cgpvz", ("", "er", "ing"))]
_WORDS += ['"quoted"', "naïve", "→", "😀", "\n", "{", "}"] * 3


@dataclass(frozen=True)
class Shape:
    api: str = "messages"
    messages_first: bool = True
    marks: int = 1
    """Cache marks, on the last so many results."""
    clock: bool = False
    """A time of changing length in the middle of the system prompt."""
    indent: int | None = None
    ascii: bool = False
    same_rules: bool = False
    """Whether every run has the same system prompt and tools."""
    window: int | None = None
    """How many turns are sent."""
    repetitive: bool = False
    """Whether each text is one phrase many times over."""
    stream: int = 0
    """The chunks of a chat reply. Any number makes a Responses reply a stream."""
    chunk_bytes: int = 2**30
    rules_bytes: int = 16_000
    turn_bytes: int = 3700


class Exchange(NamedTuple):
    shape: Shape
    request: bytes
    reply: list


def text(rng, size, repetitive=False):
    words = rng.choices(_WORDS, k=3 if repetitive else size // 6)
    return f"{rng.getrandbits(64):016x} " + " ".join(words * (size // 18) if repetitive else words)


def run(shape, seed, turns=150):
    """At the default sizes, 150 turns are about 50 MB of requests."""
    rng, setup = random.Random(seed), random.Random(-1 if shape.same_rules else -2 - seed)
    rules = [text(setup, shape.rules_bytes // 2, shape.repetitive) for _ in range(2)]
    schema = {"type": "object", "properties": {"target": {"type": "string"}}}
    tools = [{"name": name, "description": text(setup, 3000), "parameters": schema} for name in "abcdef"]
    separators = (",", ":") if shape.indent is None and not shape.ascii else None

    def dumps(value):
        return json.dumps(value, indent=shape.indent, ensure_ascii=shape.ascii, separators=separators).encode()

    plain, marked, answer = [], [], "Begin."
    for turn in range(turns):
        block = {"type": "text", "text": text(rng, rng.randint(1, 19) * shape.turn_bytes // 10, shape.repetitive)}
        for history, mark in ((plain, {}), (marked, _MARK)):
            pair = [{"role": "assistant", "content": answer}, {"role": "user", "content": [block | mark]}]
            history.append(dumps(pair)[1:-1])
        unmarked = max(0, len(plain) - shape.marks)
        messages = b"[%s]" % b",".join([*plain[:unmarked], *marked[unmarked:]][-(shape.window or 0) :])
        system = (f" It is {turn * 37} s past noon{'!' * rng.randrange(4)} " if shape.clock else "").join(rules)
        system_key, key = ("instructions", "input") if shape.api == "responses" else ("system", "messages")
        members = [{key: "@"}, {system_key: system, "tools": tools}][:: 1 if shape.messages_first else -1]
        request = dumps({"model": "m", **members[0], **members[1]}).replace(b'"@"', messages, 1)

        answer = text(rng, rng.randint(30, 500))
        reply = {"id": f"reply_{rng.getrandbits(64):x}", "usage": {"input_tokens": len(request) // 4}}
        if shape.api == "responses":
            output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]}]
            reply = {"object": "response", "output": output, "instructions": system, "tools": tools} | reply
            events = [{"type": f"response.{name}", "response": reply} for name in ("created", "completed")]
            yield Exchange(shape, request, list(map(frame, events)) if shape.stream else [dumps(reply)])
        elif shape.stream:
            yield Exchange(shape, request, chat_stream(*itertools.islice(itertools.cycle(answer), shape.stream)))
        else:
            yield Exchange(shape, request, [dumps(reply | {"content": [{"type": "text", "text": answer}]})])


def in_turn(runs):
    """One exchange of each run, then the next of each."""
    return itertools.chain.from_iterable(zip(*runs, strict=True))


async def provider(scope, receive, send):
    """The app that `send` calls. It finds its reply in the scope."""
    await read_request(receive)
    content_type = b"text/event-stream" if len(scope["reply"]) > 1 else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]})
    for chunk in scope["reply"]:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})


async def send(app, exchange):
    request, size = exchange.request, exchange.shape.chunk_bytes
    chunks = [request[start : start + size] for start in range(0, len(request), size)]
    await call(app, target=_PATHS[exchange.shape.api], body=chunks, reply=exchange.reply)


SHAPES = {
    "system and tools after the messages": Shape(),
    "system and tools first, with a clock": Shape(messages_first=False, clock=True),
    "a clock and 3 cache marks": Shape(clock=True, marks=3),
    "indented ASCII, in chunks": Shape(indent=2, ascii=True, chunk_bytes=16_384, marks=2),
    "the same 100 KB system prompt in all": Shape(same_rules=True, rules_bytes=100_000, clock=True),
    "the same 100 KB system prompt, first": Shape(same_rules=True, rules_bytes=100_000, messages_first=False),
    "only the last 40 turns sent": Shape(same_rules=True, messages_first=False, window=40),
    "repetitive text": Shape(repetitive=True, clock=True, same_rules=True),
    "streamed chat": Shape(api="chat", marks=0, stream=200),
    "Responses, which echo tools": Shape(api="responses", marks=0, clock=True),
    "Responses, streamed": Shape(api="responses", marks=0, stream=1),
}
