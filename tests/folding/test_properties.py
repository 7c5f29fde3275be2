"""Seeded random replies, split into deltas and bytes at random."""

import json
import random

import pytest
from anthropic import Anthropic
from httpx2 import Client, MockTransport, Response
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from asgi_recorder._apis import dialect_named, facts
from asgi_recorder._common.jsonlib import dumps
from asgi_recorder._record.record import preview_of
from tests.dialects.generated import MAKERS, chat, framed, messages, with_wrong_bytes, with_wrong_value
from tests.dialects.streams import LIMIT, chunk, cut_at_random, feed, fold, outcome, sse, sse_folder


@pytest.mark.parametrize("api", MAKERS)
def test_a_reply_split_at_random_folds_back(api):
    for seed in range(100):
        rng = random.Random(seed)
        reply, events = MAKERS[api](rng)
        data = framed(rng, api, events)
        assert feed(api, [data]).reply() == reply, seed
        folder = sse_folder(api, LIMIT)
        for piece in cut_at_random(data, rng, 3000):
            folder.feed(piece)
            folder.reply()
        assert folder.reply() == reply, seed


@pytest.mark.parametrize("api", MAKERS)
def test_spoiled_streams_raise_nothing_and_fold_alike_however_they_are_cut(api):
    for seed in range(150):
        rng = random.Random(seed)
        events = [with_wrong_value(rng, event) if rng.random() < 0.2 else event for event in MAKERS[api](rng)[1]]
        data = with_wrong_bytes(rng, sse(*events, ascii=True))
        whole = feed(api, [data])
        assert outcome(feed(api, cut_at_random(data, rng), on_delta=lambda delta: None)) == outcome(whole), seed
        assert json.loads(
            dumps([whole.reply(), facts(dialect_named(api), whole.reply()), preview_of(api, dumps(events[0]))])
        )
        assert feed(api, [data], limit=300).size < 20_000, seed


@pytest.mark.parametrize(
    "other",
    [
        chunk({"refusal": "no"}),
        chunk({"audio": {"data": "QUJD"}}),
        chunk({"annotations": ["note"]}),
        chunk({"unknown": "same"}),
        chunk({"tool_calls": [{"function": {"arguments": "1"}, "id": "c"}]}),
        chunk(logprobs=[{"token": "a"}]),
    ],
)
def test_what_grows_beside_the_text_is_not_skipped_with_like_chunks(other):
    (choice,) = other["choices"]
    events = [other | {"choices": [choice | {"delta": choice["delta"] | {"content": text}}]} for text in "abcdefgh"]
    folder = fold("chat", sse(*events, chunk({"unknown": "!"})))
    assert folder.reply()["choices"][0]["message"]["content"] == "abcdefgh"


def test_chat_folds_as_the_openai_sdk_does():
    for seed in range(10):
        events = chat(random.Random(seed))[1]
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(ChatCompletionChunk.model_validate(event))
        ours = feed("chat", [sse(*events)]).reply()["choices"]
        for choice, theirs in zip(ours, state.current_completion_snapshot.choices, strict=True):
            said, expected = choice["message"], theirs.message
            assert (said["content"], said.get("refusal")) == (expected.content, expected.refusal)
            assert [(call["id"], call["function"]["arguments"]) for call in said.get("tool_calls", [])] == [
                (call.id, call.function.arguments) for call in expected.tool_calls or []
            ]


def test_messages_fold_as_the_anthropic_sdk_does():
    for seed in range(10):
        data = sse(*messages(random.Random(seed))[1], named=True)
        transport = MockTransport(lambda request, data=data: Response(200, content=data))
        with (
            Anthropic(api_key="none", base_url="http://sdk.invalid", http_client=Client(transport=transport)) as client,
            client.messages.stream(model="m", max_tokens=1, messages=[]) as stream,
        ):
            theirs = stream.get_final_message().model_dump(exclude_none=True)
        ours = feed("messages", [data]).reply()
        assert {key: value for key, value in ours.items() if value is not None} == theirs
