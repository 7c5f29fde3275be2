"""One subscriber's event stream.

Its whole state is a position: the sequence number of the last record that it has dealt with. Existing records,
new ones and a resumed feed are all the same walk from a position, so none is missed or repeated between them.
"""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import anyio

from asgi_recorder._build.build import as_started
from asgi_recorder._capture.in_flight import REPLYING
from asgi_recorder._common import jsonlib, sse
from asgi_recorder._reader.answers import Render
from asgi_recorder._reader.query import NUMBERS_AT_ONCE, Query
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import process
from asgi_recorder._store.buffered import Cursor, Key
from asgi_recorder._store.hub import Follow, Hub, Watcher
from asgi_recorder._web.budget import SMALL_BYTES
from asgi_recorder._web.frames import FrameCache, event_data
from asgi_recorder._web.streaming import Writer
from asgi_recorder._web.updates import Updates

# No blank line after it: some decoders take one for an empty event, once they have seen an id.
_KEEPALIVE = b": keep-alive\n"
# A send costs far more than a delta, so the more watchers there are, the longer deltas merge between sends.
_PAUSE_PER_WATCHER, _LONGEST_PAUSE = 0.002, 0.1
_SKIPPED = b""
_SORTED_AT_ONCE = 10_000
_EVENT_ID = re.compile(r"([0-9a-f.]{1,40})-([0-9]{1,18})")
UNKNOWN = Cursor("unknown", 0)


class Asked(NamedTuple):
    query_string: bytes
    view: str
    last_event_id: str | None
    include_existing: bool
    live: bool
    updates: bool


class Found(NamedTuple):
    data: bytes
    """Empty for a record that the filters leave out."""
    id: str = ""
    is_in_flight: bool = False
    started_at: float = 0.0


