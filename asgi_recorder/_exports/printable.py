"""Recorded text in a form that a terminal, a shell or a file viewer can only display."""

import re

# Controls but tab and line feed, Unicode's line breaks, the marks that reorder text, and lone surrogates.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_IN_LINE = re.compile(f"[\t\n{_UNSAFE}]")
_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def printable(text: str) -> str:
    """Keeps lines and tabs, and spells out every other control, as in `\\x1b`."""
    return _IN_TEXT.sub(_spelled, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return _IN_LINE.sub(_spelled, text)


def printable_json(data: bytes) -> bytes:
    """The same JSON value, with escapes for the controls that JSON allows as they are."""
    if data.isascii() and 0x7F not in data:
        return data
    return _IN_JSON.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def _spelled(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
