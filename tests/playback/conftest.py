import pytest

from tests.playback.echo import Echo
from tests.support.servers import serve


@pytest.fixture(scope="session")
def served_echo():
    with serve(echo := Echo(), lifespan="off") as echo.url:
        yield echo


@pytest.fixture
def echo(served_echo):
    served_echo.requests.clear()
    return served_echo


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recordings" / "calls.json"
