"""Finds the processes of one run. They may have left its process tree, but they keep its variables."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

_START_SLACK_SECONDS = 2.0
_MAX_SCANS = 3


class Processes:
    def __init__(self, mark: str, root: int) -> None:
        """`mark` is text that only this run's variables have. `root` is the id of `run`'s own process."""
        self._mark, self._root, self._started_at = mark, root, time.time()
        self._survivor: psutil.Process | None = None

    def has_port(self, port: int) -> bool:
        """Whether one of them has connected from this port."""
        for process in self._candidates():
            with contextlib.suppress(psutil.Error):
                is_below = any(parent.pid == self._root for parent in process.parents())
                connections = process.net_connections("tcp") if is_below or self._is_marked(process) else []
                if any(connection.laddr[1] == port for connection in connections):
                    return True
        return False

    def has_survivor(self) -> bool:
        """Whether one may still need the proxy. Until the last one found has ended, no other is looked for."""
        with contextlib.suppress(psutil.Error):
            if self._survivor and self._survivor.is_running() and self._survivor.status() != psutil.STATUS_ZOMBIE:
                return True
        for process in self._candidates():
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and self._is_marked(process):
                    self._survivor = process
                    return True
        return False

    def _candidates(self) -> Iterator[psutil.Process]:
        """Those that began after the run. A daemon may fork and exit meanwhile, so it looks again for new ones."""
        seen = {os.getpid(), self._root}
        for _ in range(_MAX_SCANS):
            for pid in sorted(set(psutil.pids()) - seen, reverse=True):
                seen.add(pid)
                with contextlib.suppress(psutil.Error):
                    if (process := psutil.Process(pid)).create_time() > self._started_at - _START_SLACK_SECONDS:
                        yield process

    def _is_marked(self, process: psutil.Process) -> bool:
        """A daemon may hide its variables, or write its title over them. Such an orphan is taken to be ours."""
        with contextlib.suppress(psutil.AccessDenied):
            if variables := process.environ():
                return any(self._mark in value for value in variables.values())
        is_orphan = (parent := process.parent()) is None or parent.pid == 1 or parent.name() == "systemd"
        return is_orphan and process.uids().real == os.getuid() and bool(process.cmdline()) and _shares_network(process)


def _shares_network(process: psutil.Process) -> bool:
    """On Linux, each network namespace has a table of its own. It can be seen where the namespace itself cannot."""
    try:
        return os.path.samefile(f"/proc/{process.pid}/net/tcp", "/proc/self/net/tcp")
    except OSError:
        return not psutil.LINUX
