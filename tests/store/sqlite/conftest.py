import pytest

from tests.support.asgi import recorded


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "records.db"


@pytest.fixture
def worker(path):
    """Makes a host on the file. `stop(app)` is its normal shutdown."""
    recorders = []

    def make(app=None, **options):
        recorder, wrapped = recorded(app, **{"database": path} | options)
        recorders.append(recorder)
        return wrapped

    yield make
    for recorder in recorders:
        recorder._parts.flush()
