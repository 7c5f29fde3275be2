"""One subscriber's event stream.

Its whole state is a position: the sequence number of the last record that it has dealt with. Existing records,
new ones and a resumed feed are all the same walk from a position, so none is missed or repeated between them.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import anyio

from asgi_recorder._capture.in_flight import REPLYING
from asgi_recorder._common import jsonlib, sse
from asgi_recorder._live.hub import Follow, Hub, Watcher
from asgi_recorder._query import Query
from asgi_recorder._records.build import as_started
from asgi_recorder._records.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._web.frames import FrameCache, event_data
from asgi_recorder._web.streaming import Writer

# No blank line after it: some decoders take one for an empty event, once they have seen an id.
_KEEPALIVE = b": keep-alive\n"
_MAX_DELTA_CHARS = 8000  # at six bytes each, the longest escape, still a short enough line
_SKIPPED = b""
_EVENT_ID = re.compile(r"([0-9a-f.]{1,40})-([0-9]{1,18})")


@dataclass
class Subscription:
    query: Query
    hub: Hub
    faults: Faults
    frames: FrameCache
    keepalive: float
    view: str
    include_existing: bool
    live: bool
    last_event_id: str | None

    async def run(self, out: Writer) -> None:
        self._out, self._store, self._is_degraded = out, self.query.store, False
        with ExitStack() as stack:
            waker = stack.enter_context(self.hub.subscribe())
            await self.query.catch_up()
            self._epoch, self._position = self._store.cursor
            watcher = stack.enter_context(self.hub.watch(waker)) if self.live else None
            under_way = [id for id, exchange in list(self.query.in_flight.items()) if exchange.state >= REPLYING]
            await self._open()
            if watcher:
                for id in under_way:
                    await self._send_start(Follow(watcher, id), is_late=True)

            while True:
                if self._is_degraded != self._store.degraded:
                    self._is_degraded = not self._is_degraded
                    await self._send("degraded", {"degraded": self._is_degraded})
                if await self._start_over():
                    await self._send("dropped", {"count": None}, self._position)
                # Read before the deltas are, so that no record overtakes its own text.
                newest = self._store.cursor.seq
                if watcher:
                    await self._send_live(watcher)
                if self._is_position_valid:
                    await self._send_new(newest)
                if anyio.current_time() - out.sent_at >= self.keepalive:
                    await out.write(_KEEPALIVE)
                await out.flush()
                with anyio.CancelScope(deadline=out.sent_at + self.keepalive):
                    await waker.wait()

    @property
    def _is_position_valid(self) -> bool:
        epoch, newest = self._store.cursor
        return self._epoch == epoch and self._position <= newest

    async def _start_over(self) -> bool:
        """A position from before a restart means that all that is stored is new. A degraded store cannot tell."""
        if self._is_position_valid or self._store.degraded:
            return False
        self._epoch, newest = self._store.cursor
        self._position = min(await self._store.numbers(), default=newest + 1) - 1
        return True

    async def _open(self) -> None:
        missed: int | None = 0
        if self.last_event_id:
            given = _EVENT_ID.fullmatch(self.last_event_id)
            self._epoch, self._position = (given[1], int(given[2])) if given else ("unknown", 0)
            missed = None if await self._start_over() else 0
        elif self.include_existing:
            limit = self.query.filter.limit or 0
            rows = await self._store.query(self.query.filter) if limit else None
            keys = await self._store.numbers() if rows is None else [row.key for row in rows]
            seqs = [key for key in keys if isinstance(key, int) and key <= self._position][-limit:]
            missed = sum([not await self._send_record("existing_request", seq) for seq in seqs])
        self._is_degraded = self._store.degraded
        state = {"degraded": True} if self._is_degraded else {}
        await self._send("connected", {"status": "connected", **state}, self._position)
        if missed != 0:
            await self._send("dropped", {"count": missed}, self._position)

    async def _send_new(self, newest: int) -> None:
        for seq in await self._store.numbers(after=self._position):
            if seq > newest or not self._is_position_valid:
                break
            if await self._send_record("new_request", seq):
                self._position = seq
        await self._send_gap(until=newest)

    async def _send_gap(self, until: int) -> None:
        if until > self._position:
            count, self._position = until - self._position, until
            await self._send("dropped", {"count": count}, until)

    async def _send_record(self, name: str, seq: int) -> bool:
        """False means that the record has gone."""
        try:
            data = await self.query.view(seq, self._render)
        except Exception as error:
            self.faults.report("internal", error)
            name, data = "error", b'{"error":"A record could not be sent."}'
        if data is not None:
            await self._send_gap(until=seq - 1)
        if data:
            await self._out.write(sse.encode(name, data, f"{self._epoch}-{seq}"))
        return data is not None

    def _render(self, stored: Stored) -> bytes:
        return self.frames.data(stored, self.view) if self.query.filter.matches(stored) else _SKIPPED

    async def _send_live(self, watcher: Watcher) -> None:
        for id in watcher.take_unread():
            await self.query.pace.yield_if_due()
            if exchange := self.query.in_flight.get(id):
                exchange.send_deltas()
        for follow, event in watcher.take():
            if event is None:
                await self._send_start(follow, is_late=False)
            elif follow.matches:
                text = event["text"]
                for start in range(0, len(text) or 1, _MAX_DELTA_CHARS):
                    await self._send("delta", event | {"text": text[start : start + _MAX_DELTA_CHARS]})

    async def _send_start(self, follow: Follow, is_late: bool) -> None:
        """One that was under way comes with its text so far, and the deltas go on from there."""

        def render(stored: Stored) -> bytes:
            if not is_late or stored.fields()["state"] != "in_flight":
                stored = as_started(stored)
            return event_data(stored, self.view) if self.query.filter.matches(stored) else _SKIPPED

        joins = follow if is_late and self.hub.has_deltas else None
        data = await self.query.view(follow.id, render, joins)
        follow.matches = bool(data)
        if data:
            await self._out.write(sse.encode("request_started", data))

    async def _send(self, name: str, data: Any, seq: int | None = None) -> None:
        await self._out.write(sse.encode(name, jsonlib.dumps(data), None if seq is None else f"{self._epoch}-{seq}"))
