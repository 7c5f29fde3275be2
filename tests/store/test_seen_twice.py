"""A call that is seen twice counts once where a record is dropped, and where two processes share a store."""

import asyncio
import json

import httpx2
import pytest

from tests.records.test_seen_twice import ONE_DOLLAR, PRICES, gateway, metered, spent
from tests.serving.support import proxy_to
from tests.support.asgi import CHAT, call, host, question, recorded
from tests.support.servers import serve, wait_until


@pytest.mark.parametrize("dropped", ["inbound", "outbound"])
async def test_the_record_that_redact_keeps_has_the_cost(dropped):
    _, app = gateway(metrics=True, redact=lambda record: None if record.direction == dropped else record)
    await call(app, body=question(model="m"))
    assert (await spent(app), await metered(app)) == ((1, 1000, 100, 0), 1)


async def test_each_call_of_which_a_record_is_sampled_counts_once():
    recorder, app = gateway(metrics=True, sample_rate=0.5)
    for _ in range(40):
        await call(app, body=question(model="m"))
    calls = {record.cause["id"] if record.cause else record.id for record in await recorder.records()}
    assert ((await spent(app))[0], await metered(app)) == (len(calls), 40)


@pytest.mark.parametrize("store", ["database", "redis_url"])
def test_a_call_through_the_proxy_to_a_recorded_app_counts_once_in_their_store(store, tmp_path, request):
    place = str(tmp_path / "records.db") if store == "database" else request.getfixturevalue("valkey").url
    recorder, app = recorded(host(json.dumps(ONE_DOLLAR).encode()), prices=PRICES, **{store: place})
    if store == "redis_url":
        request.getfixturevalue("closing")(recorder)
    env = {
        "ASGI_RECORDER_COST": "0",
        "ASGI_RECORDER_PRICES": json.dumps(PRICES),
        f"ASGI_RECORDER_{store.upper()}": place,
    }
    with serve(app) as url, proxy_to(url, env=env) as proxy:
        for target in (proxy.url, proxy.url, url, proxy.url, url):
            httpx2.post(target + CHAT, content=question(model="m"), trust_env=False).raise_for_status()
        wait_until(lambda: len(asyncio.run(recorder.records())) == 8)
        assert sorted(record.cost for record in asyncio.run(recorder.records())) == [0] * 3 + [1] * 5
