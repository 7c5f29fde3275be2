"""A run's totals and state, from the fields of its exchanges and requests. It reads no body."""

from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.table import CLOCK_SLACK_SECONDS, RETRY
from asgi_recorder._conversations.tool_errors import ToolErrors
from asgi_recorder._conversations.views import Counted, Json, Totals
from asgi_recorder._record.record import Stored, ended_at, named_run
from asgi_recorder._record.tool_calls import is_tool_call

_SILENT_SECONDS = 600
"""After this long with no call, a request that another process last stored as in flight is in an unknown state."""
_SEEN_TO_LEAVE_SECONDS = 1.0
"""A server may notice this late that a client has given up."""
_MAX_WAITING_TRIES = 64
_REQUEST_KEYS = ("id", "method", "url", "status_code", "state", "correlation_id")


class Member(NamedTuple):
    """What the table of links knows of an exchange."""

    seq: int
    """0 while it is in flight."""
    conversation: str
    started_us: int = 0
    tool_errors: int = 0
    is_missed: bool = False
    asks: int = 0
    has_tools: bool = False
    depth: int | None = None
    lacks_start: bool = False
    """Whether its history has a reply that no stored exchange gave."""


class Losses(NamedTuple):
    """Of the whole store."""

    has_any: bool
    has_holes: bool
    """Whether a record has gone that was not the oldest."""


class _Try(NamedTuple):
    id: str
    model: str
    free_at: float
    """From when another call may be its retry."""
    retries: int
    has_failed: bool
    """It, or a try before it."""


def served_id(fields: Json) -> str | None:
    """Where this is the second record of a call that was both sent and served, the id of the one that was served."""
    if not isinstance(other := (fields.get("same_call") or {}).get("id"), str):
        return None
    return other if "tokens" in fields["same_call"] else str(fields["id"])


class Tries:
    """Pairs each call that failed, or was given up, with the next one that asks the same. Give them oldest first."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[_Try]] = {}
        self._forgotten_failure = False

    @property
    def has_open_failure(self) -> bool:
        return self._forgotten_failure or any(one.has_failed for tries in self._waiting.values() for one in tries)

    def add(self, member: Member, fields: Json) -> str | None:
        """Returns the id of the try before it. With no bodies, only the SDK's own count shows a retry."""
        key, retries = (member.asks or fields.get("url"), fields.get("direction")), fields.get("retries") or 0
        waiting = self._waiting.pop(key, [])
        ended = [one for one in waiting if one.free_at <= fields["started_at"]]
        ended = [one for one in ended if member.asks or (one.model, one.retries + 1) == (fields["model"], retries)]
        tried = min(ended, key=lambda one: (one.model != fields["model"], one.retries + 1 != retries), default=None)
        if tried:
            waiting.remove(tried)
        if (state := fields["state"]) in ("failed", "disconnected"):
            is_served = state == "disconnected" and fields.get("direction") != "outbound"
            free_at = ended_at(fields) - (_SEEN_TO_LEAVE_SECONDS if is_served else CLOCK_SLACK_SECONDS)
            has_failed = state == "failed" or bool(tried and tried.has_failed)
            waiting.append(_Try(fields["id"], fields["model"], free_at, retries, has_failed))
        if len(waiting) > _MAX_WAITING_TRIES:
            self._forgotten_failure |= waiting.pop(0).has_failed
        if waiting:
            self._waiting[key] = waiting
        return tried.id if tried else None


