"""A file that cannot be used costs one line and a count. A killed writer costs its last moment."""

import asyncio
import contextlib
import json
import logging
import random
import sqlite3
import subprocess
import sys
import time

import pytest

from tests.store.sqlite.support import (
    START,
    all_bytes,
    ask,
    fill,
    previews,
    record,
    run,
    sql,
    stop,
    stored_in,
    wait_until_written,
    why_unreadable,
)
from tests.support.asgi import FEED, call, get, listed, memory, question
from tests.support.parts import ROOT, missing, program
from tests.support.servers import eventually


def errors(caplog):
    return [one.getMessage() for one in caplog.records if one.levelno >= logging.ERROR]


def another_programs(path):
    sql(path, "CREATE TABLE records (id)")


def another_programs_with_a_log(path):
    code = "db = sqlite3.connect(sys.argv[1]); db.executescript('PRAGMA journal_mode=WAL; CREATE TABLE t (a)')"
    subprocess.run([sys.executable, "-c", f"import os, sqlite3, sys; {code}; os._exit(0)", path], check=True)


def later_version(path):
    fill(path, [record("a")])
    sql(path, "PRAGMA user_version = 2")


def cut_short(path):
    fill(path, [record(f"r{number}") for number in range(50)])
    path.write_bytes(path.read_bytes()[:30_000])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (another_programs, "not a database of asgi-recorder"),
        (another_programs_with_a_log, "not a database of asgi-recorder"),
        (lambda path: path.write_text('{"id": "a line of JSONL"}\n' * 99), "not a database of asgi-recorder"),
        (lambda path: path.write_text("x"), "not a database of asgi-recorder"),
        (later_version, "schema version 2"),
        (cut_short, "damaged"),
        (lambda path: path.mkdir(), "not a file"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_is(path, worker, caplog, make, cause):
    make(path)
    before = all_bytes(path), path.stat().st_mode
    app = worker(max_records=2, max_age=60)
    for text in "abc":
        await ask(app, text)
        await asyncio.to_thread(stop, app)
    figures = await memory(app)
    assert (figures["dropped"]["database"], figures["degraded"]) == (3, True)
    assert cause in figures["database"]["problem"]
    assert await previews(app, "limit=9") == ["b", "c"] and (await get(app, "/stats")).json()["total"]["count"] == 2
    assert (await call(app, "DELETE", FEED)).status == 503
    (line,) = errors(caplog)
    assert cause in line and str(path) in line and "\n" not in line
    assert (all_bytes(path), path.stat().st_mode) == before
    assert cause in why_unreadable(path)


async def test_damage_deep_in_the_file_stops_writing_until_the_file_is_moved_away(path, worker, caplog):
    fill(path, [record(f"r{number}", request="x" * 3000) for number in range(200)])
    data = path.read_bytes()
    path.write_bytes(data[:200_000] + b"\xff" * 100_000 + data[300_000:])
    app = worker()
    await get(app)
    data = all_bytes(path)
    await ask(app, "dropped")
    await asyncio.to_thread(stop, app)
    assert (await get(app)).headers["x-recorder-degraded"] and all_bytes(path) == data
    path.rename(path.with_name("damaged"))
    await ask(app, "kept")
    await asyncio.to_thread(stop, app)
    assert [one.request for one in stored_in(path)] == [question("kept")]
    figures = await memory(app)
    assert (figures["degraded"], figures["dropped"]["database"], len(errors(caplog))) == (False, 1, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"config TEXT", b"confix TEXT"), (b"TABLE pieces", b"\x8d\xffBLE pieces"), (b'"method"', b"\xff" * 8)],
    ids=["a column's name", "a statement", "a record"],
)
def test_a_part_that_cannot_be_read_is_named(path, old, new):
    fill(path, [record("a")])
    path.write_bytes(path.read_bytes().replace(old, new))
    assert "whether it is damaged" in why_unreadable(path)


@pytest.mark.parametrize("change", ["fields = '{'", "request_bytes = 999"])
async def test_a_record_that_cannot_be_read_does_not_stop_writing(path, worker, change):
    fill(path, [record("a", started_at=1.0)])
    sql(path, f"UPDATE contents SET {change}")
    await get(app := worker())
    await ask(app, "kept")
    stop(app)
    assert sql(path, "SELECT count(*), dropped FROM records, store") == [(2, 0)]


async def test_a_file_that_is_removed_while_two_workers_use_it_is_made_again(path, worker, caplog):
    apps = [worker(), worker()]
    for text in ("old", "new"):
        path.unlink()
        for app in apps:
            await ask(app, text)
            wait_until_written(app)
    assert await previews(apps[0]) == ["new", "new"] and not errors(caplog)
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_records_wait_for_a_held_lock_while_there_is_room(path, worker, caplog):
    app = worker(max_bytes=20_000)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        await ask(app, *map(str, range(20)))
        await eventually(lambda: errors(caplog))
        waiting, figures = await previews(app), await memory(app)
        assert 0 < len(waiting) == figures["queued"] == 20 - figures["dropped"]["database"] < 20
        assert (await call(app, "DELETE", f"{FEED}?q=none")).status == 503
    await asyncio.to_thread(stop, app)
    assert sorted(json.loads(one.preview) for one in stored_in(path)) == sorted(waiting)
    (line,) = errors(caplog)
    assert "locked" in line and f"works again. {20 - len(waiting)} records were dropped" in caplog.text
    assert (await memory(worker()))["dropped"]["database"] == 20 - len(waiting)


