"""`save_to`: finished records appended to a JSONL file, which any number of workers may share.

The file is opened and locked anew for each batch, so it may be moved or removed at any time, by another worker's
rotation or by the operator's.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator

from asgi_recorder._exports import jsonl
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.queues import WriteQueue
from asgi_recorder._settings import Settings

if sys.platform != "win32":
    import fcntl

_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class History(Output):
    def __init__(self, path: str, settings: Settings, faults: Faults) -> None:
        self.queue = WriteQueue("save_to", self._write, faults, settings.max_bytes)
        self._faults = faults
        self._path = os.path.realpath(path) if os.path.isfile(path) else path
        self._max_file_bytes = settings.save_max_bytes
        self._backups = settings.save_backups
        try:
            os.close(self._open())
        except OSError as error:
            raise ValueError(f"asgi-recorder: save_to cannot be written: {path}: {error.strerror}") from None

    def _write(self, items: list[tuple[Stored, None]]) -> None:
        lines = [jsonl.line(stored) for stored, _ in items]
        while lines:
            with self._locked() as (descriptor, size):
                count = self._fitting(lines, size)
                self._append(descriptor, size, lines[:count])
                del lines[:count]
                if lines and sys.platform != "win32":
                    self._rotate()
            if lines and sys.platform == "win32":  # where an open file cannot be renamed
                self._rotate()

    def _fitting(self, lines: list[bytes], size: int | None) -> int:
        """An empty file takes one line of any length."""
        for count, line in enumerate(lines):
            if size and size + len(line) > self._max_file_bytes:
                return count
            size = None if size is None else size + len(line)
        return len(lines)

    def _append(self, descriptor: int, size: int | None, lines: list[bytes]) -> None:
        # After a crash the last line may be torn, and must not swallow the next.
        is_torn = size and os.lseek(descriptor, -1, os.SEEK_END) >= 0 and os.read(descriptor, 1) != b"\n"
        lead = b"\n" if is_torn and lines else b""
        data, written = lead + b"".join(lines), 0
        try:
            while written < len(data):
                written += os.write(descriptor, memoryview(data)[written:])
        except OSError as error:
            whole = data.rfind(b"\n", 0, written) + 1
            self._faults.report("save_to", error, len(lines) - data.count(b"\n", len(lead), whole))
            if size is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, size + whole)

    def _rotate(self) -> None:
        for number in range(self._backups, 1, -1):
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{self._path}.{number - 1}", f"{self._path}.{number}")
        os.replace(self._path, f"{self._path}.1")

    def _open(self) -> int:
        descriptor = os.open(self._path, _FLAGS, 0o600)
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            with contextlib.suppress(OSError):
                os.chmod(self._path, mode & 0o700)
        return descriptor

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[int, int | None]]:
        """The file that the path names now, and its size; `None` for a pipe or a device."""
        while True:
            descriptor = self._open()
            try:
                if sys.platform != "win32":
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                status = os.fstat(descriptor)
                if self._is_current(status):
                    yield descriptor, status.st_size if stat.S_ISREG(status.st_mode) else None
                    return
            finally:
                if sys.platform != "win32":
                    # Closing would not release it while a child that was forked meanwhile has the file open.
                    with contextlib.suppress(OSError):
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def _is_current(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(status, os.stat(self._path))
        except FileNotFoundError:
            return False
