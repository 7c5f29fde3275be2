"""`replay` and playback, from a service and from files; and the commands that keep media."""

import asyncio
import json

import httpx2
import openai
import pytest

from asgi_recorder import PlaybackMiss, playback
from asgi_recorder.client import Client
from tests.cli.support import COMMAND
from tests.media.support import GEMINI, asking, b64, gemini_asking, image_url, pcm, png, sent, spoken, wav
from tests.support.asgi import CHAT, chat_reply, host, read_request, recorded, shut_down
from tests.support.servers import free_port, serve, spawn

BODIES = {CHAT: asking(image_url(png(1)), image_url(png(2))), GEMINI: gemini_asking(("image/png", png(3)))}


def record(reply, bodies, **options):
    async def send():
        ids = [await sent(app, body, path) for path, body in bodies.items()]
        await shut_down(app)
        return ids

    _, app = recorded(reply, **options)
    return app, asyncio.run(send())


@pytest.fixture
def upstream():
    async def app(scope, receive, send):
        app.bodies[scope["path"]] = await read_request(receive)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": chat_reply()})

    app.bodies = {}
    with serve(app, lifespan="off") as app.url:
        yield app


def test_replay_sends_the_request_as_it_was_sent(cli, upstream, tmp_path):
    app, ids = record(host(), BODIES, keep_media=True, database=tmp_path / "a.db")
    assert cli("replay", tmp_path / "a.db", "--to", upstream.url).code == 0 and upstream.bodies == BODIES
    upstream.bodies.clear()
    with serve(app, lifespan="off") as url:
        assert cli("replay", ids[0], "--url", url, "--to", upstream.url).code == 0
    assert upstream.bodies == {CHAT: BODIES[CHAT]}


def test_replay_says_how_to_keep_what_it_lacks(cli, upstream, tmp_path):
    record(host(), BODIES, database=tmp_path / "a.db")
    result = cli("replay", tmp_path / "a.db", "--to", upstream.url)
    assert result.code == 1 and "keep_media" in result.lines[0]["note"] and not upstream.bodies


def ask_aloud(stream):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{free_port()}/v1", api_key="made-up", max_retries=0)
    with client:
        answer = client.chat.completions.create(**json.loads(asking(image_url(png()))), stream=stream)
        if not stream:
            return answer.choices[0].message.audio.data
        return "".join(one.to_dict()["choices"][0]["delta"].get("audio", {}).get("data", "") for one in answer)


@pytest.mark.parametrize("stream", [False, True])
def test_playback_gives_a_reply_its_media(cli, tmp_path, stream):
    whole = json.loads(chat_reply(None))
    whole["choices"][0]["message"]["audio"] = {"id": "a", "data": b64(wav()), "transcript": "Hi.", "expires_at": 1}
    reply = host(*spoken(pcm())) if stream else host(json.dumps(whole).encode())
    kept, plain, exported = tmp_path / "kept.db", tmp_path / "plain.db", tmp_path / "calls.json"
    for file in (kept, plain):
        record(reply, {CHAT: asking(image_url(png()), stream=stream)}, keep_media=file is kept, database=file)
    assert cli("export", "--file", kept, "--format", "playback", "-o", exported).code == 0
    for file in (kept, exported):
        with playback(file):
            assert ask_aloud(stream) == b64(pcm() if stream else wav())
    with pytest.raises(PlaybackMiss, match="keep_media"), playback(plain):
        ask_aloud(stream)


@pytest.mark.parametrize("count", [1, 2])
def test_view_and_export_read_the_media_of_databases(cli, tmp_path, count):
    files = [tmp_path / f"{number}.db" for number in range(count)]
    ids = [record(host(), BODIES, keep_media=True, database=file)[1][0] for file in files]
    page = cli("export", *(word for file in files for word in ("--file", file)), "--format", "html").out
    assert [page.count(b64(png(seed))) for seed in (1, 2, 3)] == [1, 1, 1]
    with spawn(*COMMAND, "view", *files, "--port", "{port}", "--token", "t") as view, Client(view.url, "t") as client:
        assert [client.media(id, 1) for id in ids] == [png(2)] * count


def test_proxy_keeps_media_when_it_is_told_to(upstream):
    with spawn(*COMMAND, "proxy", upstream.url, "--port", "{port}", "--token", "t", "--keep-media") as proxy:
        httpx2.post(proxy.url + CHAT, content=BODIES[CHAT], trust_env=False)
        with Client(proxy.url, "t") as client:
            assert client.media(client.records()[0].id, 1) == png(2)
