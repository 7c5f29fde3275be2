"""A confined caller's totals of a call that was both sent and served."""

import asyncio

import httpx2

from asgi_recorder import annotate, annotated
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support.asgi import CHAT, get, question
from tests.support.servers import serve
from tests.tenants.support import PRICES, by_tenant, service


async def test_a_call_counts_once_whether_or_not_its_other_record_is_hidden(on_each_store):
    async def server(scope, receive, send):
        annotate(team=dict(scope["headers"])[b"x-team"].decode())
        await service(scope, receive, send)

    app = on_each_store(server, authorize=by_tenant, prices=PRICES)
    (recorder,) = on_each_store.recorders
    with serve(app, lifespan="off") as url, annotated(team="acme"):
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder)) as client:
            for team in ("acme", "platform"):
                async with client.stream("POST", url + CHAT, content=question(team), headers={"x-team": team}) as reply:
                    # The served record must be the first, which has the cost.
                    while not await recorder.records(direction="inbound", state="completed", annotation={"team": team}):
                        await asyncio.sleep(0.01)
                    await reply.aread()
    assert [one.cost for one in await recorder.records(direction="outbound")] == [0, 0]

    async def stats(query="", tenant="acme"):
        return (await get(app, f"/stats?{query}", headers={"x-tenant": tenant})).json()

    own, whole = await stats("by=direction"), await stats(tenant="*")
    assert (own["total"]["count"], own["total"]["cost"], own["models"][0]["cost"]) == (3, 0.006, 0.006)
    for name in ("cost", "input_tokens", "output_tokens", "unpriced", "uncounted"):
        assert own["total"][name] == whole["total"][name], name
    assert [group["cost"] for group in own["groups"]] == [0.003, 0.003]
    assert (await stats("direction=inbound"))["total"]["cost"] == 0.003
    assert (await stats("direction=outbound"))["total"]["cost"] == 0.003
