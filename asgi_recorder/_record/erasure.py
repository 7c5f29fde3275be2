"""What a deletion leaves behind for a day, so that no worker stores afterwards what it was meant to remove.

It is kept in the store itself, so it has a salted hash in place of each value that it was given.
"""

import hashlib
import secrets
import time
from dataclasses import asdict, dataclass

from asgi_recorder._common import jsonlib
from asgi_recorder._record.filters import Filter, as_text, value_of
from asgi_recorder._record.record import Stored, hidden_request

KEPT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Erasure:
    salt: str
    exact: dict[str, list[str]]
    annotations: dict[str, list[str]]
    since: float
    until: float
    """What begins later is new, and is kept."""

    @classmethod
    def of(cls, filter: Filter) -> "Erasure | None":
        """`None` for filters that choose by a record's outcome, its text or its place in a list."""
        settled = {name: values for name, values in filter.exact.items() if name != "state"}
        if filter != Filter(settled, filter.annotations, since=filter.since, until=filter.until):
            return None
        salt = secrets.token_hex(8)
        exact, annotations = (
            {name: [_hashed(salt, value) for value in values] for name, values in wanted.items()}
            for wanted in (filter.exact, filter.annotations)
        )
        return cls(salt, exact, annotations, max(filter.since, 0), min(filter.until, time.time()))

    @classmethod
    def from_json(cls, data: bytes) -> "Erasure":
        return cls(**jsonlib.loads_object(data))

    def to_json(self) -> bytes:
        return jsonlib.dumps(asdict(self))

    def covers(self, stored: Stored) -> bool:
        is_in_time = self.since <= stored.started_at <= self.until
        return is_in_time and self._has_fields(stored) and self._has_annotations(stored, may_lack=False)

    def covers_cause(self, request: Stored) -> bool:
        """Whether it has the annotations to erase. `covers_call` then decides for each of its calls."""
        return bool(self.annotations) and request.started_at <= self.until and self._has_annotations(request, False)

    def covers_call(self, call: Stored) -> bool:
        """Of a cause that it covers. The call may have begun before that was annotated, or after the deletion."""
        return call.started_at >= self.since and self._has_fields(call) and self._has_annotations(call, may_lack=True)

    def _has_fields(self, stored: Stored) -> bool:
        fields = stored.fields() if self.exact else {}
        return all(self._is_among(value_of(name, fields), hashes) for name, hashes in self.exact.items())

    def _has_annotations(self, stored: Stored, may_lack: bool) -> bool:
        found = jsonlib.loads_object(stored.annotations) if self.annotations else {}
        return all(
            (may_lack and found.get(key) is None) or (key in found and self._is_among(as_text(found[key]), hashes))
            for key, hashes in self.annotations.items()
        )

    def _is_among(self, value: str | None, hashes: list[str]) -> bool:
        return value is not None and _hashed(self.salt, value) in hashes


def erased_request(request: Stored) -> Stored:
    """Takes the place of one whose other calls stay."""
    return hidden_request(request.id, request.fields().get("instance", ""), request.started_at)


def _hashed(salt: str, value: str) -> str:
    return hashlib.blake2s(value.encode(errors="replace"), key=salt.encode(), digest_size=12).hexdigest()
