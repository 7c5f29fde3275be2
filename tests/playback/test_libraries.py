"""The official SDKs, and bare HTTP libraries: each must see in playback what it saw while it was recorded."""

import asyncio
import contextlib
import inspect
import json
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import anthropic
import boto3
import openai
import pytest
import requests
import urllib3
from botocore.config import Config
from google import genai

from asgi_recorder import PlaybackMiss, playback
from tests.playback.echo import NOWHERE
from tests.serving.support import self_signed
from tests.support import apis
from tests.support.asgi import CHAT, chat_reply, chat_stream, frame
from tests.support.scripted import CLOSE, HANG, head, refusing_address, scripted_server, whole

TEXTS = ("Hel", "lo ", "wörld")
TEXT = "".join(TEXTS)
KEY = "sk-made-up-0123456789abcdefghij"


class Asking(NamedTuple):
    url: str
    stream: bool
    text: str = "hi"
    retries: int = 0
    timeout: float = 60

    @property
    def messages(self):
        return [{"role": "user", "content": self.text}]

    @property
    def options(self):
        return {"base_url": self.url, "max_retries": self.retries, "timeout": self.timeout}

    @property
    def body(self):
        return {"model": "m", "messages": self.messages, "stream": self.stream}


# Each yields the events of a stream, or else the one reply.


def openai_sync(ask):
    with openai.OpenAI(**ask.options) as client:
        reply = client.chat.completions.create(**ask.body)
        yield from reply if ask.stream else [reply]


async def openai_async(ask):
    async with openai.AsyncOpenAI(**ask.options) as client:
        async for event in each(await client.chat.completions.create(**ask.body)):
            yield event


def anthropic_sync(ask):
    with anthropic.Anthropic(**ask.options) as client:
        reply = client.messages.create(**ask.body, max_tokens=9)
        yield from reply if ask.stream else [reply]


async def anthropic_async(ask):
    async with anthropic.AsyncAnthropic(**ask.options) as client:
        async for event in each(await client.messages.create(**ask.body, max_tokens=9)):
            yield event


def genai_client(ask):
    retries = {"attempts": ask.retries + 1, "initial_delay": 0.001, "jitter": 0.001}
    options = {"base_url": ask.url, "retry_options": retries, "timeout": int(ask.timeout * 1000)}
    return genai.Client(http_options=options)


def genai_sync(ask):
    with genai_client(ask) as client:
        send = client.models.generate_content_stream if ask.stream else client.models.generate_content
        reply = send(model="gemini-2.5-flash", contents=ask.text)
        for event in reply if ask.stream else [reply]:
            yield event.model_dump(exclude={"sdk_http_response"})


async def genai_async(ask):
    """It sends through aiohttp."""
    with genai_client(ask) as owner:
        async with owner.aio as client:
            send = client.models.generate_content_stream if ask.stream else client.models.generate_content
            async for event in each(await send(model="gemini-2.5-flash", contents=ask.text)):
                yield event.model_dump(exclude={"sdk_http_response"})


def boto3_sync(ask):
    config = Config(retries={"total_max_attempts": ask.retries + 1, "mode": "standard"}, read_timeout=ask.timeout)
    client = boto3.Session().client("bedrock-runtime", "us-east-1", endpoint_url=ask.url, config=config)
    request = {"modelId": apis.CLAUDE, "messages": [{"role": "user", "content": [{"text": ask.text}]}]}
    with contextlib.closing(client):
        yield from client.converse_stream(**request)["stream"] if ask.stream else [client.converse(**request)["output"]]


def requests_sync(ask):
    retries = urllib3.Retry(ask.retries, allowed_methods=None, status_forcelist=[429]) if ask.retries else 0
    with requests.Session() as session:
        session.mount(ask.url, requests.adapters.HTTPAdapter(max_retries=retries))
        with session.post(ask.url + CHAT, json=ask.body, stream=True, timeout=ask.timeout) as reply:
            yield from (chunk.decode() for chunk in reply.iter_content(None)) if ask.stream else [reply.json()]


async def aiohttp_async(ask):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=ask.timeout)) as session:
        for _ in range(ask.retries + 1):
            async with session.post(ask.url + CHAT, json=ask.body) as reply:
                if reply.status != 429:
                    async for line in reply.content if ask.stream else each(await reply.json()):
                        yield line.decode() if ask.stream else line
                    return


async def each(reply):
    if hasattr(reply, "__aiter__"):
        async for event in reply:
            yield event
    else:
        yield reply


class Api(NamedTuple):
    reply: bytes
    events: list[bytes]
    content_type: str = "text/event-stream"

    def stream(self, count=None, then=b"0\r\n\r\n"):
        chunks = [b"%x\r\n%b\r\n" % (len(event), event) for event in self.events[:count]]
        # aiohttp drops what it has not handed on when a connection breaks.
        return [head(200, self.content_type, Transfer_Encoding="chunked"), *chunks, 0.1 if count else 0, then]


