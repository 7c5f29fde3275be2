import base64
import concurrent.futures
import io
import stat
import sys

import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from tests.support.asgi import FEED, call, get, host, recorded
from tests.web.support import shared_token, token_file


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize("route", ["", "/", "/stream", "/stats", "/export", "/metrics", "/some-id", "/ui-not"])
@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_the_feed_is_closed_by_default_even_to_local_callers(route, method):
    reply = await call(RecorderMiddleware(host()), method, FEED + route)
    assert reply.status == 401 and "asgi-recorder/token" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        ("Bearer sécret", 200),
        ("bearer  sécret", 200),
        (basic("anyone:sécret"), 200),
        (basic("sécret:"), 401),
        (basic("sécret"), 401),
        ("Basic !!é", 401),
        ("Bearer sécre", 401),
        ("Bearer ", 401),
        ("sécret", 401),
    ],
)
async def test_the_token_is_a_bearer_or_a_basic_password(authorization, status, caplog):
    app = RecorderMiddleware(host(), token="sécret")
    assert (await get(app, "?token=s%C3%A9cret", headers={"authorization": authorization})).status == status
    assert "cret" not in caplog.text and not token_file().exists()


async def test_a_generated_token_is_private_and_shared_and_the_log_says_where(caplog):
    first, second = RecorderMiddleware(host()), RecorderMiddleware(host())
    token = token_file().read_text().strip()
    assert len(token) >= 32 and token not in caplog.text
    assert caplog.messages[0].endswith(f"{FEED}/ui (its token is in {token_file()})")
    assert stat.S_IMODE(token_file().stat().st_mode) == 0o600
    for app in (first, second):
        assert (await get(app, headers={"authorization": f"Bearer {token}"})).status == 200


def test_workers_that_start_together_agree_on_one_token():
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda _: shared_token(), range(16)))) == 1
    assert [path.name for path in token_file().parent.iterdir()] == ["token"]


@pytest.mark.parametrize(("content", "mode"), [("known", 0o644), ("", 0o600)])
def test_a_token_file_that_is_empty_or_readable_by_others_is_replaced(content, mode):
    token_file().parent.mkdir()
    token_file().write_text(content)
    token_file().chmod(mode)
    assert len(shared_token()) > 32 and token_file().read_text().strip() == shared_token()


async def test_where_no_file_can_be_written_the_token_lives_in_memory(tmp_path, caplog, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    (tmp_path / "asgi-recorder").write_text("in the way")
    app = RecorderMiddleware(host())
    token = terminal.getvalue().partition("#token=")[2].strip()
    assert token not in caplog.text and "set ASGI_RECORDER_TOKEN" in caplog.text
    assert (await get(app, headers={"authorization": f"Bearer {token}"})).status == 200


def test_a_recorder_that_serves_nothing_makes_no_token(caplog):
    RecorderMiddleware(host(), recorder=Recorder(path=None))
    assert not token_file().exists() and not caplog.messages


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("127.0.0.1", {"host": "127.0.0.1:8000"}, 200),
        ("::1", {"host": "[::1]:8000"}, 200),
        ("::ffff:127.0.0.1", {"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ("testclient", {"host": "testserver"}, 200),
        ("192.0.2.1", {}, 401),
        (None, {}, 401),
        ("127.0.0.1", {"host": "testserver"}, 401),
        ("127.0.0.1", {"host": "rebound.example"}, 401),
        ("127.0.0.1", {"host": "localhost.example"}, 401),
        ("127.0.0.1", {"host": "[bad"}, 401),
        ("127.0.0.1", {"origin": "https://other.example"}, 401),
        ("127.0.0.1", {"origin": "http://localhost:3000"}, 401),
        ("127.0.0.1", {"origin": "null"}, 401),
        ("127.0.0.1", {"forwarded": "for=192.0.2.1"}, 401),
        ("127.0.0.1", {"x-forwarded-proto": "https"}, 401),
        ("127.0.0.1", {"x-real-ip": "127.0.0.1"}, 401),
    ],
)
async def test_allow_local_admits_only_direct_local_callers(peer, headers, status):
    assert (await get(recorded()[1], headers=headers, client=peer and (peer, 1))).status == status


async def is_admin(request):
    return request.headers["x-role"] == "admin"


@pytest.mark.parametrize("authorize", [is_admin, lambda request: request.headers["x-role"] == "admin"])
async def test_authorize_replaces_both_rules_and_an_exception_refuses(authorize):
    _, app = recorded(authorize=authorize, token="t")
    assert (await get(app, headers={"x-role": "admin"}, client=("192.0.2.1", 1))).status == 200
    assert (await get(app, headers={"x-role": "guest", "authorization": "Bearer t"})).status == 403
    assert (await get(app)).status == 403
