"""A handshake that is refused is a failed call, as the same refusal is over HTTP."""

import asyncio
import contextlib
import json
import sqlite3
import subprocess
import sys

import aiohttp
import pytest
from starlette.responses import JSONResponse
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.sockets.models import KEY
from tests.sockets.talks import TALKS
from tests.sockets.test_carriers import REALTIME, finished
from tests.support.asgi import get, recorded
from tests.support.parts import ROOT
from tests.support.servers import serve

WRONG_KEY = {"error": {"code": "invalid_api_key", "message": f"Incorrect API key provided: {KEY}"}}


def refusing(status):
    return JSONResponse(WRONG_KEY, status)


@pytest.mark.parametrize("name", TALKS)
async def test_both_sides_record_it_without_the_key(served, name):
    (server, app), (client, _) = recorded(refusing(401)), recorded()
    with client.capture() as sent, pytest.raises(Exception, match="401"):
        await TALKS[name](served(app))
    api, model = {"live": ("gemini", "unknown"), "responses": ("responses", "unknown")}.get(
        name, ("responses", "gpt-realtime")
    )
    for (record,) in (await finished(server, 1), sent):
        assert (record.api, record.model, record.transport) == (api, model, "websocket")
        assert (record.state, record.status_code) == ("failed", 401) and KEY not in json.dumps(record.to_dict())
        assert "invalid_api_key" in record.error or (name, record.direction) == ("aiohttp", "outbound")
    assert (await get(app, "/stats")).json()["total"]["unpriced"] == 0


@pytest.mark.parametrize(("ending", "status", "words"), [("close", 403, "Who?"), ("raise", 500, "No database")])
async def test_an_app_that_never_accepts(served, ending, status, words):
    async def inner(scope, receive, send):
        if ending == "raise":
            raise RuntimeError(words)
        await send({"type": "websocket.close", "reason": words})

    recorder, app = recorded(inner)
    with pytest.raises(InvalidStatus, match=str(status)):
        await connect(f"wss{served(app, log_level='critical')[5:]}{REALTIME}")
    (record,) = await finished(recorder, 1)
    assert (record.state, record.status_code) == ("failed", status) and words in record.error


@pytest.mark.parametrize(("path", "status"), [("/v1/responses", 426), ("/chat", 401)])
async def test_a_fallback_to_http_and_another_socket_make_no_record(served, path, status):
    recorder, app = recorded(refusing(status))
    with recorder.capture(), pytest.raises(InvalidStatus):
        await connect(f"wss{served(app)[5:]}{path}")
    assert not await recorder.records()


async def refused_twice(*urls):
    for url in urls:
        with pytest.raises(InvalidStatus):
            await connect(f"ws{url[4:]}{REALTIME}")
        async with aiohttp.ClientSession(trust_env=True) as client:
            with pytest.raises(aiohttp.WSServerHandshakeError):
                await client.ws_connect(url + REALTIME)


def test_run_records_each_once(served, tmp_path):
    with serve(refusing(401), ws="websockets-sansio", lifespan="off") as plain:
        program = sys.executable, "-m", __name__, plain, served(refusing(401))
        command = sys.executable, "-m", "asgi_recorder", "run", "--database", tmp_path / "calls.db", "--", *program
        subprocess.run(command, check=True, capture_output=True, cwd=ROOT)
    with contextlib.closing(sqlite3.connect(tmp_path / "calls.db")) as db:
        assert db.execute("SELECT model, status_code FROM exchanges").fetchall() == [("gpt-realtime", 401)] * 4


if __name__ == "__main__":
    asyncio.run(refused_twice(*sys.argv[1:]))
