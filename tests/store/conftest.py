import pytest

from asgi_recorder import RecorderMiddleware
from tests.store.sqlite.support import stop
from tests.support.asgi import host, recorded
from tests.support.valkey import Valkey


@pytest.fixture
def valkey(tmp_path, request):
    with Valkey(tmp_path, *getattr(request, "param", ())) as server:
        yield server


@pytest.fixture
def closing(valkey):
    """Takes a recorder on Redis, to let it finish before the server stops."""
    recorders = []
    yield lambda recorder: recorders.append(recorder) or recorder
    for recorder in recorders:
        stop(RecorderMiddleware(host(), recorder=recorder))


@pytest.fixture
def worker(valkey, closing):
    def make(app=None, **options):
        recorder, wrapped = recorded(app, **{"redis_url": valkey.url} | options)
        closing(recorder)
        return wrapped

    return make


@pytest.fixture(params=["memory", "redis", "database", "postgres"])
def on_each_store(request, tmp_path):
    """Makes hosts that record in one store of each kind. A new kind is added here, and in test_backends.py."""
    recorders, place = [], {"database": tmp_path / "records.db"} if request.param == "database" else {}
    if request.param == "redis":
        place = {"redis_url": request.getfixturevalue("valkey").url}
    if request.param == "postgres":
        place = {"database": request.getfixturevalue("postgres_url")}

    def make(app=None, **options):
        recorder, wrapped = recorded(app, **place | options)
        recorders.append(recorder)
        return wrapped

    make.kind, make.recorders, make.place = request.param, recorders, place
    yield make
    for recorder in recorders:
        stop(RecorderMiddleware(host(), recorder=recorder))