def test_a_full_disk(path):
    code = """
import resource
async def main():
    app = recorded(database=path)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    for number in range(30):
        await ask(app, os.urandom(4000).hex())
        wait_until_written(app)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await ask(app, "last")
    stop(app)
    print(json.dumps(await memory(app)))
asyncio.run(main())
"""
    figures, lines = run(code, path)
    assert 0 < figures["dropped"]["database"] == 31 - figures["records"] == 31 - len(stored_in(path)) < 30
    assert sum("the disk is full" in line for line in lines) == 1 and len(lines) <= 3, lines
    assert sql(path, "PRAGMA integrity_check") == [("ok",)] and not figures["degraded"]


FILL_AND_DELETE = """
def fill():
    with open(path + ".other", "ab", buffering=0) as other:
        try:
            while True:
                other.write(bytes(4096))
        except OSError:
            pass
async def main():
    app = recorded(database=path)[1]
    for number in range(30):
        await ask(app, f"{number} " + os.urandom(20_000).hex())
        wait_until_written(app)
    fill()
    full = await memory(app)
    await ask(app, "while full " + os.urandom(20_000).hex())
    wait_until_written(app)
    fill()
    reply = await call(app, "DELETE", FEED)
    await ask(app, "after")
    stop(app)
    from pathlib import Path
    from tests.store.sqlite.support import texts_in_the_file_alone
    print(json.dumps([full, reply.status, texts_in_the_file_alone(Path(path)), await memory(app)]))
asyncio.run(main())
"""


def test_delete_makes_room_on_a_disk_that_is_full_to_the_last_block(path):
    mount = f'mount -t tmpfs -o size=1m tmpfs "{path.parent}" && exec "$@"'
    under = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*under, "true"]).returncode:
        missing("a private mount namespace", "Run the tests as root, on Linux")
    (full, status, texts, after), _ = run(FILL_AND_DELETE, path, under)
    assert 10 < full["records"] == 30 - full["dropped"]["database"] < 30 and full["degraded"]
    assert (status, texts, after["degraded"]) == (204, ["after"], False)
    assert after["dropped"]["database"] == full["dropped"]["database"] + 1


def test_a_read_only_folder(path):
    code = """
async def main():
    await ask(warm := recorded(database=path + ".warm")[1], "so that all is imported")
    await memory(warm)
    stop(warm)
    os.chmod(os.path.dirname(path), 0o555)
    if os.geteuid() == 0:  # root may write anywhere
        os.seteuid(65534)
    await ask(app := recorded(database=path)[1], "a", "b")
    stop(app)
    print(json.dumps(await memory(app)))
asyncio.run(main())
"""
    figures, (problem, count) = run(code, path)
    path.parent.chmod(0o700)
    assert figures["dropped"]["database"] == 2 and "permission denied" in problem and "2 records were dropped" in count


def test_children_of_a_process_that_is_writing_write_too(path):
    code = """
app = recorded(database=path, max_age=600)[1]
for child in range(4):
    asyncio.run(ask(app, f"parent {child}"))
    time.sleep(0.05)
    if not os.fork():
        asyncio.run(ask(app, *(f"child {child} {number}" for number in range(20))))
        time.sleep(0.2)
        stop(app)
        os._exit(0)
stop(app)
assert [os.wait()[1] for _ in range(4)] == [0] * 4
print(json.dumps(asyncio.run(previews(app))))
"""
    texts, lines = run(code, path)
    assert len(texts) == len(set(texts)) == 84 and not [line for line in lines if "asgi-recorder" in line]
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


WRITER = """
import itertools
app = recorded(database=path)[1]
async def main():
    for number in itertools.count():
        await ask(app, f"{os.getpid()}-{number} " + "a history. " * (number % 5 * 500))
        print(f"{os.getpid()}-{number}", time.time(), flush=True)
        await asyncio.sleep(0.01)
asyncio.run(main())
"""


async def test_killed_writers_leave_every_record_older_than_a_second(path, worker):
    rng, due = random.Random(0), set()
    for _ in range(2):
        command = [sys.executable, "-c", START + WRITER, path]
        writers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(3)]
        for writer in writers:
            writer.stdout.readline()
        time.sleep(1.2)
        for writer in writers:
            time.sleep(rng.uniform(0, 0.1))
            killed_at = time.time()
            writer.kill()
            with writer:
                lines = [line.split() for line in writer.stdout if line.endswith("\n")]
            due |= {name for name, sent_at in lines if float(sent_at) < killed_at - 1}
        assert due and due <= {json.loads(one.preview).split()[0] for one in stored_in(path)}
    assert len(await listed(worker(), "?summary=true&limit=99999")) >= len(due)
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