class RunTotals:
    """One run's entry in the list. Give it the exchanges oldest first, each after its request."""

    def __init__(self, id: str, now: float, losses: Losses) -> None:
        self._id, self._now, self._losses = id, now, losses
        self._totals, self._tries, self._tool_errors = Totals(), Tries(), ToolErrors()
        self.requests: dict[str, Json] = {}
        self._stored_as_running: list[Json] = []
        self._indexes: dict[Any, set[int]] = {}
        """By the process that numbered them."""
        self._last_indexes: dict[Any, int] = {}
        self._titles: dict[str, str] = {}
        self._main: str | None = None
        """The first conversation that has tools or goes on."""
        self._labels: Json = {}
        self._is_empty, self._is_in_flight, self._is_partial = True, False, False
        self.has_hidden = False
        """Whether the caller has left out some of it."""

    def add_request(self, request: Stored, is_live: bool, is_exchange: bool) -> None:
        """`is_live`: it comes from this process, and not from the store."""
        fields = request.fields()
        if fields.get("run_id") == self._id and type(index := fields.get("run_index")) is int:
            instance = fields.get("instance")
            self._last_indexes[instance] = max(index, self._last_indexes.get(instance, 0))
        if not fields.get("method"):  # it is hidden
            return
        found = {key: fields.get(key) or None for key in (*_REQUEST_KEYS, "started_at", "duration_ms")}
        self.requests[request.id] = found | {"is_exchange": is_exchange}
        self._labels |= fields.get("labels") or {}
        if fields["state"] == "in_flight" and not is_live:
            self._stored_as_running.append(self.requests[request.id])

    def add_unknown_request(self, cause: Json) -> None:
        known = {key: cause.get(key) for key in ("id", "method", "url")}
        unknown = dict.fromkeys((*_REQUEST_KEYS, "started_at", "duration_ms"))
        self.requests[cause["id"]] = unknown | known | {"is_exchange": False}

    def add(self, member: Member, stored: Stored, fields: Json) -> str | None:
        """Returns the id of the try before it."""
        self._totals.add(stored, Counted(member.seq, member.tool_errors, member.is_missed), fields)
        self._labels = (fields.get("labels") or {}) | self._labels
        self._is_in_flight |= fields["state"] == "in_flight"
        self._note_gaps(member, fields)
        if is_tool_call(fields):  # a tool that fails is for the model to deal with, and does not fail the run
            self._tool_errors.add_tool_call(fields, served_id(fields))
            return None
        self._tool_errors.add_model_call(stored.id, member.conversation, member.tool_errors)
        self._note_title(member, stored)
        self._is_empty = False
        return self._tries.add(member, fields)

    def result(self) -> Json:
        """Empty if it was given no exchange."""
        if not (totals := self._totals.result()):
            return {}
        for request in self._stored_as_running if self._now - totals["ended_at"] > _SILENT_SECONDS else ():
            request["state"] = None
        requests = list(self.requests.values())
        states, timed = {one["state"] for one in requests}, [one for one in requests if one["started_at"]]
        is_in_flight = self._is_in_flight or "in_flight" in states
        has_failed = "failed" in {one["state"] for one in requests if not one["is_exchange"]}
        first = min(timed, key=lambda one: one["started_at"], default=requests[0] if requests else None)
        # A filter may hide the exchange that a conversation's run is named by.
        id = totals["id"] if totals.pop("run_id") is None and self.has_hidden else self._id
        first_title = "" if totals["models"] else totals["title"]
        return totals | {
            "id": id,
            "title": self._titles.get(self._main or "") or next(filter(None, self._titles.values()), first_title),
            "tool_errors": self._tool_errors.count,
            "started_at": min([totals["started_at"], *(one["started_at"] for one in timed)]),
            "ended_at": max([totals["ended_at"], *map(ended_at, timed), self._now if is_in_flight else 0]),
            "state": "in_flight"
            if is_in_flight
            else "failed"
            if has_failed or self._tries.has_open_failure
            else "completed",
            "partial": self.has_hidden or self._is_partial or self._has_gap(is_in_flight),
            "labels": self._labels,
            "request": first and {key: first[key] for key in _REQUEST_KEYS},
        }

    def _note_title(self, member: Member, stored: Stored) -> None:
        """The first call may only warm up, ask for a title, or check a quota."""
        if self._main in (None, member.conversation) and not self._titles.get(member.conversation):
            self._titles[member.conversation] = jsonlib.loads(stored.preview)
        if self._main is None and (member.has_tools or member.depth not in (None, RETRY)):
            self._main = member.conversation

    def _note_gaps(self, member: Member, fields: Json) -> None:
        if type(index := fields.get("run_index")) is int:
            self._indexes.setdefault((fields.get("instance"), fields.get("run_id")), set()).add(index)
        # A request's history is usually that of earlier requests, which are other runs.
        is_by_history = named_run(fields) or not fields.get("run_id")
        lacks_start = self._is_empty and member.lacks_start and self._losses.has_any
        skips_a_reply = not fields.get("run_id") and (member.depth or 0) > 2 and self._losses.has_holes
        self._is_partial |= bool(fields.get("partial_run") or (is_by_history and lacks_start) or skips_a_reply)

    def _has_gap(self, is_in_flight: bool) -> bool:
        """While it goes on, a request may have been read after a call that its exchanges do not have yet."""
        lacks_last = any(last not in self._indexes.get((one, self._id), ()) for one, last in self._last_indexes.items())
        return any(len(found) <= max(found) for found in self._indexes.values()) or (lacks_last and not is_in_flight)
