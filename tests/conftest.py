import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """Keeps the user's own settings and token file out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ASGI_RECORDER_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
