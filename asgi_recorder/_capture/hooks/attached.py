"""Hooks the HTTP libraries of this process, for as long as a recorder is attached."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from asgi_recorder._capture.call import LocalPlayer, Sink
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._capture.hooks import aiohttp, httpx, threads, unplayed_sockets, urllib3, websockets
from asgi_recorder._capture.hooks.hook import Hook
from asgi_recorder._capture.hooks.imports import ImportWatcher
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.socket_tap import open_tap
from asgi_recorder._runtime.log import logger
from asgi_recorder._runtime.process import renew_after_fork

LIBRARIES = {
    library.name: library
    for library in (
        httpx.HTTPX2,
        httpx.HTTPX,
        aiohttp.AIOHTTP,
        urllib3.URLLIB3,
        *websockets.CLIENTS,
        *unplayed_sockets.CLIENTS,
    )
}


class _Attached(NamedTuple):
    capture: Capture[InFlight]
    player: LocalPlayer | None
    sink: Sink | None


class _Hooks:
    def __init__(self) -> None:
        self._attached: dict[object, _Attached] = {}
        self._hooks: dict[str, Hook] = {}
        self._refused: set[str] = set()
        self._watcher = ImportWatcher(LIBRARIES, lambda name: self._install(name, self._player() is not None))
        self._renew_lock()
        renew_after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # a finalizer may detach, in the middle of anything

    def attach(
        self, capture: Capture[InFlight], player: LocalPlayer | None = None, sink: Sink | None = None
    ) -> Callable[[], None]:
        """Has `capture` record the process's calls until the result is called. Attached twice, it gets each once.

        Meanwhile `sink` gets them too, and the latest `player` answers them.
        """
        key = object()
        with self._lock:
            self._attached[key] = _Attached(capture, player, sink)
            self._watcher.start()
            if threads.__name__ not in self._hooks:
                threads.install(self._hooks.setdefault(threads.__name__, Hook(())))
            self._update()
        try:
            for name in LIBRARIES:
                if sys.modules.get(name):
                    with contextlib.suppress(Exception):
                        importlib.import_module(name)  # waits, if another thread is in the middle of importing it
                    self._install(name, must_hook=player is not None)
        except BaseException:
            self._detach(key)
            raise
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

    def _sinks(self) -> tuple[Sink, ...]:
        attached = list(self._attached.values())
        sinks: list[Sink] = [CaptureSink(one.capture, takes_late_calls=True) for one in attached]
        return tuple(dict.fromkeys(sinks + [one.sink for one in attached if one.sink is not None]))

    def _player(self) -> LocalPlayer | None:
        return next((one.player for one in list(self._attached.values())[::-1] if one.player is not None), None)

    def _update(self) -> None:
        for hook in list(self._hooks.values()):
            hook.sinks, hook.player = self._sinks(), self._player()

    def _install(self, name: str, must_hook: bool) -> None:
        with self._lock:
            module = sys.modules.get(name)
            # `httpx2.alias_httpx()` gives one module both names.
            if not self._attached or name in self._hooks or getattr(module, "__name__", None) != name:
                return
            hook = Hook(self._sinks(), self._player(), open_tap)
            if (refusal := LIBRARIES[name].hook(module, hook)) is None:
                self._hooks[name] = hook
            elif must_hook:
                raise RuntimeError(f"Playback cannot keep model calls off the network, since {refusal}")
            elif name not in self._refused:
                self._refused.add(name)
                logger.warning("asgi-recorder: %s", refusal)


attach = _Hooks().attach
