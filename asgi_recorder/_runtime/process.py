"""This process's name and its records' ids, and what is made anew after a fork, as under gunicorn's `--preload`."""

import itertools
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

_renewals: "weakref.WeakKeyDictionary[object, Callable[[Any], None]]" = weakref.WeakKeyDictionary()

no_fork = threading.RLock()
"""Hold it around an import in a background thread. A child forked meanwhile would wait for that import for ever."""


def renew_after_fork(method: Callable[[], None]) -> None:
    """Has a forked child call this method, for as long as its object lives. One method for each object.

    A child has none of its parent's threads, so their locks may stay held and their work half done.
    """
    assert isinstance(method, MethodType)
    _renewals[method.__self__] = method.__func__


def _renew_all() -> None:
    for owner, renew in list(_renewals.items()):
        renew(owner)


class _Process:
    def __init__(self) -> None:
        self._renew()
        renew_after_fork(self._renew)

    def _renew(self) -> None:
        self.prefix = secrets.token_hex(6)
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.ids = map(f"{self.prefix}-".__add__, map(repr, itertools.count(1)))


process = _Process()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
    os.register_at_fork(after_in_child=_renew_all)
