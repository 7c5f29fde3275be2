import pytest

from asgi_recorder import RecorderMiddleware
from tests.store.sqlite.support import stop
from tests.support.asgi import host, recorded


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "records.db"


@pytest.fixture
def worker(path):
    """Makes a host on the file. `stop(app)` is its normal shutdown."""
    apps = []

    def make(app=None, **options):
        recorder, wrapped = recorded(app, **{"database": path} | options)
        apps.append(RecorderMiddleware(host(), recorder=recorder))
        return wrapped

    yield make
    for app in apps:
        stop(app)
