"""A secret that a request carried reaches the app, and no output."""

import asyncio
import base64
import contextlib
import gc
import gzip
import json
import logging
import random
import string
import types
from urllib.parse import quote

import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from asgi_recorder.transport import AsyncRecordingTransport
from tests.dialects.streams import cut_at_random
from tests.support.asgi import (
    CHAT,
    DONE,
    call,
    chat_reply,
    chunk,
    frame,
    get,
    host,
    question,
    read_request,
    recorded,
    shut_down,
)
from tests.support.asgi import subscribe as subscribed
from tests.support.valkey import Valkey
from tests.test_privacy import all_that_is_shown

REMOVED = "[credential removed]"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def header(name, form="{}"):
    return lambda secret: {"headers": {name: form.format(secret)}}


def mcp(**members):
    return [{"type": "mcp", "server_label": "sky", **members}]


def search(secret):
    return {"exaAiSearch": {"apiKey": secret}}


CARRIERS = [
    header("authorization", "Bearer {}"),
    header("Proxy-Authorization", "bearer  {} "),
    header("authorization", "AWS4-HMAC-SHA256 Credential=AKID/2026, SignedHeaders=host, Signature={}"),
    header("cookie", 'theme=dark; session="{}"; b=1'),
    *map(header, ("x-api-key", "api-key", "X-Goog-Api-Key", "x-amz-security-token", "helicone-auth")),
    lambda secret: {"headers": {"authorization": "Basic " + base64.b64encode(f"u:{secret}".encode()).decode()}},
    lambda secret: {"query": f"a=1&key={quote(secret, safe='')}"},
    lambda secret: {"query": f"access_token={quote(secret, safe='')}"},
    lambda secret: {"path": RESPONSES, "body": {"tools": mcp(authorization=secret)}},
    lambda secret: {"path": RESPONSES, "body": {"tools": mcp(headers={"X-Own": f"Bearer {secret}"})}},
    lambda secret: {"path": RESPONSES, "body": {"tools": mcp(server_url=f"https://sky/?key={quote(secret)}")}},
    lambda secret: {
        "path": RESPONSES,
        "body": {"input": [{"type": "additional_tools", "tools": mcp(authorization=secret)}]},
    },
    lambda secret: {"body": {"tools": [{"environment": {"network_policy": {"domain_secrets": [{"value": secret}]}}}]}},
    lambda secret: {"path": MESSAGES, "body": {"mcp_servers": [{"name": "sky", "authorization_token": secret}]}},
    lambda secret: {"body": {"data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": secret}}}]}},
    lambda secret: {"body": {"api_key": secret}},
    lambda secret: {"body": {"user_config": {"model_list": [{"litellm_params": {"api_key": secret}}]}}},
    lambda secret: {"query": f"api-version=2024-02-01?api-key={quote(secret, safe='')}"},
    lambda secret: {"query": f"X-Amz-Signature={quote(secret, safe='')}"},
    lambda secret: {"path": "/v1internal:generateContent", "body": {"request": {"tools": [search(secret)]}}},
]
ECHOES = [
    lambda text: {"app": host(LookupError(f"refused {text!r}"))},
    lambda text: {"app": host(chunk("a"), ExceptionGroup("", [LookupError("x" * 4070 + text)]))},
    lambda text: {"app": host(json.dumps({"error": {"message": f"Bad key: {text}."}}).encode(), status=401)},
    lambda text: {
        "app": host(json.dumps({"detail": [{"input": {text: text}}]}).replace("/", "\\/").encode(), status=422)
    },
    lambda text: {"app": host(f"<p>{quote(text, safe='')}".encode(), status=502, content_type="text/html")},
    lambda text: {"app": host(json.dumps({"error": {"code": text, "type": text}}).encode())},
    lambda text: {"app": host(json.dumps({"object": "error", "message": text}).encode())},
    lambda text: {"app": host(json.dumps({"message": text, "response": text}).encode())},
    lambda text: {"app": host(headers=[(b"x-ratelimit-key", text.encode())])},
    lambda text: {"notes": {"run_id": text}},
    header("thread-id"),
    lambda text: {"app": host(json.dumps({"choices": [{"error": {"message": text}}]}).encode())},
    lambda text: {"app": host(chunk("a"), *cut_at_random(frame({"error": text}), random.Random(0), 9), DONE)},
    lambda text: {"app": host(json.dumps({"id": text, "model": text, "choices": []}).encode())},
    lambda text: {
        "app": host(gzip.compress(json.dumps({"error": text}).encode()), headers=[(b"content-encoding", b"gzip")])
    },
    lambda text: {"app": host(headers=[(b"x-request-id", text.encode())])},
    lambda text: {"notes": {"caller": {"key": [text]}, text: 1}},
    lambda text: {"notes": {"config": {"key": text}}},
    *(header(name) for name in ("user-agent", "x-request-origin", "x-correlation-id", "anthropic-beta")),
    header("user-agent", "x" * 235 + "{}"),
    lambda text: {"query": f"api-version={quote(text, safe='')}"},
    lambda text: {"prefix": f"/{text}"},
    lambda text: {"body": {"model": text}},
    lambda text: {"body": {"metadata": {"user_id": text}, "stop": [text]}},
]


