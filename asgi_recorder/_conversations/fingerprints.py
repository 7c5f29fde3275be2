"""Hashes by which a reply is recognised in a later request, however the client rewrote it. None holds any text."""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from asgi_recorder._apis import caches
from asgi_recorder._apis.turns import Media, Part, Reasoning, Refusal, Text, ToolCall, ToolResult
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.text_diff import common_length

END_OF_REASONING = "</think>"

_BLOCK_BYTES = 8
_SKETCHED_BYTES = 32 * _BLOCK_BYTES
"""How much of each end of a text is compared."""
_KEY_BLOCKS = 4
_MIXER = int.from_bytes(blake2b(digest_size=32).digest()) | 1

_MAX_CALLS = 8
_MAX_JSON_CHARS = 64 * 1024
_IGNORED = b" \t\r\n\"'`*\\"
_WORD = re.compile(r"[A-Za-z0-9]{8,}")
_ID_PREFIX = re.compile(r"(?:[A-Za-z]+[_-])?")
_ZERO_FRACTION = re.compile(rb"(?<=\d)\.0(?!\d)")


def hash_bytes(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), signed=True)


def hash_json(value: Any) -> int:
    return hash_bytes(jsonlib.dumps(value))


def combine(*hashes: int) -> int:
    return hash(hashes)


def plain(text: str) -> bytes:
    """Without case, spaces, quotes and emphasis."""
    return text.encode(errors="replace").translate(None, _IGNORED).lower()


