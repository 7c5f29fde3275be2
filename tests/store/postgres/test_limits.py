"""What is held once, and what a limit or a deletion frees."""

import random

from tests.media.support import asking, image_url, png
from tests.store.support import send, written
from tests.support.asgi import FEED, call, get, listed, memory, question
from tests.support.postgres import all_text, query
from tests.support.runs import agent_run, play, provider
from tests.support.servers import eventually

TABLES = (
    *("records", "contents", "pieces", "piece_uses", "requests"),
    *("links", "link_digests", "link_keys", "link_reads", "link_gone"),
)


def rows_left(url):
    counts = {table: query(url, f"SELECT count(*) FROM asgi_recorder.{table}")[0][0] for table in TABLES}
    return {table: count for table, count in counts.items() if count}


def counted_and_summed(url):
    sums = " + ".join(
        f"(SELECT coalesce(sum(bytes), 0) FROM asgi_recorder.{table})"
        for table in ("records", "piece_uses", "requests")
    )
    return query(url, f"SELECT bytes, {sums} FROM asgi_recorder.store")[0]


async def test_a_history_is_held_once_and_goes_with_its_last_record(url, worker):
    await play(app := worker(provider, keep_media=True), agent_run(0, 30, size=0.2))
    await call(other := worker(keep_media=True), body=asking(image_url(png())))
    await written(other)
    assert len((await get(app, "/runs")).json()) == 2
    records = await listed(app)
    assert query(url, "SELECT sum(length(data)) FROM asgi_recorder.pieces")[0][0] * 4 < sum(
        len(record["request"]) for record in records
    )
    assert query(url, "SELECT id, request FROM asgi_recorder.exchanges ORDER BY started_at") == [
        (record["id"], record["request"]) for record in records
    ]
    await call(app, "DELETE", f"{FEED}?limit=15")
    assert await listed(other) == records[:-15] and records[-2]["id"] not in all_text(url)
    await call(app, "DELETE", FEED)
    assert (rows_left(url), counted_and_summed(url)) == ({}, (0, 0))


async def test_old_records_go_with_their_links_though_nobody_asks(url, worker):
    await play(app := worker(provider), agent_run(0, 5, size=0.2))
    assert (await get(app, "/runs")).json() and rows_left(url).keys() >= {"links", "pieces"}
    worker(max_age=0.1)
    await eventually(lambda: not rows_left(url))
    assert ((await memory(app))["evicted"], counted_and_summed(url)) == (5, (0, 0))


async def test_the_oldest_go_for_the_size_limit(url, worker):
    app, rng = worker(database_max_bytes=500_000), random.Random(0)
    for number in range(60):
        await call(app, body=question(rng.randbytes(rng.choice([500, 20_000])).hex(), str(number)))
    await written(app)
    await eventually(lambda: counted_and_summed(url)[0] <= 500_000)
    figures, (counted, summed) = await memory(app), counted_and_summed(url)
    assert 400_000 < figures["bytes"] == counted == summed and figures["evicted"] + figures["records"] == 60
    assert [int(record["model"]) for record in await listed(app)] == list(range(figures["evicted"], 60))


async def test_a_lowered_limit_holds_with_no_new_record(url, worker):
    await send(app := worker(), "m" * 700)
    await written(app)
    worker(database_max_bytes=2**17)
    await eventually(lambda: counted_and_summed(url)[0] <= 2**17)
    assert 20 < len(await listed(app)) < 70
