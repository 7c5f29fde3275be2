"""A coding agent's run on Anthropic's Messages API, made from a seed, for tests and benchmarks.

Each request holds the whole history, with `system` and `tools` after `messages` and a cache mark on its last block.
At the default size, 150 turns are about 50 MB of requests for 0.6 MB of distinct text.
"""

import itertools
import random
from typing import NamedTuple

import orjson

from asgi_recorder import Record
from tests.support.asgi import call, read_request

MESSAGES = "/v1/messages"
MODEL = "claude-sonnet-4-5"
TOOLS = ("Read", "Edit", "Bash", "Grep", "Glob", "Write")
START = 1_790_000_000.0

_MARK = {"cache_control": {"type": "ephemeral"}}
_SYLLABLES = [first + second for first in "bcdfglmnprstv" for second in ("a", "e", "i", "o", "u", "er", "on")]
_WORDS = ["".join(word) for word in itertools.product(_SYLLABLES, repeat=2)] + ['"quoted"', "naïve", "→", "\n"] * 99


class Exchange(NamedTuple):
    request: bytes
    response: bytes
    tokens: dict
    """What the record's `tokens` should be."""
    failed_tools: list
    """The tools whose failed results are new in this request."""


def agent_run(seed=0, turns=150, size=1.0, misses=()):
    """Yields the exchanges in order. `size` scales all text.

    On each turn in `misses`, counted from 0, the clock in the system prompt moves on and nothing is cached.
    """
    rng = random.Random(f"run {seed}")

    def text(chars):
        return " ".join(rng.choices(_WORDS, k=max(2, int(chars * size / 5.6))))

    def new_id(prefix):
        return f"{prefix}_{rng.getrandbits(96):024x}"

    schema = {"type": "object", "properties": {"target": {"type": "string"}}, "required": ["target"]}
    tools = [{"name": name, "description": text(3000), "input_schema": schema} for name in TOOLS]
    rules, history, failed, cached, minute = text(16_000), [], [], 0, 0
    latest = {"type": "text", "text": f"Task {seed}: fix the failing test. {text(200)}"}
    for turn in range(turns):
        if turn in misses:
            minute, cached = minute + 1, 0
        system = [{"type": "text", "text": f"The time is {10 + minute // 60}:{minute % 60:02}. {rules}", **_MARK}]
        messages = b",".join([*history, orjson.dumps({"role": "user", "content": [latest | _MARK]})])
        rest = orjson.dumps({"system": system, "tools": tools, "max_tokens": 8192})
        request = b'{"model":"%s","messages":[%s],%s' % (MODEL.encode(), messages, rest[1:])

        content = [{"type": "text", "text": text(rng.randint(60, 400))}]
        tool = {"type": "tool_use", "id": new_id("toolu"), "name": rng.choice(TOOLS), "input": {"target": text(120)}}
        is_last = turn == turns - 1
        content += [] if is_last else [tool]
        input, output = len(request) // 4, len(orjson.dumps(content)) // 4
        written = input - cached - 3
        usage = {"input_tokens": 3, "cache_creation_input_tokens": written, "cache_read_input_tokens": cached}
        reply = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": MODEL, "content": content}
        reply |= {"stop_reason": "end_turn" if is_last else "tool_use", "usage": usage | {"output_tokens": output}}
        tokens = {"input": input, "output": output, "cached": cached, "cache_write": written, "reasoning": None}
        yield Exchange(request, orjson.dumps(reply), tokens, failed)

        cached += written
        history += map(orjson.dumps, ({"role": "user", "content": [latest]}, {"role": "assistant", "content": content}))
        failed = [tool["name"]] if rng.random() < 0.08 else []
        latest = {"type": "tool_result", "tool_use_id": tool["id"], "content": text(rng.randint(400, 5800))}
        latest |= {"is_error": True} if failed else {}


def interleaved(runs, seed=0):
    """The items of all these iterables in a random order that keeps the order of each."""
    rng, runs = random.Random(seed), [iter(run) for run in runs]
    while runs:
        run = rng.choice(runs)
        if (item := next(run, None)) is None:
            runs.remove(run)
        else:
            yield item


def as_records(exchanges, prefix="run"):
    """Yields them as `Record`s, a second apart, with the ids `<prefix>-1` and so on."""
    for number, exchange in enumerate(exchanges, 1):
        usage = {"input_tokens": 3, "output_tokens": exchange.tokens["output"]}
        yield Record(
            id=f"{prefix}-{number}",
            model=MODEL,
            url=MESSAGES,
            api="messages",
            request=exchange.request.decode(),
            response=exchange.response.decode(),
            status_code=200,
            timestamp=int(START) + number,
            started_at=START + number,
            duration_ms=800.0,
            usage=usage,
            tokens=exchange.tokens,
            finish_reason=orjson.loads(exchange.response)["stop_reason"],
        )


async def provider(scope, receive, send):
    """The app that `play` calls, behind a recorder: `recorded(provider)`. It finds its reply in the scope."""
    if scope["type"] == "http":
        status, content_type, body = scope["reply"]
        await read_request(receive)
        start = {"type": "http.response.start", "status": status, "headers": [(b"content-type", content_type.encode())]}
        await send(start)
        await send({"type": "http.response.body", "body": body})


async def play(app, exchanges, headers=None):
    for exchange in exchanges:
        await call(app, "POST", MESSAGES, exchange.request, headers, reply=(200, "application/json", exchange.response))