class Sketch(NamedTuple):
    """Of a plain text. `head` and `tail` have two hex digits a block, so two sketches tell how far texts agree."""

    whole: int
    size: int
    head: str
    tail: str

    @classmethod
    def of(cls, text: bytes) -> "Sketch":
        head, tail = text[:_SKETCHED_BYTES], text[-_SKETCHED_BYTES:][::-1]
        return cls(hash_bytes(text), len(text), _block_hashes(head), _block_hashes(tail))

    def shared_ends(self, other: "Sketch") -> tuple[int, int]:
        """How many bytes the texts begin with alike, and end with alike, rounded down to blocks."""
        head, tail = common_length(self.head, other.head), common_length(self.tail, other.tail)
        return head // 2 * _BLOCK_BYTES, tail // 2 * _BLOCK_BYTES

    def agreement(self, other: "Sketch") -> int:
        """How many bytes agree, if one text is the other, or the other cut, extended or a little edited. Else 0."""
        if self.whole == other.whole:
            return self.size
        if self.size == other.size:  # two answers after one pattern
            return 0
        head, tail = self.shared_ends(other)
        shorter = min(self.size, other.size, _SKETCHED_BYTES)
        agreed = min(head + tail, self.size - 1, other.size - 1)
        is_contained = max(head, tail) > shorter - _BLOCK_BYTES and abs(self.size - other.size) >= _BLOCK_BYTES
        needed = 2 * _BLOCK_BYTES if is_contained else max(8 * _BLOCK_BYTES, shorter // 2)
        return agreed if agreed >= needed else 0

    def begins_with_all_of(self, other: "Sketch") -> bool:
        """Whether it is the other text with more after it, as far as sketches can tell."""
        is_longer = self.size >= other.size + _BLOCK_BYTES
        return is_longer and self.shared_ends(other)[0] > min(other.size, _SKETCHED_BYTES) - _BLOCK_BYTES

    @property
    def head_key(self) -> int:
        return combine(0, int(self.head[: 2 * _KEY_BLOCKS] or "0", 16))

    def lookup_keys(self) -> list[int]:
        """A text that agrees with it has one of these too, unless it is very short."""
        if self.size < _KEY_BLOCKS * _BLOCK_BYTES:
            return [self.whole]
        return [self.whole, self.head_key, combine(1, int(self.tail[: 2 * _KEY_BLOCKS], 16))]


class Said(NamedTuple):
    """What the assistant said, in a reply or in a history."""

    gist: int
    """Its text and calls, without what clients commonly drop or rewrite: reasoning, ids, spacing, the order of keys."""
    verbatim: int
    """Its text as it stands."""
    ids: tuple[int, ...]
    """Those of its ids and signatures that look random."""
    id_styles: tuple[int, ...]
    """The prefix and length of its calls' random ids."""
    labels: tuple[int, ...]
    """Its tools' names, and the ids that do not look random, such as `call_1`."""
    values: tuple[tuple[int, int], ...]
    """The hash and size of each call, of its text where that is JSON, and of media that stand alone."""
    texts: tuple[Sketch, ...]
    """Its text, and its reasoning."""

    @classmethod
    def of(cls, parts: Sequence[Part], items: Iterable[Any]) -> "Said":
        """`items` are the JSON values that the parts were read from."""
        text = "".join(part.text for part in parts if isinstance(part, Text | Refusal))
        thought = "".join(part.text for part in parts if isinstance(part, Reasoning))
        calls = [part for part in parts if isinstance(part, ToolCall)]
        # Reasoning that is written into the text is left out, unless it is all there is.
        answer = plain(text.rpartition(END_OF_REASONING)[2]) or plain(text)

        values = [plain(call.name) + _plain_json(call.arguments or "{}") for call in calls]
        if not (answer or calls):
            values = [plain_question(part) for part in parts if isinstance(part, Media)]
        gist = hash_bytes(answer + b"".join(sorted(values)))
        values, calls = values[:_MAX_CALLS], calls[:_MAX_CALLS]
        if text.lstrip().startswith(("{", "[")):
            values.append(_plain_json(text))

        call_ids = [call.id for call in calls if _random_part(call.id.replace(call.name, ""))]
        other_ids = [id for item in items for id in caches.ids_in(item)][-_MAX_CALLS:]
        ids = {_random_part(id) for id in call_ids + other_ids} - {""}
        labels = {label for call in calls for label in (call.name, call.id) if label and label not in call_ids}
        return cls(
            gist,
            hash_json(text.strip()),
            tuple(sorted(map(hash_json, ids))),
            tuple(sorted({hash_json(_id_style(id)) for id in call_ids})),
            tuple(sorted(map(hash_json, labels))),
            tuple((hash_bytes(value), len(value)) for value in values),
            tuple(Sketch.of(one) for one in (answer, plain(thought)) if one),
        )

    @property
    def is_empty(self) -> bool:
        return not (self.ids or self.values or self.texts)

    def lookup_keys(self) -> list[int]:
        """Of its content."""
        return [value for value, _ in self.values] + [key for text in self.texts for key in text.lookup_keys()]

    def shares_id(self, other: "Said") -> bool:
        return not set(self.ids).isdisjoint(other.ids)

    def has_other_ids(self, other: "Said") -> bool:
        """A client that makes up ids has a style of its own. Another id in the same style is another reply's."""
        return not self.shares_id(other) and not set(self.id_styles).isdisjoint(other.id_styles)

    def text_agreement(self, other: "Said") -> int:
        return max((ours.agreement(theirs) for ours in self.texts for theirs in other.texts), default=0)

    def has_same_text(self, other: "Said") -> bool:
        return any(ours.whole == theirs.whole for ours in self.texts for theirs in other.texts)

    def value_agreement(self, other: "Said") -> int:
        return sum(size for _, size in set(self.values).intersection(other.values))


def plain_question(part: Part) -> bytes:
    """A part of a user's or a tool's turn, alike in every API."""
    if isinstance(part, ToolResult):
        return b"".join(map(plain_question, part.parts))
    if isinstance(part, Media):  # APIs describe it differently, but all end with its address or its cut data
        return plain(part.description[-48:])
    return plain(getattr(part, "text", ""))


def _plain_json(text: str) -> bytes:
    """With sorted keys, no nulls at the top, and whole numbers written as such."""
    if len(text) > _MAX_JSON_CHARS:
        return plain(text)
    try:
        value = orjson.loads(text.encode())
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if item is not None}
        return _ZERO_FRACTION.sub(b"", plain(orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()))
    except (ValueError, TypeError):
        return plain(text)


def _random_part(id: str) -> str:
    """Its long words that are neither a counter nor a name. They stay when a gateway gives it another prefix."""

    def is_name(word: str) -> bool:
        return word.isalpha() and (word[1:].islower() or word.isupper())

    return "".join(word for word in _WORD.findall(id[:256]) if not (word.isdigit() or is_name(word)))


def _id_style(id: str) -> tuple[str, int]:
    return _ID_PREFIX.findall(id)[0], len(id)


def _block_hashes(text: bytes) -> str:
    """Each byte of a product depends only on the bytes up to it, so one multiplication hashes every block."""
    product = int.from_bytes(text, "little") * _MIXER
    mixed = product.to_bytes(len(text) + 32, "little")
    return mixed[_BLOCK_BYTES - 1 : len(text) : _BLOCK_BYTES].hex()
