import pytest

from tests.support.asgi import recorded
from tests.support.servers import wait_until
from tests.support.valkey import Valkey


@pytest.fixture
def valkey(tmp_path, request):
    with Valkey(tmp_path, *getattr(request, "param", ())) as server:
        yield server


@pytest.fixture
def closing(valkey):
    """Takes a Redis store, to end its threads and connections before the server stops."""
    stores = []
    yield lambda store: stores.append(store) or store
    for store in stores:
        assert store._worker.flush(30) and store.queue.flush(30)
        wait_until(lambda store=store: store._follower is None)
        store._stream._client.close()


@pytest.fixture
def worker(valkey, closing):
    def make(app=None, **options):
        recorder, wrapped = recorded(app, **{"redis_url": valkey.url} | options)
        closing(recorder._parts.store)
        return wrapped

    return make
