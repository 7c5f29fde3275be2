import contextlib
import sqlite3
import subprocess

from asgi_recorder import Record, Recorder, RecorderMiddleware
from asgi_recorder._records.record import Stored
from asgi_recorder._settings import Settings
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.reading import all_records
from tests.support.asgi import call, host, listed, question


def stop(app):
    app._recorder._flush()


def wait_until_written(app):
    """The file stays open, with its log."""
    assert app._recorder._worker.flush(30) and app._recorder._store.queue.wait_until_written(30)


def read_only(path):
    settings = Settings(database=str(path), allow_local=True)
    return RecorderMiddleware(host(), recorder=Recorder._from_settings(settings, is_read_only=True))


def record(id, **fields):
    return Stored.from_record(Record(id=id, **fields))


def stored_in(path):
    with contextlib.closing(DatabaseFile(str(path), is_read_only=True)) as file:
        return [stored for _, stored in all_records(file)]


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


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
