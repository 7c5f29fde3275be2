"""Hashes by which a reply is recognised in a later request, however the client rewrote it. None holds any text."""

import re
import zlib
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects.content import member
from asgi_recorder._dialects.turns import Data, Media, Part, Reasoning, Refusal, Text, ToolCall, ToolResult

BLOCK = 8
SKETCHED = 32 * BLOCK
"""How many bytes at each end of a text are compared."""

_MAX_CALLS = 8
_MAX_JSON_CHARS = 64 * 1024
_IGNORED = b" \t\r\n\"'`*\\"
_RANDOM = re.compile(r"(?=\d*[A-Za-z])[A-Za-z0-9]{8}")
_ID_PREFIX = re.compile(r"[A-Za-z]+[_-]")
_ZERO_FRACTION = re.compile(rb"(?<=\d)\.0(?!\d)")


def hashed(*values: Any) -> int:
    """63 bits, the same in every process."""
    return hashed_bytes(jsonlib.dumps(values))


def hashed_bytes(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest()) >> 1


def plain(text: str) -> bytes:
    """Without case, spaces, quotes and emphasis."""
    return text.encode(errors="replace").translate(None, _IGNORED).lower()


class Sketch(NamedTuple):
    """Of a plain text. `head` and `tail` have a byte for each block, so two sketches tell how far their texts agree."""

    whole: int
    size: int
    head: int
    tail: int

    @classmethod
    def of(cls, text: bytes) -> "Sketch":
        return cls(hashed_bytes(text), len(text), _blocks(text[:SKETCHED]), _blocks(text[: -SKETCHED - 1 : -1]))

    def shared_ends(self, other: "Sketch") -> tuple[int, int]:
        """In bytes, rounded down to blocks."""
        most = min(self.size, other.size, SKETCHED) // BLOCK * BLOCK
        return _shared(self.head, other.head, most), _shared(self.tail, other.tail, most)

    def agreement(self, other: "Sketch") -> int:
        """How many bytes agree, if one text is the other cut, extended or a little edited. Else 0."""
        if self.whole == other.whole:
            return self.size
        head, tail = self.shared_ends(other)
        shorter = min(self.size, other.size, SKETCHED)
        # Texts of about one length that differ in their last block are two answers, and neither is part of the other.
        is_contained = max(head, tail) > shorter - BLOCK and abs(self.size - other.size) >= BLOCK
        agreed = min(head + tail, self.size - 1, other.size - 1)
        return agreed if agreed >= 2 * BLOCK and (is_contained or agreed >= max(64, shorter // 2)) else 0

    def keys(self) -> tuple[int, ...]:
        """Under which the texts that agree with it are found."""
        ends = (self.head & 2**32 - 1, self.tail & 2**32 - 1 | 2**32) if self.size >= 4 * BLOCK else ()
        return self.whole, *ends


class Said(NamedTuple):
    """What the assistant said, in a reply or in a history."""

    ids: tuple[int, ...]
    """Of its calls and items, those that look random."""
    shapes: tuple[int, ...]
    """The prefix and length of each such call's id."""
    labels: tuple[int, ...]
    """The other ids of its calls, such as `call_1`, and their tools' names."""
    calls: tuple[tuple[int, int], ...]
    """The hash and size of each call, and of its text where that is JSON."""
    texts: tuple[Sketch, ...]
    """Its text and its reasoning."""

    @classmethod
    def of(cls, parts: Sequence[Part], items: Iterable[Any] = ()) -> "Said":
        """`items` are the JSON values that the parts were read from."""
        calls = [part for part in parts if isinstance(part, ToolCall)][:_MAX_CALLS]
        random = [call.id for call in calls if _is_random(call.id.replace(call.name, ""))]
        others = [id for item in items if isinstance(id := member(item, "id"), str) and _is_random(id)]
        others += [blob for part in parts if isinstance(part, Data) and (blob := _blob(part))]
        text = "".join(part.text for part in parts if isinstance(part, Text | Refusal))
        thought = "".join(part.text for part in parts if isinstance(part, Reasoning))
        values = [_call(call) for call in calls] + ([_sorted_json(text)] if text.lstrip()[:1] in ("{", "[") else [])
        return cls(
            tuple(map(hashed, [*random, *others[-_MAX_CALLS:]])),
            tuple({hashed(_ID_PREFIX.findall(id)[:1], len(id)): None for id in random}),
            tuple(hashed(label) for call in calls for label in (call.name, call.id) if label and label not in random),
            tuple((hashed_bytes(value), len(value)) for value in values),
            tuple(Sketch.of(one) for one in (_spoken(text), plain(thought)) if one),
        )

    def keys(self) -> list[int]:
        return [*(call for call, _ in self.calls), *(key for text in self.texts for key in text.keys())]  # noqa: SIM118


def spoken(parts: Sequence[Part]) -> bytes:
    """An assistant's turn without all that clients commonly drop or rewrite."""
    text = _spoken("".join(part.text for part in parts if isinstance(part, Text | Refusal)))
    return text + b"".join(sorted(_call(part) for part in parts if isinstance(part, ToolCall)))


def asked(part: Part) -> bytes:
    """A part of a user's or a tool's turn, alike in every API."""
    if isinstance(part, ToolResult):
        return b"".join(map(asked, part.parts))
    if isinstance(part, Media):
        return plain(part.description[-48:])
    return plain(getattr(part, "text", ""))


def _spoken(text: str) -> bytes:
    """Reasoning that is written into the text is left out, unless it is all there is."""
    return plain(text.rpartition("</think>")[2]) or plain(text)


def _call(call: ToolCall) -> bytes:
    return plain(call.name) + _sorted_json(call.arguments or "{}")


def _sorted_json(text: str) -> bytes:
    try:
        value = orjson.loads(text) if len(text) < _MAX_JSON_CHARS else text
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if item is not None}
        return _ZERO_FRACTION.sub(b"", plain(orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()))
    except (ValueError, TypeError):
        return plain(text)


def _is_random(id: str) -> bool:
    return bool(_RANDOM.search(id[:256]))


def _blob(part: Data) -> str:
    """What a provider gives to be sent back as it is, such as a compacted history."""
    texts = [value for value in jsonlib.loads_object(part.text).values() if isinstance(value, str)]
    longest = max(texts, key=len, default="")
    return longest[:96] if len(longest) >= 96 and " " not in longest else ""


def _blocks(text: bytes) -> int:
    found, crc = bytearray(), 0
    for start in range(0, len(text) - BLOCK + 1, BLOCK):
        crc = zlib.crc32(text[start : start + BLOCK], crc)
        found.append(crc & 255)
    return int.from_bytes(found, "little")


def _shared(one: int, other: int, most: int) -> int:
    differing = one ^ other
    return min(most, ((differing & -differing).bit_length() - 1) // 8 * BLOCK) if differing else most
