"""The table of links in a database: who fills it, and what happens where it cannot be written."""

import asyncio
import contextlib
import lzma
import signal
import sqlite3
import subprocess
import sys
import zlib

import pytest

from tests.cli.support import write_database
from tests.conversations.support import Traffic, Writer, assistant, user
from tests.store.sqlite.support import all_bytes, read_only, run, sql, stop
from tests.store.test_conversations import Worker, answer, assert_as_if_linked_once, delete, hard_traffic, send_chat
from tests.support.asgi import FEED, call, get, recorded, shut_down
from tests.support.parts import ROOT
from tests.support.servers import eventually

LINKS = "SELECT seq, parent, root FROM links"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.db"


@pytest.fixture
def start(path):
    """Starts a worker on the file."""
    apps = []
    yield lambda **options: apps.append(recorded(database=path, **options)[1]) or apps[-1]
    for app in apps:
        stop(app)


def write(path, records):
    """As `import` does, which links nothing."""
    write_database(path, *(stored.to_record() for stored in records))


async def counts(app):
    return [one["count"] for one in await answer(app, "/conversations")]


async def test_the_writer_links_with_no_question_and_keeps_no_text(path, start):
    traffic, worker = send_chat(Traffic(), 3), Worker(start)
    await worker.store(traffic.records.values())
    await shut_down(worker.app)
    assert sql(path, LINKS) == [(1, None, 1), (2, 1, 1), (3, 2, 1)]
    kept = [zlib.decompress(digest) for (digest,) in sql(path, "SELECT digest FROM link_digests")]
    kept = b"".join(kept) + repr(sql(path, "SELECT * FROM links")).encode()
    assert b"messages" in kept and Writer().text(2).encode() not in kept


async def test_a_records_rows_go_with_it(path, start):
    write(path, send_chat(Traffic(), 4).records.values())
    app = start()
    assert await counts(app) == [4]
    await delete(app, ["r-1", "r-3"])
    for table in ("links", "link_digests", "link_keys"):
        assert sql(path, f"SELECT DISTINCT seq FROM {table} ORDER BY 1") == [(2,), (4,)]
    assert await counts(read_only(path)) == await counts(app) == [2]
    assert sql(path, LINKS) == [(2, None, 2), (4, 2, 2)]
    sql(path, "DELETE FROM records")
    for table in ("links", "link_digests", "link_keys", "link_reads"):
        assert sql(path, f"SELECT * FROM {table}") == []


async def test_workers_that_link_one_file_at_once_agree(path, start):
    traffic, rng = hard_traffic(0)
    write(path, rng.sample(list(traffic.records.values()), len(traffic.records)))
    found = await asyncio.gather(*(answer(start(), "/conversations") for _ in range(3)))
    assert found == [await assert_as_if_linked_once(start())] * 3


@pytest.mark.parametrize("linked", [0, 120, 1000])
async def test_a_read_only_file_is_linked_privately_from_where_its_own_links_end(path, start, linked):
    records = list(hard_traffic(1)[0].records.values())
    write(path, records[:linked])
    if linked:
        await counts(service := start())
        await shut_down(service)
    write(path, records[linked:])
    before = all_bytes(path)
    await assert_as_if_linked_once(read_only(path))
    assert all_bytes(path) == before


async def test_a_reader_uses_the_files_links_and_follows_the_service(path, start):
    records = list(send_chat(Traffic(), 6).records.values())
    write(path, records[:3])
    await counts(service := start())
    await shut_down(service)
    sql(path, "UPDATE links SET tool_errors = 7 WHERE seq = 2")  # which linking again would undo
    viewer = read_only(path)
    for count in (3, 4, 5, 6):
        write(path, records[:count])
        assert [(one["count"], one["tool_errors"]) for one in await answer(viewer, "/conversations")] == [(count, 7)]
    await delete(service, ["r-2"])
    assert [one["count"] for one in await assert_as_if_linked_once(viewer)] == [5]


async def test_a_file_that_is_locked_for_writing_is_linked_all_the_same(path, start):
    records = list(send_chat(Traffic(), 4).records.values())
    write(path, records[:2])
    app = start()
    assert await counts(app) == [2]
    write(path, records)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await counts(app) == [4]
    assert await counts(app) == [4]
    await eventually(lambda: len(sql(path, LINKS)) == 4)


ON_A_FULL_DISK = """
import resource
from tests.support.asgi import get
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path),) * 2)
print(asyncio.run(get(recorded(database=path)[1], "/conversations")).body.decode())
"""


def test_a_file_that_cannot_grow_is_linked_all_the_same(path):
    write(path, send_chat(Traffic(), 40).records.values())
    found, _ = run(ON_A_FULL_DISK, path)
    assert ([one["count"] for one in found], names(path)) == ([40], set())


