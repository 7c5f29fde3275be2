"""The requests and replies. Their prose is Python's own help, and the files that the agent reads are its library.

Each request and each reply holds a mark with the call's id. A reply's is spread over several chunks.
"""

import argparse
import functools
import inspect
import json
import random
import re
import string
from pydoc_data.topics import topics
from typing import NamedTuple

CHUNKS = 200
SIDES = ("asked", "said")

_PROSE = " ".join(" ".join(topics.values()).split())
_CODE = inspect.getsource(argparse) + inspect.getsource(inspect)
_MARK = re.compile(rb"(asked|said)_(\w+?)_end")
_ENVELOPE = {"object": "chat.completion.chunk", "created": 1767225600, "model": "gpt-4o-2024-08-06"}
_ENVELOPE |= {"service_tier": "default", "system_fingerprint": "fp_1a2b3c4d5e"}
_USAGE = {"prompt_tokens": 1200, "completion_tokens": CHUNKS, "total_tokens": 1200 + CHUNKS}
_USAGE |= {"prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens_details": {"reasoning_tokens": 0}}


class Mark(NamedTuple):
    side: str
    id: str


def marks_in(data):
    return {Mark(side.decode(), id.decode()) for side, id in _MARK.findall(data)}


def _part(rng, text, size):
    """In short pieces, so that two parts share little."""
    starts = [rng.randrange(len(text) - 100) for _ in range(size // 100)]
    return "".join(text[start : start + 100] for start in starts)


def chats(seed, ids):
    """Of 5 KB each. They share only the system prompt."""
    rng, system = random.Random(seed), {"role": "system", "content": _PROSE[:1000]}
    for id in ids:
        earlier = [{"role": role, "content": _part(rng, _PROSE, 900)} for role in ("user", "assistant") * 2]
        yield {"messages": [system, *earlier, {"role": "user", "content": f"asked_{id}_end {_part(rng, _PROSE, 100)}"}]}


def agent_turns(seed, ids):
    """Of about 150 KB: a system prompt, 16 tools and a history that grows by a call and its result with each turn."""
    rng, messages = random.Random(seed), [{"role": "system", "content": _PROSE[:8000]}]
    messages.append({"role": "user", "content": _part(rng, _PROSE, 500)})
    for id in [None] * (36 - len(ids) // 2) + ids:
        function = {"name": "tool_1", "arguments": json.dumps({"path": _part(rng, _CODE, 300)})}
        call = {"id": f"call_{rng.getrandbits(96):x}", "type": "function", "function": function}
        result = _part(rng, _CODE, 2400) + (f"asked_{id}_end" if id else "")
        messages.append({"role": "assistant", "content": _part(rng, _PROSE, 200), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if id:
            yield {"messages": messages.copy(), "tools": _tools()}


CASES = {"A chat of 5 KB": chats, "An agent's turn of 150 KB": agent_turns}


@functools.cache
def _tools():
    rng = random.Random(0)

    def tool(number):
        names = ("path", "pattern", "limit")
        properties = {name: {"type": "string", "description": _part(rng, _PROSE, 100)} for name in names}
        function = {"name": f"tool_{number}", "description": _part(rng, _PROSE, 600)}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        return {"type": "function", "function": function | {"parameters": parameters}}

    return [tool(number) for number in range(16)]


def reply(request):
    """The frames of a stream, as OpenAI shapes them. An agent gets some text and then a tool call."""
    id = _MARK.findall(request)[-1][1].decode()
    rng = random.Random(id)
    words = [f" {word}" for word in _part(rng, _PROSE, 2000).split()]
    deltas = [{"role": "assistant", "content": "", "refusal": None}]
    deltas += [{"content": text} for text in ("said", "_", id, "_end")]
    if is_agent := b'"tools":' in request:
        deltas += [{"content": word} for word in words[:45]]
        call = {"index": 0, "id": f"call_{id}", "type": "function", "function": {"name": "tool_1", "arguments": ""}}
        pieces = ['{"', "path", '":"', *(json.dumps(word)[1:-1] for word in words[45 : CHUNKS - 13]), '"}']
        calls = [call, *({"index": 0, "function": {"arguments": piece}} for piece in pieces)]
        deltas += [{"tool_calls": [one]} for one in calls]
    else:
        deltas += [{"content": word} for word in words[: CHUNKS - 8]]

    def frame(choices, usage=None):
        padding = "".join(rng.choices(string.ascii_letters, k=rng.randrange(16)))
        chunk = {"id": f"chatcmpl-{id}", **_ENVELOPE, "choices": choices, "usage": usage, "obfuscation": padding}
        return b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":"), ensure_ascii=False).encode()

    def choice(delta, reason=None):
        return frame([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}])

    last = choice({}, "tool_calls" if is_agent else "stop"), frame([], _USAGE), b"data: [DONE]\n\n"
    return [*map(choice, deltas), *last]