@dataclass
class Subscription:
    query: Query
    hub: Hub
    faults: Faults
    frames: FrameCache
    keepalive: float
    asked: Asked
    rights: dict[str, bool]
    """What the caller may not do, for the dashboard."""
    _updates_class: ClassVar[type[Updates]] = Updates

    async def run(self, out: Writer) -> None:
        self._out, self._store, self._is_degraded = out, self.query.store, False
        self._updates = updates = self._updates_class(self.query) if self.asked.updates else None
        with ExitStack() as stack:
            waker = stack.enter_context(self.hub.subscribe())
            await self.query.catch_up()
            self._epoch, self._position = self._store.cursor
            watcher = stack.enter_context(self.hub.watch(waker)) if self.asked.live else None
            under_way = [id for id, exchange in self.query.listed_in_flight().items() if exchange.state >= REPLYING]
            await self._open()
            if watcher:
                for id in under_way:
                    await self._send_under_way(watcher, id)

            while True:
                if self._is_degraded != self._store.degraded:
                    self._is_degraded = not self._is_degraded
                    await self._send("degraded", {"degraded": self._is_degraded})
                if await self._start_over():
                    await self._send_dropped(None, self._position)
                # Read before the deltas are, so that no record overtakes its own text.
                newest = self._store.cursor.seq
                has_sent_text = watcher is not None and await self._send_live(watcher)
                if newest > self._position and self._is_position_valid:
                    await self._send_new(newest)
                if updates:
                    await self._send_updates(updates)
                await self._keep_alive()
                await out.flush()
                if has_sent_text and (others := len(self.hub.watchers) - 1):
                    await anyio.sleep(min(others * _PAUSE_PER_WATCHER, _LONGEST_PAUSE))
                deadline = min(out.sent_at + self.keepalive, updates.sweep_at if updates else math.inf)
                with anyio.CancelScope(deadline=deadline):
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
        after = max(newest - (self._store.default_limit or newest), 0)
        self._position = min(await self._store.numbers(after, 1), default=newest + 1) - 1
        return True

    async def _open(self) -> None:
        missed: int | None = 0
        if self.asked.last_event_id:
            self._epoch, self._position = self._cursor_of(self.asked.last_event_id)
            missed = None if await self._start_over() else 0
        elif self.asked.include_existing:
            missed = await self._send_existing()
        self._is_degraded = self._store.degraded
        state: dict[str, Any] = {"degraded": True} if self._is_degraded else {}
        if self._updates:
            figures = self._store.figures()
            state |= {"instance": process.name, "scope": figures["scope"], "keepalive": self.keepalive} | self.rights
            if "database" in figures:
                state |= {name: figures[name] for name in ("database", "records") if name in figures}
                state["max_records"] = self._store.default_limit
        await self._send("connected", {"status": "connected", **state}, self._position)
        if missed != 0:
            await self._send_dropped(missed, self._position)

    def _event_id(self, seq: int, started_at: float | None) -> str:
        """`started_at` is that of the event's record, if it has one."""
        return f"{self._epoch}-{seq}"

    def _cursor_of(self, event_id: str) -> Cursor:
        return Cursor(given[1], int(given[2])) if (given := _EVENT_ID.fullmatch(event_id)) else UNKNOWN

    async def _send_dropped(self, count: int | None, seq: int) -> None:
        await self._send("dropped", {"count": count}, seq)

    async def _send_existing(self) -> int:
        """Returns how many went before they could be sent."""
        missed = 0
        async for keys in self._existing_keys():
            seqs = sorted(key for key in keys if isinstance(key, int) and key <= self._position)
            for index, seq in enumerate(seqs):
                await self.query.preload(seqs, index)
                missed += not await self._send_record("existing_request", seq)
        return missed

    async def _existing_keys(self) -> AsyncIterator[Sequence[Key]]:
        filter = self.query.filter
        limit = filter.limit or self._store.default_limit
        if not limit and not filter.before:
            yield await self._store.numbers()  # so that a search sends what it finds as it goes
            return
        gathered: list[Key] = []
        async for page in (await self._store.select(filter, [], limit)).pages():
            gathered += [row.key for row in page]
            if len(gathered) > _SORTED_AT_ONCE:
                yield gathered
                gathered = []
        yield gathered

    async def _send_new(self, newest: int) -> None:
        after = self._position
        while after < newest and (seqs := await self._store.numbers(after, NUMBERS_AT_ONCE)):
            for index, seq in enumerate(seqs):
                if not self._is_position_valid:
                    return
                if seq > newest:
                    break
                await self.query.preload(seqs, index)
                if await self._send_record("new_request", seq):
                    self._position = seq
            after = seqs[-1]
        await self._send_gap(until=newest)

    async def _send_gap(self, until: int) -> None:
        if until > self._position:
            count, self._position = until - self._position, until
            await self._send_dropped(count, until)

    async def _send_record(self, name: str, seq: int) -> bool:
        """False means that the record has gone."""
        view = self.asked.view
        try:
            found = await self._fetch(seq, lambda stored: self.frames.data((stored.head, view), stored, view), view)
        except Exception as error:
            self.faults.report("internal", error)
            name, found = "error", Found(b'{"error":"A record could not be sent."}')
        if found:
            await self._send_gap(until=seq - 1)
        if found and found.data:
            await self._write(name, found.data, self._event_id(seq, found.started_at))
            if self._updates:
                self._updates.note_numbered(found.id, seq, found.started_at)
        await self._keep_alive()  # a search may pass over records for longer than that
        return found is not None

    async def _send_live(self, watcher: Watcher) -> bool:
        """True if there was text."""
        for id in self.hub.unread():
            if exchange := self.query.in_flight.get(id):
                exchange.send_deltas()
            await self.query.pace.yield_if_due()
        for follow, deltas in (backlog := self.hub.take(watcher)):
            if deltas is None and not await self._send_started(follow.id):
                follow.watchers.discard(watcher)
            elif deltas and watcher in follow.watchers:
                if await self.query.has_annotations(follow.id):
                    await self._out.write(deltas)
                else:
                    follow.watchers.discard(watcher)
        return any(deltas for _, deltas in backlog)

    async def _send_started(self, id: str) -> bool:
        """Watchers that asked alike, and that may see the same, share the event."""
        confinement = self.query.confinement
        key, view = (id, self.asked.query_string, confinement and confinement.key), self.asked.view
        if (data := self.frames.get(key)) and len(data) <= SMALL_BYTES:
            found: Found | None = Found(data, id, is_in_flight=True)
        else:
            found = await self._fetch(id, lambda stored: self.frames.data(key, stored, view), None, as_started)
        return await self._send_unnumbered("request_started", found)

    async def _send_under_way(self, watcher: Watcher, id: str) -> None:
        """It comes with its text so far, and the deltas go on from there."""
        follows: list[Follow] = []

        def follow_from_here() -> Follow:
            for earlier in follows:  # of a try that found no room
                earlier.watchers.clear()
            follows.append(Follow(self.hub, id, [watcher]))
            return follows[-1]

        def prepare(stored: Stored) -> Stored:
            return stored if stored.fields()["state"] == "in_flight" else as_started(stored)

        follow = follow_from_here if self.hub.has_deltas else lambda: None
        if not await self._send_unnumbered(
            "request_started", await self._fetch(id, self._render, None, prepare, follow)
        ):
            for unwanted in follows:
                unwanted.watchers.clear()

    async def _send_updates(self, updates: Updates) -> None:
        for id in await updates.stale_ids():
            if not await self._send_unnumbered("updated", await self._fetch(id, self._render)):
                updates.note_gone(id)
        if held := await updates.held(self._is_position_valid):
            await self._send("held", held)

    async def _send_unnumbered(self, name: str, found: Found | None) -> bool:
        if not (found and found.data):
            return False
        await self._write(name, found.data)
        if self._updates:
            self._updates.note_sent(found.id, found.is_in_flight)
        return True

    async def _fetch(
        self,
        key: Key,
        render: Render,
        form: str | None = None,
        prepare: Callable[[Stored], Stored] = lambda stored: stored,
        follow: Callable[[], Follow | None] = lambda: None,
    ) -> Found | None:
        """`None` if the record has gone."""
        facts = "", False, 0.0

        def view(render_within_budget: Render) -> Awaitable[bytes | None]:
            def if_it_matches(stored: Stored) -> bytes:
                nonlocal facts
                stored = prepare(stored)
                facts = stored.id, bool(self._updates) and stored.fields()["state"] == "in_flight", stored.started_at
                return render_within_budget(stored) if self.query.filter.matches(stored) else _SKIPPED

            return self.query.view(key, if_it_matches, follow())

        data = await self._out.slot.fetch(view, render, form or object())
        return None if data is None else Found(data, *facts)

    def _render(self, stored: Stored) -> bytes:
        return event_data(stored, self.asked.view)

    async def _keep_alive(self) -> None:
        if anyio.current_time() - self._out.sent_at >= self.keepalive:
            await self._out.write(_KEEPALIVE)
            await self._out.flush()

    async def _send(self, name: str, data: Any, seq: int | None = None) -> None:
        await self._write(name, sse.escape(jsonlib.dumps(data)), None if seq is None else self._event_id(seq, None))

    async def _write(self, name: str, data: bytes, event_id: str | None = None) -> None:
        """In parts, since `data` may be large and shared."""
        event = sse.encode(name, b"", event_id)
        for part in (event[:-2], data, event[-2:]):
            await self._out.write(part)
