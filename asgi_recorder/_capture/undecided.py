"""A marked request, until the start of its body shows whether it is to be recorded.

Until then nothing stands for it in the recorder, so housekeeping and other APIs' requests are never seen in flight.
Nearly every body shows what it is in its first bytes, and none is held after that.
"""

from collections.abc import Callable
from typing import Any

from asgi_recorder._apis import sort_by_start
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._capture.call import Exchange

Begin = Callable[[Sort], Exchange | None]
"""Given what the request has turned out to be."""


class Undecided:
    """An `Exchange` that passes all on to the real one, once there is one."""

    def __init__(self, begin: Begin, report: Callable[[Exception], None]) -> None:
        self._begin: Begin | None = begin
        """`None` once it is decided."""
        self._report = report
        self._start = b""
        self._exchange: Exchange | None = None

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        if begin := self._begin:
            chunk = self._start = self._start + chunk
            try:
                if (sort := sort_by_start(chunk, is_last)[1]) is not Sort.UNDECIDED:
                    self._stop_waiting()
                    self._exchange = begin(sort)
            except Exception as error:
                self.abandon(error)
        if self._exchange:
            self._exchange.request_data(chunk, is_last)

    def annotate(self, values: dict[str, Any], is_cut: bool = False) -> None:
        if self._exchange:
            self._exchange.annotate(values, is_cut)

    def response_start(self, status: int, headers: Any) -> None:
        """A call that is redirected, as from `/path` to `/path/`, is made again, and is recorded then."""
        self._stop_waiting()
        if status in (307, 308):
            self.discard()
        if self._exchange:
            self._exchange.response_start(status, headers)

    def response_data(self, chunk: bytes) -> bool:
        return bool(self._exchange and self._exchange.response_data(chunk))

    def drain(self) -> None:
        if self._exchange:
            self._exchange.drain()

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        self._stop_waiting()
        if self._exchange:
            self._exchange.end(is_complete, error)

    def discard(self) -> None:
        self._stop_waiting()
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.discard()

    def abandon(self, error: Exception) -> None:
        self._stop_waiting()
        self._exchange.abandon(error) if self._exchange else self._report(error)

    def _stop_waiting(self) -> None:
        self._begin, self._start = None, b""
