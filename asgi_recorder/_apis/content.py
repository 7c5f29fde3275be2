"""Reads content into parts. Bodies are whatever was sent, so any value may have any type, and none is left out.

Gateways put one API's blocks into another's messages, so a block is offered to every dialect in turn.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from asgi_recorder._apis.failures import has_failed
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.turns import (
    Citation,
    Data,
    Media,
    Omitted,
    Part,
    Place,
    Text,
    ToolResult,
    Turn,
    as_text,
    json_text,
)

_MAX_DEPTH = 8
_OMITTED = re.compile(r"\.\.\.\[truncated (\d{1,18}) items\]")


class Content(NamedTuple):
    readers: list[Callable[[str, dict[str, Any], "Content"], list[Part] | None]]
    """The dialects' `read_block`."""
    depth: int = 0

    def parts(self, content: Any) -> list[Part]:
        return [part for block in as_list(content) for part in self._block(block)]

    def result(self, id: Any, content: Any, is_error: Any, details: str = "") -> ToolResult:
        """`is_error` is the API's own flag. Unless it is true or false, the content decides."""
        blocks = as_list(content)
        has_types = all(isinstance(block, str) or isinstance(member(block, "type"), str) for block in blocks)
        parts: list[Part] = self.parts(blocks) if has_types else [Data(json_text(content))]
        return ToolResult(as_text(id), parts, has_failed(is_error, parts), details=details or None)

    def turn(self, role: str, content: Any, label: str | None = None) -> list[Turn]:
        return [] if content is None else [Turn(role, self.parts(content), label=label)]

    def batch(self, label: str, value: Any) -> list[Turn]:
        """One text, many texts, or token ids in place of either. They are numbered from 0, as replies number them."""
        items = [value] if _is_tokens(value) else as_list(value)
        turns, number = [], 0
        for item in items:
            parts: list[Part] = (
                [Data(json_text(item), counted(item, "token id"))] if _is_tokens(item) else self.parts(item)
            )
            name = f"{label} {number}" if len(items) > 1 else label
            turns.append(Turn("other", parts) if omitted(item) else Turn("user", parts, label=name))
            number += omitted(item) or 1
        return turns

    def _block(self, block: Any) -> list[Part]:
        if isinstance(block, str):
            return [Omitted(omitted(block))] if omitted(block) else [Text(block)] if block else []
        if not isinstance(block, dict) or self.depth > _MAX_DEPTH:
            return [Data(json_text(block))]
        kind, inner = as_text(block.get("type")), self._replace(depth=self.depth + 1)
        if isinstance(block.get("text"), str) and (not kind or kind.endswith("text")):
            cited = citations(first(block, "citations", "annotations"))
            return [Text(block["text"], cited)] if block["text"] or cited else []
        for read in self.readers:
            if (parts := read(kind, block, inner)) is not None:
                return parts
        return [Data(json_text(block), kind)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def first(value: Any, *keys: str) -> Any:
    """The first of these members that is there and is not null."""
    return member(value, first_key(value, *keys))


def first_key(value: Any, *keys: str) -> str:
    """The key of `first`; the last of them if there is none."""
    return next((key for key in keys if member(value, key) is not None), keys[-1])


def rest(block: dict[str, Any], *shown: str) -> str:
    """The other members that have a value, as JSON."""
    others = {key: value for key, value in block.items() if key not in shown and value not in (None, "")}
    return json_text(others) if others else ""


def omitted(item: Any) -> int:
    """How many items were left out, if this is the marker that `shorten` put in their place."""
    found = isinstance(item, str) and _OMITTED.fullmatch(item)
    return int(found[1]) if found else 0


def full_length(items: list[Any]) -> int:
    """The length that a list had before it was shortened."""
    return len(items) + sum(omitted(item) - 1 for item in items if type(item) is str and omitted(item))


def counted(items: list[Any], noun: str) -> str:
    count = full_length(items)
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined_text(*values: Any) -> str:
    """The text of strings, and of blocks that hold one."""
    blocks = [block for value in values for block in as_list(value)]
    texts = [as_label(first(block, "text", "summary", "thinking") or block) for block in blocks]
    return "\n\n".join(filter(None, texts))


def citations(values: Any) -> tuple[Citation, ...]:
    found = []
    for value in as_list(values):
        cited = member(value, "url_citation") or value
        title = as_text(first(cited, "title", "document_title", "filename"))
        citation = Citation(title, as_text(member(cited, "url")), as_text(first(cited, "cited_text", "page_age")))
        found.append(citation if citation != Citation() else Citation(text=as_text(value)))
    return tuple(dict.fromkeys(found))


def media(kind: str, block: dict[str, Any], source: Any) -> Media:
    """Media is described and never loaded: inline data was cut, and an address may be anybody's."""
    source = source if isinstance(source, dict) else {"url": source}
    place = first(source, "url", "file_url", "file_id", "data", "file_data")
    facts = block.get("title"), source.get("filename"), first(source, "media_type", "format"), place
    return Media(kind, " · ".join(map(as_text, filter(None, facts))), json_text(block))


def uploaded(kind: str, file: Any) -> Media:
    """A file of a form, or what stands in its place: base64, an address or an id."""
    facts = member(file, "filename"), first(file, "data", "image_url", "url", "file_id") or file
    return Media(kind, " · ".join(map(as_text, filter(None, facts))))


def by_speaker(role: str, parts: Iterable[Part], name: str | None = None) -> list[Turn]:
    """Some APIs send tool results in the user's message. They get a turn of their own, as in the others."""
    groups = groupby(parts, lambda part: "tool" if role == "user" and isinstance(part, ToolResult) else role)
    return [Turn(speaker, list(group), name=name) for speaker, group in groups] or [Turn(role, [], name=name)]


def placed_items(request: dict[str, Any], key: str) -> Iterator[tuple[Any, Place | None]]:
    """The items under this key, each with its place if they are in a list."""
    index = 0
    for item in as_list(items := request.get(key)):
        count = omitted(item) or 1
        yield item, Place(key, index, count) if isinstance(items, list) else None
        index += count


def placed(turns: list[Turn], place: Place | None) -> list[Turn]:
    for turn in turns:
        turn.place = place
    return turns


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int
