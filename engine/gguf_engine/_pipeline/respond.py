"""Stage four: sends a generation's events as chunks, or gathers them into one reply."""

import asyncio
import time

from gguf_engine._errors import RequestError
from gguf_engine._exchange import Exchange
from gguf_engine._pipeline.events import Delta, Event, Finish
from gguf_engine._writers.writer import Writer

KEEPALIVE = 10.0
"""Seconds of reading a prompt after which a stream gets an empty chunk, so that proxies do not close it."""


class Reply:
    def __init__(self, exchange: Exchange, writer: Writer) -> None:
        self.begun = False
        self._exchange = exchange
        self._writer = writer
        self._sending = asyncio.Lock()
        self._kept_alive = time.monotonic()

    async def emit(self, event: Event) -> None:
        """The status line waits for the first event, so that a request which the runner refuses gets its own."""
        writer, exchange = self._writer, self._exchange
        writer.note(event)
        if not writer.streamed:
            self.begun = True
            if writer.complete:
                await exchange.send_json(writer.whole())
            return
        data = b"" if self.begun else writer.opening()
        if type(event) is Delta:
            data += writer.delta(event)
        elif type(event) is Finish:
            data += writer.finish(event) + (writer.closing() if writer.complete else b"")
        elif self.begun and time.monotonic() - self._kept_alive > KEEPALIVE:
            data += writer.keepalive(event.index)
            self._kept_alive = time.monotonic()
        if data or not self.begun:
            self.begun, last = True, writer.complete
            async with self._sending:
                await exchange.send_chunk(data, last=last)

    def failure(self, error: RequestError) -> bytes:
        return self._writer.failure(error)
