"""Looks for a phrase in a body as a browser's own search does in the text that is shown of it.

That text has the body's JSON escapes undone, and again inside a string that holds JSON, such as a tool's arguments.
The body is never parsed, so one that was cut is searched too. It is read a piece at a time, in linear time.
"""

import json
import re
import unicodedata
from collections.abc import Iterator

from asgi_recorder._common import jsonlib

_PIECE_BYTES = 32 * 1024
_MAX_CLUES = 8
_MAX_ESCAPINGS = 3

_WHITE_SPACE = [char for char in map(chr, range(0x3001)) if char.isspace() and char != " "]
_SPACES = re.compile("  +")
_SHORT_ESCAPES = {"\\n": "\n", '\\"': '"', "\\t": "\t", "\\r": "\r", "\\/": "/", "\\f": "\f", "\\b": "\b"}
_UNICODE_ESCAPES = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_JSON_IN_A_STRING = re.compile(rb'[{\[](?: |\\++[nrt])*+\\++(?:"|u0022)')
_SPACED_JSON = re.compile(r'": |[{\[] | [}\]]|, ["{\[]')
# A cut before these splits no character, no escape and no pair of surrogates.
_SAFE_CUT = re.compile(rb"[ ,\xc2-\xf4]|(?<!\\)\\++(?!u[dD][c-fC-F])")


class Phrase:
    """Case and Unicode's composition do not count, and any run of white space is one space."""

    def __init__(self, text: str) -> None:
        folded = _collapsed(unicodedata.normalize("NFC", jsonlib.fix_surrogates(text).casefold()))
        # JSON is shown indented, however it was spaced on the wire.
        self._ignores_spaces = bool(_SPACED_JSON.search(folded))
        self._has_spaces = " " in folded
        self._text = self._normalized(folded)
        self._bytes = folded.encode()
        # No encoder escapes an ASCII letter or digit, but "ss" may stand for an escaped "ß".
        words = set(re.findall(rb"[a-z0-9]+", re.sub(rb"ss+", b" ", self._bytes)))
        caseless = {char for char in folded if _has_one_form(char)}
        self._clues: list[tuple[bytes, ...]] = [(word,) for word in sorted(words, key=len, reverse=True)]
        """A body that has the phrase has one spelling of each of these."""
        self._clues += [(char.encode(), json.dumps(char)[-6:-1].encode()) for char in caseless]
        del self._clues[_MAX_CLUES:]

    def is_in(self, body: bytes) -> bool:
        lowered = body.lower()
        if self._bytes in lowered:
            return True
        if not all(any(spelling in lowered for spelling in clue) for clue in self._clues):
            return False
        if not self._bytes.isascii() and body.isascii() and b"\\u" not in body:
            return False

        escapings = _MAX_ESCAPINGS if _JSON_IN_A_STRING.search(body) else 1
        ends = [""] * (escapings + 1)  # of the text before this piece, with so many escapings undone
        for piece in _pieces(body):
            for undone, end in enumerate(ends):
                piece = _unescaped(piece) if undone else piece
                text = self._normalized(end + piece.casefold())
                if self._text in text:
                    return True
                ends[undone] = text[-len(self._text) :]
        return False

    def _normalized(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _collapsed(text) if self._has_spaces else text)
        return text.replace(" ", "") if self._ignores_spaces else text


def _has_one_form(char: str) -> bool:
    """A letter with no case and no parts, as most in Chinese are."""
    return unicodedata.category(char) == "Lo" and unicodedata.is_normalized("NFD", char)


def _pieces(body: bytes) -> Iterator[str]:
    start = 0
    while start < len(body):
        end = cut.start() if (cut := _SAFE_CUT.search(body, start + _PIECE_BYTES)) else len(body)
        yield body[start:end].decode(errors="replace")
        start = end


def _collapsed(text: str) -> str:
    """Several times faster than one regular expression for all white space."""
    for char in _WHITE_SPACE:
        text = text.replace(char, " ")
    return _SPACES.sub(" ", text)


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    text = text.replace("\\\\", "\0")  # so that it does not escape what follows; JSON has no bare NUL
    for escape, char in _SHORT_ESCAPES.items():
        text = text.replace(escape, char)
    return _UNICODE_ESCAPES.sub(lambda run: str(jsonlib.loads(f'"{run[0]}"')), text).replace("\0", "\\")
