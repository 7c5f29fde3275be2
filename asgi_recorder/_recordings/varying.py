"""What differs between two honest runs of one program. All that is known of it stands in the tables here.

A time stands for another only if each was near its own run's moment, and a date only if both are as many days from it.
So a date that is part of the question has to be equal.
"""

import calendar
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any, NamedTuple

from asgi_recorder._recordings.recorded import Clock

_BEFORE, _AFTER = timedelta(minutes=10), timedelta(minutes=1)
"""How far a time may lie before its run began, and after its request was sent."""
_NEAR_DAYS = 7
_OPENING_ITEMS = 16
"""Of a history. An agent says where it is before the conversation begins."""

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
_ROOTS = "|".join(
    [
        re.escape(os.path.realpath(tempfile.gettempdir())),
        re.escape(tempfile.gettempdir()),
        r"(?:/private)?/var/folders/[\w+-]+/[\w+-]+/T",
        r"(?:/private|/var)?/tmp",
    ]
)
_PYTEST_FOLDER = r"pytest-of-[\w.-]+/pytest-\d+(?:/popen-gw\d+)?"


class Kind(NamedTuple):
    pattern: str
    """With no group that captures."""
    stands_for: Callable[[str, str, Clock | None, Clock], bool]
    """Given the recorded value and this run's, with their clocks."""
    is_name: bool = False
    """A name is made once for a run, so it stands for one other throughout, and never for one that is recorded."""
    is_day: bool = False


def _always(*_: object) -> bool:
    return True


def _is_same_folder(recorded: str, live: str, *_: object) -> bool:
    """Their names differ only as random ones do, or they are both pytest's."""
    if all(re.search(_PYTEST_FOLDER, path) for path in (recorded, live)):
        return True
    one, other = (path.rpartition("/")[2] for path in (recorded, live))
    differing = [at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]]
    is_random = len(one) == len(other) and bool(differing) and 4 <= differing[-1] - differing[0] < 12
    has_extension = re.search(r"\.[a-z]{1,4}$", one)
    return one == other or (is_random and (one.startswith("tmp") or not has_extension or len(differing) > 6))


def _zones(clock: Clock) -> tuple[tzinfo | None, ...]:
    """The clocks may have changed during the run."""
    return clock.at.tzinfo, clock.since.tzinfo, UTC


def _moments(text: str, clock: Clock) -> Iterator[datetime]:
    """Those that a time may mean."""
    try:
        if not re.search("[:-]", text):
            yield datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), UTC)
        elif "-" in text[:5]:
            moment = datetime.fromisoformat(text)
            yield from [moment] if moment.tzinfo else (moment.replace(tzinfo=zone) for zone in _zones(clock))
        else:
            hour, minute, second = [*map(int, re.findall(r"\d+", text)), 0][:3]
            hour = hour % 12 + 12 * ("p" in text.lower()) if text[-1] in "mM" else hour
            for zone in _zones(clock):
                days = {moment.astimezone(zone).date() for moment in (clock.since - _BEFORE, clock.at)}
                yield from (datetime.combine(day, time(hour, minute, second), zone) for day in days)
    except ValueError:
        return


def _is_now(text: str, clock: Clock | None) -> bool:
    return bool(clock and any(clock.since - _BEFORE <= one <= clock.at + _AFTER for one in _moments(text, clock)))


def _are_both_now(recorded: str, live: str, then: Clock | None, now: Clock) -> bool:
    return _is_now(recorded, then) and _is_now(live, now)


def _spellings(day: date) -> set[tuple[int | str, ...]]:
    """What `_words` gives for the ways in which it is written."""
    month, weekday = calendar.month_abbr[day.month], calendar.day_abbr[day.weekday()]
    year, number = day.year, day.day
    in_digits = [(year, day.month, number), (day.month, number, year), (number, day.month, year)]
    return {*in_digits, (month, number, year), (number, month, year), (month, number), (month, year), (weekday,)}


def _words(text: str) -> tuple[int | str, ...]:
    return tuple(int(word) if word.isdigit() else word[:3] for word in re.findall(r"\d+|[A-Z][a-z]+", text))


