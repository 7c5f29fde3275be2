"""Whether a request means the same as a recorded one, and else where they first differ."""

import re
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

from asgi_recorder._build.credentials.fields import REMOVED
from asgi_recorder._common import jsonlib
from asgi_recorder._recordings import varying
from asgi_recorder._recordings.recorded import Request
from asgi_recorder._wire.media import MARKER

ABSENT: Any = object()

_LEFT_OUT = re.compile(f"{re.escape(REMOVED)}|{MARKER.pattern}")
_MAX_DEPTH = 64


class Mismatch(NamedTuple):
    pointer: str
    recorded: Any
    live: Any


class Rules:
    def __init__(self, ignore: Iterable[str | re.Pattern[str]], redact: Callable[[str], str] | None = None) -> None:
        """`redact` is what a recorder may have done to the recorded texts. Raises `ValueError`."""
        self.redact = redact
        self.patterns: list[re.Pattern[str]] = []
        pointers = []
        for item in (*varying.IGNORED, *([ignore] if isinstance(ignore, str | re.Pattern) else ignore)):
            if not isinstance(item, str | re.Pattern):
                raise ValueError(f"ignore takes regular expressions and JSON pointers, not {type(item).__name__}")
            # One that begins with a slash may be either, and does no harm as the other.
            if is_pointer := isinstance(item, str) and item.startswith("/"):
                pointers.append(re.escape(str(item)).replace(r"/\*", "/[^/]*"))
            try:
                self.patterns.append(re.compile(item))
            except re.error as error:
                if not is_pointer:
                    raise ValueError(f"ignore has {item!r}, which is no regular expression: {error}") from None
        self._pointers = pointers
        self.ignore_pointers(())

    def ignore_pointers(self, more: Iterable[str]) -> None:
        """Beside those that it was made with."""
        self.is_ignored = re.compile("|".join([*self._pointers, *map(re.escape, more)]) or "(?!)").fullmatch


