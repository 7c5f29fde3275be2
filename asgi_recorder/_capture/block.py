"""The `with` block of `Recorder.capture()`."""

import weakref
from contextlib import ExitStack
from functools import partial

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.hooks.attached import attach
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._outputs.collected import Calls
from asgi_recorder._record.record import Stored

_CATCH_UP_SECONDS = 30.0


class Block:
    def __init__(self, capture: Capture[InFlight]) -> None:
        self._capture = capture
        self._open: list[ExitStack] = []

    def __enter__(self) -> Calls:
        calls = Calls(partial(self._capture.worker.flush, _CATCH_UP_SECONDS))
        # Held weakly, so that a block without `as` keeps no more than the store does.
        collector = partial(_collect, weakref.ref(calls))
        with ExitStack() as stack:
            self._capture.collectors.append(collector)
            stack.callback(self._capture.collectors.remove, collector)
            stack.callback(attach(self._capture))
            self._open.append(stack.pop_all())
        return calls

    def __exit__(self, *details: object) -> None:
        self._open.pop().close()


def _collect(reference: "weakref.ref[Calls]", stored: Stored) -> None:
    if (calls := reference()) is not None:
        calls._add(stored)
