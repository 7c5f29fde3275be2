"""Media in every API, its types, and who may read it."""

import io
import json
import wave

import pytest

from asgi_recorder import RecorderMiddleware
from asgi_recorder.client import AsyncClient, Client, ClientError
from tests.media.support import (
    GEMINI,
    HTML,
    MESSAGES,
    PDF,
    SVG,
    asking,
    b64,
    computer_use,
    contents,
    gemini_asking,
    image_url,
    pcm,
    png,
    sent,
    spoken,
    wav,
)
from tests.support.asgi import CHAT, call, frame, get, host, recorded
from tests.support.servers import serve

URI = image_url(png())["image_url"]["url"]
INLINE = {"inlineData": {"mimeType": "image/png", "data": b64(png())}}
GENERATED = {"type": "image_generation_call", "id": "ig", "status": "completed", "result": b64(png())}
RESPONSE = {"object": "response", "status": "completed", "output": [GENERATED]}
CANDIDATES = {"candidates": [{"content": {"role": "model", "parts": [INLINE]}, "finishReason": "STOP"}]}
SCREEN = {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "image_url": URI}}
BEDROCK = {"image": {"format": "png", "source": {"bytes": b64(png())}}}
PREVIEW = {"type": "image_generation.partial_image", "partial_image_index": 0, "b64_json": b64(png(1))}
DRAWN = {"type": "image_generation.completed", "b64_json": b64(png())}
IN_A_RESULT = {"functionResponse": {"name": "look", "response": {"screen": URI}}}


def inlines(value):
    if isinstance(value, dict):
        return [value["inline"]] if "inline" in value else inlines(list(value.values()))
    return [one for item in value for one in inlines(item)] if isinstance(value, list) else []


