"""Hooks a Python process below `run`.

A call's record is made and sent to `run` as the call ends, by the thread that ends it. Nothing waits in a queue, so
nothing is lost however the process ends, and the process needs neither a database nor the list prices.
"""

import _socket
import atexit
import contextlib
import functools
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from asgi_recorder._capture import hooks
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._cli.run import handover, inheritance
from asgi_recorder._common import jsonlib
from asgi_recorder._live.hub import Hub
from asgi_recorder._outputs.base import Origin, Output
from asgi_recorder._pipeline import Pipeline
from asgi_recorder._records.record import Stored
from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import read_settings
from asgi_recorder._store.memory import MemoryStore

_EXIT_SECONDS = 2.0


@functools.cache
def start() -> None:
    """If this raises, the process is left as it was, and so uses the proxy."""
    folder = os.environ[handover.VARIABLE]
    with open(os.path.join(folder, handover.PLAN), encoding="ascii") as file:
        plan: handover.Plan = json.load(file)
    if plan["version"] != handover.VERSION:
        return
    settings = read_settings({}, plan["settings"])
    sender = _Sender(os.path.join(folder, handover.SOCKET))
    sender.deliver(b"")  # a sandbox may forbid it

    hub, worker, faults = Hub(has_deltas=False), _InPlace(), _SentFaults(sender)
    settings.build_context.billing.price_list = sender.prices
    pipeline = Pipeline(settings, _NoStore(settings, hub, worker, faults), [sender], hub, faults)
    capture = Capture[InFlight](settings, pipeline, hub, worker, faults)
    # A call to the proxy, whose address a script may have passed on as an argument, is recorded there.
    selects, proxies = capture.selects_outbound, {("127.0.0.1", port) for port in plan["ports"]}
    capture.selects_outbound = lambda scope: selects(scope) and tuple(scope["server"]) not in proxies

    logger.addFilter(sender.keeps_log)
    detach = hooks.attach(capture)
    try:
        inheritance.restore(plan["variables"], folder)
    except Exception:
        detach()
        raise
    _end_calls_at_exit(capture)


class _PriceQuestion(threading.local):
    """Stands in for the list prices, which `run` has loaded."""

    arguments: tuple[Any, ...] | None = None

    def cost(self, *arguments: Any) -> None:
        self.arguments = arguments


class _Sender(Output):
    def __init__(self, path: str) -> None:
        self._path = path
        self.prices = _PriceQuestion()

    def send(self, stored: Stored, origin: Origin) -> None:
        asked, self.prices.arguments = self.prices.arguments, None
        # The question of a record that `redact` dropped is still there.
        is_own = asked and abs(asked[-1] - stored.started_at) < 1e-6
        price = jsonlib.dumps([list(asked[0]), *asked[1:]] if asked and is_own else None)
        message = b'{"record":%s,"config":%s,"price":%s}' % (stored.to_json(), stored.config or b"null", price)
        with contextlib.suppress(FileNotFoundError, ConnectionError):  # `run` has ended
            self.deliver(message)

    def log(self, text: str) -> None:
        with contextlib.suppress(Exception):
            self.deliver(jsonlib.dumps({"log": text}))

    def keeps_log(self, record: logging.LogRecord) -> bool:
        """What the hooks log goes to `run`. The rest comes from a recorder that the program has made itself."""
        if is_ours := record.pathname.startswith(os.path.dirname(hooks.__file__)):
            self.log(record.getMessage())
        return not is_ours

    def deliver(self, message: bytes) -> None:
        # Not `socket.socket`, which gevent and test tools replace.
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(handover.SEND_SECONDS)
            connection.connect(self._path)
            if message:
                connection.sendall(message, getattr(_socket, "MSG_NOSIGNAL", 0))
                with contextlib.suppress(OSError):
                    connection.shutdown(_socket.SHUT_WR)  # a child that was forked meanwhile has it open too
        finally:
            connection.close()


class _SentFaults(Faults):
    def __init__(self, sender: _Sender) -> None:
        super().__init__()
        self._sender = sender

    def log(self, what: str, error: BaseException) -> None:
        self._sender.log(f"{what} in a Python process: {type(error).__name__}")


class _InPlace(Worker):
    def defer(self, function: Callable[..., object], *arguments: Any) -> bool:
        function(*arguments)
        return True

    def defer_in_batch(self, call: Callable[[bool], bool]) -> bool:
        return self.defer(call, True)


class _NoStore(MemoryStore):
    def add(self, entry: Any, may_block: bool = False) -> bool:
        return True


def _end_calls_at_exit(capture: Capture[InFlight]) -> None:
    """A call that is still under way is recorded as far as it came. `multiprocessing` ends with `os._exit`."""

    def end_calls() -> None:
        for exchange in list(capture.exchanges.values()):
            exchange.end()
        deadline = time.monotonic() + _EXIT_SECONDS
        while capture.exchanges and time.monotonic() < deadline:  # another thread is sending one
            time.sleep(0.005)

    original = os._exit

    @functools.wraps(original)
    def _exit(status: int) -> NoReturn:
        try:
            end_calls()
        finally:
            original(status)

    atexit.register(end_calls)
    os._exit = _exit
