import os
from pathlib import Path

from asgi_recorder import Recorder


def token_file():
    return Path(os.environ["XDG_STATE_HOME"], "asgi-recorder", "token")


def shared_token():
    """What the file has once a feed has started."""
    assert Recorder().app
    return token_file().read_text().strip()
