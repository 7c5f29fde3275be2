"""The `with` block of `Recorder.capture()`, and its records."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.hooks.attached import attach
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._capture.socket import wait_for_sockets
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._runtime.worker import Worker

_CATCH_UP_SECONDS = 30.0


class Calls(Sequence[Record]):
    """The finished calls that began inside the block, oldest first. It has them all, whatever the store keeps."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._stored: list[Stored] = []

    def _finished(self) -> list[Stored]:
        wait_for_sockets()
        self._worker.flush(_CATCH_UP_SECONDS)
        return sorted(self._stored, key=lambda stored: stored.started_at)

    def __getitem__(self, index: int | slice) -> Any:
        found = self._finished()[index]
        return [stored.to_record() for stored in found] if isinstance(found, list) else found.to_record()

    def __iter__(self) -> Iterator[Record]:
        return map(Stored.to_record, self._finished())

    def __len__(self) -> int:
        return len(self._finished())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Calls | list) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))


class Block:
    def __init__(self, capture: Capture[InFlight]) -> None:
        self._capture = capture
        self._open: list[ExitStack] = []

    def __enter__(self) -> Calls:
        calls = Calls(self._capture.worker)
        # Held weakly, so that a block without `as` keeps no more than the store does.
        collector = partial(_collect, weakref.ref(calls))
        with ExitStack() as stack:
            self._capture.collectors.append(collector)
            stack.callback(self._capture.collectors.remove, collector)
            stack.callback(attach(self._capture))
            self._open.append(stack.pop_all())
        return calls

    def __exit__(self, *details: object) -> None:
        wait_for_sockets()
        self._open.pop().close()


def _collect(reference: "weakref.ref[Calls]", stored: Stored) -> None:
    if (calls := reference()) is not None:
        calls._stored.append(stored)
