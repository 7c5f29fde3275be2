import pytest

from asgi_recorder import RecorderMiddleware
from tests.cli.conftest import cli  # noqa: F401
from tests.store.sqlite.support import stop
from tests.support.asgi import host, recorded
from tests.support.postgres import Postgres


@pytest.fixture(scope="module")
def server():
    """One that a test may harm, if it leaves it running."""
    with Postgres() as running:
        yield running


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def worker(url):
    """Makes hosts that share a database and nothing else."""
    recorders = []

    def make(app=None, **options):
        recorder, wrapped = recorded(app, **{"database": url} | options)
        recorders.append(recorder)
        return wrapped

    make.recorders = recorders
    yield make
    for recorder in recorders:
        stop(RecorderMiddleware(host(), recorder=recorder))
