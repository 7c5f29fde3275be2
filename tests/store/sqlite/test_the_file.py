"""People copy, move, download, replace and remove the file, open it in other tools, and kill its writers."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite import lock, writing
from asgi_recorder._store.sqlite.file import DatabaseFile
from tests.store.sqlite.support import (
    START,
    ask,
    fill,
    no_write_under_way,
    open_read,
    previews,
    record,
    sql,
    stop,
    stored_in,
    texts_in_the_file_alone,
    wait_until_written,
)
from tests.support.asgi import memory, subscribe
from tests.support.parts import ROOT
from tests.support.servers import eventually, free_port

SAMPLE = Path(__file__).with_name("version-1.db")


def python(code, *arguments):
    subprocess.run([sys.executable, "-c", f"import os, sqlite3, sys\n{code}", *arguments], check=True, cwd=ROOT)


async def write(app, *texts):
    await ask(app, *texts)
    wait_until_written(app)


async def test_the_file_alone_has_all_with_no_shutdown(path, worker):
    await write(worker(), "a", "b")
    assert texts_in_the_file_alone(path) == ["a", "b"] and list(path.parent.iterdir()) == [path]


async def test_after_a_move_each_record_is_in_the_old_file_or_the_new(path, worker, caplog):
    one, other = worker(), worker()
    await write(one, "a")
    await write(other, "b")
    old = path.rename(path.with_name("old.db"))
    await write(one, "c")
    await write(other, "d")
    assert (texts_in_the_file_alone(old), texts_in_the_file_alone(path)) == (["a", "b"], ["c", "d"])
    assert await previews(one) == ["c", "d"] and "The 2 records that it had went with it" in caplog.text


@pytest.mark.parametrize(
    ("event", "in_old", "in_new"),
    [("move", ["a", "b"], ["c"]), ("remove", None, ["b", "c"]), ("replace", None, ["backup", "b", "c"])],
)
async def test_the_file_goes_in_the_middle_of_a_write(path, worker, monkeypatch, tmp_path, event, in_old, in_new):
    old, backup, insert = tmp_path / "old.db", tmp_path / "backup.db", writing._insert
    await write(worker(database=backup), "backup")
    await write(app := worker(), "a")

    def insert_once_it_has_gone(*arguments):
        monkeypatch.undo()
        {"move": lambda: path.rename(old), "remove": path.unlink, "replace": lambda: backup.rename(path)}[event]()
        insert(*arguments)

    monkeypatch.setattr(writing, "_insert", insert_once_it_has_gone)
    await write(app, "b")
    await write(app, "c")
    assert (texts_in_the_file_alone(old) if old.exists() else None, texts_in_the_file_alone(path)) == (in_old, in_new)
    assert (await memory(app))["dropped"]["database"] == 0


@pytest.mark.parametrize("is_emptied", [False, True])
async def test_a_file_that_is_overwritten_in_place_is_gone_on_with(path, worker, is_emptied):
    await write(app := worker(), "a")
    backup = path.read_bytes()
    await write(app, "b " * 9000)
    async with subscribe(app, "?summary=true") as subscriber:
        await previews(app)
        path.write_bytes(b"" if is_emptied else backup)
        await write(worker(), "c")
        assert (await subscriber.next("dropped")).data == {"count": None}
    assert texts_in_the_file_alone(path) == await previews(app) == (["c"] if is_emptied else ["a", "c"])


async def test_a_recorder_goes_on_with_a_copy_that_sqlite_made(path, worker, tmp_path):
    await write(worker(), "a")
    sql(path, f"VACUUM INTO '{(copy := tmp_path / 'copy.db')}'")
    await write(worker(database=copy), "b")
    assert texts_in_the_file_alone(copy) == ["a", "b"]


@pytest.mark.parametrize("command", [["view"], ["list", "--file"]])
def test_a_command_takes_no_url_for_a_path_and_does_not_repeat_its_password(command, tmp_path):
    url = "mysql://ann:hunter2@db.invalid/records"
    port = ["--port", str(free_port())] if command == ["view"] else []
    command = [sys.executable, "-m", "asgi_recorder", *command, url, *port]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert result.returncode == 1 and "mysql://... is a URL" in result.stderr and "hunter2" not in result.stderr


async def test_the_host_downloads_the_file_while_it_has_a_connection_of_its_own(path, worker):
    await write(app := worker(), "a")
    with contextlib.closing(sqlite3.connect(path)) as own:
        own.execute("SELECT * FROM store").fetchall()
        await write(app, "b")
        path.read_bytes()  # which drops this process's locks
        python(START + "asyncio.run(ask(recorded(database=path)[1], 'c ' + os.urandom(9000).hex()))", path)
        await write(app, "d")
        assert [text[0] for text in await previews(app)] == list("abcd")
    assert [text[0] for text in texts_in_the_file_alone(path)] == list("abcd")


async def test_another_programs_open_read_stops_no_write_and_the_file_catches_up(path, worker):
    app = worker()
    with open_read(path):
        await write(app, "a")
        assert await previews(worker()) == ["a"] and texts_in_the_file_alone(path) == []
    await eventually(lambda: list(path.parent.iterdir()) == [path])
    assert texts_in_the_file_alone(path) == ["a"]


OPENS_AND_CLOSES = """
while True:
    db = sqlite3.connect(sys.argv[1], timeout=60)
    db.execute("SELECT * FROM store").fetchall()
    db.close()
    time.sleep(0.001)