_claude = apis.claude_events(*TEXTS)
COMPLETIONS = Api(chat_reply(TEXT), chat_stream(*TEXTS))
MESSAGES = Api(
    apis.compact(_claude[0]["message"] | {"content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn"}),
    [f"event: {event['type']}\n".encode() + frame(event) for event in _claude],
)
GEMINI = Api(apis.compact(apis.gemini_events(TEXT)[0]), apis.STREAMS["Gemini, SSE"].chunks(*TEXTS))
CONVERSE = Api(
    apis.compact({"output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}}, "stopReason": "end_turn"}),
    apis.STREAMS["Converse"].chunks(*TEXTS),
    apis.AWS,
)


class Sdk(NamedTuple):
    events: Callable
    api: Api

    def see(self, asking):
        """The events, and then the class of the exception that ended them."""

        async def drain(events):
            async for event in events:
                seen.append(event)

        seen, events = [], self.events(asking)
        try:
            asyncio.run(drain(events)) if inspect.isasyncgen(events) else seen.extend(events)
        except Exception as error:
            seen.append(type(error))
        return seen


SDKS = [
    *(Sdk(one, COMPLETIONS) for one in (openai_sync, openai_async, requests_sync, aiohttp_async)),
    *(Sdk(one, MESSAGES) for one in (anthropic_sync, anthropic_async)),
    *(Sdk(one, GEMINI) for one in (genai_sync, genai_async)),
    Sdk(boto3_sync, CONVERSE),
]
pytestmark = [
    pytest.mark.parametrize("sdk", SDKS, ids=lambda sdk: sdk.events.__name__),
    pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession"),
]
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture(scope="module")
def one_root(tmp_path_factory):
    """Each client would else take a tenth of a second to load them all."""
    return self_signed(tmp_path_factory.mktemp("roots"))[1]


@pytest.fixture
def record(sdk, file, monkeypatch, one_root):
    """Afterwards the mock has stopped, there is no key, and any use of the network fails the test."""

    def refuse(*arguments, **options):
        pytest.fail(f"the network was used: {arguments}")

    def record(*replies, url=None, **options):
        for name in [name for name in os.environ if name.startswith(("OPENAI", "ANTHROPIC", "GOOGLE", "AWS"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SSL_CERT_FILE", str(one_root))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in KEYS:
            monkeypatch.setenv(name, KEY)
        with scripted_server() as server, playback(file, "record"):
            server.play(*replies)
            seen = sdk.see(Asking(url or server.origin, **options))
        assert not server.replies
        assert KEY not in file.read_text()
        for name in KEYS:
            monkeypatch.delenv(name)
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(socket.socket, "connect", refuse)
        return seen

    return record


def play(sdk, file, **options):
    with playback(file) as calls:
        return sdk.see(Asking(NOWHERE, **options)), [(call.status_code, call.state) for call in calls]


def test_a_stream_comes_event_by_event(sdk, record, file):
    seen = record(sdk.api.stream(), stream=True)
    assert all(any(text in str(event) or json.dumps(text) in str(event) for event in seen) for text in TEXTS)
    assert play(sdk, file, stream=True) == (seen, [(200, "completed")])


def test_a_429_and_its_retry_come_again(sdk, record, file, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *arguments: 0)
    refusal = whole(b'{"message":"Slow down","error":{"message":"Slow down"}}', 429, Retry_After_Ms=1)
    (reply,) = record(refusal, whole(sdk.api.reply), stream=False, retries=1)
    assert TEXT in str(reply)
    assert play(sdk, file, stream=False, retries=1) == ([reply], [(429, "failed"), (200, "completed")])


@pytest.mark.parametrize(("then", "timeout"), [(CLOSE, 60), (HANG, 0.3)], ids=["broken", "timeout"])
def test_a_cut_stream_ends_with_the_same_exception(sdk, record, file, then, timeout):
    seen = record(sdk.api.stream(2, then), stream=True, timeout=timeout)
    assert issubclass(seen[-1], Exception)
    played, calls = play(sdk, file, stream=True)
    assert (played[:-1], [state for _, state in calls]) == (seen[:-1], ["failed"])
    assert issubclass(played[-1], seen[-1])  # aiohttp's total timeout is played as its timeout for a read


def test_a_refused_connection_is_refused_again(sdk, record, file):
    with refusing_address() as address:
        (error,) = record(url=f"http://{address}", stream=False)
    assert issubclass(error, Exception)
    played, calls = play(sdk, file, stream=False)
    assert (played, {state for _, state in calls}) == ([error], {"failed"})


def test_a_miss_comes_at_once_and_the_next_call_plays(sdk, record, file):
    seen = record(whole(sdk.api.reply), stream=False)
    with pytest.raises(PlaybackMiss) as at_the_end, playback(file) as calls:
        with pytest.raises(PlaybackMiss, match="another question") as at_once:
            sdk.see(Asking(NOWHERE, False, "another question", retries=5))
        played = sdk.see(Asking(NOWHERE, False))
    assert (at_the_end.value, played, len(calls)) == (at_once.value, seen, 1)
