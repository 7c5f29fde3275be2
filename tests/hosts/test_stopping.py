"""However a server is asked to stop, what it has answered is written, also for an app that has no lifespan."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.hosts.checks import ENV
from tests.store.sqlite.support import texts_in_the_file_alone
from tests.support.asgi import CHAT
from tests.support.servers import spawn, wait_until
from tests.support.valkey import Valkey

DJANGO = "tests.hosts.test_stopping:django"
UVICORN = f"uvicorn --factory {DJANGO} --port {{port}}"
SERVERS = {
    "uvicorn": UVICORN,
    "uvicorn, lifespan off": f"{UVICORN} --lifespan off --workers 2",
    "gunicorn": f"gunicorn {DJANGO}() --bind 127.0.0.1:{{port}} --preload -k uvicorn.workers.UvicornWorker",
    "hypercorn": f"hypercorn {DJANGO}() --bind 127.0.0.1:{{port}}",
    "granian": f"granian --interface asgi --factory {DJANGO} --port {{port}}",
}


def django():
    """Its queues write only when they are flushed, so no test passes by being slow to stop."""
    from asgi_recorder._runtime import queues
    from tests.hosts import apps

    assert queues._LINGER_SECONDS
    queues._LINGER_SECONDS = 600
    return apps.django()


def chat(url, text, gate):
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "gate": str(gate)}
    return httpx2.stream("POST", url + CHAT, json=body, timeout=60)


def stop_during_a_stream(server, env, folder):
    with spawn(sys.executable, "-m", *SERVERS[server].split(), env=ENV | env) as running:
        with chat(running.url, "before", folder) as response:
            response.read()
        with chat(running.url, "during", folder / "gate") as response, ThreadPoolExecutor() as pool:
            reply = pool.submit(response.read)
            running.process.terminate()
            if "uvicorn" in SERVERS[server]:
                wait_until(lambda: "Shutting down" in running.output)
            (folder / "gate").touch()
            assert b"[DONE]" in reply.result()
        running.process.wait(60)
        return running.process.returncode


@pytest.mark.parametrize("server", SERVERS)
def test_the_files_alone_have_all(server, tmp_path):
    database, saved = tmp_path / "records.db", tmp_path / "saved.jsonl"
    env = {"ASGI_RECORDER_DATABASE": str(database), "ASGI_RECORDER_SAVE_TO": str(saved)}
    code = stop_during_a_stream(server, env, tmp_path)
    assert sorted(texts_in_the_file_alone(database)) == ["before", "during"] and saved.read_text().count("\n") == 2
    assert list(tmp_path.glob("records.db*")) == [database]
    assert server != "uvicorn" or code == -signal.SIGTERM


def test_redis_has_all(tmp_path):
    import redis

    with Valkey(tmp_path) as valkey, redis.Redis.from_url(valkey.url) as client:
        stop_during_a_stream("uvicorn", {"ASGI_RECORDER_REDIS_URL": valkey.url}, tmp_path)
        assert client.xlen("asgi-recorder:v1:records") == 2
