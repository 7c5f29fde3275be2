"""Files of schema version 1 keep opening. The first release that had it wrote the sample: never make it anew."""

import json
import shutil
from pathlib import Path

from asgi_recorder import Record
from asgi_recorder._record.record import Stored
from tests.store.sqlite.support import ask, fill, record, sql, stop, stored_in
from tests.support.asgi import FEED, call, chat_reply, get, listed, question
from tests.support.docs import blocks

SAMPLE = Path(__file__).with_name("version-1.db")
HISTORY = "".join(f"Line {number} of a history, naïve → 😀\n" for number in range(400))
COMMON = {"model": "m", "api": "chat", "url": "/v1/chat/completions", "user_agent": "curl/8", "status_code": 200}
TOKENS = {"input": 3, "output": 1, "cached": 2, "cache_write": None, "reasoning": None}
RECORDS = [
    Stored.from_record(Record(**COMMON | fields), config=config)
    for config, fields in [
        (
            b'{"threads":2}',
            {"id": "a", "started_at": 1790000000.123456, "tokens": TOKENS, "cost": 0.25, "annotations": {"n": 1}}
            | {"request": question(HISTORY).decode(), "response": chat_reply().decode(), "duration_ms": 12.5},
        ),
        (
            None,
            {"id": "b", "started_at": 1790000001.0, "tokens": TOKENS, "cost": 0.5, "run_id": "run"}
            | {"direction": "outbound", "cause": {"id": "a", "method": "POST", "url": "/ask"}}
            | {"request": question(HISTORY + "More.").decode(), "response": "not\0text"},
        ),
        (
            None,
            {"id": "c", "started_at": 1790100000.0, "state": "failed", "status_code": 429}
            | {"request": question().decode(), "error": '{"error":"slow down"}'},
        ),
    ]
]


def test_the_sample_reads_back(path):
    shutil.copy(SAMPLE, path)
    found = stored_in(path)
    assert [(one.to_record(), one.config) for one in found] == [(one.to_record(), one.config) for one in RECORDS]


async def test_a_recorder_goes_on_with_the_sample(path, worker):
    shutil.copy(SAMPLE, path)
    ((pieces,),) = sql(path, "SELECT count(*) FROM pieces")
    await ask(app := worker(), HISTORY)
    stop(app)
    assert sql(path, "SELECT count(*) FROM pieces") == [(pieces,)]
    await call(app, "DELETE", f"{FEED}?id=a")
    texts = [json.loads(one["request"])["messages"][0]["content"] for one in await listed(app, "?q=history")]
    assert texts == [HISTORY + "More.", HISTORY]


def test_a_new_file_has_the_schema_of_the_sample(path):
    fill(path, [record("a")])
    sample = shutil.copy(SAMPLE, path.with_name("sample.db"))
    for statement in ("SELECT sql FROM sqlite_master", "PRAGMA user_version", "PRAGMA application_id"):
        assert sql(path, statement) == sql(sample, statement)


async def test_the_manuals_queries(path, worker):
    shutil.copy(SAMPLE, path)
    await get(worker(), "/conversations")
    assert [sql(path, block.code) for block in blocks("sql")] == [
        [(1, 1, 0.25), (2, 1, 0.5), (3, 1, None)],
        [("2026-09-21", "m", 2, 6, 2, 0.75), ("2026-09-22", "m", 1, None, None, None)],
        [("c", 429, "curl/8", '{"error":"slow down"}', question().decode())],
    ]
