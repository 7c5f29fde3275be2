"""The first place where one request differs from another, in the order in which providers cache a prompt.

Values are compared as a cache sees them, and the place is then looked up in the request as it was sent.
"""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from asgi_recorder._apis import caches
from asgi_recorder._apis.content import as_list, member, omitted
from asgi_recorder._apis.turns import as_text, json_text
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations import causes
from asgi_recorder._conversations.request import Path, Request, Values
from asgi_recorder._conversations.text_diff import changed_lines, common_length
from asgi_recorder._wire.media import MARKER

_LEAD_CHARS, _EXCERPT_CHARS, _ANCHOR_CHARS = 40, 120, 64
_ABSENT: Any = object()


class Change(NamedTuple):
    part: str
    pointer: str
    offset: int | None
    """`None` where the pointer leads to no string."""
    before: str
    after: str
    diff: dict[str, Any]
    """The `lines` that differ, and whether they are `complete`."""
    tools: dict[str, list[str]] | None = None
    """The names of those that were `added`, `removed` and `changed`."""
    cause: str = ""
    """A sentence that says what changed, if that can cost a cache its prompt."""


class _Difference(NamedTuple):
    path: Path
    old: Any
    new: Any


class _Unreadable(Exception):
    """The recorder left out items or members here, so nothing further on can be compared."""


def first_change(old: Request, new: Request, rules: caches.Rules) -> Change | None:
    comparison = _Comparison(old, new, rules)
    try:
        change = comparison.model() or comparison.tools() or comparison.system() or comparison.history()
    except (_Unreadable, RecursionError):
        change = None
    change = change or comparison.settings()
    if change and change.part != caches.MODEL and old.dialect is not new.dialect:
        return change._replace(cause="The request went to another API, which writes the prompt differently.")
    return change


class _Comparison:
    def __init__(self, old: Request, new: Request, rules: caches.Rules) -> None:
        self._old, self._new, self._rules = old, new, rules
        self._is_shortened = old.is_shortened or new.is_shortened

    def model(self) -> Change | None:
        old, new = self._old.model, self._new.model
        if old == new:
            return None
        change = Change(caches.MODEL, "", None, old, new, _diff(old, new), cause="The model changed.")
        if self._new.hash_of("model") or self._new.layout.envelope:  # else the path names it
            return change._replace(pointer="/model", offset=common_length(old, new))
        return change

    def tools(self) -> Change | None:
        old, new = self._old, self._new
        if old.prompt.setup.tools == new.prompt.setup.tools:
            return None
        members = [one.members(*one.dialect.tool_keys) for one in (old, new)]
        if (change := self._first(caches.TOOLS, members[0], members[1])) is None:
            return None
        change = change._replace(cause=causes.of_tools(old, new))
        before, after = map(_tools_by_name, (old, new), members)
        if self._is_shortened and any(map(omitted, before | after)):
            return change
        names = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in after if name in before and self._differs(before[name], after[name])],
        }
        if list(before) != list(after):  # then the first difference lies between two tools that are not the same one
            change = change._replace(diff=_diff("\n".join(before), "\n".join(after), by_words=False))
        return change._replace(tools=names)

    def system(self) -> Change | None:
        if self._old.prompt.setup.system == self._new.prompt.setup.system:
            return None
        old, new = self._old.system_prompt(), self._new.system_prompt()
        if self._rules.drops_billing_block:
            old, new = ([(path, caches.without_billing_block(value)) for path, value in one] for one in (old, new))
        change = self._first(caches.SYSTEM, old, new, caches.as_blocks)
        if change is None:
            return None
        # The whole prompt, since a block that is put in moves all those after it.
        before, after = ("\n".join(text for _, value in one for text in _texts(value)) for one in (old, new))
        if (diff := _diff(before, after, self._is_shortened))["lines"]:
            change = change._replace(diff=diff)
        offset = common_length(change.before, change.after)
        return change._replace(cause=causes.of_system(change.before, change.after, offset))

    def history(self) -> Change | None:
        old, new = self._old, self._new
        if new.prompt.keeps_history_of(old.prompt):
            return None
        before, after = old.groups, new.groups
        shared = range(min(len(before), len(after)))
        at = bisect.bisect(shared, False, key=lambda index: before[index].exact != after[index].exact)
        # The first difference lies in this group or the next, unless it is only where the recorder cut a text.
        end = len(before) if self._is_shortened else at + 2
        old_items = old.items(at, end)
        new_items = new.items(at, end)[: len(old_items)]
        change = self._first(caches.MESSAGES, old_items, new_items, caches.as_message)
        return change and change._replace(cause=causes.of_history(old, new, at))

    def settings(self) -> Change | None:
        """Those that a cache is keyed on come first. The others cause no miss."""
        old, new = self._old, self._new
        keys = [key for one in (new, old) for key in one.layout.members if caches.is_setting(one.dialect, key)]
        changed = [key for key in dict.fromkeys(keys) if old.hash_of(key) != new.hash_of(key)]
        for key in sorted(changed, key=lambda key: key not in caches.CACHE_SETTINGS):
            try:
                change = self._first(caches.SETTINGS, old.members(key), new.members(key))
            except (_Unreadable, RecursionError):
                continue
            if change:
                return change._replace(cause=f"The setting {key} changed.") if key in caches.CACHE_SETTINGS else change
        return None

    def _first(
        self, part: str, old: Values, new: Values, as_cached: Callable[[Any], Any] = caches.as_cached
    ) -> Change | None:
        """Compares the values in pairs."""
        found = self._difference([as_cached(value) for _, value in old], [as_cached(value) for _, value in new], ())
        if found is None:
            return None
        index, *steps = found.path
        assert isinstance(index, int)
        if index < len(new):
            path, value = _locate(*new[index], steps)
        else:  # it points at what would hold the missing value
            history_key = self._new.prompt.history.key
            path, value = (history_key,) if part == caches.MESSAGES and history_key else (), None
        before, after = _shown(found.old), _shown(found.new)
        offset = common_length(before, after)
        pointer = _pointer((*self._new.layout.envelope, *path))
        excerpts = _excerpt(before, offset), _excerpt(after, offset)
        if before == after and _ABSENT not in (found.old, found.new):  # as 1 and "1"
            before, after = json_text(found.old), json_text(found.new)
        diff = _diff(before, after, self._is_shortened)
        return Change(part, pointer, offset if value == after else None, *excerpts, diff)

    def _differs(self, old: Any, new: Any) -> bool:
        try:
            return self._difference(caches.as_cached(old), caches.as_cached(new), ()) is not None
        except _Unreadable:
            return False

    def _difference(self, old: Any, new: Any, path: Path) -> _Difference | None:
        if self._is_shortened:
            if omitted(old) or omitted(new):
                raise _Unreadable
            if _is_alike_up_to_a_cut(old, new):
                return None
        steps: list[Any]
        if isinstance(old, list) and isinstance(new, list):
            steps = list(range(max(len(old), len(new))))
            old, new = dict(enumerate(old)), dict(enumerate(new))
        elif isinstance(old, dict) and isinstance(new, dict):
            if self._is_shortened and any(map(omitted, old | new)):
                raise _Unreadable
            # Of two blocks, their kinds and names tell more than their contents.
            steps = sorted(new | old, key=lambda key: key not in ("role", "type", "name"))
        else:
            return None if old == new else _Difference(path, old, new)
        for step in steps:
            if found := self._difference(old.get(step, _ABSENT), new.get(step, _ABSENT), (*path, step)):
                return found
        is_reordered = list(old) != list(new)
        return _Difference(path, old, new) if is_reordered else None


