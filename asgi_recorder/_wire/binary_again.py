"""The way back from `binary`: the bytes that a record's JSON stands for, once its media has been put back in."""

import binascii
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib

_DATA_URI = re.compile(r"data:([!-+\--~]*);base64,([A-Za-z0-9+/]*={0,2})")
_REPEATED = re.compile(r"#\d+$")
_ESCAPES = str.maketrans({'"': "%22", "\\": "\\\\", "\r": "%0D", "\n": "%0A"})


class File(NamedTuple):
    content_type: str
    content: bytes


def file_in(uri: Any) -> File | None:
    """`None` for anything but a data URI. Of one that is cut, it has only the start."""
    found = _DATA_URI.match(uri) if isinstance(uri, str) else None
    return File(found[1], binascii.a2b_base64(found[2][: len(found[2]) // 4 * 4])) if found else None


def form_of(fields: dict[str, Any], boundary: bytes) -> bytes:
    return b"".join(b"--%b\r\n%b\r\n" % (boundary, part) for part in _parts(fields)) + b"--%b--\r\n" % boundary


def _parts(fields: dict[str, Any]) -> Iterator[bytes]:
    for key, values in fields.items():
        name = _REPEATED.sub("", key) + "[]" * isinstance(values, list)
        for value in values if isinstance(values, list) else [values]:
            head = f'Content-Disposition: form-data; name="{name.translate(_ESCAPES)}"'
            if isinstance(value, dict) and (file := file_in(value.get("data"))):
                if isinstance(filename := value.get("filename"), str):
                    head += f'; filename="{filename.translate(_ESCAPES)}"'
                head, content = f"{head}\r\nContent-Type: {file.content_type}", file.content
            else:
                content = value.encode(errors="replace") if isinstance(value, str) else jsonlib.dumps(value)
            yield head.encode(errors="replace") + b"\r\n\r\n" + content
