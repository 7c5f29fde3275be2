"""Conversations whose exchanges went to several workers."""

from tests.support.asgi import FEED, call, get, listed, subscribe
from tests.support.runs import agent_run, play, provider


async def test_every_worker_sees_one_conversation_and_what_another_deletes(worker, valkey):
    workers = [worker(provider), worker(provider)]
    exchanges = list(agent_run(turns=6, size=0.05))
    for turn, exchange in enumerate(exchanges[:5]):
        await play(workers[turn % 2], [exchange])
        assert [one["count"] for one in (await get(workers[turn % 2], "/conversations")).json()] == [turn + 1]
    ids = [record["id"] for record in await listed(workers[1])]

    async with subscribe(workers[0], f"?conversation={ids[0]}") as feed:
        await play(workers[1], [*agent_run(1, turns=1, size=0.05), exchanges[5]])
        assert (await feed.next("new_request")).record["request"] == exchanges[5].request.decode()
    assert (await call(workers[1], "DELETE", f"{FEED}?conversation={ids[2]}")).headers["x-recorder-count"] == "6"
    assert [one["count"] for one in (await get(workers[0], "/conversations")).json()] == [1]
    assert (await get(workers[0], f"/conversations/{ids[0]}")).status == 404
