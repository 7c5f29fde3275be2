"""The official SDKs build the same reply from an unfolded stream as from the one that was recorded."""

import contextlib
import json

import anthropic
import ollama
import openai
import pytest
from botocore.exceptions import EventStreamError
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState

from asgi_recorder._apis import CannotUnfold
from tests.dialects.test_unfold import RARE, RECORDED, WITH_CUT_MEDIA, of_stream, read_exchange
from tests.hosts.test_provider_clients import KEY, bedrock, gemini
from tests.support.apis import ASK_CONVERSE, AWS, STREAMS
from tests.support.asgi import host
from tests.support.servers import serve

ASK = {"model": "m", "messages": []}
ERRORS = (openai.APIError, anthropic.APIError, genai.errors.APIError, ollama.ResponseError, EventStreamError)
BREAK_THE_SDK = [
    f"traffic/chat-{name}"
    for name in (
        "azure-choice-without-delta",
        "gateway-tool-index-from-one",
        "mistral-tool-no-index",
        "openrouter-annotations",
    )
]
NUMERIC_ENUMS = "other-apis/gemini-array-numeric-enums"
"""Only Google's older client reads these."""
DIFFERENT = {
    # Of the original, the SDK drops the first token, which comes in a list of parts.
    "traffic/chat-mistral-content-parts": ["/reply/choices/0/message/content"],
    # The last event and `output_item.done` disagree, and a record keeps the fuller or the later.
    "traffic/responses-chatgpt-empty-final-output": ["/response.completed/output"],
    "traffic/responses-openai-reasoning-summary": ["/0/encrypted_content"],
    "traffic/responses-openrouter-unnamed-events": ["/0/id"],
}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning", "ignore:Pydantic serializer warnings")


class Sdks:
    """Each method adds what a program would see to `seen`. Some SDKs have no accumulator, and get a plain one."""

    def __init__(self, stack):
        url = stack.enter_context(serve(self.answer, interface="asgi3", lifespan="off"))
        self.openai = stack.enter_context(openai.OpenAI(base_url=url, api_key=KEY, max_retries=0))
        self.anthropic = stack.enter_context(anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0))
        self.google = stack.enter_context(gemini(url))
        self.local = stack.enter_context(ollama.Client(url, trust_env=False))
        self.aws = stack.enter_context(bedrock(url))

    async def answer(self, scope, receive, send):
        await host(self.exchange.body, content_type=self.exchange.content_type)(scope, receive, send)

    def read(self, api, exchange):
        self.exchange, seen = exchange, {}
        try:
            getattr(self, api)(seen)
        except ERRORS as error:
            seen["error"] = type(error), str(error)
        return seen

    def chat(self, seen):
        state = ChatCompletionStreamState()
        with self.openai.chat.completions.create(**ASK, stream=True) as stream:
            for chunk in stream:
                if chunk.object:  # as in the SDK's own `stream`
                    state.handle_chunk(chunk)
                    seen["reply"] = state.current_completion_snapshot.to_dict(warnings=False)

    def completions(self, seen):
        with self.openai.completions.create(model="m", prompt="", stream=True) as stream:
            for chunk in stream:
                add(seen, chunk.to_dict(), "text")

    def responses(self, seen):
        with self.openai.responses.stream(model="m", input="") as stream:
            for event in stream:
                if event.type.endswith(".delta"):
                    add(seen, {f"{event.type} {event.output_index}": {"delta": event.delta}}, "delta")
                elif event.type == "response.output_item.done":
                    seen[event.output_index] = event.item.to_dict(warnings=False)
                elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                    seen[event.type] = event.response.to_dict(warnings=False)

    def messages(self, seen):
        if self.exchange.content_type == AWS:
            # As Anthropic's client for Bedrock does, each chunk goes on as an event.
            with contextlib.closing(self.aws.invoke_model_with_response_stream(modelId="m", body="{}")["body"]) as body:
                chunks = [event["chunk"]["bytes"] for event in body]
            events = b"".join(b"event: %b\ndata: %b\n\n" % (json.loads(one)["type"].encode(), one) for one in chunks)
            self.exchange = self.exchange._replace(content_type="text/event-stream", body=events)
            seen["last"] = json.loads(chunks[-1])
        for name, messages in {"plain": self.anthropic.messages, "beta": self.anthropic.beta.messages}.items():
            with messages.stream(**ASK, max_tokens=1) as stream:
                seen[name] = stream.get_final_message().to_dict(warnings=False)

    def gemini(self, seen):
        if self.exchange.content_type.startswith("application/json"):
            # This SDK only ever asks for SSE.
            events = b"".join(b"data: %b\n\n" % json.dumps(one).encode() for one in json.loads(self.exchange.body))
            self.exchange = self.exchange._replace(content_type="text/event-stream", body=events)
        for chunk in self.google.models.generate_content_stream(model="m", contents="hi"):
            add(seen, chunk.model_dump(exclude={"candidates", "sdk_http_response"}, exclude_none=True, warnings=False))
            for candidate in chunk.candidates or ():
                own = seen.setdefault(candidate.index or 0, {})
                add(own, candidate.model_dump(exclude={"content"}, exclude_none=True, warnings=False))
                for part in (candidate.content and candidate.content.parts) or ():
                    add(own, {("thought" if part.thought else "said"): {"text": part.text or ""}}, "text")
                    if rest := part.model_dump(exclude={"text", "thought"}, exclude_none=True):
                        own.setdefault("parts", []).append(rest)

    def ollama(self, seen):
        for chunk in (self.local.chat if "/chat" in self.exchange.target else self.local.generate)("m", stream=True):
            add(seen, chunk.model_dump(), "content", "thinking", "response")

    def bedrock(self, seen):
        with contextlib.closing(self.aws.converse_stream(modelId="m", **ASK_CONVERSE)["stream"]) as events:
            for event in events:
                ((name, payload),) = event.items()
                if name != "contentBlockStop" and payload.get("delta") != {"text": ""}:
                    add(seen, {name: {payload.get("contentBlockIndex"): payload}}, "text", "input")
        # A record keeps a tool's input as a value, and numbers its blocks anew.
        for name in ("contentBlockStart", "contentBlockDelta"):
            seen[name] = [block.get("start") or block["delta"] for block in seen.get(name, {}).values()]
        for used in filter(None, (delta.get("toolUse") for delta in seen["contentBlockDelta"])):
            with contextlib.suppress(ValueError):
                used["input"] = json.loads(used["input"])


