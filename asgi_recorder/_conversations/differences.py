"""The first place where one request differs from another, in the order in which providers cache a prompt."""

import bisect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.digest import is_setting
from asgi_recorder._conversations.layout import Group, Layout, items_between, turns_of_items
from asgi_recorder._dialects import caches
from asgi_recorder._dialects.content import member, omitted
from asgi_recorder._dialects.turns import Reasoning, ToolResult, as_text

_LEAD_CHARS, _EXCERPT_CHARS = 40, 120
_CUT = re.compile(r"\.\.\.\[truncated \d{1,18} chars\]")
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4}|\b1\d{9}(\d{3})?(\.\d+)?\b")
_ABSENT: Any = object()

Path = tuple[str | int, ...]


class Change(NamedTuple):
    part: str
    pointer: str
    offset: int | None
    before: str
    after: str
    cause: str
    """A sentence that says what changed, if that can cost a cache its prompt."""


class Request(NamedTuple):
    model: str
    data: bytes
    layout: Layout
    is_shortened: bool
    is_chained: bool
    """Whether the server holds the start of its history."""

    def members(self, *keys: str) -> list[tuple[Path, Any]]:
        found = [(key, self.layout.members[key]) for key in keys if key in self.layout.members]
        return [((key,), jsonlib.loads(self.data[at : at + value.size])) for key, (at, value) in found if value.exact]

    def exact(self, key: str) -> int:
        return self.layout.members[key][1].exact if key in self.layout.members else 0


class _Found(NamedTuple):
    """In values as a cache sees them."""

    path: Path
    old: Any
    new: Any


class _Unreadable(Exception):
    """The recorder shortened a request here, so nothing further on can be compared."""


def first_change(old: Request, new: Request, drops_billing_block: bool) -> Change | None:
    comparison = _Comparison(old, new, drops_billing_block)
    try:
        return next(filter(None, comparison.changes()), None)
    except (_Unreadable, RecursionError):
        return None


class _Comparison:
    def __init__(self, old: Request, new: Request, drops_billing_block: bool) -> None:
        self._old, self._new, self._drops_billing_block = old, new, drops_billing_block
        self._is_shortened = old.is_shortened or new.is_shortened

    def changes(self) -> Iterator[Change | None]:
        old, new = self._old, self._new
        if old.model != new.model:
            pointer = "/model" if "model" in new.layout.members and not new.layout.envelope else ""
            offset = _common_length(old.model, new.model) if pointer else None
            yield Change("model", pointer, offset, old.model, new.model, "The model changed.")
        yield self._tools()
        yield self._system()
        keys = [key for one in (new, old) for key in one.layout.members if is_setting(one.layout.dialect, key)]
        keys = [key for key in dict.fromkeys(keys) if old.exact(key) != new.exact(key)]
        yield from (self._setting(key, f"The setting {key} changed.") for key in caches.CACHE_SETTINGS if key in keys)
        yield self._messages()
        yield from (self._setting(key, "") for key in keys)

    def _tools(self) -> Change | None:
        requests = self._old, self._new
        if len({tuple(filter(None, map(one.exact, one.layout.dialect.tool_keys))) for one in requests}) == 1:
            return None
        members = [one.members(*one.layout.dialect.tool_keys) for one in requests]
        before, after = (
            [dialect.tool_definition(tool).name for tool in dialect.tools({str(key): value for (key,), value in own})]
            for dialect, own in zip((one.layout.dialect for one in requests), members, strict=True)
        )
        if before == after:
            cause = "The definition of a tool changed."
        elif sorted(before) == sorted(after):
            cause = "The tools were reordered."
        else:
            cause = "The tools changed: some were added or removed."
        return self._first("tools", members[0], members[1], caches.as_cached, cause)

    def _system(self) -> Change | None:
        old, new = (self._system_of(one) for one in (self._old, self._new))
        change = self._first("system", old, new, caches.as_blocks, "The system prompt changed.")
        if change and change.offset is not None and _is_clock(change):
            return change._replace(cause="The system prompt changed: it has a clock or a date in it.")
        return change

    def _system_of(self, request: Request) -> list[tuple[Path, Any]]:
        layout = request.layout
        found = request.members(*layout.dialect.system_keys)
        for index, (at, value) in enumerate(layout.leading):
            message = jsonlib.loads(request.data[at : at + value.size])
            path: Path = (layout.key, index)
            found.append(((*path, "content"), message["content"]) if "content" in message else (path, message))
        for _, value in found if self._drops_billing_block else ():
            if isinstance(value, list) and value and caches.is_billing_block(value[0]):
                value[0] = {"cache_control": None}  # as a mark, it keeps its index and counts for nothing
        return found

    def _setting(self, key: str, cause: str) -> Change | None:
        return self._first("settings", self._old.members(key), self._new.members(key), caches.as_cached, cause)

    def _messages(self) -> Change | None:
        old, new = self._old, self._new
        if old.is_chained or new.is_chained:
            return None
        before, after = old.layout.groups, new.layout.groups
        shared = range(min(len(before), len(after)))
        at = bisect.bisect(shared, False, key=lambda at: before[at].exact != after[at].exact)
        if at == len(before):
            return None
        items = [_items_from(one, at) for one in (old, new)]
        # It may go on after all that the other sent.
        items[1] = items[1][: len(items[0])]
        if (
            change := self._first(caches.MESSAGES, items[0], items[1], caches.as_message, "", (new.layout.key,))
        ) is None:
            return None
        later = {group.gist for group in before[at + 1 :]}
        if (after[-1:] and after[-1].items < before[-1].items + 1) or (at < len(after) and after[at].gist in later):
            return change._replace(cause="Earlier turns were removed: the history was trimmed or compacted.")
        parts = [
            [part for turn in turns for part in turn.parts]
            for one in (old, new)
            for turns in [_turns_of_group(one, at)]
        ]
        thoughts = [sum(isinstance(part, Reasoning) for part in own) for own in parts]
        if thoughts[1] < thoughts[0]:
            return change._replace(cause="The reasoning of an earlier turn was dropped.")
        is_result = bool(parts[0]) and all(isinstance(part, ToolResult) for part in parts[0])
        return change._replace(cause=f"An earlier turn{', a tool result,' * is_result} was edited.")

    def _first(
        self, part: str, old: list[tuple[Path, Any]], new: list[tuple[Path, Any]], plain: Any, cause: str, at: Path = ()
    ) -> Change | None:
        """Compares values in pairs. `at` is where to point if the new request lacks one."""
        found = self._difference([plain(value) for _, value in old], [plain(value) for _, value in new], ())
        if found is None:
            return None
        index, *inner = found.path
        assert isinstance(index, int)
        path, value = _located(*new[index], inner) if index < len(new) else (at if self._new.layout.key else (), None)
        steps = (*self._new.layout.envelope, *path)
        pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
        before, after = (_shown(one) for one in (found.old, found.new))
        offset = _common_length(before, after)
        start = max(0, offset - _LEAD_CHARS)
        excerpts = [jsonlib.fix_surrogates(text[start : start + _EXCERPT_CHARS]) for text in (before, after)]
        return Change(part, pointer, offset if value == after else None, excerpts[0], excerpts[1], cause)

    def _difference(self, old: Any, new: Any, path: Path) -> _Found | None:
        if self._is_shortened and (omitted(old) or omitted(new) or _is_cut_apart(old, new)):
            if isinstance(old, str) and isinstance(new, str) and not (omitted(old) or omitted(new)):
                return None
            raise _Unreadable
        if isinstance(old, list) and isinstance(new, list):
            steps: list[Any] = list(range(max(len(old), len(new))))
            old, new = dict(enumerate(old)), dict(enumerate(new))
        elif isinstance(old, dict) and isinstance(new, dict):
            # Of two blocks, their kinds and names tell more than their contents.
            steps = sorted(new | old, key=lambda key: key not in ("role", "type", "name"))
        else:
            return None if old == new else _Found(path, old, new)
        for step in steps:
            if found := self._difference(old.get(step, _ABSENT), new.get(step, _ABSENT), (*path, step)):
                return found
        return None if list(old) == list(new) else _Found(path, old, new)


