import sys

import pytest

from asgi_recorder.__main__ import main
from tests.cli.support import Result
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def no_default_service(monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_URL", f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def cli(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["asgi-recorder", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return Result(caught.value.code or 0, *capfd.readouterr())

    return run