def add(whole, delta, *texts):
    """Strings at the keys `texts` are appended, and of other values the latest counts."""
    for key, value in delta.items():
        if key == "choices":
            value = {choice["index"]: choice for choice in value}
        if isinstance(value, dict):
            add(whole.setdefault(key, {}), value, *texts)
        elif value is not None:
            whole[key] = whole.get(key, "") + value if key in texts else value


def differences(ours, theirs, at=""):
    """A member that is null is the same as none, as in the SDKs' models."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
        return {k: v for key, pair in pairs.items() for k, v in differences(*pair, f"{at}/{key}").items()}
    return {} if ours == theirs else {at: (ours, theirs)}


@pytest.fixture(scope="module")
def sdks():
    with contextlib.ExitStack() as stack:
        yield Sdks(stack)


async def compared(sdks, exchange):
    record = await exchange.record()
    theirs = sdks.read(record.api, exchange)
    assert theirs
    return differences(sdks.read(record.api, exchange.unfolded(record)), theirs)


def is_expected(at, ours, theirs):
    """The differences in chat that follow from a record having the reply, and not its chunks."""
    key = at.rpartition("/")[2]
    if not at.startswith("/reply/"):
        return False
    if theirs is None:  # the SDK drops what is not in its first chunk, or for usage in its last
        return key in ("role", "usage", "service_tier", "system_fingerprint", "prompt_filter_results", "generationId")
    if ours is None:
        return (key, theirs) in [("content", ""), ("content_filter_results", {})]
    # The SDK appends a label each time that a server repeats it.
    return key in ("role", "channel", "format", "id", "name") and theirs == ours * (len(theirs) // len(ours))


@pytest.mark.parametrize("name", [name for name in RECORDED if name not in (*BREAK_THE_SDK, NUMERIC_ENUMS)])
async def test_a_recorded_stream_gives_the_same_reply(sdks, name):
    found = await compared(sdks, read_exchange(name))
    assert [at for at, pair in found.items() if not is_expected(at, *pair)] == DIFFERENT.get(name, [])


@pytest.mark.parametrize("name", BREAK_THE_SDK)
async def test_where_the_sdk_cannot_accumulate_the_original_it_builds_the_records_reply(sdks, name):
    exchange = read_exchange(name)
    with pytest.raises((AttributeError, IndexError, TypeError, RuntimeError)):
        sdks.read("chat", exchange)
    record = await exchange.record()
    built, recorded = sdks.read("chat", exchange.unfolded(record))["reply"], json.loads(record.response)
    for call in built["choices"][0]["message"].get("tool_calls") or ():
        del call["index"]
    assert differences(built["choices"][0]["message"], recorded["choices"][0]["message"]) == {}
    assert differences(built.get("usage"), recorded.get("usage")) == {}


@pytest.mark.parametrize("name", ["Converse", "candidates", "blocked", "incomplete block", "compaction"])
async def test_a_rarer_stream_gives_the_same_reply(sdks, name):
    assert await compared(sdks, RARE[name]) == {}


@pytest.mark.parametrize("name", [name for name in STREAMS if name != "Gemini, array"])
async def test_an_error_in_mid_stream_is_raised_again(sdks, name):
    stream = STREAMS[name]
    exchange = of_stream(name, [*stream.chunks("a", "b", "c", "d")[:3], stream.error])
    assert "Overloaded" in sdks.read(stream.api, exchange)["error"][1]
    assert await compared(sdks, exchange) == {}


@pytest.mark.parametrize("name", WITH_CUT_MEDIA)
async def test_a_recorded_stream_whose_media_was_cut_is_refused(name):
    exchange = read_exchange(f"traffic/{name}")
    with pytest.raises(CannotUnfold, match="held an image, audio or a file"):
        exchange.unfolded(await exchange.record())
