"""Runs that were recorded from real clients, all played into one store."""

import base64
import json

import pytest

from tests.support.asgi import call, get, listed, recorded
from tests.support.parts import shared
from tests.support.runs import interleaved, provider


def recorded_runs():
    for path in sorted(shared("conversations").glob("*.json")):
        exchanges = json.loads(path.read_text("utf-8"))["exchanges"]
        yield [(path.stem, number, exchange) for number, exchange in enumerate(exchanges)]


async def play(app, exchange):
    body = exchange["response"].encode() if "response" in exchange else base64.b64decode(exchange["response_base64"])
    target, reply = f"{exchange['path']}?{exchange['query']}", (exchange["status"], exchange["content_type"], body)
    await call(app, "POST", target, exchange["request"].encode(), reply=reply)


@pytest.mark.parametrize("seed", range(2))
async def test_every_link_is_found_and_none_is_false(seed):
    _, app = recorded(provider, include=["*"])
    played = list(interleaved(recorded_runs(), seed))
    for count, (_, _, exchange) in enumerate(played):
        await play(app, exchange)
        if seed and count % (10 * seed) == 0:  # so that the index grows in steps
            await get(app, "/conversations")
    records = sorted(await listed(app, "?summary=true"), key=lambda record: record["started_at"])
    places = {record["id"]: (name, number) for record, (name, number, _) in zip(records, played, strict=True)}

    found = {}
    for conversation in (await get(app, "/conversations")).json():
        for exchange in (await get(app, f"/conversations/{conversation['id']}?turns=true")).json()["exchanges"]:
            found[places[exchange["id"]]] = places.get(exchange["previous_id"]), exchange["cache"]["cached_tokens"]
    expected = {
        (name, number): (None if exchange["parent"] is None else (name, exchange["parent"]), exchange["cached_tokens"])
        for name, number, exchange in played
    }
    assert found == expected
    assert sum(parent is not None for parent, _ in expected.values()) >= 102
