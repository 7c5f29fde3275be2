"""AWS's binary event stream.

A frame is, big-endian: its length, the length of its headers, a CRC-32 of those two, the headers, the payload, and a
CRC-32 of all before. The first checksum says whether the lengths can be trusted. The second is not checked.
"""

import functools
import struct
from zlib import crc32

PRELUDE_BYTES = 12
CHECKSUM_BYTES = 4

_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_BYTES, _STRING = 6, 7
_MAX_HEADERS = 32


@functools.lru_cache(1024)  # the frames of a stream have few different ones
def lengths(prelude: bytes) -> tuple[int, int]:
    """Of a frame, and of its headers. Zeros if they cannot be trusted."""
    length, headers, checksum = struct.unpack(">III", prelude)
    is_sound = checksum == crc32(prelude[:8]) and length >= PRELUDE_BYTES + headers + CHECKSUM_BYTES
    return (length, headers) if is_sound else (0, 0)


def read_headers(data: bytes) -> dict[bytes, str]:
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