"""


async def test_a_tool_that_keeps_opening_and_closing_the_file_costs_no_record(path, worker):
    app, texts = worker(), [str(number) for number in range(20)]
    with subprocess.Popen([sys.executable, "-c", f"import sqlite3, sys, time\n{OPENS_AND_CLOSES}", path]) as tool:
        try:
            for count, text in enumerate(texts, 1):
                await write(app, text)
                for _ in range(10):
                    assert len(stored_in(path)) == len(await previews(app)) == count
            assert tool.poll() is None
        finally:
            tool.kill()
    stop(app)
    assert texts_in_the_file_alone(path) == texts


KILLED_AFTER_ITS_COMMIT = """
from asgi_recorder._store.sqlite.file import DatabaseFile
with DatabaseFile(sys.argv[1]).writing() as db:
    db.execute("UPDATE contents SET preview = 'from the log'")
    os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the log's mark is an extended attribute")
@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_killed_writers_log_follows_its_file_and_is_given_to_no_other(path, worker, is_replaced):
    fill(path, [record("a")])
    python(KILLED_AFTER_ITS_COMMIT, path)
    old = path.rename(path.with_name("old.db"))
    if is_replaced:
        shutil.copy(SAMPLE, path)
        assert len(stored_in(path)) == 3
    await write(worker(), "new")
    assert texts_in_the_file_alone(old) == ["from the log"]
    assert len(texts_in_the_file_alone(path)) == (4 if is_replaced else 1)
    assert sorted(path.parent.iterdir()) == [old, path]


@pytest.mark.parametrize("size", [0, 32, 40, 1080])
async def test_a_log_that_a_kill_cut_short_is_ignored(path, worker, size):
    fill(path, [record("a")])
    python(KILLED_AFTER_ITS_COMMIT.replace("'from the log'", "hex(zeroblob(9000))"), path)
    os.truncate(f"{path}-wal", size)
    assert len(stored_in(path)) == 1
    await write(worker(), "new")
    assert texts_in_the_file_alone(path) == ["", "new"] and list(path.parent.iterdir()) == [path]


async def test_a_copy_of_the_folder_keeps_a_killed_writers_log(path, worker, tmp_path):
    fill(path, [record("a")])
    python(KILLED_AFTER_ITS_COMMIT, path)
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    await write(worker(database=copy), "new")
    assert texts_in_the_file_alone(copy) == ["from the log", "new"]


def as_the_first_release_left_it(path):
    shutil.copy(SAMPLE, path)
    python(
        "db = sqlite3.connect(sys.argv[1]); db.executescript('UPDATE contents SET preview = seq'); os._exit(0)", path
    )
    assert Path(f"{path}-wal").stat().st_size


@pytest.mark.parametrize("has_index", [True, False])
async def test_the_first_releases_log_is_read_and_then_put_in_the_file(path, worker, has_index):
    as_the_first_release_left_it(path)
    if not has_index:
        os.unlink(f"{path}-shm")
    assert [json.loads(one.preview) for one in stored_in(path)] == ["1", "2", "3"]
    assert await previews(worker()) == ["1", "2", "3"]
    await eventually(lambda: list(path.parent.iterdir()) == [path])
    assert texts_in_the_file_alone(path) == ["1", "2", "3"]


async def test_a_log_whose_file_cannot_be_found_is_kept_and_the_log_says_what_to_do(path, worker, tmp_path, caplog):
    as_the_first_release_left_it(path)
    old = path.rename(tmp_path / "old.db")
    await write(worker(), "new")
    assert texts_in_the_file_alone(path) == ["new"] and f"move {path}-wal.old beside it" in caplog.text
    os.rename(f"{path}-wal.old", f"{old}-wal")
    assert [json.loads(one.preview) for one in stored_in(old)] == ["1", "2", "3"]


def test_a_write_and_its_checkpoint_keep_out_every_other_even_after_a_download(path, monkeypatch):
    monkeypatch.setattr(lock, "_WRITER_WAIT_SECONDS", 0)
    monkeypatch.setattr(lock, "_READER_WAIT_SECONDS", 0)
    other, refusals = DatabaseFile(str(path)), []

    def try_both(statement):
        for use in (other.writing, other.connection):
            try:
                with use():
                    pass
            except Unavailable as problem:
                refusals.append((statement, str(problem)))

    with DatabaseFile(str(path)).writing() as db:
        path.read_bytes()
        db.set_trace_callback(try_both)
    assert refusals == [("PRAGMA wal_checkpoint(TRUNCATE)", "it is locked by another program")] * 2


