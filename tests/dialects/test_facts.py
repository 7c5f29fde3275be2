import json

import pytest

from asgi_recorder._apis import dialect_named, facts
from asgi_recorder._record.record import preview_of


def counts(input, output, **more):
    return {"input_tokens": input, "output_tokens": output, **{f"{name}_tokens": n for name, n in more.items()}}


DETAILS = {"prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens_details": {"reasoning_tokens": 1}}
CACHE = {"cache_read_input_tokens": 7, "cache_creation_input_tokens": 8}


@pytest.mark.parametrize(
    ("api", "reply", "usage"),
    [
        (
            "chat",
            {"usage": {"prompt_tokens": 3, "completion_tokens": 2, **DETAILS}},
            counts(3, 2, cached=0, reasoning=1),
        ),
        ("chat", {"usage": {"completion_tokens": 2.0, "prompt_tokens": None}}, counts(None, 2)),
        ("chat", {"usage": {"total_tokens": 5}}, counts(None, None, total=5)),
        ("messages", {"usage": {**counts(3, 2), **CACHE}}, counts(3, 2, cached=7, cache_write=8)),
        (
            "responses",
            {"usage": {**counts(3, 2), "input_tokens_details": {"cached_tokens": 1}}},
            counts(3, 2, cached=1),
        ),
        ("embeddings", {"usage": {"prompt_tokens": 3, "total_tokens": 3}}, counts(3, None, total=3)),
        ("embeddings", {"meta": {"billed_units": {"input_tokens": 3}}}, counts(3, None)),
        ("rerank", {"usage": {"total_tokens": 3}}, counts(3, None, total=3)),
        ("rerank", {"meta": {"billed_units": {"input_tokens": 1}, "tokens": {"input_tokens": 3}}}, counts(3, None)),
        ("rerank", {"meta": {"billed_units": {"search_units": 1}}}, None),
        ("other", {"prompt_eval_count": 3, "eval_count": 2}, counts(3, 2)),
        ("chat", {"usage": {"prompt_tokens": True, "completion_tokens": -1, "total_tokens": "x"}}, None),
        ("chat", {"usage": None, "timings": {"prompt_n": 1}}, None),
        ("rerank", [{"index": 0, "score": 1.0}], None),
        ("chat", "text", None),
    ],
)
def test_usage_is_what_the_server_reported(api, reply, usage):
    assert facts(dialect_named(api), reply).usage == usage


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"choices": [None, {"finish_reason": None}, {"finish_reason": "length"}]}, "length"),
        ({"type": "message", "stop_reason": "tool_use"}, "tool_use"),
        ({"object": "response", "status": "completed"}, "completed"),
        ({"object": "response", "status": "incomplete", "incomplete_details": {"reason": "why"}}, "why"),
        ({"object": "response", "status": "in_progress"}, None),
        ({"choices": 3, "stop_reason": [], "model": {}}, None),
    ],
)
def test_the_finish_reason_is_the_apis_own(reply, reason):
    assert facts(dialect_named("other"), reply) == (None, None, None, reason)


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ({"messages": [user("old"), user(" new\n line"), {"role": "assistant", "content": "no"}]}, "new line"),
        ({"messages": [user([{"type": "text", "text": "look"}, {"type": "image_url", "image_url": {}}])]}, "look"),
        ({"messages": [user("ask"), user([{"type": "tool_result", "content": "no"}])]}, "ask"),
        ({"input": [user([{"type": "input_text", "text": "ask"}]), {"type": "reasoning", "content": "no"}]}, "ask"),
        ({"input": ["first", "second"]}, "first"),
        ({"query": "ask", "documents": ["no"]}, "ask"),
        ({"prompt": "é" * 5000}, "é" * 200),
        ({"prompt": "\ud83d"}, "\ufffd"),
        ({"prompt": [1, 2]}, ""),
        ({"messages": [None, 3, {"role": []}]}, ""),
        ([], ""),
    ],
)
def test_the_preview_is_the_last_thing_asked(body, shown):
    assert preview_of("other", json.dumps(body)) == shown
