"""`sample_rate` keeps or drops a run whole, keeps failures, and totals say that they are sampled."""

import asyncio
import contextlib
import json
from collections import Counter

import httpx2
import pytest

from asgi_recorder import annotated
from asgi_recorder.transport import AsyncRecordingTransport
from tests.runs.support import Provider, handling, runs, unique
from tests.support.asgi import CHAT, call, get, listed, question, recorded, shut_down


def client_of(recorder):
    transport = AsyncRecordingTransport(recorder, httpx2.ASGITransport(Provider()))
    return httpx2.AsyncClient(transport=transport, base_url="http://model.invalid")


async def test_a_request_is_kept_whole_or_not_at_all_and_always_if_anything_in_it_fails(on_each_store):
    async def work(request):
        for text in ("one", request.url.path, "three"):
            await client.post(CHAT, content=question(text))
        if request.url.path == "/crash":
            raise ValueError

    app = on_each_store(handling(work), sample_rate=0.25)
    async with client_of(on_each_store.recorders[0]) as client:
        for path in ["/fine"] * 100 + ["/refuse", "/crash"] * 8:
            with contextlib.suppress(ValueError):
                await call(app, target=path)
    found = await runs(app)
    kept = Counter(one["request"]["url"] for one in found)
    assert 5 < kept["/fine"] < 50 and kept["/refuse"] == kept["/crash"] == 8
    assert {(one["count"], one["partial"], one["sampled"], one["sample_rate"]) for one in found} == {
        (3, False, True, 0.25)
    }
    await shut_down(app)
    reader = app if on_each_store.kind == "memory" else on_each_store()
    stats = (await get(reader, "/stats")).json()
    assert [(one["sampled"], one["sample_rate"]) for one in (stats["total"], *stats["models"])] == [(True, 0.25)] * 2


async def test_workers_agree_on_a_named_run_and_a_lone_failure_says_that_its_run_is_partial(tmp_path):
    options = {"database": tmp_path / "records.db", "sample_rate": 0.5}
    apps = [recorded(handling(lambda _: asyncio.sleep(0, Provider())), **options)[1] for _ in range(2)]
    for number in range(30):
        with annotated(run_id=f"job-{number}"):
            for app, text in zip(apps * 2, ("one", "two", "refuse" if number < 15 else "three", "four"), strict=True):
                await call(app, body=question(text))
    await shut_down(apps[1])
    found = Counter((one["state"], one["count"], one["partial"]) for one in await runs(apps[0]))
    assert found.keys() == {("completed", 4, False), ("failed", 4, False), ("failed", 1, True)}
    assert found["failed", 4, False] + found["failed", 1, True] == 15 > found["completed", 4, False]


@pytest.mark.parametrize(("workers", "opening"), [(1, lambda: "Hi"), (2, lambda: unique("Hi"))])
async def test_a_conversation_with_no_run_id_is_kept_whole(workers, opening):
    apps = [recorded(Provider(), sample_rate=0.5)[1] for _ in range(workers)]
    for number in range(60):
        history = []
        for turn in range(3):
            history.append({"role": "user", "content": unique("More") if turn else opening()})
            with annotated(chat=number):
                reply = await call(apps[turn % workers], body=json.dumps({"model": "m", "messages": history}).encode())
            history.append(reply.json()["choices"][0]["message"])
    counts = Counter([one["annotations"]["chat"] for app in apps for one in await listed(app)])
    assert set(counts.values()) == {3} and 10 < len(counts) < 50


async def test_calls_that_wait_for_their_request_are_bounded_and_the_loss_is_shown():
    async def work(request):
        for _ in range(20):
            await client.post(CHAT, content=question("word " * 2000))
        raise ValueError("crash")

    recorder, app = recorded(handling(work), sample_rate=1e-12, max_bytes=1_000_000)
    async with client_of(recorder) as client:
        with pytest.raises(ValueError, match="crash"):
            await call(app, target="/ask")
    (found,) = await runs(app)
    assert 0 < found["count"] < 20 and found["partial"]


async def test_totals_say_so_also_where_nothing_was_kept_and_not_without_sampling():
    for rate, expected in ((1e-12, True), (1, None)):
        _, app = recorded(sample_rate=rate)
        await call(app)
        assert (await get(app, "/stats")).json()["total"].get("sampled") is expected
