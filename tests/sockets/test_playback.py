"""No model's socket reaches the network in `play`, in a block or under `run`."""

import httpx2
import pytest
from websockets.asyncio.client import connect

from asgi_recorder import PlaybackMiss, playback
from tests.sockets.talks import (
    CALLS,
    TALKS,
    ask,
    detected_by_live,
    detected_by_realtime,
    live,
    live_talk,
    realtime,
    realtime_talk,
    say,
    unread,
)
from tests.support.asgi import get, recorded


@pytest.mark.parametrize("name", TALKS)
async def test_a_talk_is_played_as_it_was_recorded_and_another_is_a_miss(provider, tmp_path, name):
    file, talk = tmp_path / "calls.json", TALKS[name]
    with playback(file, "record") as sent:
        expected = await talk(provider.url)
    with playback(file) as played:
        assert await talk(provider.url) == expected
    assert len(played) == CALLS[name]
    assert sorted((one.state, one.upstream, str(one.tokens)) for one in played) == sorted(
        (one.state, one.upstream, str(one.tokens)) for one in sent
    )
    with pytest.raises(PlaybackMiss, match=r"(?s)- Hi.*\+ Bye"), playback(file):
        await talk(provider.url, "Bye")
    assert provider.sockets == 1

    with playback(file, "update"):
        await talk(provider.url)
    with playback(file):
        assert await talk(provider.url) == expected
    assert provider.sockets == 2


@pytest.mark.parametrize(
    ("talk", "modality"), [(realtime_talk, "text"), (realtime_talk, "audio"), (live_talk, "TEXT"), (live_talk, "AUDIO")]
)
async def test_records_are_played_too(provider, tmp_path, talk, modality):
    recorder, app = recorded(keep_media=modality.lower() == "audio")
    with recorder.capture():
        expected = await talk(provider.url, modality=modality)
    (file := tmp_path / "calls.json").write_bytes((await get(app, "/export?format=playback")).body)
    with playback(file):
        assert await talk(provider.url, modality=modality) == expected
    assert provider.sockets == 1


async def with_httpx2(url):
    async with httpx2.AsyncClient() as client, client.websocket(f"wss{url[5:]}/v1/realtime?model=m"):
        pass


@pytest.mark.parametrize(
    ("talk", "words"),
    [
        (detected_by_realtime, "when a turn ends"),
        (detected_by_live, "when a turn ends"),
        (unread, "not recorded"),
        (with_httpx2, "cannot be played"),
    ],
)
async def test_what_cannot_be_played_is_a_miss(provider, tmp_path, talk, words):
    with pytest.raises(PlaybackMiss, match=words), playback(tmp_path / "calls.json"):
        await talk(provider.url)
    assert provider.sockets == 0


async def test_a_socket_that_is_older_than_the_block_sends_nothing_and_other_sockets_pass(provider, tmp_path):
    async with realtime(provider.url) as socket, live(provider.url) as session:
        for send in (lambda: say(socket, "Hi"), lambda: ask(session, "Hi")):
            with pytest.raises(PlaybackMiss, match="opened before the block"), playback(tmp_path / "calls.json"):
                await send()
    with playback(tmp_path / "calls.json"):
        async with connect(f"wss{provider.url[5:]}/chat") as other:
            await other.send('"echo"')
            assert await other.recv() == '"echo"'
    assert not [message for message in provider.received if "Hi" in message]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_the_legacy_client_cannot_reach_a_model(provider, tmp_path):
    with pytest.raises(PlaybackMiss, match="cannot be played"), playback(tmp_path / "calls.json"):
        from websockets.legacy.client import connect as connect_legacy

        async with connect_legacy(f"wss{provider.url[5:]}/chat"):
            await connect_legacy(f"wss{provider.url[5:]}/v1/realtime?model=gpt-realtime")
    assert provider.sockets == 1
