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

    async def emit(self, events: list[Event]) -> None:
        """The status line waits for the first events, so that a request which the runner refuses gets its own.

        Events that arrived together leave together, since a write to the socket is the dearest part of a token.
        """
        writer, first, data = self._writer, not self.begun, b""
        for event in events:
            writer.note(event)
            if writer.streamed:
                data += self._write(event) if self.begun else writer.opening() + self._write(event)
            self.begun = True
        last = writer.complete
        if not writer.streamed:
            if last:
                await self._exchange.send_json(writer.whole())
        elif data or first:
            async with self._sending:
                await self._exchange.send_chunk(data, last=last)

    def _write(self, event: Event) -> bytes:
        writer = self._writer
        if isinstance(event, Delta):
            return writer.delta(event)
        if isinstance(event, Finish):
            return writer.finish(event) + (writer.closing() if writer.complete else b"")
        if time.monotonic() - self._kept_alive < KEEPALIVE:
            return b""
        self._kept_alive = time.monotonic()
        return writer.keepalive(event.index)

    def failure(self, error: RequestError) -> bytes:
        return self._writer.failure(error)