class Comparison:
    """Of one pair of requests."""

    def __init__(
        self, recorded: Request, live: Request, rules: Rules, names: dict[str, str], is_recorded: Callable[[str], bool]
    ) -> None:
        """`names` has what recorded names have stood for so far. `is_recorded` is asked whether a name is fresh."""
        self._recorded, self._live, self._rules = recorded, live, rules
        self._known, self._is_recorded = names, is_recorded
        self.values: dict[str, str] = {}
        """What each recorded value that varies is in this run."""
        self.names: dict[str, str] = {}
        """Those of them that hold for the whole run."""
        self.has_other_day = self._has_searched = False

    def mismatch(self) -> Mismatch | None:
        return self._of(self._recorded.body, self._live.body, "")

    def _of(self, recorded: Any, live: Any, pointer: str) -> Mismatch | None:
        if recorded == live or self._rules.is_ignored(pointer) or REMOVED in (recorded, live):
            return None
        if pointer.count("/") > _MAX_DEPTH:
            return Mismatch(pointer, recorded, live)
        if type(recorded) is dict and type(live) is dict:
            keys = sorted(recorded.keys() | live.keys())
            pairs = ((_step(key), recorded.get(key, ABSENT), live.get(key, ABSENT)) for key in keys)
        elif type(recorded) is list and type(live) is list:
            if varying.is_unordered(pointer):
                recorded, live = sorted(recorded, key=str), sorted(live, key=str)
            pairs = ((str(at), *both) for at, both in enumerate(zip_longest(recorded, live, fillvalue=ABSENT)))
        elif isinstance(recorded, str) and isinstance(live, str):
            return None if self._is_same_text(recorded, live, pointer) else Mismatch(pointer, recorded, live)
        else:
            are_numbers = all(isinstance(side, int | float) for side in (recorded, live))
            is_same = are_numbers and self._are_same_lines([str(recorded)], [str(live)])
            return None if is_same else Mismatch(pointer, recorded, live)
        mismatches = (self._of(one, other, f"{pointer}/{step}") for step, one, other in pairs if one != other)
        return next(filter(None, mismatches), None)

    def _is_same_text(self, recorded: str, live: str, pointer: str) -> bool:
        if recorded[:1] in ("{", "[") and live[:1] == recorded[:1]:  # such as a tool's arguments or its result
            try:
                if not self._of(jsonlib.loads_exact(recorded), jsonlib.loads_exact(live), pointer):
                    return True
            except ValueError:
                pass
        if self._rules.redact and self._is_same_prose(recorded, self._rules.redact(live)):
            return True
        return self._is_same_prose(recorded, live)

    def _is_same_prose(self, recorded: str, live: str) -> bool:
        for pattern in self._rules.patterns:
            old, new = ([found[0] for found in pattern.finditer(text)] for text in (recorded, live))
            if old or new:
                self.values |= dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
                recorded, live = pattern.sub("", recorded), pattern.sub("", live)
        return self._are_same_lines(*(varying.in_order(text).split("\n") for text in (recorded, live)))

    def _are_same_lines(self, old: list[str], new: list[str]) -> bool:
        return len(old) == len(new) and all(
            one == other or self._is_same_line(one, other) or self._is_same_once_renamed(one, other)
            for one, other in zip(old, new, strict=True)
        )

    def _is_same_once_renamed(self, recorded: str, live: str) -> bool:
        """It is asked last, since it searches both requests. An earlier request may have told a name too."""
        if not self._has_searched:
            self._has_searched = True
            self._note_announced(self._recorded.body, self._live.body)
        self._note_announced(recorded, live)
        names = self._known | self.names
        if not (found := sorted((name for name in names if name in recorded), key=len, reverse=True)):
            return False
        renamed = re.sub("|".join(map(varying.whole, found)), lambda name: names[name[0]], recorded)
        return renamed == live or self._is_same_line(renamed, live, recorded)

    def _note_announced(self, recorded: Any, live: Any) -> None:
        old = varying.announced(recorded)
        new = varying.announced(live) if old else {}
        # Where one recorded folder is two in this run, as a home that was also the working folder, the first row wins.
        names = {old[place]: new[place] for place in sorted(old.keys() & new.keys(), reverse=True)}
        self.names, self.values = names | self.names, names | self.values

    def _is_same_line(self, recorded: str, live: str, original: str = "") -> bool:
        """`original` is the recorded line before its names were replaced. A name of this run stands for no other."""
        if _LEFT_OUT.search(recorded):
            return _fits_around_gaps(recorded, live)
        (around, old), (live_around, new) = varying.split(recorded), varying.split(live)
        return around == live_around and all(
            one == other or (kind is live_kind and one in (original or recorded) and self._stands_for(kind, one, other))
            for (kind, one), (live_kind, other) in zip(old, new, strict=True)
        )

    def _stands_for(self, kind: varying.Kind, recorded: str, live: str) -> bool:
        assert self._live.clock
        if not kind.stands_for(recorded, live, self._recorded.clock, self._live.clock):
            return False
        if kind.is_name:
            known = self.names.get(recorded) or self._known.get(recorded)
            is_taken = any(name != recorded and value == live for name, value in self.names.items())
            if is_taken or (known != live if known else self._is_recorded(live)):
                return False
            self.names[recorded] = live
        self.values[recorded] = live
        self.has_other_day |= kind.is_day
        return True


def _fits_around_gaps(recorded: str, live: str) -> bool:
    """Where a credential was removed any will do, and where media was cut, any of that length."""
    pattern, end = "", 0
    for gap in _LEFT_OUT.finditer(recorded):
        pattern += re.escape(recorded[end : gap.start()]) + (f"[A-Za-z0-9+/=_-]{{{gap[1]}}}" if gap[1] else r"\S*")
        end = gap.end()
    try:
        return bool(re.fullmatch(pattern + re.escape(recorded[end:]), live))
    except OverflowError:
        return False


def _step(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