def new_marker(rng):
    """A secret, and the start of it that no escaping changes."""
    marker = "".join(rng.choices(string.ascii_letters, k=14))
    return marker + "".join(rng.choices(string.ascii_letters + "/+-_.~", k=rng.randint(0, 30))), marker


async def exchange(recorder, rng, *parts):
    """Sends one request that is made of all these parts, and checks that the app gets it whole."""

    def merged(name):
        return {key: value for part in parts for key, value in part.get(name, {}).items()}

    def last(name, default):
        return next((part[name] for part in parts if name in part), default)

    async def app(scope, receive, send):
        assert await read_request(receive) == body
        annotate(**merged("notes"))
        await last("app", host())(scope, lambda: asyncio.sleep(0, {}), send)

    body = question("word " * rng.choices([1, 3000, 60_000], [30, 9, 1])[0], **merged("body"))
    query = "&".join(part["query"] for part in parts if "query" in part)
    pieces = list(cut_at_random(body, rng)) if len(body) < 999 and rng.random() < 0.5 else body
    wrapped = RecorderMiddleware(app, recorder=recorder)
    with contextlib.suppress(LookupError, ExceptionGroup):
        await call(
            wrapped, target=f"{last('prefix', '')}{last('path', CHAT)}?{query}", body=pieces, headers=merged("headers")
        )


async def plant_in_every_place(recorder, seed):
    rng, markers = random.Random(seed), []
    pairs = [(carrier, echo) for n, carrier in enumerate(CARRIERS) for echo in ECHOES[(n + seed) % 3 :: 3]]
    for carrier, echo in pairs:
        secret, marker = new_marker(rng)
        markers.append(marker)
        await exchange(recorder, rng, carrier(secret), echo(secret))
    return markers


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


@pytest.mark.parametrize("seed", range(3))
async def test_a_marker_in_any_place_is_in_no_route_of_the_default_recorder(seed):
    recorder, app = recorded()
    markers = await plant_in_every_place(recorder, seed)
    shown = await all_that_is_shown(app)
    assert [marker for marker in markers if marker in shown] == []
    assert len(await recorder.records()) == len(markers)


@pytest.mark.parametrize("seed", range(3))
async def test_a_marker_in_any_place_is_in_no_output(seed, tmp_path, spans, caplog):
    caplog.set_level(logging.DEBUG, "asgi_recorder")
    given, history = [], tmp_path / "history.jsonl"
    outputs = {"on_record": given.append, "save_to": history, "metrics": True, "otel": True, "otel_content": True}
    with Valkey(tmp_path) as valkey:
        recorder, app = recorded(redis_url=valkey.url, **outputs)
        async with subscribed(app, "?live=true&full=true") as feed:
            markers = await plant_in_every_place(recorder, seed)
            for _ in markers:
                await feed.until("new_request")
        await shut_down(app)
        texts = [
            await all_that_is_shown(app),
            (await get(app, "/metrics")).body.decode(),
            feed.raw.decode(),
            history.read_text(),
            repr(given),
            repr(valkey.client.xrange("asgi-recorder:v1:records")),
            "".join(span.to_json() for span in spans.get_finished_spans()),
        ]
    assert all("credential removed" in text for text in texts)
    assert [marker for marker in markers if any(marker in text for text in [*texts, caplog.text])] == []


async def test_the_store_holds_no_key_of_an_exchange_that_nobody_has_read():
    recorder, rng = Recorder(), random.Random(0)
    secret, marker = new_marker(rng)
    for carrier in CARRIERS[:12] * 3:
        await exchange(recorder, rng, carrier(secret))
    found, waiting = {}, [recorder]
    while waiting:
        if id(one := waiting.pop()) not in found and not isinstance(one, type | types.ModuleType | types.FunctionType):
            found[id(one)] = one
            waiting += gc.get_referents(one)
    held = "".join(repr(one) for one in found.values() if isinstance(one, str | bytes))
    assert "word word" in held and marker not in held


