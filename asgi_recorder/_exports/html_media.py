"""Media in the HTML export, each content once.

An entry is made with no I/O, so it has only a comment where a content belongs, and the export puts the content there as
it writes the entry. Recorded text is escaped, and so cannot make such a comment.
"""

import binascii
import re
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

from asgi_recorder._apis.turns import Inline
from asgi_recorder._wire import media_types

_PLACE = re.compile(rb"<!--media ([0-9a-f]*) (\d+)-->")
_ENCODED_AT_ONCE = 48 * 1024
_UNITS = ("B", "KiB", "MiB", "GiB")


class Wanted(NamedTuple):
    id: str
    number: int


def place_for(inline: Inline) -> str:
    return f"<!--media {inline.id.encode().hex()} {inline.n}-->"


def split(data: bytes) -> Iterator[bytes | Wanted]:
    start = 0
    for place in _PLACE.finditer(data):
        yield data[start : place.start()]
        yield Wanted(bytes.fromhex(place[1].decode()).decode(), int(place[2]))
        start = place.end()
    yield data[start:]


def embedded(entry: dict[str, Any], content: bytes) -> Iterator[bytes]:
    """`entry` is from the list of its record's media. Of recorded text, only a type of the allow-list is in a tag."""
    kind, media_type, header = entry["kind"], media_types.safe_type(entry["type"]), b""
    if media_types.is_raw_audio(media_type):
        media_type, header = "audio/wav", media_types.wav_header(media_type, len(content))
    if not entry["viewable"]:
        opening, closing = f'<a download="{media_types.file_name(media_type, entry["n"])}" href', ">Save the file</a>"
    elif kind == "image":
        opening, closing = '<img alt="A recorded image" src', ">"
    else:
        opening, closing = f"<{kind} controls src", f"></{kind}>"
    yield f'<figure class="media" id="m{entry["digest"]}">{opening}="data:{media_type};base64,'.encode()
    first = _ENCODED_AT_ONCE - len(header)
    yield binascii.b2a_base64(header + content[:first], newline=False)
    for start in range(first, len(content), _ENCODED_AT_ONCE):
        yield binascii.b2a_base64(content[start : start + _ENCODED_AT_ONCE], newline=False)
    yield f'"{closing}<figcaption>{_facts(entry)}</figcaption></figure>'.encode()


def repeated(entry: dict[str, Any]) -> bytes:
    return _note(f'{_facts(entry)} · <a href="#m{entry["digest"]}">The same {entry["kind"]} as above</a>')


def missing(entry: dict[str, Any] | None) -> bytes:
    if entry is None or entry["kept"]:
        return _note("It is no longer stored.")
    return _note(f"{_facts(entry)} · {escape(entry['message'])}")


def _note(html: str) -> bytes:
    return f'<figure class="media"><figcaption>{html}</figcaption></figure>'.encode()


def _facts(entry: dict[str, Any]) -> str:
    power = min(max(entry["bytes"].bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    size = entry["bytes"] / 1024**power
    return f"{escape(entry['type'])} · {round(size, 1 if size < 100 else 0):g} {_UNITS[power]}"