def _days_away(text: str, clock: Clock | None) -> set[tuple[int, int]]:
    """How many days from its run's it is, with the place of the zone in which that holds."""
    words, found = _words(text), set[tuple[int, int]]()
    away = range(-_NEAR_DAYS, _NEAR_DAYS + 1) if len(words) == 3 else [0]
    for place, zone in enumerate(_zones(clock) if clock else ()):
        for today in {moment.astimezone(zone).date() for moment in clock or ()}:
            found |= {(days, place) for days in away if words in _spellings(today + timedelta(days))}
    return found


def _are_as_far(recorded: str, live: str, then: Clock | None, now: Clock) -> bool:
    return bool(_days_away(recorded, then) & _days_away(live, now))


KINDS = (
    # A UUID that is made from a name or written by hand has another version.
    Kind(r"(?i:[0-9a-f]{8}-[0-9a-f]{4}-[1467][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12})", _always, is_name=True),
    Kind(r"(?<![0-9a-f])[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}(?![0-9a-f])", _always, is_name=True),
    Kind(rf"(?:{_ROOTS})/(?:{_PYTEST_FOLDER}|[\w.-]*[\w-])", _is_same_folder, is_name=True),
    Kind(rf"(?<!\d)\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?", _are_both_now),
    Kind(rf"(?<![\d:]){_CLOCK}(?:\s?[AaPp][Mm]\b)?", _are_both_now),
    Kind(r"(?<![\d.])[12]\d{9}(?:\d{3})?(?:\.\d+)?(?!\d)", _are_both_now),
    Kind(r"(?<![\d/.-])(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(?!\d)", _are_as_far, is_day=True),
    Kind(rf"\b(?:{_DAY} {_MONTH},? \d{{4}}|{_MONTH} +(?:\d{{4}}|{_DAY}(?:,? \d{{4}})?))\b", _are_as_far, is_day=True),
    Kind(r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:s|nes|rs|ur)?(?:day)?\b", _are_as_far, is_day=True),
)
"""The first that matches at a place counts."""


class Ignored(NamedTuple):
    pattern: str
    """As in the `ignore` of `playback`."""


class Announced(NamedTuple):
    """Where a request tells a name of its run, such as its folder. That then stands for this run's everywhere."""

    pattern: str
    """Each group is a name. One that is told later than at the start of a history has to be told in one line."""


class Unordered(NamedTuple):
    within: str
    """A regular expression for a list in a text, or the JSON pointer of a list of strings."""
    item: str = ""
    """Of a list in a text."""


AGENTS = (
    # Claude Code
    Announced(r"\n - Primary working directory: (/.+)"),
    Announced(r"file-based memory at `(/[^`\n]+)/memory/`"),
    Announced(r"file-based memory at `(/[^`\n]+)/\.claude/projects/"),
    Announced(r"\n\nRecent commits:" + r"(?:\n([0-9a-f]{7,40}) .*)?" * 5),
    Announced(r"^agentId: (a[0-9a-f]{16}) \("),
    Announced(r"^Command running in background with ID: (\w+)\. Output is being written to: (/.+)/tasks/"),
    Announced(r"^Output too large \([\d.]+\w+\)\. Full output saved to: (/.+)"),
    Ignored(r"\n - OS Version: .*"),
    Ignored(r"\nduration_ms: \d+(?=</usage>)"),
    Ignored(r"(?<=; )cch=[0-9a-f]{5}(?=;)"),
    Ignored(r'\A\{"device_id":"[0-9a-f]{64}","account_uuid":"[0-9a-f-]*"'),
    # Codex
    Announced(r"<environment_context>\n  <cwd>(/.+)</cwd>"),
    Announced(r"\n- `r\d+` = `(/[^`\n]+)/skills/\.system`"),
    Announced(r"\n- `r\d+` = `(/[^`\n]+)/\.codex/skills/\.system`"),
    Announced(r',"session_id":(\d+),(?:"original_token_count":\d+)?,"output":"'),
    Ignored("/client_metadata/x-codex-turn-metadata/workspaces"),
    Ignored(r"(?<=</current_date>\n  <timezone>)[^<\n]*"),
    Ignored(r"\nWall time:? [\d.]+ seconds(?=\n)"),
    Ignored(r"\AChunk ID: [0-9a-f]{6}"),
    Ignored(r'\{"chunk_id":"[0-9a-f]{6}","wall_time_seconds":[\d.e-]+'),
    Ignored(
        r'"original_token_count":\d+(?=,"output":)|\nOriginal token count: \d+(?=\nOutput:)'
    ),  # folders' names count
    # Gemini CLI
    Announced(r"\*\*Workspace Directories:\*\*\n  - (/.+)"),
    Announced(r"\nThe project's temporary directory is: (/.+)"),
    Announced(r"\nThe project's temporary directory is: (/.+)/\.gemini/tmp/"),
    Announced(r"<location>(/.+)/builtin/[\w-]+/SKILL\.md</location>"),
    Announced(r"^Command moved to background \(PID: (\d+)\)"),
    Ignored(r"\nProcess Group PGID: \d+"),
    Unordered(r"(?s)<available_skills>\n.*?</available_skills>", r"(?s)<skill>.*?</skill>"),
    Unordered(r"\AActivates a specialized agent skill by name \(Available: [^)]*\)", r"'[^']*'"),
    Unordered("/tools/*/functionDeclarations/*/parametersJsonSchema/properties/name/enum"),
    # opencode
    Announced(r'^<task id="(ses_\w+)" state='),
    Announced(r"<env>\n  Working directory: (/.+)\n  Workspace root folder: (/.*)"),
)
"""What coding agents send beside the kinds above. Each row is tied to the agent's own words around the value."""

