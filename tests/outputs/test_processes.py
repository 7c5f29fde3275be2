"""Everything works after a fork, and every record is written once."""

import concurrent.futures
import fcntl
import json
import os
import sys

import httpx2
import pytest

from asgi_recorder import Recorder
from asgi_recorder.client import Client
from tests.support.asgi import CHAT, question
from tests.support.parts import ROOT
from tests.support.postgres import query
from tests.support.servers import spawn, wait_until
from tests.support.valkey import Valkey


@pytest.fixture
def history(tmp_path):
    return tmp_path / "history.jsonl"


def saved(history):
    records = [json.loads(line) for line in history.read_text().splitlines()]
    assert len({record["id"] for record in records}) == len(records)
    return sorted(record["model"] for record in records)


def run(history, *arguments, **settings):
    settings |= {"save_to": history, "metrics": True, "otel": True}
    env = os.environ | {f"ASGI_RECORDER_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-W", "ignore", "-m", "tests.outputs.forking", *arguments]
    with spawn(*command, env=env, wait=False) as program:
        assert program.process.wait(200) == 0, program.output
        assert "Traceback" not in program.output and "were still waiting" not in program.output, program.output
        return sorted(program.output.splitlines()[-1].split())


def test_a_fork_at_any_moment(history):
    sent = run(history, "at_any_moment", max_age=600, max_records=50)
    assert saved(history) == sent and sum(name.startswith("child") for name in sent) == 16


def test_a_fork_at_any_moment_with_redis(history, tmp_path):
    with Valkey(tmp_path) as valkey:
        sent = run(history, "at_any_moment", redis_url=valkey.url, max_records=100_000, max_bytes=2**30)
        entries = valkey.client.xrange("asgi-recorder:v1:records")
    assert saved(history) == sent == sorted(json.loads(entry[b"fields"])["model"] for _, entry in entries)
    assert sum(name.startswith("child") for name in sent) == 16


def test_forks_with_postgres(history, postgres_url):
    sent = run(history, "in_pools", "fork", database=postgres_url)
    assert (
        saved(history)
        == sent
        == sorted(model for (model,) in query(postgres_url, "SELECT model FROM asgi_recorder.records"))
    )
    assert run(history, "imports_in_threads", database=postgres_url) == ["imported:"]


@pytest.mark.parametrize("store", ["redis_url", "database"])
def test_no_thread_imports_while_the_host_may_fork(history, tmp_path, store):
    with Valkey(tmp_path) as valkey:
        where = {"redis_url": valkey.url, "database": tmp_path / "records.db"}[store]
        assert run(history, "imports_in_threads", cost=True, **{store: where}) == ["imported:"]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_workers_of_a_pool_write_their_last_records(history, method):
    assert run(history, "in_pools", method) == saved(history)


def test_a_child_that_has_the_history_open_does_not_keep_it_locked(history):
    (output,) = Recorder(save_to=history)._parts.capture.pipeline.outputs
    with output._locked() as (descriptor, _):
        inherited = os.dup(descriptor)
    with open(inherited), history.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(inherited, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_gunicorn_with_preload(history, tmp_path):
    (tmp_path / "preloaded.py").write_text("from tests.outputs.forking import app, ask\nask('warm-up')\n")
    flags = ("--preload", "--workers", "2", "--worker-class", "asgi", "--bind", "127.0.0.1:{port}")
    with Valkey(tmp_path) as valkey:
        env = {"ASGI_RECORDER_SAVE_TO": str(history), "ASGI_RECORDER_REDIS_URL": valkey.url, "PYTHONPATH": str(ROOT)}
        with spawn(sys.executable, "-m", "gunicorn", "preloaded:app", *flags, env=env, cwd=tmp_path) as server:

            def send(model):
                httpx2.post(server.url + CHAT, content=question(model=model), timeout=60).raise_for_status()

            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                list(pool.map(send, names := [f"m{number}" for number in range(10, 30)]))
            with Client(server.url) as client:
                wait_until(lambda: sorted(record.model for record in client.records()) == [*names, "warm-up"])
    assert saved(history) == [*names, "warm-up"]
