"""AWS's binary event stream.

A frame is, big-endian: its length, the length of its headers, a CRC-32 of those two, the headers, the payload, and a
CRC-32 of all before. The first checksum says whether the lengths can be trusted. The second is not checked.
"""

import struct
from zlib import crc32

PRELUDE_BYTES = 12
CHECKSUM_BYTES = 4

_PRELUDE = struct.Struct(">III")
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_BYTES, _STRING = 6, 7
_MAX_HEADERS = 32
_MAX_REMEMBERED = 2048

_lengths: dict[bytes, int] = {}
"""By prelude. The frames of a stream have few different ones."""


def frame_length(prelude: bytes) -> int:
    """0 if it cannot be trusted."""
    length, headers, checksum = _PRELUDE.unpack(prelude)
    if checksum != crc32(prelude[:8]) or length < PRELUDE_BYTES + headers + CHECKSUM_BYTES:
        return 0
    if len(_lengths) >= _MAX_REMEMBERED:
        _lengths.clear()
    _lengths[prelude] = length
    return int(length)


def split(data: bytes) -> tuple[list[bytes], int]:
    """The headers and payload of each whole frame at the start of `data`, after the length of the headers; and where
    they end. That leaves out all that differs between two frames for no reason but their length.
    """
    frames = []
    known, position, size = _lengths.get, 0, len(data)
    while (body := position + PRELUDE_BYTES) <= size:
        end = position + (known(prelude := data[position:body]) or frame_length(prelude))
        if not position < end <= size:
            break
        frames.append(prelude[4:8] + data[body : end - CHECKSUM_BYTES])
        position = end
    return frames, position


def read(frame: bytes) -> tuple[dict[bytes, str], bytes]:
    """The headers that are strings, and the payload, of a frame from `split`."""
    end = 4 + int.from_bytes(frame[:4])
    headers: dict[bytes, str] = {}
    position = 4
    for _ in range(_MAX_HEADERS):
        if position >= end or (value := position + frame[position] + 2) > end:
            break
        name, kind = frame[position + 1 : value - 1], frame[value - 1]
        if kind in (_BYTES, _STRING):
            position = value + 2 + int.from_bytes(frame[value : value + 2])
            headers[name] = frame[value + 2 : min(position, end)].decode(errors="replace")
        else:
            position = value + _FIXED_SIZES.get(kind, end)
    return headers, frame[end:]
