"""The framing of AWS's binary event stream. Each frame is turned into JSON, which then takes the fast path.

A frame is, big-endian: its length, the length of its headers, a CRC-32 of those two, the headers, the payload, and a
CRC-32 of all before. The first checksum says whether the lengths can be trusted. The second is not checked.

An event becomes `{type: payload}`, as AWS's SDKs give it. A `chunk` holds the model's own event, in base64.
"""

import binascii
import struct
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import orjson

from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._common import jsonlib

CONTENT_TYPE = "application/vnd.amazon.eventstream"
INVOCATION_METRICS = "amazon-bedrock-invocationMetrics"
"""Bedrock adds this to the last event of a model's own stream."""

_PRELUDE_BYTES, _CHECKSUM_BYTES = 12, 4
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_BYTES, _STRING = 6, 7
_MAX_HEADERS = 32


class AwsFolder(StreamFolder):
    _to_skip = 0
    _wanted = 0
    """The length of the frame that is held, once that is known. It is never allocated ahead."""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        return content_type.startswith(CONTENT_TYPE.encode())

    def feed(self, data: bytes) -> None:
        self._held += data[self._to_skip :]
        self._to_skip = max(0, self._to_skip - len(data))
        if len(self._held) >= self._wanted:
            self._read_held()
        if self._wanted > self.max_event_bytes:
            self._skip(self._wanted - len(self._held))

    def finish(self) -> None:
        if self._held:
            self.keep(b"[%d bytes of a frame that was cut off]" % len(self._held))
            self._held.clear()

    def take(self, event: dict[str, Any], is_error: bool = False) -> bool:
        self.signals.closed |= INVOCATION_METRICS in event
        return super().take(event, is_error)

    def _read_held(self) -> None:
        data, start, events, known = bytes(self._held), 0, [], None
        while (body := start + _PRELUDE_BYTES) <= len(data):
            length, headers_length = _lengths(data[start:body])
            if not 0 < length <= len(data) - start:
                break
            if (headers := data[body : body + headers_length]) != known:
                known, as_json = headers, _reader_for(_read_headers(headers))
            events.append(as_json(data[body + headers_length : start + length - _CHECKSUM_BYTES]))
            start += length
        del self._held[:start]
        self.read_frames(events)
        self._wanted = length if body <= len(data) else 0
        if body <= len(data) and not length:
            self.keep(b"[a frame with a false length; the rest was not read]")
            self._skip(sys.maxsize)  # the next frame cannot be found

    def _skip(self, count: int) -> None:
        self._to_skip, self._wanted = count, 0
        self._held.clear()
        self.note_gap()


class Frame(NamedTuple):
    headers: dict[str, str]
    """Those that are strings."""
    payload: bytes


def split_frames(body: bytes) -> Iterator[bytes]:
    """What follows a false length, or is cut off, comes last and in one piece."""
    start = 0
    while start < len(body):
        prelude = body[start : start + _PRELUDE_BYTES]
        length = (len(prelude) == _PRELUDE_BYTES and _lengths(prelude)[0]) or len(body)
        yield body[start : start + length]
        start += length


def read_frame(frame: bytes) -> Frame:
    payload = _PRELUDE_BYTES + int.from_bytes(frame[4:8])
    headers = {
        name.decode(errors="replace"): text for name, text in _read_headers(frame[_PRELUDE_BYTES:payload]).items()
    }
    return Frame(headers, frame[payload:-_CHECKSUM_BYTES])


def write_frame(headers: dict[str, str], payload: bytes) -> bytes:
    head = b"".join(_counted(name, 1) + bytes([_STRING]) + _counted(text, 2) for name, text in headers.items())
    lengths = struct.pack(">II", _PRELUDE_BYTES + len(head) + len(payload) + _CHECKSUM_BYTES, len(head))
    frame = lengths + crc32(lengths).to_bytes(_CHECKSUM_BYTES) + head + payload
    return frame + crc32(frame).to_bytes(_CHECKSUM_BYTES)


def _counted(text: str, size: int) -> bytes:
    return len(data := text.encode()).to_bytes(size) + data


def _lengths(prelude: bytes) -> tuple[int, int]:
    """Of a frame, and of its headers. Zeros if they cannot be trusted."""
    length, headers, checksum = struct.unpack(">III", prelude)
    is_sound = checksum == crc32(prelude[:8]) and length >= _PRELUDE_BYTES + headers + _CHECKSUM_BYTES
    return (length, headers) if is_sound else (0, 0)


def _read_headers(data: bytes) -> dict[bytes, str]:
    """Those that are strings."""
    headers: dict[bytes, str] = {}
    position, end = 0, len(data)
    for _ in range(_MAX_HEADERS):
        if position >= end or (value := position + data[position] + 2) > end:
            break
        name, kind = data[position + 1 : value - 1], data[value - 1]
        if kind in (_BYTES, _STRING):
            position = value + 2 + int.from_bytes(data[value : value + 2])
            headers[name] = data[value + 2 : position].decode(errors="replace")
        else:
            position = value + _FIXED_SIZES.get(kind, end)
    return headers


def _reader_for(headers: dict[bytes, str]) -> Callable[[bytes], bytes]:
    """What makes JSON of the payload of a frame that has these headers."""
    if headers.get(b":message-type") in ("exception", "error"):
        return partial(_error, headers)
    if (name := headers.get(b":event-type", "")) == "chunk":
        return _chunk
    start, end = (b"{%b:" % jsonlib.dumps(name), b"}") if name else (b"", b"")
    return lambda payload: start + payload + end


def _error(headers: dict[bytes, str], payload: bytes) -> bytes:
    said = jsonlib.loads_object(payload) or {"message": payload.decode(errors="replace")}
    message = headers.get(b":error-message") or said.pop("Message", None) or said.get("message")
    kind = headers.get(b":exception-type") or headers.get(b":error-code")
    said.pop("p", None)
    return jsonlib.dumps({"error": said | {"type": kind, "message": message}})


def _chunk(payload: bytes) -> bytes:
    try:
        return binascii.a2b_base64(orjson.loads(payload)["bytes"], strict_mode=True)
    except (ValueError, TypeError, KeyError):
        return payload
