"""The recorder's own lock on a database: many readers or one writer, across threads and processes.

SQLite's locks are not enough. A process loses them when any of its code closes a descriptor of the file, and before
3.51.3 they let a checkpoint race with a writer. This is a `flock`, which belongs to one descriptor. It is on the
folder, so it holds while the file is moved or replaced, and needs no file of its own.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.sqlite.problems import Cause

if sys.platform != "win32":
    import fcntl

_READER_WAIT_SECONDS, _WRITER_WAIT_SECONDS = 10.0, 0.5
_READER_POLL_SECONDS, _WRITER_POLL_SECONDS = 0.001, 0.004
"""So a reader usually goes first when a writer lets go."""
_SIGN_AFTER_SECONDS = 0.05
_SIGN_LASTS_SECONDS = 0.1
_GIVE_WAY_SECONDS = 0.5

_descriptors: set[int] = set()


@contextlib.contextmanager
def locked(path: str, is_writer: bool) -> Iterator[bool]:
    """Yields False where a folder cannot be locked, as on Windows. Raises `Unavailable` if the wait is too long."""
    try:
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    except PermissionError:
        descriptor = None
    if descriptor is None:
        yield False
        return
    _descriptors.add(descriptor)
    try:
        yield (_wait_to_write if is_writer else _wait_to_read)(descriptor, f"{path}-wait")
    finally:
        if descriptor in _descriptors:
            # Closing would not release it while a child that is being started has a copy of the descriptor.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _descriptors.discard(descriptor)
            os.close(descriptor)


def _wait_to_read(descriptor: int, sign: str) -> bool:
    started = time.monotonic()
    while _is_fresh(sign) and time.monotonic() - started < _GIVE_WAY_SECONDS:
        time.sleep(_WRITER_POLL_SECONDS)
    while (is_held := _try(descriptor, fcntl.LOCK_SH)) is False:
        if time.monotonic() - started > _READER_WAIT_SECONDS:
            raise Unavailable(Cause.LOCKED, is_temporary=True)
        time.sleep(_READER_POLL_SECONDS)
    return bool(is_held)


def _wait_to_write(descriptor: int, sign: str) -> bool:
    """Reads that overlap would keep a writer out for ever. So it makes the file `sign`, and new readers give way."""
    started, has_sign = time.monotonic(), False
    try:
        while (is_held := _try(descriptor, fcntl.LOCK_EX)) is False:
            if (waited := time.monotonic() - started) > _WRITER_WAIT_SECONDS:
                raise Unavailable(Cause.LOCKED, is_temporary=True)
            if waited > _SIGN_AFTER_SECONDS and _try(descriptor, fcntl.LOCK_SH):  # then it is readers that have it
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                has_sign = True
                with contextlib.suppress(OSError):
                    os.close(os.open(sign, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
                    os.utime(sign)
            time.sleep(_WRITER_POLL_SECONDS)
        return bool(is_held)
    finally:
        if has_sign:
            with contextlib.suppress(OSError):
                os.unlink(sign)


def _try(descriptor: int, kind: int) -> bool | None:
    """`None` if the file system has no such lock."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _is_fresh(sign: str) -> bool:
    """A writer that was killed may have left one."""
    try:
        return abs(time.time() - os.stat(sign).st_mtime) < _SIGN_LASTS_SECONDS
    except OSError:
        return False


def _close_in_child() -> None:
    """Or the child would hold its parent's lock, were the parent killed."""
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
