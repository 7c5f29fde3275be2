"""A stored request, from which any part is read without joining or parsing the rest."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from asgi_recorder._apis.content import full_length
from asgi_recorder._apis.turns import Part, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.digest import Prompt
from asgi_recorder._conversations.layout import Group, Groups, Layout, Member
from asgi_recorder._conversations.scanner import Scanned, Scanner
from asgi_recorder._record.record import Stored

Path = tuple[str | int, ...]
Values = list[tuple[Path, Any]]
"""JSON values, each with its place in the request."""


class Request:
    def __init__(self, stored: Stored, prompt: Prompt, scanner: Scanner) -> None:
        self.model, self.prompt, self.dialect = stored.model, prompt, prompt.history.dialect
        self._stored, self._scanner = stored, scanner

    @cached_property
    def is_shortened(self) -> bool:
        return bool(self._stored.fields().get("truncated"))

    @property
    def layout(self) -> Layout:
        return self.prompt.layout or self._scanned.layout or Layout(self.prompt.history, {}, [], ())

    @property
    def groups(self) -> Groups:
        return self._scanned.groups

    def hash_of(self, key: str) -> int:
        """0 for a member that is absent or empty."""
        return self.layout.members[key].exact if key in self.layout.members else 0

    def members(self, *keys: str) -> Values:
        return [((key,), self._read(self.layout.members[key])) for key in keys if self.hash_of(key)]

    def settings(self) -> dict[str, Any]:
        """All members but the history and the tools."""
        keys = [key for key in self.layout.members if key not in self.dialect.tool_keys]
        return {str(key): value for (key,), value in self.members(*keys)}

    def tools(self) -> dict[str, Any]:
        return {str(key): value for (key,), value in self.members(*self.dialect.tool_keys)}

    def system_messages(self) -> list[Any]:
        return list(map(self._read, self.layout.system_messages))

    def system_prompt(self) -> Values:
        found, key = self.members(*self.dialect.system_keys), self.prompt.history.key
        for index, message in enumerate(self.system_messages()):
            if "content" in message:
                found.append(((key, index, "content"), message["content"]))
            else:
                found.append(((key, index), message))
        return found

    def items(self, first: int, end: int) -> Values:
        """Of the groups from `first` up to `end`."""
        if not (own := self.groups[first:end]):
            return []
        history, before = self.prompt.history, self.groups[first - 1] if first else Group()
        items = self.items_between(before, own[-1])
        if not history.is_list:
            return [((history.key,), items[0])]
        first_index = len(self.layout.system_messages) + before.items
        return [((history.key, index), item) for index, item in enumerate(items, first_index)]

    def items_between(self, before: Group, last: Group) -> list[Any]:
        start = self.prompt.history.start
        data = self._stored.request_part(start + before.end, start + last.end).lstrip(b" \t\r\n,")
        text = data.decode(errors="replace")
        try:
            return list(jsonlib.loads_exact(f"[{text}]"))
        except ValueError:  # the scanner does not check the commas between items
            return [text]

    def turns_between(self, before: Group, last: Group) -> list[Turn]:
        """After one group, up to the end of another."""
        turns = self.prompt.history.turns(self.items_between(before, last))
        skipped = full_length(self.items_between(Group(), before)) if self.is_shortened else before.items
        skipped += len(self.layout.system_messages)
        for turn in turns:
            turn.place = turn.place and replace(turn.place, index=turn.place.index + skipped)
        return turns

    def turns(self, group: int) -> list[Turn]:
        if group >= len(self.groups):
            return []
        return self.turns_between(self.groups[group - 1] if group else Group(), self.groups[group])

    def parts(self, group: int) -> list[Part]:
        return [part for turn in self.turns(group) for part in turn.parts]

    @cached_property
    def _scanned(self) -> Scanned:
        return self._scanner.scan(self.dialect, self._stored.request)

    def _read(self, member: Member) -> Any:
        return jsonlib.loads_exact(self._stored.request_part(member.start, member.end).decode(errors="replace"))
