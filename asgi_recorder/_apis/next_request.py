"""What a client has sent over a socket towards the next call's request: settings, input and speech."""

import binascii
from collections import deque
from dataclasses import dataclass
from typing import Any

import orjson

from asgi_recorder._common import jsonlib
from asgi_recorder._wire.media import KEPT_CHARS, marker

MAX_ITEMS = 1000
MAX_SETTINGS = 100
MAX_SPEECH_BYTES = 4 * 2**20
"""Of one turn's audio. At 24 kHz that is 87 seconds."""

_ENTRY_BYTES = 400
_START_BYTES = KEPT_CHARS * 3 // 4
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NOT_DIGITS = bytes(byte for byte in range(256) if not (bytes([byte]).isalnum() or byte in b"+/-_"))


@dataclass(slots=True, eq=False)
class Item:
    value: Any
    """For `jsonlib.dumps`."""
    size: int

    @classmethod
    def of(cls, data: bytes) -> "Item":
        return cls(orjson.Fragment(data), len(data) + _ENTRY_BYTES)


class Speech:
    """The audio of the turn that is being spoken. Unless media is kept, only its start and its length are held."""

    def __init__(self, keeps_media: bool) -> None:
        self._keeps_media = keeps_media
        self._start, self._latest = b"", bytearray()
        self.length = self._before = 0
        """In bytes: of this turn, and of all earlier ones."""

    @property
    def size(self) -> int:
        return len(self._latest)

    def add(self, string: bytes) -> None:
        """Takes a JSON string of base64."""
        chars = len(string) - 2 - (string.count(b"\\") if b"\\" in string else 0) - string[-3:].count(b"=")
        length = chars * 3 // 4
        if len(self._start) < _START_BYTES:
            self._start = (self._start + _decoded(string[: 4 * KEPT_CHARS], length))[:_START_BYTES]
        if self._keeps_media and length <= MAX_SPEECH_BYTES:
            self._latest += _decoded(string, length)
            del self._latest[:-MAX_SPEECH_BYTES]
        else:
            self.drop_audio()
        self.length += length

    def begin_at(self, offset: int) -> None:
        """Leaves out the silence before this many bytes of all the socket's audio, if what follows is held."""
        if 0 < (rest := self._before + self.length - offset) <= len(self._latest):
            del self._latest[:-rest]
            self._start, self.length, self._before = bytes(self._latest[:_START_BYTES]), rest, offset

    def take(self) -> str:
        """As base64: whole if all of it is held, and else as a record has it."""
        audio = self._latest if len(self._latest) == self.length else self._start
        text = binascii.b2a_base64(audio, newline=False).decode()
        removed = (self.length + 2) // 3 * 4 - len(text)
        self.clear()
        return text + marker(removed) if removed > 0 else text

    def clear(self) -> None:
        self._start, self._latest, self.length, self._before = b"", bytearray(), 0, self._before + self.length

    def drop_audio(self) -> None:
        self._latest.clear()


class NextRequest:
    def __init__(self, keeps_media: bool) -> None:
        self.speech = Speech(keeps_media)
        self.settings: dict[str, bytes] = {}
        """Each as JSON."""
        self.items: deque[Item] = deque()
        self._size = 0
        self._lacks_items = self._lacks_settings = False

    @property
    def size(self) -> int:
        return self._size + self.speech.size

    def set(self, key: str, value: bytes) -> None:
        if (old := self.settings.get(key)) is None and len(self.settings) >= MAX_SETTINGS:
            self._lacks_settings = True
            return
        self.settings[key] = value
        self._size += len(value) + (len(key) + _ENTRY_BYTES if old is None else -len(old))

    def add(self, item: Item) -> None:
        self.items.append(item)
        self._size += item.size
        if len(self.items) > MAX_ITEMS:
            self._size -= self.items.popleft().size
            self._lacks_items = True

    def request(self, input_key: str, others: dict[str, Any], takes_items: bool = True) -> "Request":
        """`others` win over the settings."""
        members = {key: orjson.Fragment(value) for key, value in self.settings.items()} | others
        request = Request(members, input_key, list(self.items), self._lacks_items or self._lacks_settings)
        if takes_items:
            self._drop_items(is_lost=False)
        return request

    def put_back(self, items: list[Item]) -> None:
        """Those of a call that the server refused. They are still in its conversation."""
        later = list(self.items)
        self._drop_items(self._lacks_items)
        for item in (*items, *later):
            self.add(item)

    def shrink(self) -> None:
        if self.speech.size:
            self.speech.drop_audio()
        elif self.items:
            self._drop_items(is_lost=True)
        elif self.settings:
            self.settings, self._size, self._lacks_settings = {}, 0, True

    def _drop_items(self, is_lost: bool) -> None:
        self._size -= sum(item.size for item in self.items)
        self.items, self._lacks_items = deque(), is_lost


@dataclass(slots=True)
class Request:
    members: dict[str, Any]
    input_key: str
    items: list[Item]
    is_cut: bool

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def to_json(self) -> bytes:
        """Input among the members takes the place of the items."""
        items = [item.value for item in self.items]
        return jsonlib.dumps(self.members | {self.input_key: self.members.get(self.input_key, items)})


def _decoded(string: bytes, length: int) -> bytes:
    """At most `length` bytes, of base64 that may be unpadded, or cut anywhere."""
    digits = string.translate(_TO_STANDARD, _NOT_DIGITS)
    return binascii.a2b_base64(digits + b"A" * (-len(digits) % 4))[:length]
