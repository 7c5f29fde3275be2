"""Runs a runner, and ends it when the engine has gone, however that went.

    python guard.py PARENT FOLDER MODEL COMMAND...

The engine holds the other end of standard input, so even SIGKILL closes it. A process forked from the engine would
keep it open, which is why the parent's id is watched too. MODEL is there to be seen by other engines. This file is a
script that imports nothing of ours.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

ENDED = "guard: the runner ended with status "
_PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, folder, _, *command = sys.argv[1:]
    try:
        runner = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, preexec_fn=_die_with_guard if sys.platform == "linux" else None
        )
        signal.signal(signal.SIGTERM, lambda *_: runner.kill())
        ended = threading.Event()
        for wait in (lambda: os.read(0, 1), runner.wait):
            threading.Thread(target=_set_after, args=[wait, ended], daemon=True).start()
        # On Windows a launcher may stand between the engine and us, and nothing forks.
        while not ended.wait(0.5) and (sys.platform == "win32" or os.getppid() == int(parent)):
            pass
        # A runner holds nothing that needs saving, and llama.cpp can hang or crash on a gentler way out.
        runner.kill()
        status = runner.wait()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    print(f"\n{ENDED}{status}", flush=True)


def _set_after(wait: Callable[[], object], event: threading.Event) -> None:
    wait()
    event.set()


def _die_with_guard() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main()