@pytest.mark.parametrize(
    ("path", "asked", "reply"),
    [
        (CHAT, json.loads(asking(image_url(png()))), []),
        (CHAT, {"messages": [{"role": "tool", "content": json.dumps({"screenshot": b64(png())})}]}, []),
        (CHAT, {"messages": [{"role": "user", "content": f"Look: ![it]({URI}) and say."}]}, []),
        (MESSAGES, list(computer_use([png()]))[1][0], []),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": URI}]}]}, []),
        ("/v1/responses", {"input": [SCREEN]}, []),
        ("/v1/responses", {"input": "Draw."}, [json.dumps(RESPONSE).encode()]),
        ("/v1/responses", {"input": "Draw."}, [b"", frame({"type": "response.completed", "response": RESPONSE})]),
        (GEMINI, {"contents": [{"parts": [INLINE]}]}, []),
        (GEMINI, {"contents": [{"parts": [IN_A_RESULT]}]}, []),
        (GEMINI.replace(":g", ":streamG"), {"contents": "Draw."}, [b"", frame(CANDIDATES)]),
        (GEMINI.replace(":g", ":streamG"), {"contents": "Draw."}, [json.dumps([CANDIDATES]).encode()]),
        ("/model/m/converse", {"messages": [{"role": "user", "content": [BEDROCK]}]}, []),
        ("/api/chat", {"messages": [{"role": "user", "content": "?", "images": [b64(png())]}]}, []),
        ("/v1/images/generations", {"prompt": "Draw."}, [json.dumps({"data": [{"b64_json": b64(png())}]}).encode()]),
        ("/v1/images/generations", {"prompt": "Draw."}, [frame(PREVIEW), frame(DRAWN)]),
        ("/v1beta/interactions", {"input": [{"type": "image", "mime_type": "image/png", "data": b64(png())}]}, []),
        ("/v2/chat", json.loads(asking(image_url(png()))), []),
        ("/api/generate", {"prompt": "?", "images": [b64(png())]}, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_image_is_kept_and_has_its_place_in_the_turns(path, asked, reply):
    _, app = recorded(host(*reply), keep_media=True, include="*")
    id = await sent(app, json.dumps({"model": "m"} | asked).encode(), path)
    assert await contents(app, id) == [png()]
    for route in (f"/{id}/turns", f"/conversations/{id}?turns=true", f"/runs/{id}?turns=true"):
        (inline,) = inlines((await get(app, route)).json())
        assert 0 <= inline.pop("bytes") - len(png()) <= 2
        assert inline == {"id": id, "n": 0, "kind": "image", "type": "image/png"}


async def test_an_image_in_the_result_of_an_mcp_tool():
    content = [{"type": "image", "data": b64(png()), "mimeType": "image/png"}]
    _, app = recorded(
        host(json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": content}}).encode()), keep_media=True
    )
    asked = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look", "arguments": {}}}
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-06-18"}
    id = await sent(app, json.dumps(asked).encode(), "/mcp", headers=headers | {"content-type": "application/json"})
    assert await contents(app, id) == [png()] and len(inlines((await get(app, f"/{id}/turns")).json())) == 1


@pytest.mark.parametrize("content_type", ["audio/pcm", "application/octet-stream", "text/event-stream"])
async def test_speech_has_the_format_that_was_asked_for(content_type):
    deltas = [frame({"type": "speech.audio.delta", "audio": b64(half)}) for half in (pcm()[:7001], pcm()[7001:])]
    steps = [*deltas, frame({"type": "speech.audio.done"})] if content_type.startswith("text") else [pcm()]
    _, app = recorded(host(*steps, content_type=content_type), keep_media=True)
    id = await sent(app, b'{"model":"tts","input":"Hi","response_format":"pcm"}', "/v1/audio/speech")
    (inline,) = inlines((await get(app, f"/{id}/turns")).json())
    assert await contents(app, id) == [pcm()] and inline["type"] == "audio/pcm;rate=24000"


async def test_a_conversations_new_turns_have_the_numbers_of_their_own_screenshots():
    recorder, app = recorded(keep_media=True)
    for request, reply in computer_use([png(0), png(1), png(2)]):
        one = RecorderMiddleware(host(json.dumps(reply).encode()), recorder=recorder)
        id = await sent(one, json.dumps(request).encode(), MESSAGES)
    found = inlines((await get(app, f"/conversations/{id}?turns=true")).json())
    assert [(await get(app, f"/{one['id']}/media/{one['n']}")).body for one in found] == [png(0), png(1), png(2)]


@pytest.mark.parametrize(
    ("stated", "content", "served", "disposition"),
    [
        ("image/png", png(), "image/png", "inline"),
        ("image/jpeg", png(), "image/png", "inline"),
        ("text/html", png(), "image/png", "inline"),
        ("image/png", HTML, "image/png", "inline"),
        ("audio/x-wav", wav(), "audio/wav", "inline"),
        ("audio/mp3", bytes(200), "audio/mpeg", "inline"),
        ("audio/L16;codec=pcm;rate=16000", pcm(), "audio/pcm;rate=16000", "inline"),
        ("audio/pcmu", b"\xff\xfb\x90" * 99, "audio/pcmu;rate=8000", "inline"),
        ("application/pdf", PDF, "application/pdf", "attachment"),
        ("text/plain", HTML, "text/plain", "attachment"),
        *(
            (stated, SVG, "application/octet-stream", "attachment")
            for stated in ("image/svg+xml", "IMAGE/SVG+XML", "text/html", "text/xml", "image/png\r\nx: y", "x", "")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_only_a_safe_type_is_served(stated, content, served, disposition):
    _, app = recorded(keep_media=True)
    reply = await get(app, f"/{await sent(app, asking(image_url(content, stated)))}/media/0")
    assert (reply.body, reply.headers["content-type"]) == (content, served)
    assert reply.headers["content-disposition"].startswith(disposition)
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-security-policy"].startswith("sandbox; default-src 'none'")


async def test_raw_audio_can_be_had_as_a_wav_file():
    _, app = recorded(host(*spoken(pcm())), keep_media=True)
    asked = await sent(app, gemini_asking(("audio/pcm;rate=16000", pcm()), ("image/png", png())), GEMINI)
    said = await sent(app, asking(audio={"voice": "alloy", "format": "pcm16"}))
    for id, rate in ((asked, 16000), (said, 24000)):
        with wave.open(io.BytesIO((await get(app, f"/{id}/media/0?format=wav")).body)) as file:
            assert (file.getframerate(), file.readframes(10**6)) == (rate, pcm())
    assert [(await get(app, f"/{asked}/media/{rest}")).status for rest in ("1?format=wav", "0?format=mp3")] == [400] * 2
    (part,) = (await get(app, f"/{said}/turns")).json()[-1]["parts"]
    assert (part["description"], part["inline"]["type"]) == ("Hello.", "audio/pcm;rate=24000")


async def test_it_takes_the_token_and_the_filters():
    _, app = recorded(keep_media=True, allow_local=False, token="t")
    headers = {"authorization": "Bearer t"}
    await call(app, body=asking(image_url(png())))
    id = (await get(app, headers=headers)).json()[0]["records"][0]["id"]
    for route in (f"/{id}/media?", f"/{id}/media/0?", f"/{id}?media=true&"):
        assert (await get(app, route)).status == 401
        statuses = [(await get(app, f"{route}model={model}", headers=headers)).status for model in "mx"]
        assert statuses == [200, 404]
    for rest in ("1", "-1", "x", "{n}", "0/0", "9" * 5000, "\u0660"):
        assert (await get(app, f"/{id}/media/{rest}", headers=headers)).status == 404


async def test_both_clients_read_it():
    _, app = recorded(keep_media=True)
    id = await sent(app, body := gemini_asking(("image/png", png()), ("audio/pcm", pcm(0.1001))), GEMINI)
    with serve(app, lifespan="off") as url, Client(url) as client:
        assert client.media(id, 0) == png() and client.media(id, 1, wav=True).startswith(b"RIFF")
        assert [entry["bytes"] for entry in client.list_media(id)] == [len(png()), len(pcm(0.1001))]
        assert client.record(id, media=True).request.encode() == body
        with pytest.raises(ClientError, match="It has 2") as refused:
            client.media(id, 2)
        assert refused.value.status_code == 404
        async with AsyncClient(url) as other:
            assert (await other.media(id, 0), await other.list_media(id)) == (png(), client.list_media(id))
