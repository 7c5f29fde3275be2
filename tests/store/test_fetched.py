"""A reply that one call begins and others fetch is counted once, whichever workers see them."""

import asyncio
import json

import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from tests.cli.conftest import cli  # noqa: F401
from tests.store.support import written
from tests.support.asgi import call, frame, get, host, listed

PRICES = {"*": {"input": 1e5, "output": 0}}
TEXT = [{"type": "text", "text": "a"}]
FINISHED = {
    "/v1beta/interactions": {
        "object": "interaction",
        "steps": [{"type": "model_output", "content": TEXT}],
        "usage": {"total_input_tokens": 10, "total_output_tokens": 2},
    },
    "/v1/responses": {
        "object": "response",
        "background": True,
        "output": [],
        "usage": {"input_tokens": 10, "output_tokens": 2},
    },
}
ASKED = json.dumps({"model": "m", "input": "hi"}).encode()


class Worker:
    def __init__(self, recorder, path):
        self.recorder, self.path, self.app = recorder, path, RecorderMiddleware(host(), recorder=recorder)

    async def ask(self, method, id, status="completed", run="one"):
        reply = FINISHED[self.path] | {"id": id, "model": "m", "status": status}
        reply |= {} if status == "completed" else {"usage": None}
        target, body = (self.path, ASKED) if method == "POST" else (f"{self.path}/{id}", b"")
        await self.serve(host(json.dumps(reply).encode()), method, target, body, run)

    async def serve(self, app, method, target, body, run="one"):
        await call(RecorderMiddleware(app, recorder=self.recorder), method, target, body, {"x-session-id": run})
        await written(self.app)

    async def figures(self, query=""):
        return figures((await get(self.app, f"/stats{query}")).json()["total"])


def figures(total):
    return total["cost"], total["unpriced"], total["uncounted"]


@pytest.fixture(params=FINISHED)
def workers(request, on_each_store):
    for _ in range(1 if on_each_store.kind == "memory" else 2):
        on_each_store(prices=PRICES)
    return [Worker(on_each_store.recorders[at], request.param) for at in (0, -1)]


async def test_a_background_call_is_left_out_until_it_is_fetched_and_then_counts_once(workers):
    one, other = workers
    await one.ask("POST", "resp_1", "in_progress")
    await one.ask("POST", "resp_2", "in_progress", run="never fetched")
    await other.ask("GET", "resp_1", "in_progress")
    assert await other.figures() == (None, 2, 2)

    for worker in (other, one, other):
        await worker.ask("GET", "resp_1")
    records = await listed(one.app)
    assert [record["cost"] for record in records] == [None, None, None, 1, 0, 0]
    assert await one.figures() == await other.figures() == (1, 1, 1)
    assert await one.figures(f"?id={records[0]['id']}") == (None, 1, 1)
    groups = (await get(one.app, "/stats?by=run_id")).json()["groups"]
    assert [(group["count"], *figures(group)) for group in groups] == [(5, 1, 0, 0), (1, None, 1, 1)]
    runs = (await get(one.app, "/runs")).json()
    assert sorted((run["count"], *figures(run)) for run in runs) == [(1, None, 1, 1), (5, 1, 0, 0)]


async def test_a_call_and_a_fetch_count_once_in_either_order(workers):
    one, other = workers
    for id, methods in (("resp_1", ("POST", "GET")), ("resp_2", ("GET", "POST"))):
        await one.ask(methods[0], id)
        await other.ask(methods[1], id)
    assert await one.figures() == (2, 0, 0)


async def test_two_calls_that_get_one_id_are_both_billed(on_each_store):
    on_each_store(prices=PRICES)
    worker = Worker(on_each_store.recorders[0], "/v1beta/interactions")
    for _ in range(2):
        await worker.ask("POST", "same")
    assert await worker.figures() == (2, 0, 0)


async def test_a_stream_that_broke_and_was_resumed_is_whole_in_a_file_too(tmp_path, cli):  # noqa: F811
    worker = Worker(Recorder(prices=PRICES, allow_local=True), "/v1beta/interactions")
    created = {"id": "v1_a", "object": "interaction", "model": "m", "status": "in_progress"}
    events = [
        {"event_type": "interaction.created", "interaction": created},
        {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
        {"event_type": "step.delta", "index": 0, "delta": TEXT[0]},
    ]
    await worker.serve(host(*map(frame, events), content_type="text/event-stream"), "POST", worker.path, ASKED)
    assert await worker.figures() == (None, 1, 1)
    await worker.ask("GET", "v1_a")
    assert await worker.figures() == (1, 0, 0)
    (file := tmp_path / "records.jsonl").write_bytes((await get(worker.app, "/export?format=jsonl")).body)
    printed = await asyncio.to_thread(cli, "stats", "--file", file, "--json")
    assert figures(json.loads(printed.out)["total"]) == (1, 0, 0)
