"""Standard output carries results and nothing else. Remarks go to standard error."""

import errno
import io
import os
import sys
from typing import Any

from rich.console import Console

from asgi_recorder._common import jsonlib
from asgi_recorder._exports.printable import one_line, printable_json

_UNLIMITED = 160


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def console(stderr: bool = False) -> Console:
    """With markup and emoji codes off, since recorded text may look like either."""
    file = sys.stderr if stderr else sys.stdout
    if isinstance(file, io.TextIOWrapper):
        file.reconfigure(errors="backslashreplace")
    made = _Console(file=file, markup=False, emoji=False, highlight=False)
    if not file.isatty() and made.width == 80:
        made.width = _UNLIMITED
    return made


def wants_json(chosen: bool | None) -> bool:
    return not sys.stdout.isatty() if chosen is None else chosen


def write_json(value: Any) -> None:
    sys.stdout.buffer.write(printable_json(jsonlib.dumps(value)) + b"\n")
    sys.stdout.buffer.flush()


def discard_output() -> None:
    """Python flushes once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def path_advice(error: OSError) -> str:
    """What to add to the system's own words about a file."""
    is_wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
    return " Check the path." if is_wrong_path else ""


def say(message: str) -> None:
    print(f"asgi-recorder: {one_line(message)}", file=sys.stderr, flush=True)
