"""The generated token, in a file that workers, reloads and the command line share."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path


def token_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "asgi-recorder", "token")


def read_token() -> str | None:
    """The file's token, unless somebody else could have read or planted it."""
    try:
        with token_file().open() as file:
            status = os.fstat(file.fileno())
            if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077):
                return None
            return file.read(1024).strip() or None
    except (OSError, ValueError):
        return None


def shared_token() -> str:
    """The file's token, written now if there is none. Where that cannot be done, one for this process alone."""
    if token := read_token():
        return token
    token, path = secrets.token_urlsafe(32), token_file()
    with contextlib.suppress(OSError):
        if path.is_absolute():
            _publish(token, path)
    return read_token() or token


def _publish(token: str, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(token + "\n")
        try:
            # A link appears whole, and fails for all but one of the workers that start together.
            os.link(draft, path)
        except OSError:
            if not read_token():
                os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
