"""Finds the recorded call that answers a request. Each answers once, and equal ones in the order recorded."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._recordings.compare import ABSENT, Comparison, Mismatch, Rules
from asgi_recorder._recordings.recorded import Recorded, Request

_WORD = re.compile(r"\w+")
_COMPARED_BYTES = 20_000


class Match(NamedTuple):
    call: Recorded
    values: dict[str, str]
    """What each recorded value that varies is in this run."""


class Nearest(NamedTuple):
    number: int
    """Its place in the file, from 1."""
    call: Recorded
    mismatch: Mismatch | None
    """`None` if its body is the same. It has then been used, or has another address."""


class Matcher:
    """For one run, and one thread at a time."""

    def __init__(self, calls: list[Recorded], rules: Rules) -> None:
        self.calls, self._rules = calls, rules
        self._unused = dict.fromkeys(calls)
        self._names: dict[str, str] = {}

    def take(self, request: Request) -> Match | None:
        """One with the same dates comes first: a date in a question may since have become today's."""
        best: tuple[Recorded, Comparison] | None = None
        for call, comparison in self._matching(request, self._unused):
            best = best if best and comparison.has_other_day else (call, comparison)
            if not comparison.has_other_day:
                break
        if best is None:
            return None
        call, comparison = best
        del self._unused[call]
        self._names |= comparison.names
        return Match(call, self._names | comparison.values)

    def take_again(self, request: Request) -> Match | None:
        """For a server, which many runs may use: all equal calls are given out once more."""
        self._names = {}
        self._unused = dict.fromkeys([*self._unused, *(call for call, _ in self._matching(request, self.calls))])
        return self.take(request)

    def last_equal(self, request: Request) -> Match | None:
        """Whether or not it has been played."""
        found = list(self._matching(request, self.calls))
        return Match(found[-1][0], self._names | found[-1][1].values) if found else None

    def nearest(self, request: Request) -> Nearest | None:
        if not self.calls:
            return None
        parts, words = _parts(request.body), _words(request.body)

        def likeness(call: Recorded) -> tuple[bool, float, bool]:
            shared = _share(parts, _parts(call.request.body)) + _share(words, _words(call.request.body))
            return call.request.endpoint[:2] == request.endpoint[:2], shared, call in self._unused

        call = next((call for call, _ in self._matching(request, self.calls)), None) or max(self.calls, key=likeness)
        mismatch = self._comparison(call, request).mismatch()
        if mismatch and mismatch.recorded is ABSENT and call not in self._unused and self._unused:
            call = max(self._unused, key=likeness)  # the other was only this conversation's previous turn
            mismatch = self._comparison(call, request).mismatch()
        return Nearest(self.calls.index(call) + 1, call, mismatch)

    def _matching(self, request: Request, calls: Iterable[Recorded]) -> Iterator[tuple[Recorded, Comparison]]:
        for call in calls:
            if call.request.endpoint == request.endpoint and not (found := self._comparison(call, request)).mismatch():
                yield call, found

    def _comparison(self, call: Recorded, request: Request) -> Comparison:
        return Comparison(call.request, request, self._rules, self._names, lambda name: name in self._text)

    @cached_property
    def _text(self) -> str:
        """Every string of the requests, once. Calls that were read from a file share their histories' objects."""
        seen, texts, waiting = set[int](), set[str](), [call.request.body for call in self.calls]
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                if isinstance(value, str):
                    texts.add(value)
                elif isinstance(value, dict | list):
                    waiting += value.values() if isinstance(value, dict) else value
        return "\n".join(texts)


def items_of(body: Any) -> Iterator[tuple[str, Any]]:
    """Its members, and in place of a list its items."""
    for key, value in body.items() if isinstance(body, dict) else [("", body)]:
        yield from ((key, item) for item in (value if isinstance(value, list) else [value]))


def _parts(body: Any) -> set[Any]:
    return {hash(jsonlib.dumps(pair)) for pair in items_of(body)}


def _words(body: Any) -> set[Any]:
    """Of the end of each member, where the question is."""
    lasts = dict(items_of(body)).values()
    return {
        word
        for last in lasts
        for word in _WORD.findall(jsonlib.dumps(last)[-_COMPARED_BYTES:].decode(errors="replace"))
    }


def _share(one: set[Any], other: set[Any]) -> float:
    return len(one & other) / (len(one | other) or 1)