@pytest.mark.parametrize("carrier", CARRIERS)
async def test_a_conversations_text_stays_as_it_was(carrier):
    secret = new_marker(random.Random(1))[0]
    (recorder, app), said = recorded(), [{"role": "user", "content": f"Is {secret} valid?"}]
    await exchange(
        recorder, random.Random(1), carrier(secret), {"body": {"messages": said}, "app": host(chat_reply(secret))}
    )
    (record,) = await recorder.records()
    assert (json.loads(record.request)["messages"], record.response) == (said, chat_reply(secret).decode())
    curl = (await get(app, "/export?format=curl")).body.decode()
    assert ("# This is not the whole request" in curl) == ("body" in carrier(secret))


@pytest.mark.parametrize("key", ["ollama", "EMPTY", "lm-studio", "not-needed"])
async def test_a_dummy_key_is_not_scrubbed(key):
    recorder, app = recorded(host(json.dumps({"error": f"{key} is down"}).encode(), status=503))
    await call(app, body=question(model=key), headers={"authorization": f"Bearer {key}", "user-agent": key})
    (record,) = await recorder.records()
    assert (record.model, record.user_agent, json.loads(record.error)) == (key, key, {"error": f"{key} is down"})


async def test_what_only_looks_like_a_credential_is_kept():
    schema = {"properties": {"headers": {"type": "object"}, "authorization": {"type": "string"}}}
    said = [{"role": "assistant", "content": [{"type": "tool_use", "input": {"api_key": "x" * 20}}]}]
    body = json.dumps(
        {"tools": [{"name": "http", "input_schema": schema}], "messages": said, "model": "m" * 20}, indent=1
    )
    recorder, app = recorded()
    ids = dict.fromkeys(("idempotency-key", "x-request-id"), "i" * 20)
    await call(app, target=f"{CHAT}?model={'m' * 20}", body=body.encode(), headers=ids)
    (record,) = await recorder.records()
    assert (record.request, record.model, record.correlation_id) == (body, "m" * 20, "i" * 20)


async def test_a_field_of_any_length_goes_from_the_request_and_from_the_replys_copy_of_it():
    tools = mcp(authorization="short", headers={"X-Key": "tiny", "Accept": "*/*"}, server_url="https://u:p@sky/mcp")
    kept = mcp(
        authorization=REMOVED, headers={"X-Key": REMOVED, "Accept": "*/*"}, server_url=f"https://{REMOVED}@sky/mcp"
    )
    reply = {"object": "response", "status": "completed", "tools": tools, "output": []}
    for app in (host(json.dumps(reply).encode()), host(frame({"type": "response.completed", "response": reply}), b"")):
        recorder, wrapped = recorded(app)
        await call(
            wrapped, target=RESPONSES, body=b'{"seed":12345678901234567890123,"tools":%s}' % json.dumps(tools).encode()
        )
        (record,) = await recorder.records()
        assert json.loads(record.request) == {"seed": 12345678901234567890123, "tools": kept}
        assert json.loads(record.response)["tools"] == kept
        assert (
            "# This is not the whole request, as the credentials"
            in (await get(wrapped, "/export?format=curl")).body.decode()
        )


@pytest.mark.parametrize("limit", [300, 5000, 2**21])
async def test_a_body_that_is_cut_malformed_or_shortened_gives_no_field_away(limit):
    secret, marker = new_marker(rng := random.Random(limit))
    tools = {"tools": mcp(headers={"a": secret}, authorization=secret)}
    recorder, app = recorded(max_body_bytes=limit)
    whole = json.dumps(tools).encode()
    bodies = [whole[:end] for end in range(len(whole))] + [
        whole + b",",
        whole.decode().encode("utf-16"),
        b"[%s]" % whole,
    ]
    for text in ({"input": "word " * 200_000}, {"input": ["word"] * 200_000}):
        bodies += [json.dumps(tools | text).encode(), json.dumps(text | tools).encode()]
    for body in bodies:
        await call(app, target=RESPONSES, body=list(cut_at_random(body, rng, 2**20)) or b"")
    assert marker[:8] not in repr(await recorder.records())


