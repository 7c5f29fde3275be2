"""What is in the file: a history once, nothing that was deleted, and no more than the limit."""

import asyncio
import json
import random
import re

import pytest

from asgi_recorder import Recorder
from asgi_recorder._record.record import Stored
from tests.store.sqlite.support import (
    all_bytes,
    ask,
    fill,
    no_write_under_way,
    open_read,
    previews,
    record,
    size_of,
    stop,
    stored_in,
    wait_until_written,
)
from tests.support.asgi import FEED, call, listed, memory, question
from tests.support.runs import agent_run, play, provider
from tests.support.servers import eventually


async def test_a_run_is_stored_once_through_two_workers_and_a_restart(path, worker):
    run = list(agent_run(misses=(20, 90)))
    for part in (run[:75], run[75:]):
        apps = [worker(provider), worker(provider)]
        for number, exchange in enumerate(part):
            await play(apps[number % 2], [exchange])
        for app in apps:
            wait_until_written(app)
    assert sum(len(one.request) for one in run) > 45e6 and size_of(path) < 2.5e6
    found = sorted(stored_in(path), key=lambda stored: stored.started_at)
    assert [(one.request, one.response) for one in found] == [(one.request, one.response) for one in run]


def test_bytes_that_are_not_text_read_back(path):
    bodies = [b"", b"\0", b"a\0b" * 9000, b"\xff\xfe" * 9000, b"\xed\xa0\x80", b"123", "\ufeffé".encode() * 9000]
    fields = record("a", model="m\0n").fields()
    fill(path, [Stored(fields | {"id": f"r{number}"}, body, body, body) for number, body in enumerate(bodies)])
    assert [(one.request, one.response, one.error) for one in stored_in(path)] == [(body,) * 3 for body in bodies]


async def test_deleted_text_has_gone_when_the_reply_comes_though_its_history_stays(path, worker):
    app, other, history = worker(), worker(), "the same start. " * 2000
    await ask(app, history + "kept", history + "PRIVATE", "short and PRIVATE")
    wait_until_written(app)
    assert len(await listed(app)) == len(await listed(other)) == 3 and b"PRIVATE" in all_bytes(path)
    assert (await call(other, "DELETE", f"{FEED}?q=private")).headers["x-recorder-count"] == "2"
    assert b"PRIVATE" not in all_bytes(path)
    assert [one["request"] for one in await listed(app)] == [question(history + "kept").decode()]


async def test_text_expires_with_no_traffic_and_after_a_restart(path, worker):
    await ask(app := worker(), "EARLIER")
    stop(app)
    await ask(app := worker(max_age=1), "LATER")
    wait_until_written(app)
    await eventually(lambda: not re.search(b"EARLIER|LATER", all_bytes(path)))
    assert await previews(app) == [] and (await memory(app))["evicted"] == 2


async def test_what_redact_removes_never_reaches_the_file(path, worker):
    def redact(record):
        record.request = record.request.replace("PRIVATE", "removed")
        return record

    await ask(app := worker(redact=redact), "PRIVATE")
    wait_until_written(app)
    assert await previews(app) == ["removed"] and b"PRIVATE" not in all_bytes(path)


@pytest.mark.parametrize("limit", [128 * 1024, 1_000_000])
async def test_the_files_keep_within_the_limit_and_the_oldest_go(path, worker, limit):
    app, rng, sizes = worker(database_max_bytes=limit), random.Random(0), []
    for number in range(150):
        await ask(app, f"<{number}> " + rng.randbytes(rng.randint(10, limit // 80)).hex())
        await asyncio.sleep(0.001)
        sizes.append(size_of(path))
    while (await memory(app))["queued"]:
        await asyncio.sleep(0.001)
        sizes.append(size_of(path))
    kept = [int(text[1:].partition(">")[0]) for text in await previews(app)]
    assert kept == list(range(kept[0], 150)) and kept[0] > 0 and (await memory(app))["evicted"] == kept[0]
    assert limit / 2 < max(*sizes, size_of(path)) <= limit
    await eventually(lambda: b"<%d> " % (kept[0] - 1) not in all_bytes(path))


async def test_a_burst_of_more_than_max_bytes_waits_for_a_busy_disk(path, worker):
    app, rng = worker(max_bytes=4_000_000), random.Random(0)
    texts = [rng.randbytes(100_000).hex(" ", 4) for _ in range(26)]
    with no_write_under_way(path):
        await ask(app, *texts[:17])
        assert (await memory(app))["queued"] == 17
        await ask(app, *texts[17:])
    stop(app)
    assert sorted(one.request for one in stored_in(path)) == sorted(map(question, texts))


async def test_a_lowered_limit_shrinks_the_file(path, worker):
    fill(path, [record(f"r{number}", request="x" * 5000) for number in range(500)])
    app = worker(database_max_bytes=500_000)
    await eventually(lambda: size_of(path) <= 500_000)
    assert (await listed(app))[-1]["id"] == "r499"


async def test_a_record_that_could_never_fit_evicts_no_other(path, worker):
    await ask(app := worker(database_max_bytes=200_000), "small", random.Random(0).randbytes(150_000).hex())
    stop(app)
    assert (await memory(app))["dropped"]["database"] == 1
    assert [json.loads(one.preview) for one in stored_in(path)] == ["small"]


@pytest.mark.parametrize("exists", [False, True])
async def test_only_the_owner_can_read_the_files(path, worker, exists):
    if exists:
        path.touch(0o644)
    app = worker()
    with open_read(path):
        await ask(app, "a")
        wait_until_written(app)
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3
    stop(app)
    assert path.stat().st_size > 0 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redis_url": "redis://127.0.0.1:1"}, "database and redis_url"),
        ({"database_max_bytes": 1000}, "database_max_bytes must be a whole number of at least 131072"),
        ({"database": 5}, "database must be a file's path"),
    ],
)
def test_bad_settings_are_refused_by_name(path, options, message):
    with pytest.raises(ValueError, match=message):
        Recorder(**{"database": path} | options)
    assert not path.exists()
