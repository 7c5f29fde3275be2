import asyncio
import contextlib
import fcntl
import json
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_recorder import Record
from asgi_recorder._record.record import Stored
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite.backend import load
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.reading import all_records
from tests.store.support import written
from tests.support.asgi import FEED, call, listed, question, shut_down
from tests.support.parts import ROOT

START = """
import asyncio, json, os, sys, time
from tests.store.sqlite.support import ask, previews, stop, wait_until_written
from tests.support.asgi import FEED, call, memory, recorded
path = sys.argv[1]
"""


def run(code, path, under=()):
    """Gives the JSON that it prints, and its log."""
    command = [*under, sys.executable, "-c", START + code, path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), [line for line in result.stderr.splitlines() if "dashboard is at" not in line]


def wait_for(coroutine):
    """In another thread, so that a test may call it with or without an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def stop(app):
    wait_for(shut_down(app))


def wait_until_written(app):
    wait_for(written(app))


def read_only(path):
    from asgi_recorder._cli.view import viewer  # the core's tests run without the `cli` extra

    settings = Settings(database=str(path), allow_local=True)
    return viewer(Parts(settings, is_read_only=True).feed, FEED)


def record(id, **fields):
    return Stored.from_record(Record(id=id, **fields))


def fill(path, records):
    load(str(path), records)


def stored_in(path):
    return [stored for _, stored in all_records(DatabaseFile(str(path), is_read_only=True))]


def why_unreadable(path):
    with pytest.raises(Unavailable) as caught:
        stored_in(path)
    return str(caught.value)


def texts_in_the_file_alone(path):
    """With no look at a log beside it. The file must be sound."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [text for (text,) in db.execute("SELECT preview FROM contents ORDER BY seq")]


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


@contextlib.contextmanager
def open_read(path):
    """As another program would keep one. Meanwhile what is written stays in the log."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)) as db:
        db.executescript("BEGIN; SELECT * FROM store")
        yield


@contextlib.contextmanager
def no_write_under_way(path):
    """What `flock --shared FOLDER` does in the manual."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_SH)
        yield
    finally:
        os.close(folder)


def all_bytes(path):
    """Read by another process, since closing the file here would drop this one's locks."""
    return subprocess.run(["cat", *path.parent.iterdir()], capture_output=True).stdout


def size_of(path):
    size = 0
    for file in path.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


async def ask(app, *texts, **more):
    for text in texts:
        assert (await call(app, body=question(text, **more))).status == 200


async def previews(app, query=""):
    return [one["preview"] for one in await listed(app, f"?summary=true&{query}")]