async def test_a_full_file_makes_room_for_its_links(path, start):
    traffic = Traffic()
    for seed in range(60):
        send_chat(traffic, 5, seed)
    write(path, traffic.records.values())
    app = start(database_max_bytes=(limit := path.stat().st_size * 7 // 4))  # a third of it is kept for the log
    assert 150 < sum(await counts(app)) < 300 and path.stat().st_size < limit
    await assert_as_if_linked_once(app, samples=2)


@pytest.mark.parametrize("is_read_only", [False, True])
async def test_another_file_in_its_place_has_its_own_conversations(path, start, is_read_only):
    write(path, send_chat(Traffic(), 3).records.values())
    app = read_only(path) if is_read_only else start()
    assert await counts(app) == [3]
    write(other := path.with_name("other.db"), send_chat(send_chat(Traffic(), 2, 1), 2, 2).records.values())
    other.replace(path)
    assert await counts(app) == [2, 2]


def write_large_file(path):
    """Gives the ids of the two exchanges of a conversation that lie far apart."""
    traffic, writer = send_chat(Traffic(), 3), Writer(1)
    history = [user(writer.text()), assistant(writer.text()), user(writer.text())]
    first = traffic.send(history[:1], history[1])
    for _ in range(5400):
        traffic.send([], more={"messages": None})
    last = traffic.send(history, assistant("Yes"))
    write(path, traffic.records.values())
    return first, last


async def test_a_conversation_in_a_file_that_is_being_linked_is_deleted_whole(path, start):
    first, last = write_large_file(path)
    app = start()
    assert (await get(app, f"/stats?conversation={last}")).headers["x-recorder-indexing"] == "true"
    assert (await call(app, "DELETE", f"{FEED}?conversation={last}")).headers["x-recorder-count"] == "2"
    assert (await get(app, f"/{first}")).status == 404


@pytest.mark.parametrize("is_read_only", [False, True])
async def test_a_large_file_answers_before_it_is_linked_and_says_so(path, start, is_read_only):
    first, last = write_large_file(path)
    app = read_only(path) if is_read_only else start()

    reply = await get(app, "/conversations?limit=1")
    assert (reply.json()[0]["last_id"], reply.headers["x-recorder-indexing"]) == (last, "true")
    assert len((await get(app, "/runs?limit=2&before=r-400")).json()) == 2
    assert (await get(app, "/conversations/r-2")).json()["count"] == 3
    assert [one["count"] for one in (await get(app, "/conversations")).json()[:2]] == [3, 2]
    assert (await answer(app, f"/conversations/{first}"))["last_id"] == last


KILLED_AT = """
import asyncio, os, signal, sqlite3, sys
from tests.support.asgi import get, recorded

def connect(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(lambda statement: sys.argv[2] in statement and os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect
asyncio.run(get(recorded(database=sys.argv[1])[1], "/conversations"))
"""


def kill_at(path, statement):
    command = [sys.executable, "-c", KILLED_AT, path, statement]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


def names(path):
    return {name for (name,) in sql(path, "SELECT name FROM sqlite_master WHERE name LIKE 'link%'")}


@pytest.mark.parametrize("statement", ["CREATE TABLE link_digests", "ON CONFLICT (seq)"])
async def test_a_kill_while_an_earlier_releases_tables_are_replaced_loses_nothing(path, start, statement):
    path.write_bytes(lzma.decompress((ROOT / "tests/project/released/3ea9dc9/records.db.xz").read_bytes()))
    old, records = names(path), sql(path, "SELECT * FROM exchanges")
    kill_at(path, statement)
    assert "links_keys" in old == names(path)
    assert max(one["count"] for one in await assert_as_if_linked_once(start(), samples=2)) > 10
    assert not old & names(path) and "links" in names(path)
    assert (sql(path, "SELECT * FROM exchanges"), sql(path, "PRAGMA user_version")) == (records, [(1,)])


async def test_links_of_another_version_are_made_again_also_after_a_kill(path, start):
    traffic = Traffic()
    for seed in range(50):
        send_chat(traffic, 5, seed)
    write(path, traffic.records.values())
    await counts(app := start())
    await shut_down(app)
    expected = sql(path, LINKS)
    sql(path, "UPDATE links SET root = 1")
    sql(path, "UPDATE link_state SET version = 1")
    assert await counts(read_only(path)) == [5] * 50
    kill_at(path, "250,250,")
    assert 0 < len(sql(path, LINKS)) < 250
    assert await counts(start()) == [5] * 50
    assert sql(path, LINKS) == expected
