"""Hooks the HTTP libraries of this process, for as long as a recorder is attached."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.hooks import aiohttp, httpx, threads, urllib3
from asgi_recorder._capture.hooks.hook import Hook
from asgi_recorder._capture.hooks.imports import ImportWatcher
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._runtime.log import logger
from asgi_recorder._runtime.process import renew_after_fork

LIBRARIES = {
    library.name: library
    for library in (
        httpx.HTTPX2,
        httpx.HTTPX,
        aiohttp.AIOHTTP,
        urllib3.URLLIB3,
    )
}


class _Hooks:
    def __init__(self) -> None:
        self._attached: dict[object, Capture[InFlight]] = {}
        self._hooks: dict[str, Hook] = {}
        self._refused: set[str] = set()
        self._watcher = ImportWatcher(LIBRARIES, self._install)
        self._renew_lock()
        renew_after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # a finalizer may detach, in the middle of anything

    def attach(self, capture: Capture[InFlight]) -> Callable[[], None]:
        """Has `capture` record the process's calls until the result is called. Attached twice, it gets each once."""
        key = object()
        with self._lock:
            self._attached[key] = capture
            self._watcher.start()
            if threads.__name__ not in self._hooks:
                threads.install(self._hooks.setdefault(threads.__name__, Hook(())))
            self._update()
        for name in LIBRARIES:
            if sys.modules.get(name):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)  # waits, if another thread is in the middle of importing it
                self._install(name)
        return lambda: self._detach(key)

    def _detach(self, key: object) -> None:
        with self._lock:
            if self._attached.pop(key, None) is None:
                return
            self._update()
            if not self._attached:
                self._watcher.stop()
                while self._hooks:
                    self._hooks.popitem()[1].remove()

    def _sinks(self) -> tuple[CaptureSink, ...]:
        return tuple(CaptureSink(one, takes_late_calls=True) for one in dict.fromkeys(list(self._attached.values())))

    def _update(self) -> None:
        for hook in list(self._hooks.values()):
            hook.sinks = self._sinks()

    def _install(self, name: str) -> None:
        with self._lock:
            module = sys.modules.get(name)
            # `httpx2.alias_httpx()` gives one module both names.
            if not self._attached or name in self._hooks or getattr(module, "__name__", None) != name:
                return
            if (refusal := LIBRARIES[name].hook(module, hook := Hook(self._sinks()))) is None:
                self._hooks[name] = hook
            elif name not in self._refused:
                self._refused.add(name)
                logger.warning("asgi-recorder: %s", refusal)


attach = _Hooks().attach
