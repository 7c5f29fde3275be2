import os
import signal

import pytest

# A shell ignores Ctrl-C for what it starts in the background, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """Keeps the user's own settings and token file out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ASGI_RECORDER_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # llama.cpp's threads spin while they wait for each other, and on a busy machine then hardly get on.
        patch.setenv("GOMP_SPINCOUNT", "300")
        yield
