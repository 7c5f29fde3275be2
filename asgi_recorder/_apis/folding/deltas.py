"""How a fragment of a message joins what came before, by what each field means.

Generated text is appended; a label names something and is replaced; per-token lists and whole objects are
appended; the parts of a list of parts are joined by type and index. An empty value never replaces a real one.
"""

from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.values import Fields, Items, Media, Parts, PerToken, Text, is_empty
from asgi_recorder._common.jsonlib import loads_exact

TEXT_KINDS = {
    "content": "text",
    "text": "text",
    "transcript": "text",
    "refusal": "refusal",
    "reasoning": "reasoning",
    "reasoning_content": "reasoning",
    "reasoning_text": "reasoning",
    "thinking": "reasoning",
    "summary": "reasoning",
    "tool_plan": "reasoning",
}
"""The fields that hold generated text, each with the kind of its live delta."""

LABELS = frozenset(
    {"role", "name", "id", "type", "channel", "format", "status", "phase", "model", "url", "tool_call_id", "call_id"}
)
_PER_TOKEN = frozenset({"logprobs", "token_ids"})
_PART_LISTS = frozenset({"content", "thinking", "summary", "reasoning_details", "thinking_blocks", "content_list"})
_MAX_DEPTH = 6


class Unknown(Text):
    """A string field of unknown meaning: a label for as long as it only repeats itself, and then text."""

    __slots__ = ("_repeats",)

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._repeats: int | None = 0

    def add(self, text: str) -> None:
        if self._repeats is not None and self.data:
            if self.data == text.encode("utf-8", "surrogatepass"):
                self._repeats += 1
                self.budget.growths += 1
                return
            first = self.value()
            for _ in range(self._repeats):
                super().add(first)
            self._repeats = None
        super().add(text)


def as_index(value: Any) -> int | None:
    """An index, which some servers send as a string, or as -1 for none."""
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return value if type(value) is int and 0 <= value < 2**31 else None


def as_label(value: Any) -> str:
    return value if type(value) is str else ""


def as_object(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in what should be a list of them."""
    if type(value) is list:
        return [item for item in value if type(item) is dict]
    return [value] if type(value) is dict else []


def grow(fields: Fields, key: str, value: Any, depth: int = _MAX_DEPTH) -> None:
    kind = type(value)
    if is_empty(value):
        if key not in fields.entries:
            fields.set(key, value)
    elif kind is str and key not in LABELS:
        _grow_text(fields, key, value)
    elif kind is dict and depth:
        _grow_object(fields.node(key, Fields), key, value, depth - 1)
    elif kind is list and depth:
        _grow_list(fields, key, value, depth - 1)
    else:
        fields.merge(key, value)


def add_per_token(fields: Fields, key: str, value: Any, is_inner: bool = False) -> None:
    """Logprobs and the like: a list, or an object of lists, with a member for each token."""
    if is_empty(value):
        fields.merge(key, value)
    elif type(value) is dict and not is_inner:
        for name, item in value.items():
            add_per_token(fields.node(key, Fields), name, item, is_inner=True)
    else:
        fields.node(key, PerToken).add(value if type(value) is list else [value])


def parse_input(block: dict[str, Any]) -> None:
    """A tool's input that was cut off, or is not JSON, stays as text under `partial_json`."""
    text = block.get("partial_json")
    if type(text) is str:
        try:
            block["input"] = loads_exact(text)
        except ValueError:
            block.setdefault("input", {})
        else:
            del block["partial_json"]


def _grow_text(fields: Fields, key: str, value: str) -> None:
    if type(fields.entries.get(key)) is Parts:
        _grow_list(fields, key, [{"type": "text", "text": value}], 1)
    else:
        fields.node(key, Text if key in TEXT_KINDS or key in ("arguments", "input") else Unknown).add(value)


def _grow_object(fields: Fields, name: str, delta: dict[str, Any], depth: int) -> None:
    for key, value in delta.items():
        if name == "audio" and key == "data" and type(value) is str:
            fields.node(key, Media).add(value)
        else:
            grow(fields, key, value, depth)


def _grow_list(fields: Fields, key: str, items: list[Any], depth: int) -> None:
    old, first = fields.entries.get(key), items[0]
    if key in _PER_TOKEN:
        add_per_token(fields, key, items)
    elif key in _PART_LISTS or type(old) is Parts or (old is None and _is_numbered_fragment(first)):
        parts = _text_to_parts(fields, key) if type(old) is Text else fields.node(key, Parts)
        for item in items:
            _grow_part(parts, item if type(item) is dict else {"type": "text", "text": item}, depth)
    else:
        fields.node(key, Items).add(items, may_repeat=True)


def _is_numbered_fragment(item: Any) -> bool:
    return type(item) is dict and "index" in item and not _is_whole(item)


def _is_whole(part: dict[str, Any]) -> bool:
    """Encrypted blocks, images and citations are never split, whatever their index says."""
    return any(part.get(key) for key in ("data", "image_url", "url", "url_citation"))


def _text_to_parts(fields: Fields, key: str) -> Parts:
    """Content that began as a string and goes on as a list: the string becomes the first part."""
    parts = Parts(fields.budget)
    first = parts.open()
    if parts.parts:
        first.set("type", "text", force=True)
        first.set("text", fields.detach(key), force=True)
        fields.set(key, parts, force=True)
    return parts


def _grow_part(parts: Parts, delta: dict[str, Any], depth: int) -> None:
    index, kind = as_index(delta.get("index")), as_label(delta.get("type"))
    key = None if index is None else hash((index, kind))
    part = parts.by_key.get(key)
    if part is None and not kind and parts.parts and parts.parts[-1].entries.get("index") == index:
        part = parts.parts[-1]
    if part is None or not _continues(part, kind, delta):
        part = parts.open(key)
    elif delta.get("signature") and _repeats_thinking(part, delta):
        del delta["thinking"]
    _grow_object(part, "", delta, depth)


def _repeats_thinking(part: Fields, delta: dict[str, Any]) -> bool:
    """Some gateways send the whole thought again with its signature."""
    thought, again = part.entries.get("thinking"), as_label(delta.get("thinking"))
    return type(thought) is Text and bool(again) and thought.data == again.encode("utf-8", "surrogatepass")


def _continues(part: Fields, kind: str, delta: dict[str, Any]) -> bool:
    entries = part.entries
    if (kind and kind != entries.get("type")) or _is_whole(delta) or part.has("data"):
        return False
    if delta.get("id") and type(entries.get("id")) is str and entries["id"] not in ("", delta["id"]):
        return False
    has_text = any(delta.get(key) for key in TEXT_KINDS)
    if "index" in delta:
        return True
    if has_text:
        # A signature ends its block of reasoning.
        return not part.has("signature")
    return "signature" in delta or any(key in delta for key in TEXT_KINDS)
