"""A fold builds one API's reply from the events of its stream."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.values import Fields, Parts, Text, is_empty
from asgi_recorder._common.jsonlib import dumps, fix_surrogates, loads_keeping_digits, trimmed

_MAX_ERROR_BYTES = 16 * 1024
_MAX_USAGE_BYTES = 8 * 1024


class Delta(NamedTuple):
    kind: str
    """`text`, `reasoning`, `refusal` or `tool`."""
    text: str
    choice: int
    index: int  # type: ignore[assignment]  # It hides `tuple.index`.
    """The number of the tool call, block or output item."""
    name: str | None
    """A tool's name, on the delta that first tells it."""


class Signals:
    """What a fold reports while it runs. None of it depends on the limit."""

    def __init__(self) -> None:
        self.has_token = False
        self.fragments = 0
        """How many pieces of generated text have come."""
        self.closed = False
        self.has_gap = False
        """Whether events went unread, so that the closing one may have been among them."""
        self.has_event_id = False
        self.error: bytes | None = None
        self.on_delta: Callable[[Delta], object] | None = None
        self._half = ""

    def token(self, kind: str, text: str, choice: int = 0, index: int = 0, name: str | None = None) -> None:
        self.has_token = True
        self.fragments += text != ""
        if self.on_delta is None:
            return
        # Half of a surrogate pair waits for the other half.
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        if text or name:
            self.on_delta(Delta(kind, fix_surrogates(text), choice, index, name))

    def fail(self, frame: Any) -> None:
        """Keeps the first error, since later ones follow from it."""
        if self.error is None:
            data = dumps(frame)
            self.error = trimmed(data if len(data) <= _MAX_ERROR_BYTES else dumps(_brief(frame)))


class Fold(ABC):
    """Builds one API's reply from its events. An event may hold any JSON at any position."""

    content_keys: ClassVar[tuple[str, ...]] = ()
    """The keys under which an event holds generated content."""
    type_prefixes: ClassVar[tuple[bytes, ...]] = ()
    """An event whose name begins with one of these has that name as its `type`, if its data gives none."""
    counters: ClassVar[re.Pattern[bytes] | None] = None
    """Finds what differs from one text event to the next, and either means nothing or is replaced by the latest."""

    def __init__(self, budget: Budget, signals: Signals) -> None:
        self.budget = budget
        self.signals = signals
        self.head = Fields(budget)
        self.blocks = Parts(budget)
        """The blocks or items of a reply that is one list of them."""
        self.repeatable: tuple[str, Text] | None = None
        """For the fast path: `apply` sets a key and a text if the same event, with another string at that key,
        would add that string to that text. It is heeded only if nothing else has grown."""
        self._usage = b""

    @staticmethod
    @abstractmethod
    def claims(event: dict[str, Any]) -> bool:
        """Whether a stream that begins with this event belongs to this API."""

    @abstractmethod
    def apply(self, event: dict[str, Any]) -> bool:
        """Folds an event in, and may take it apart. False, with the event intact, for an unknown shape."""

    def reply(self) -> dict[str, Any]:
        return self.head.value()

    @staticmethod
    def empty_event(name: bytes) -> dict[str, Any] | None:
        """What to apply in place of an event of this name that was too large to read."""
        return None

    def plain_fragments(self, key: str, fragments: Iterator[bytes]) -> Iterator[bytes]:
        """For the fast path: the fragments up to the first one that `apply` would do more with than append."""
        return fragments

    def add_text(self, fields: Fields, key: str, fragment: str, kind: str, choice: int = 0, index: int = 0) -> None:
        """Appends generated text that stands at the same key in its event, and reports it."""
        text = fields.node(key, Text)
        if fragment:
            self.signals.token(kind, fragment, choice, index)
            text.add(fragment)
            self.repeatable = key, text

    def add_usage(self, usage: Any, trust_zeros: bool = False) -> None:
        """Counts are running totals, so the latest wins. A zero is taken for a placeholder unless trusted."""
        if type(usage) is not dict or not usage:
            return
        if self._usage:
            usage = _overlay(loads_keeping_digits(self._usage), usage, trust_zeros, 3)
        data = dumps(usage)
        if len(data) > _MAX_USAGE_BYTES:
            self.budget.truncated = True
            data = dumps(dict(islice(((key, n) for key, n in usage.items() if type(n) is int and len(key) < 64), 32)))
        self.budget.take(0, len(data) - len(self._usage), force=True)
        self._usage = trimmed(data)

    def with_usage(self, reply: dict[str, Any], key: str = "usage") -> dict[str, Any]:
        if self._usage:
            reply[key] = loads_keeping_digits(self._usage)
        return reply


def _overlay(old: dict[str, Any], new: dict[str, Any], trust_zeros: bool, depth: int) -> dict[str, Any]:
    for key, value in new.items():
        if not value and key in old and (is_empty(value) or (old[key] and not trust_zeros)):
            continue
        if type(value) is dict and type(old.get(key)) is dict and depth:
            value = _overlay(old[key], value, trust_zeros, depth - 1)
        old[key] = value
    return old


def _brief(frame: Any) -> dict[str, Any]:
    error = frame.get("error") or frame if type(frame) is dict else frame
    if type(error) is not dict or "message" not in error:
        error = {"message": error}
    brief = {key: error[key] for key in ("message", "type", "code") if key in error}
    for key, value in brief.items():
        text = value if type(value) is str else dumps(value).decode()
        if len(text) > 800:
            brief[key] = f"{text[:800]}...[truncated {len(text) - 800} chars]"
    return {"error": brief}
