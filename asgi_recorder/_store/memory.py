"""The default backend: the records of this process, with each piece of their long bodies and media held once."""

import math
import secrets
from collections import OrderedDict
from collections.abc import Collection, Sequence
from time import monotonic, time

from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.pieces import LEAST_CUT_BODY, SharedBody, cut
from asgi_recorder._record.record import KEPT_OVERHEAD, Stored
from asgi_recorder._record.unread import Unread, most_kept
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend, State
from asgi_recorder._wire.stubs import Kept

# What Python spends on each.
_PIECE_BYTES = 170
_POINTER_BYTES = 8


class MemoryBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._epoch = settings, secrets.token_hex(3)
        self._records: OrderedDict[int, Stored] = OrderedDict()
        self._seqs: dict[str, int] = {}
        self._by_model: dict[str, OrderedDict[int, None]] = {}
        self._requests: dict[str, Stored] = {}
        self._calls: dict[str, int] = {}
        """How many records each request has caused."""
        self._unread: OrderedDict[str, Stored] = OrderedDict()
        self._counted_from = -math.inf
        self._deadlines: dict[int, float] = {}
        self._pieces: dict[bytes, bytes] = {}
        self._uses: dict[bytes, int] = {}
        """Not a `Counter`, whose every key the garbage collector would visit."""
        self._bytes = self._last_seq = self._evicted = self._deletions = 0

    def sync(self) -> State:
        while self._deadlines and self._deadlines[oldest := next(iter(self._records))] <= monotonic():
            self._evict(oldest)
        while self._unread and (call := next(iter(self._unread.values()))).started_at <= self._expired_at:
            self.delete_unread([call.id])
        first_seq = next(iter(self._records), self._last_seq + 1)
        counts = len(self._records), self._bytes, self._evicted, self._deletions
        return State(self._epoch, first_seq, self._last_seq, *counts)

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        """The lost ones were evicted before anybody asked for them."""
        self._last_seq += lost
        self._evicted += lost
        for stored in records:
            if stored.id not in self._seqs:
                self.put(self._last_seq + 1, stored)
        for request in requests:
            if request.id in self._calls:
                self._remove_request(request.id)
                self._requests[request.id] = request
                self._bytes += request.size
                self._trim()

    def put(self, seq: int, stored: Stored, age: float = 0.0) -> None:
        """Under a number that is above all others."""
        limits = self._settings
        if stored.size_with_media > limits.max_bytes:
            self._last_seq, self._evicted = seq, self._evicted + 1
            return
        self._records[seq], self._seqs[stored.id], self._last_seq = self._held(stored), seq, seq
        if cause := stored.cause_id:
            self._calls[cause] = self._calls.get(cause, 0) + 1
        if limits.max_age:
            self._deadlines[seq] = monotonic() + limits.max_age - age
        if limits.max_records_per_model:
            siblings = self._by_model.setdefault(stored.model, OrderedDict())
            siblings[seq] = None
            if len(siblings) > limits.max_records_per_model:
                self._evict(next(iter(siblings)))
        self._trim()

    def delete(self, ids: Collection[str]) -> None:
        for id in ids:
            if id in self._seqs:
                self.remove(self._seqs[id])
        self._deletions += 1

    def add_unread(self, calls: Sequence[Stored]) -> None:
        self.delete_unread([call.id for call in calls])
        self._unread.update((call.id, call) for call in calls)
        self._bytes += sum(call.size for call in calls)
        while len(self._unread) > most_kept(self._settings.max_bytes):
            oldest = next(iter(self._unread.values()))
            self._counted_from = max(self._counted_from, oldest.started_at)
            self.delete_unread([oldest.id])
        self._trim()

    def delete_unread(self, ids: Collection[str]) -> None:
        self._bytes -= sum(call.size for id in ids if (call := self._unread.pop(id, None)))

    def remove(self, seq: int) -> None:
        stored = self._records.pop(seq)
        self._seqs.pop(stored.id, None)
        self._deadlines.pop(seq, None)
        if cause := stored.cause_id:
            self._calls[cause] -= 1
            if not self._calls[cause]:
                del self._calls[cause]
                self._remove_request(cause)
        if siblings := self._by_model.get(stored.model):
            del siblings[seq]
            if not siblings:
                del self._by_model[stored.model]
        self._bytes -= _own_size(stored)
        pieces = [piece for body in stored.bodies if isinstance(body, SharedBody) for piece in body.pieces]
        for piece in (*pieces, *stored.contents.values()):
            self._uses[piece] -= 1
            if not self._uses[piece]:
                self._bytes -= _PIECE_BYTES + len(self._pieces.pop(piece))
                self._uses.pop(piece)

    @property
    def needs_tidying(self) -> bool:
        """Old records must leave memory also when no request comes to notice them."""
        return bool(self._deadlines or (self._unread and self._settings.max_age))

    def numbers(self, after: int, limit: int | None) -> list[int]:
        newer = range(after + 1, self._last_seq + 1)
        candidates = newer if len(newer) < len(self._records) else list(self._records)
        return [seq for seq in candidates if seq > after and seq in self._records][:limit]

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        seqs = {id: self._seqs.get(id, 0) for id in list(ids)}
        return {id: (stored.started_at, seq) for id, seq in seqs.items() if (stored := self._records.get(seq))}

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        return {seq: self._records.get(seq) for seq in seqs}

    def media(self, seq: int, wanted: Collection[int]) -> Sequence[Kept]:
        return stored.media if (stored := self._records.get(seq)) else ()

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        return {id: request for id in ids if (request := self._requests.get(id))}

    def all_requests(self) -> list[Stored]:
        return list(self._requests.values())

    def unread(self, filter: Filter) -> Unread:
        return Unread(list(self._unread.values()), self._counted_from)

    @property
    def _expired_at(self) -> float:
        return time() - (self._settings.max_age or math.inf)

    def _remove_request(self, id: str) -> None:
        if request := self._requests.pop(id, None):
            self._bytes -= request.size

    def _trim(self) -> None:
        limits = self._settings
        while len(self._records) > limits.max_records or (self._records and self._bytes > limits.max_bytes):
            self._evict(next(iter(self._records)))

    def _evict(self, seq: int) -> None:
        self.remove(seq)
        self._evicted += 1

    def _held(self, stored: Stored) -> Stored:
        if stored.size >= LEAST_CUT_BODY:
            response = stored.response
            stored = stored.with_bodies(self._shared(stored.request), response and self._shared(response))
        if contents := stored.contents:
            held = dict(zip(contents, self._held_once(list(contents.values())), strict=True))
            stored = stored.with_media(kept._replace(content=held.get(kept.digest)) for kept in stored.media)
        self._bytes += _own_size(stored)
        return stored

    def _shared(self, body: bytes) -> bytes | SharedBody:
        return body if len(body) < LEAST_CUT_BODY else SharedBody(self._held_once(cut(body)), len(body))

    def _held_once(self, pieces: list[bytes]) -> list[bytes]:
        self._bytes += sum(_PIECE_BYTES + len(piece) for piece in set(pieces).difference(self._pieces))
        pieces = list(map(self._pieces.setdefault, pieces, pieces))
        for piece in pieces:
            self._uses[piece] = self._uses.get(piece, 0) + 1
        return pieces


def _own_size(stored: Stored) -> int:
    shared = [body for body in stored.bodies if isinstance(body, SharedBody)]
    bodies = sum(_POINTER_BYTES * len(body.pieces) - len(body) for body in shared)
    return stored.size + bodies + KEPT_OVERHEAD * len(stored.media)