def test_reads_that_always_overlap_let_a_writer_in(path):
    fill(path, [])
    file, is_done, has_begun = DatabaseFile(str(path)), threading.Event(), threading.Condition()

    def read():
        """Each read lasts until the next has begun, if one does."""
        while not is_done.is_set():
            with file.connection(), has_begun:
                has_begun.notify_all()
                has_begun.wait(0.1)

    readers = [threading.Thread(target=read) for _ in range(3)]
    with has_begun:
        for reader in readers:
            reader.start()
        has_begun.wait()
    try:
        for _ in range(20):
            with contextlib.suppress(Unavailable):
                fill(path, [record("a")])
                break
    finally:
        is_done.set()
        for reader in readers:
            reader.join()
    assert len(stored_in(path)) == 1 and list(path.parent.iterdir()) == [path]


WORKERS = """
import signal
async def obey(app, order, argument):
    if order == "ask":
        for name, size in argument:
            await ask(app, f"{name} " + os.urandom(size).hex())
    elif order == "download":
        with open(path, "rb") as file:
            file.read()
    elif order == "delete":
        return (await call(app, "DELETE", f"{FEED}?q={argument}")).status
    elif order == "settle":
        wait_until_written(app)
        figures = await memory(app)
        return figures["dropped"]["database"], figures["degraded"]

# It forks each worker, which is much quicker than to start one.
import asgi_recorder._store.sqlite.backend, socket
listener = socket.socket(fileno=int(sys.argv[2]))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
while (connection := listener.accept()[0]) and os.fork():
    connection.close()
app, lines = recorded(database=path)[1], connection.makefile("rw")
print(os.getpid(), file=lines, flush=True)
for line in lines:
    try:
        answer = asyncio.run(obey(app, *json.loads(line)))
    except FileNotFoundError:
        answer = None
    print(json.dumps(answer), file=lines, flush=True)
"""


class Worker:
    """A real process with a recorder."""

    def __init__(self, address):
        self._socket = socket.create_connection(address, 120)
        self._lines = self._socket.makefile("rw")
        self._pid = int(self._lines.readline())
        self.unsettled = set()

    def tell(self, order, argument=None):
        print(json.dumps([order, argument]), file=self._lines, flush=True)
        return json.loads(self._lines.readline())

    def settle(self):
        assert self.tell("settle") == [0, False]
        self.unsettled.clear()

    def end(self, is_killed):
        if is_killed:
            os.kill(self._pid, signal.SIGKILL)
        else:
            self._socket.shutdown(socket.SHUT_WR)
        with self._socket, self._lines:
            assert not self._lines.read()


@contextlib.contextmanager
def forking_workers(path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", START + WORKERS, path, str(listener.fileno())]
        with subprocess.Popen(command, cwd=ROOT, pass_fds=[listener.fileno()]) as parent:
            try:
                yield lambda: Worker(listener.getsockname())
            finally:
                parent.kill()


def names_in(path):
    """A worker may have been killed as it made the file."""
    if not path.exists() or path.stat().st_size <= 1024:
        return []
    return [text.split()[0] for text in texts_in_the_file_alone(path)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
def test_a_mix_of_all_that_loses_nothing_but_the_last_moment_of_a_killed_worker(path, tmp_path, seed):
    rng, sent, deleted, killed_with, moved = random.Random(seed), [], set(), set(), []
    actions = ["nothing", "copy", "move", "download", "open", "delete", "remove", "kill", "restart"] * 4
    rng.shuffle(actions)
    with forking_workers(path) as start:
        workers = [start() for _ in range(3)]
        for step, action in enumerate(actions):
            for worker in workers:
                names = [f"n{len(sent) + number}x" for number in range(rng.randint(1, 4))]
                worker.tell("ask", [(name, rng.choice([10, 500, 20_000])) for name in names])
                worker.unsettled.update(names)
                sent += names
            time.sleep(rng.uniform(0, 0.12))  # to meet the writes at any stage
            worker = rng.choice(workers)
            if action == "move":
                with contextlib.suppress(FileNotFoundError):
                    moved.append(path.rename(path.with_name(f"moved-{step}.db")))
            elif action == "download":
                worker.tell("download")
            elif action == "open":
                with contextlib.suppress(sqlite3.OperationalError):  # it has just been moved
                    with open_read(path):
                        time.sleep(0.05)
                    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as db:
                        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            elif action == "delete":
                deleted.add(name := rng.choice(sent))
                assert worker.tell("delete", name) == 204
            elif action in ("kill", "restart"):
                worker.end(is_killed=action == "kill")
                killed_with |= worker.unsettled if action == "kill" else set()
                workers[workers.index(worker)] = start()
            elif action in ("copy", "remove"):
                worker.settle()
                with no_write_under_way(path):
                    copy = Path(shutil.copy(path, tmp_path / "copy.db"))
                    if action == "remove":
                        path.unlink()
                        deleted.update(names_in(copy))
                due = set(sent) - deleted - killed_with - set().union(*(one.unsettled for one in workers))
                assert due <= {name for file in (copy, *moved) for name in names_in(file)}
        for worker in workers:
            worker.settle()
            worker.end(is_killed=False)
    found = [name for file in (*moved, path) for name in names_in(file)]
    assert set(sent) - deleted - killed_with <= set(found) and len(found) == len(set(found)) > 0
    assert not list(path.parent.glob("*-wal.old"))