def _items_from(request: Request, at: int) -> list[tuple[Path, Any]]:
    """The items of a group and of those after it, as far as the first difference can lie."""
    layout = request.layout
    if at >= len(layout.groups):
        return []
    before = layout.groups[at - 1] if at else Group()
    last = layout.groups[-1 if request.is_shortened else min(at + 1, len(layout.groups) - 1)]
    items = items_between(request.data, layout.start + before.end, layout.start + last.end)
    if not layout.is_list:
        return [((layout.key,), items[0])]
    return [((layout.key, index), item) for index, item in enumerate(items, len(layout.leading) + before.items)]


def _turns_of_group(request: Request, at: int) -> list[Any]:
    layout = request.layout
    count = layout.groups[at].items - (layout.groups[at - 1].items if at else 0) if at < len(layout.groups) else 0
    items = [item for _, item in _items_from(request, at)[:count]]
    return turns_of_items(layout.dialect, layout.key, items, layout.is_list)


def _located(path: Path, value: Any, steps: list[str | int]) -> tuple[Path, Any]:
    """Follows a path in a value as a cache sees it through the value as it was sent, as far as that has it."""
    for step in steps:
        if isinstance(value, list) and isinstance(step, int):
            places = [index for index, item in enumerate(value) if not caches.is_mark(item)]
            if step >= len(places):
                break
            step = places[step]
        elif not isinstance(value, dict) or step not in value:
            break
        path, value = (*path, step), value[step]
    return path, value


def _shown(value: Any) -> str:
    text = member(value[0] if isinstance(value, list) and len(value) == 1 else value, "text")
    return "" if value is _ABSENT else text if isinstance(text, str) else as_text(value)


def _common_length(one: str, other: str) -> int:
    return bisect.bisect(range(1, min(len(one), len(other)) + 1), False, key=lambda size: one[:size] != other[:size])


def _is_cut_apart(old: Any, new: Any) -> bool:
    """Whether two values are alike up to where the recorder cut one of them."""
    texts = [value for value in (old, new) if isinstance(value, str)]
    cuts = [found.start() for text in texts if (found := _CUT.search(text))]
    return bool(cuts) and (len(texts) == 1 or old[: min(cuts)] == new[: min(cuts)])


def _is_clock(change: Change) -> bool:
    at = min(change.offset or 0, _LEAD_CHARS)
    texts = change.before, change.after
    return all(any(found.start() <= at < found.end() for found in _CLOCK.finditer(text)) for text in texts)
