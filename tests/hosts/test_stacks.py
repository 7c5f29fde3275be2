"""Beside other middleware, under a prefix, and behind nginx."""

import contextlib
import json

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.routing import Mount, Route

from asgi_recorder import RecorderMiddleware
from tests.hosts.apps import bare_fastapi, bare_starlette
from tests.hosts.checks import TOKEN, check_service
from tests.support.asgi import FEED, chat_reply, question
from tests.support.docs import recipe
from tests.support.parts import program
from tests.support.servers import free_port, serve, spawn

NEIGHBOURS = {
    "gzip": (GZipMiddleware, {"minimum_size": 1}),
    "cors": (CORSMiddleware, {"allow_origins": ["*"], "allow_methods": ["*"]}),
    "base": (BaseHTTPMiddleware, {"dispatch": lambda request, call_next: call_next(request)}),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
@pytest.mark.parametrize("is_outside", [True, False], ids=["outside", "inside"])
def test_beside_other_middleware(neighbour, is_outside, tmp_path):
    async def whole(request):
        await request.body()
        return Response(chat_reply(), media_type="application/json")

    app = bare_starlette()
    app.routes.append(Route("/whole/completions", whole, methods=["POST"]))
    layers = [NEIGHBOURS[neighbour], (RecorderMiddleware, {"token": "t0ken"})]
    for layer, options in layers if is_outside else reversed(layers):
        app.add_middleware(layer, **options)
    with serve(app) as url:
        check_service(url, tmp_path / "gate")
        reply = httpx2.post(f"{url}/whole/completions", content=question(model="w"))
        assert reply.headers.get("content-encoding") == ("gzip" if neighbour == "gzip" else None)
        (record,) = httpx2.get(f"{url}{FEED}?model=w", headers=TOKEN).json()[0]["records"]
        assert (record["state"], record["response"]) == ("completed", reply.text)


def test_inside_a_mount(tmp_path):
    with serve(Starlette(routes=[Mount("/llm", RecorderMiddleware(bare_starlette(), token="t0ken"))])) as url:
        check_service(f"{url}/llm", tmp_path / "gate")


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
def test_around_an_app_that_sets_its_own_root_path(tmp_path):
    with serve(RecorderMiddleware(bare_fastapi(root_path="/api"), token="t0ken")) as url:
        check_service(f"{url}/api", tmp_path / "gate")


@contextlib.contextmanager
def nginx(folder, location):
    port = free_port()
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}\n"
        f"http {{ access_log off; gzip on; gzip_types *; {temporary}\n"
        f"server {{ listen 127.0.0.1:{port};\n{location} }} }}"
    )
    with spawn(program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf", port=port) as running:
        yield running.url


def test_behind_the_manuals_nginx_streams_stay_live_and_nobody_is_local(tmp_path):
    app = RecorderMiddleware(bare_starlette(), token="t0ken", allow_local=True)
    with serve(app, root_path="/llm") as inner:
        location = recipe("Behind a proxy", "nginx").replace("http://127.0.0.1:8000", inner)
        with nginx(tmp_path, location) as url:
            check_service(f"{url}/llm", tmp_path / "gate")


def test_behind_a_plain_proxy_pass_the_feed_is_closed_and_is_not_buffered(tmp_path):
    app = RecorderMiddleware(bare_starlette(), token="t0ken", keepalive=0.05)
    with serve(app) as inner, nginx(tmp_path, f"location / {{ proxy_pass {inner}; }}") as url:
        assert httpx2.get(url + FEED).status_code == 401
        with httpx2.stream("GET", f"{url}{FEED}/stream", headers=TOKEN, timeout=10) as feed:
            lines = feed.iter_lines()
            assert json.loads([next(lines) for _ in range(3)][2][6:]) == {"status": "connected"}
            assert [next(lines) for _ in range(3)] == ["", ": keep-alive", ": keep-alive"]
