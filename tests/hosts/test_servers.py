import sys

import httpx2
import pytest

from tests.hosts.checks import ENV, TOKEN, check_service
from tests.support.asgi import CHAT, FEED
from tests.support.docs import recipe
from tests.support.parts import ROOT
from tests.support.servers import spawn

SERVERS = {
    "uvicorn": "uvicorn --factory {app} --port {port}",
    "hypercorn": "hypercorn {app}() --bind 127.0.0.1:{port}",
    "hypercorn-trio": "hypercorn {app}() --bind 127.0.0.1:{port} --worker-class trio",
    "granian": "granian --interface asgi --factory {app} --port {port}",
}
FRAMEWORKS = ("starlette", "fastapi", "litestar", "quart", "django")
ASYNCIO_ONLY = ("quart", "django")
PAIRS = [(app, server) for app in FRAMEWORKS for server in SERVERS if "trio" not in server or app not in ASYNCIO_ONLY]


@pytest.mark.parametrize(("app", "server"), [*PAIRS, ("like_vllm", "uvicorn")])
def test_it_records_streams_live_and_lets_the_server_stop(app, server, tmp_path):
    command = SERVERS[server].replace("{app}", f"tests.hosts.apps:{app}").split()
    with spawn(sys.executable, "-m", *command, env=ENV) as running:
        check_service(running.url, tmp_path / "gate")
        with httpx2.stream("GET", f"{running.url}{FEED}/stream", headers=TOKEN, timeout=20) as feed:
            running.process.terminate()
            running.process.wait(20)
            # Hypercorn's workers get no signal. It cuts the feed itself, after its three seconds of grace.
            assert "hypercorn" in server or feed.read().startswith(b"event: connected")
        assert f"{FEED}/ui" in running.output and "a record was lost" not in running.output


LIKE_SGLANG = """
import multiprocessing, uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from tests.support.asgi import host

app = Starlette(routes=[Mount("/", host())])

def key_check(inner):
    def checked(scope, receive, send):
        is_allowed = scope["type"] != "http" or (b"authorization", b"Bearer theirs") in scope["headers"]
        return (inner if is_allowed else Response(status_code=401))(scope, receive, send)
    return checked

def launch_server(port):
    scheduler = multiprocessing.get_context("spawn").Process(target=print)
    scheduler.start()
    scheduler.join()
    assert scheduler.exitcode == 0
    app.add_middleware(key_check)
    uvicorn.run(app, port=port)
"""


def test_the_sglang_recipe_survives_its_processes_and_stands_outside_its_key_check(tmp_path):
    (tmp_path / "sglang/srt/entrypoints").mkdir(parents=True)
    (tmp_path / "sglang/srt/entrypoints/http_server.py").write_text(LIKE_SGLANG)
    (tmp_path / "sglang/srt/server_args.py").write_text("prepare_server_args = lambda words: int(words[0])")
    (tmp_path / "serve.py").write_text(recipe("SGLang"))
    with spawn(sys.executable, tmp_path / "serve.py", "{port}", env=ENV | {"PYTHONPATH": str(ROOT)}) as running:
        assert httpx2.post(running.url + CHAT, headers={"authorization": "Bearer theirs"}).status_code == 200
        assert httpx2.get(running.url + FEED, headers=TOKEN).json()[0]["count"] == 1


@pytest.mark.parametrize("server", SERVERS)
def test_a_bad_setting_stops_the_server_and_names_itself(server):
    command = SERVERS[server].replace("{app}", "tests.hosts.apps:fastapi").split()
    with spawn(sys.executable, "-m", *command, env={"ASGI_RECORDER_MAX_AGE": "soon"}, wait=False) as running:
        running.process.wait(60)
        assert "max_age (from ASGI_RECORDER_MAX_AGE) must be" in running.output
