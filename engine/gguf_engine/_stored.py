"""Responses that are kept for `previous_response_id` and for fetching, in this process's memory."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import orjson

from asgi_recorder._common.jsonlib import trimmed
from gguf_engine._errors import RequestError, invalid
from gguf_engine._writers.writer import new_id

Item = dict[str, Any]

_OVERHEAD = 600
"""Bytes for the objects that hold a response or name one of its items."""


@dataclass(eq=False, slots=True)
class History:
    """One exchange's items as JSON. Responses that continue it share it, so a long run is held once."""

    before: "History | None"
    input: bytes
    output: bytes
    holders: int = 0

    @property
    def size(self) -> int:
        return len(self.input) + len(self.output) + _OVERHEAD

    @property
    def total_size(self) -> int:
        return sum(link.size for link in self.chain())

    def chain(self) -> list["History"]:
        links = [self]
        while before := links[-1].before:
            links.append(before)
        return links[::-1]

    def items(self, *, with_output: bool = True) -> list[Item]:
        texts = [text for link in self.chain() for text in (link.input, link.output)]
        return [item for text in texts[: None if with_output else -1] for item in orjson.loads(text)]


@dataclass(frozen=True, slots=True)
class _Entry:
    fields: bytes
    """The response without its output."""
    history: History
    item_ids: tuple[str, ...]

    @property
    def size(self) -> int:
        return len(self.fields) + _OVERHEAD * (1 + len(self.item_ids))


class StoredResponses:
    """The one that was least recently made or continued goes first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._bytes = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._by_item: dict[str, _Entry] = {}

    def add(self, response: dict[str, Any], before: History | None, items: list[Item]) -> bool:
        """False if the response and its history would not fit even alone."""
        history = History(before, _compact([_as_listed(item) for item in items]), _compact(response["output"]))
        entry = _Entry(_compact(response | {"output": None}), history, tuple(item["id"] for item in response["output"]))
        if entry.size + history.total_size > self.max_bytes:
            return False
        with self._lock:
            self._entries[response["id"]] = entry
            self._by_item |= dict.fromkeys(entry.item_ids, entry)
            self._count(entry, 1)
            while self._bytes > self.max_bytes:
                self._remove(next(iter(self._entries)))
        return True

    def history(self, id: str, param: str | None = None) -> History:
        with self._lock:
            entry = self._find(id, param)
            self._entries.move_to_end(id)
            return entry.history

    def get(self, id: str) -> dict[str, Any]:
        with self._lock:
            entry = self._find(id)
        return dict(orjson.loads(entry.fields) | {"output": orjson.loads(entry.history.output)})

    def item(self, id: str) -> tuple[Item, int]:
        """One of a stored response's output, and the bytes that were read to find it."""
        if (entry := self._by_item.get(id)) is None:
            raise self._not_found("item", id, "input")
        return orjson.loads(entry.history.output)[entry.item_ids.index(id)], len(entry.history.output)

    def delete(self, id: str) -> None:
        with self._lock:
            self._find(id)
            self._remove(id)

    def report(self) -> dict[str, int]:
        return {"count": len(self._entries), "bytes": self._bytes, "limit": self.max_bytes}

    def _find(self, id: str, param: str | None = None) -> _Entry:
        if (entry := self._entries.get(id)) is None:
            raise self._not_found("response", id, param)
        return entry

    def _not_found(self, what: str, id: str, param: str | None) -> RequestError:
        cause = (
            "It is unknown, was not stored, was deleted, or has expired to make room, or another worker made it: each "
            "process keeps its own, in memory"
            if self.max_bytes
            else "This server stores none, since max_stored_bytes is 0"
        )
        message = f"The {what} {id[:100]!r} was not found. {cause}. Send the whole conversation in `input`."
        if param == "previous_response_id":
            return RequestError(404, "previous_response_not_found", message, param)
        return RequestError(404, "response_not_found", message, param)

    def _remove(self, id: str) -> None:
        entry = self._entries.pop(id)
        for item_id in entry.item_ids:
            del self._by_item[item_id]
        self._count(entry, -1)

    def _count(self, entry: _Entry, step: int) -> None:
        """A history counts while an entry or a later history holds it."""
        self._bytes += step * entry.size
        link: History | None = entry.history
        while link:
            link.holders += step
            if link.holders != (step > 0):
                break
            self._bytes += step * link.size
            link = link.before


def page(items: list[Item], after: str | None, limit: str, order: str) -> dict[str, Any]:
    if order not in ("asc", "desc"):
        raise invalid("order", "`order` must be asc or desc.")
    if limit not in map(str, range(1, 101)):
        raise invalid("limit", "`limit` must be a whole number from 1 to 100.")
    items = items if order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise invalid("after", "`after` must be the id of one of this response's input items.")
    # The last of that id, or a client that gave two items one id would page for ever.
    start = 0 if after is None else len(ids) - ids[::-1].index(after)
    shown = ids[start : start + int(limit)]
    return {
        "object": "list",
        "data": items[start : start + int(limit)],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": start + len(shown) < len(ids),
    }


def _compact(value: Any) -> bytes:
    return trimmed(orjson.dumps(value))


def _as_listed(item: Item) -> Item:
    """With the fields that a request may leave out and a listing has."""
    item = {"type": "message", "status": "completed"} | {key: value for key, value in item.items() if value is not None}
    if isinstance(text := item.get("content"), str):
        said = {"type": "output_text", "annotations": []} if item.get("role") == "assistant" else {"type": "input_text"}
        item["content"] = [said | {"text": text}]
    return item | {"id": item.get("id") or new_id("msg_" if item["type"] == "message" else "item_")}