IGNORED = tuple(row.pattern for row in AGENTS if isinstance(row, Ignored))

_ANNOUNCED = [re.compile(row.pattern) for row in AGENTS if isinstance(row, Announced)]
_UNORDERED = [row for row in AGENTS if isinstance(row, Unordered)]
_UNORDERED_LISTS = "|".join(row.within.replace("*", "[^/]*") for row in _UNORDERED if not row.item)
_ANY = re.compile("|".join(f"({kind.pattern})" for kind in KINDS))


def split(text: str) -> tuple[list[str], list[tuple[Kind, str]]]:
    """What stands around its varying values, and those."""
    around, values, end = [], [], 0
    for found in _ANY.finditer(text):
        around.append(text[end : found.start()])
        values.append((KINDS[(found.lastindex or 1) - 1], found[0]))
        end = found.end()
    return [*around, text[end:]], values


def announced(body: Any) -> dict[tuple[int, int], str]:
    """The names that a request or one of its lines tells, by their row and group. The first of each counts."""
    names, waiting = dict[tuple[int, int], str](), [body]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            waiting += [member for key, member in reversed(value.items()) if key != "tools"]
        elif isinstance(value, list):
            waiting += reversed(value[:_OPENING_ITEMS])
        elif isinstance(value, str):
            for row, pattern in enumerate(_ANNOUNCED):
                for group, name in enumerate(found.groups() if (found := pattern.search(value)) else ()):
                    if name:
                        names.setdefault((row, group), name)
    return names


def whole(value: str) -> str:
    """A regular expression for it in a text or in JSON, but not as a part of a longer name or number."""
    if value.startswith("/"):
        return rf"(?:(?<![\w.-])|(?<=\\[nt])){re.escape(value)}(?![\w-]|\.\w)"
    return rf"(?<![0-9]){re.escape(value)}(?![0-9])"


def in_order(text: str) -> str:
    """With the lists sorted whose order is chance."""
    for row in _UNORDERED:
        if row.item and (found := re.search(row.within, text)):
            around, items = re.split(row.item, found[0]), sorted(re.findall(row.item, found[0]))
            text = text.replace(found[0], "".join(map("".join, zip(around, [*items, ""], strict=True))))
    return text


def is_unordered(pointer: str) -> bool:
    return bool(re.fullmatch(_UNORDERED_LISTS, pointer))


def tells_the_time(text: str, clock: Clock) -> bool:
    """Whether it has a value that can be matched only if the moment of recording is known."""
    return any(not kind.is_name and kind.stands_for(value, value, clock, clock) for kind, value in split(text)[1])