SHADOWING = [
    '{"api_key":"$","api_key":null}',
    '{"api_key":"$", "api_key":"", "model": "m"}',
    '{"api_key":null,"api_key":"$","api_k\\u0065y":false}',
    '{"api_key":"$","api_key":null,"a":"\\u0022\\u0022\\u0022\\u0022\\u0022\\u0022"}',
    '{"user_config":{"a":[{"password":"$"}]},"user_config":1}',
    '{"user_config":{"a":[{"password":"$","password":0}]},"api_key":"other"}',
    '{"tools":[{"headers":{"X-Own":"$"}}],"tools":[]}',
    '{"headers":{"X-Own-Key":"$","X-Own-Key":""}}',
    '{"env":[{"name":"API_KEY","value":"$","value":""}]}',
    '{"data_sources":[{"parameters":{"authentication":{"key":"$","key":null}}}]}',
    '{"api_base":"https://u:$@sky","api_base":"https://sky"}',
    json.dumps({"extra": '{"api_key":"$","api_key":null}'}),
]


@pytest.mark.parametrize("template", SHADOWING)
async def test_a_field_that_a_later_one_of_its_name_shadows_is_removed_too(template):
    secret = new_marker(random.Random(0))[1]
    body = b'{"seed":12345678901234567890123,' + template.replace("$", secret)[1:].encode()
    for app in (host(json.dumps({"error": f"Bad key {secret}"}).encode(), status=401), host(body)):
        recorder, wrapped = recorded(app)
        await call(wrapped, body=body)
        (record,) = await recorder.records()
        assert secret not in repr(record)
        assert json.loads(record.request).keys() == json.loads(body).keys()
        assert json.loads(record.request)["seed"] == 12345678901234567890123


@pytest.mark.parametrize("status", [200, 401])
async def test_a_headers_key_is_scrubbed_from_a_shadowed_member(status):
    secret = new_marker(random.Random(0))[1]
    body = b'{"user":"%b","user":"ann"}' % secret.encode()
    for request, reply in ((body, b"{}"), (question(), body)):
        recorder, app = recorded(host(reply, status=status))
        await call(app, body=request, headers={"authorization": f"Bearer {secret}"})
        assert secret not in repr(await recorder.records())


async def test_a_body_with_a_name_twice_and_no_credential_keeps_its_bytes():
    said = '[{"role": "user", "content": [{"input": {"api_key": "the user\'s own text"}}]}]'
    body = f'{{"model": "gpt-4o-mini-2024-07-18", "messages": {said}, "model": "m", "messages": {said}}}'
    recorder, app = recorded()
    await call(app, body=body.encode(), headers={"authorization": "Bearer " + "k" * 20})
    assert (await recorder.records())[0].request == body


async def test_secrets_that_are_parts_of_the_note_make_nothing_grow():
    parts = [REMOVED[start : start + 12] for start in range(9)]
    url = " ".join(f"https://{letter}@sky" for letter in "credntialmov") + "?key=k&a=b"
    recorder, app = recorded()
    await call(app, body=question(tools=mcp(server_url=url), user=REMOVED, api_key=parts))
    request = json.loads((await recorder.records())[0].request)
    assert request["tools"][0]["server_url"] == " ".join([f"https://{REMOVED}@sky"] * 12) + f"?key={REMOVED}&a=b"
    assert request["user"].count("removed") == 1 and len(request["user"]) < 2 * len(REMOVED)


async def test_an_exception_keeps_no_user_of_a_url_and_none_of_the_query():
    def refuse(request):
        raise httpx2.ConnectError(f"no way to {request.url}")

    recorder = Recorder()
    async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, httpx2.MockTransport(refuse))) as http:
        with pytest.raises(httpx2.ConnectError):
            await http.post(f"http://u:pw@mock{CHAT}?api-version=2026-01-01-preview&k=0123456789abcdef")
    message = json.loads((await recorder.records())[0].error)["error"]["message"]
    assert message == f"no way to http://{REMOVED}@mock{CHAT}?api-version=2026-01-01-preview&k={REMOVED}"


async def test_an_error_loses_a_well_known_key_that_the_request_never_carried():
    message = "Bad key: response_format, Bearer authentication and\n{}."
    error = json.dumps({"error": message.format("sk-made-up-" + "a1" * 12)}).encode()
    recorder, app = recorded(host(error, status=502))
    await call(app)
    assert json.loads((await recorder.records())[0].error) == {"error": message.format(REMOVED)}


async def test_a_wrapped_conversation_stays_as_it_was_and_the_settings_beside_it_do_not():
    recorder, rng = Recorder(), random.Random(0)
    secret = new_marker(rng)[0]
    wrapped = {"contents": [{"parts": [{"text": secret}]}], "labels": {"key": secret}}
    sent = {"path": "/v1internal:generateContent", "body": {"request": wrapped}}
    await exchange(recorder, rng, header("x-goog-api-key")(secret), sent)
    (record,) = await recorder.records()
    assert json.loads(record.request)["request"] == wrapped | {"labels": {"key": REMOVED}}
