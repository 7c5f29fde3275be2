"""Loads models on demand, within a limit, and unloads idle ones.

No event loop owns this state, since a mounted app has no lifespan and may run under several loops in turn. One lock
guards it, and is never held while waiting. Each loaded model has a keeper thread that starts its runner, waits for
it to end, and starts it again if it died. Requests wait on futures that any thread may complete.

A model takes up room from the moment its keeper starts until its process has ended. When a request needs room, the
least used model is drained: those who hold it finish, and later requests for it wait their turn.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from gguf_engine._errors import ModelError, RequestError
from gguf_engine._log import log
from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners.launch import launch
from gguf_engine._runners.runner import Runner
from gguf_engine._traffic import Traffic

FIRST_BACKOFF = 0.25
MAX_BACKOFF = 30.0
STABLE_AFTER = 60.0
"""Seconds of running after which earlier deaths are forgotten."""

State = Literal["unloaded", "loading", "ready", "restarting", "unloading", "failed"]


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    state: State = "unloaded"
    runner: Runner | None = None
    keeper: threading.Thread | None = None
    unload: threading.Event = field(default_factory=threading.Event)
    users: int = 0
    last_used: float = 0.0
    restarts: int = 0
    failures: int = 0
    error: str = ""
    retry_at: float = 0.0
    log_failure: bool = True

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"id": self.spec.name, "state": self.state, "restarts": self.restarts}
        if self.state == "failed":
            report["error"] = self.error
        return report | (runner.settings if (runner := self.runner) else {})

    def back_off(self) -> float:
        self.failures += 1
        return min(FIRST_BACKOFF * 2.0 ** min(self.failures - 1, 16), MAX_BACKOFF)


class Pool:
    def __init__(self, traffic: Traffic, max_loaded: int, idle_timeout: float | None) -> None:
        self._traffic = traffic
        self._max_loaded = max_loaded
        self._idle_timeout = idle_timeout
        self._lock = threading.RLock()
        self._loaded: list[Model] = []
        self._waiters: list[tuple[Model, Future[Runner]]] = []

    @asynccontextmanager
    async def lease(self, model: Model, *, queued: bool = True) -> AsyncIterator[Runner]:
        """The model's runner, which stays loaded until the block ends."""
        turn: Future[Runner] = Future()
        # Running, so that a cancelled request cannot cancel it while a keeper completes it.
        turn.set_running_or_notify_cancel()
        try:
            with self._lock:
                self._waiters.append((model, turn))
                self._advance()
            if not turn.done() and queued:
                with self._traffic.waiting():
                    await asyncio.wrap_future(turn)
            yield turn.result() if turn.done() else await asyncio.wrap_future(turn)
        finally:
            with self._lock:
                if not turn.done():
                    self._waiters.remove((model, turn))
                elif not turn.exception():
                    model.users -= 1
                    model.last_used = time.monotonic()
                self._advance()

    def close(self, wait: bool = True) -> None:
        """Unloads everything. A later request would load its model again."""
        with self._lock:
            keepers = [model.keeper for model in self._loaded if model.keeper]
            for model in self._loaded:
                self._fail(model, RequestError(503, "shutting_down", "The engine is shutting down."))
                self._unload(model)
        for keeper in keepers if wait else ():
            keeper.join(10)

    def _advance(self) -> None:
        """Serves the waiters, oldest first, as far as the models that are loaded allow."""
        draining: set[Model] = set()
        homeless: set[Model] = set()
        for model, turn in list(self._waiters):
            if turn.done() or model in homeless:
                continue
            if model in self._loaded:
                if model.state == "ready" and model not in draining:
                    self._grant(model, turn)
            elif model.state == "failed" and time.monotonic() < model.retry_at:
                self._fail(model, _load_failed(model))
            elif len(self._loaded) < self._max_loaded:
                self._load(model)
            else:
                homeless.add(model)
                others = [other for other in self._loaded if other not in draining]
                if victim := min(others, key=_reluctance, default=None):
                    draining.add(victim)
                    if victim.state == "ready" and not victim.users:
                        self._unload(victim)

    def _grant(self, model: Model, turn: Future[Runner]) -> None:
        if model.runner and not model.runner.ended.is_set():
            self._waiters.remove((model, turn))
            model.users += 1
            turn.set_result(model.runner)

    def _fail(self, model: Model, error: RequestError) -> None:
        for waiter in [waiter for waiter in self._waiters if waiter[0] is model]:
            self._waiters.remove(waiter)
            waiter[1].set_exception(error)

    def _load(self, model: Model) -> None:
        self._loaded.append(model)
        model.state = "loading"
        model.unload.clear()
        model.keeper = threading.Thread(target=self._keep, args=[model], name="gguf-engine-keeper", daemon=True)
        model.keeper.start()

    def _unload(self, model: Model) -> None:
        model.state = "unloading"
        model.unload.set()
        if model.runner:
            model.runner.ended.set()

    def _keep(self, model: Model) -> None:
        error = ""
        try:
            while self._run(model):
                pass
        except ModelError as failure:
            error = str(failure)
            if model.log_failure and not model.unload.is_set():
                log().error("%s", error)
        except Exception as fault:
            log().exception("Loading %s failed.", model.spec.name)
            error = f"{model.spec.name} cannot be loaded: {fault}"
        with self._lock:
            self._loaded.remove(model)
            model.state = "unloaded"
            if error and not model.unload.is_set():
                model.state, model.error, model.retry_at = "failed", error, time.monotonic() + model.back_off()
                self._fail(model, _load_failed(model))
            self._advance()

    def _run(self, model: Model) -> bool:
        """One life of a runner. Returns whether to start another."""
        runner = launch(model.spec, model.unload)
        born = time.monotonic()
        try:
            with self._lock:
                if model.unload.is_set():
                    return False
                model.state, model.runner, model.last_used = "ready", runner, born
                # All who waited go now, ahead of other models' requests, so that one load serves as many as it can.
                for wanted, turn in list(self._waiters):
                    if wanted is model:
                        self._grant(model, turn)
                self._advance()
            while not runner.ended.wait(self._unload_if_idle(model)):
                pass
            with self._lock:
                model.runner = None
                if not model.unload.is_set():
                    model.state = "restarting"
        finally:
            cause = runner.close()
        if time.monotonic() - born > STABLE_AFTER:
            model.failures = 0
        if model.unload.is_set():
            log().info("Unloaded %s.", model.spec.name)
            return False
        model.restarts += 1
        delay = model.back_off()
        log().error("The runner of %s %s. Restarting in %.2g s.", model.spec.name, cause, delay)
        return not model.unload.wait(delay)

    def _unload_if_idle(self, model: Model) -> float | None:
        """Returns how long until the model could next be idle for long enough."""
        if self._idle_timeout is None:
            return None
        with self._lock:
            left = self._idle_timeout - (0 if model.users else time.monotonic() - model.last_used)
            if left <= 0:
                self._unload(model)
            return min(max(left, 0.01), 3600)


def _reluctance(model: Model) -> tuple[bool, bool, bool, float]:
    """Orders models by how little it costs to give up their room."""
    return model.state != "unloading", model.state != "ready", model.users > 0, model.last_used


def _load_failed(model: Model) -> RequestError:
    return RequestError(503, "model_load_failed", model.error, "model")
