"""The erasures. Their table is made when the first is written, and an older release ignores it."""

import time
from sqlite3 import Connection

from asgi_recorder._store.sqlite.file import transaction
from asgi_recorder._store.sqlite.schema import has_table

_CREATE = """CREATE TABLE IF NOT EXISTS erasures (  -- what recent deletions keep workers from writing
    number INTEGER PRIMARY KEY,  -- Unix microseconds, and above all earlier ones
    data TEXT NOT NULL  -- JSON, with salted hashes in place of the filters' values
)"""


def add(db: Connection, data: bytes) -> None:
    with transaction(db, "IMMEDIATE"):
        db.execute(_CREATE)
        query = "INSERT INTO erasures SELECT max(?, ifnull(max(number), 0) + 1), ? FROM erasures"
        db.execute(query, [time.time_ns() // 1000, data.decode()])


def read(db: Connection, after: int) -> dict[int, bytes]:
    query = "SELECT number, CAST(data AS BLOB) FROM erasures WHERE number > ?"
    return dict(db.execute(query, [after])) if has_table(db, "erasures") else {}


def forget(db: Connection, until: int) -> None:
    if has_table(db, "erasures"):
        db.execute("DELETE FROM erasures WHERE number <= ?", [until])