def _locate(path: Path, value: Any, steps: list[str | int]) -> tuple[Path, Any]:
    """Follows steps in a value as a cache sees it through the value as it was sent, as far as that has them."""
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


def _pointer(path: Path) -> str:
    return jsonlib.fix_surrogates("".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path))


def _shown(value: Any) -> str:
    """A lone text block as its text, and any other value as JSON."""
    if value is _ABSENT:
        return ""
    block = value[0] if isinstance(value, list) and len(value) == 1 else value
    return text if isinstance(text := member(block, "text"), str) else as_text(value)


def _excerpt(text: str, offset: int) -> str:
    start = max(0, offset - _LEAD_CHARS)
    return jsonlib.fix_surrogates(text[start : start + _EXCERPT_CHARS])


def _texts(value: Any) -> list[str]:
    """Of the blocks of a system prompt."""
    blocks = as_list(member(value, "parts") or value)
    return [_shown(block) for block in blocks if not caches.is_mark(block)]


def _tools_by_name(request: Request, members: Values) -> dict[str, list[Any]]:
    dialect = request.dialect
    found: dict[str, list[Any]] = {}
    for tool in dialect.tools({str(key): value for (key,), value in members}):
        name = dialect.tool_definition(tool).name[:_EXCERPT_CHARS]
        found.setdefault(jsonlib.fix_surrogates(name), []).append(tool)
    return found


def _diff(before: str, after: str, may_be_cut: bool = False, by_words: bool = True) -> dict[str, Any]:
    is_cut = may_be_cut and any(map(MARKER.search, (before, after)))
    if is_cut:
        before, after = _up_to_a_cut(before, after)
    lines, is_whole = changed_lines(jsonlib.fix_surrogates(before), jsonlib.fix_surrogates(after), by_words)
    return {
        "lines": [{"kind": kind, "text": [list(stretch) for stretch in text]} for kind, text in lines],
        "complete": is_whole and not is_cut,
    }


def _up_to_a_cut(before: str, after: str) -> tuple[str, str]:
    """An insertion moves the words at which a text is cut, and that is no second difference."""
    old, new = (MARKER.split(text, maxsplit=1)[0] for text in (before, after))
    old_end, new_end = old[-_ANCHOR_CHARS:], new[-_ANCHOR_CHARS:]
    if (at := old.rfind(new_end)) >= 0 and old[: at + len(new_end)] != new:
        return old[: at + len(new_end)], new
    if (at := new.rfind(old_end)) >= 0 and new[: at + len(old_end)] != old:
        return old, new[: at + len(old_end)]
    return old, new


def _is_alike_up_to_a_cut(old: Any, new: Any) -> bool:
    """The recorder cuts a text in its middle, and makes a text of a value that is nested too deeply."""
    texts = [value for value in (old, new) if isinstance(value, str)]
    cuts = [found.start() for text in texts if (found := MARKER.search(text))]
    return bool(cuts) and (len(texts) == 1 or old[: min(cuts)] == new[: min(cuts)])
