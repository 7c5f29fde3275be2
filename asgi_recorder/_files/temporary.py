"""A private folder for a database that must have a name. It holds prompts, so it goes however the command ends."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from asgi_recorder._files.problems import cannot_copy

_REMOVE_AT_END_OF_INPUT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A second process waits for this one to end, so that a signal that kills it leaves nothing either."""
    try:
        folder = tempfile.mkdtemp(prefix="asgi-recorder-")
    except OSError as error:
        raise cannot_copy(error) from None
    try:
        command = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_END_OF_INPUT, folder]
        hidden = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=hidden, stderr=hidden, start_new_session=True):
            yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
