"""Looks for a phrase in a body as a browser's own search does in the text that is shown of it.

That text has the body's JSON escapes undone, and again inside a string that holds JSON, such as a tool's arguments.
The body is never parsed, so one that was cut is searched too. It is read a piece at a time, in linear time.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator

from asgi_recorder._common import jsonlib
from asgi_recorder._record.pieces import SharedBody

_PIECE_BYTES = 32 * 1024
_MAX_CLUES = 8
_MAX_ESCAPINGS = 3
_LEAST_SEAM_SIDE = 256
_MAX_CACHED_SEAM_BYTES = 4 * 2**20

_WHITE_SPACE = [char for char in map(chr, range(0x3001)) if char.isspace() and char != " "]
_SPACES = re.compile("  +")
_SHORT_ESCAPES = {"\\n": "\n", '\\"': '"', "\\t": "\t", "\\r": "\r", "\\/": "/", "\\f": "\f", "\\b": "\b"}
_UNICODE_ESCAPES = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_JSON_IN_A_STRING = re.compile(rb'[{\[](?: |\\++[nrt])*+\\++(?:"|u0022)')
_SPACED_JSON = re.compile(r'": |[{\[] | [}\]]|, ["{\[]')
# A cut before these splits no character, no escape and no pair of surrogates.
_SAFE_CUT = re.compile(rb"[ ,\xc2-\xf4]|(?<!\\)\\++(?!u[dD][c-fC-F])")
_MAY_BE_SPACE = rb"(?:[\s\\\x1c-\x1f\x80-\xff]|(?<=[\\c])(?:u[0-9a-f]{4}|[fnrt]))"
"""A byte or an escape that may be part of white space. An escaped backslash may end in "c"."""
_NEIGHBOURS = re.compile(rb"([a-z0-9]{1,16}) (?=([a-z0-9]{1,16}))")
_SPACE_OR_COMMA = re.compile(rb"[ ,]")

_Ends = tuple[str, ...]
"""The last characters that were read: as they are, with one escaping undone, and so on."""
_Section = tuple[bytes, int, int]
"""A range of some bytes. It begins and ends at a safe cut, so no clue lies across its ends."""


class Phrase:
    """Case and Unicode's composition do not count, and any run of white space is one space."""

    def __init__(self, text: str) -> None:
        self.text = text
        folded = _collapsed(unicodedata.normalize("NFC", jsonlib.fix_surrogates(text).casefold()))
        # JSON is shown indented, however it was spaced on the wire.
        self._ignores_spaces = bool(_SPACED_JSON.search(folded))
        self._has_spaces = " " in folded
        self._normal_form = self._normalized(folded)
        self.as_typed = folded.encode()
        """A body that has these bytes, with its ASCII letters in any case, has the phrase."""
        # No encoder escapes an ASCII letter or digit, but "ss" may stand for an escaped "ß".
        words = set(re.findall(rb"[a-z0-9]+", re.sub(rb"ss+", b" ", self.as_typed)))
        caseless = {char for char in folded if _has_one_form(char)}
        self.clues: list[tuple[bytes, ...]] = [(word,) for word in sorted(words, key=len, reverse=True)]
        """A body that has the phrase has one spelling of each of these."""
        self.clues += [(char.encode(), json.dumps(char)[-6:-1].encode()) for char in caseless]
        del self.clues[_MAX_CLUES:]
        self._neighbours = [
            re.compile(b"%s(?:%s{0,32}?%s|%s{32})" % (first, _MAY_BE_SPACE, second, _MAY_BE_SPACE))
            for first, second in _NEIGHBOURS.findall(re.sub(rb"ss+", b"#", self.as_typed))[:_MAX_CLUES]
        ]
        """Such a body also has each two words that a space parts, with only white space between them."""

    def is_in(self, body: bytes) -> bool:
        lowered = body.lower()
        if self.as_typed in lowered:
            return True
        if not all(any(spelling in lowered for spelling in clue) for clue in self.clues):
            return False
        if not all(pattern.search(lowered) for pattern in self._neighbours):
            return False
        if not self.as_typed.isascii() and body.isascii() and b"\\u" not in body:
            return False
        return self._read(body, 0, len(body), _no_ends(_has_json_in_a_string(body))) is None

    def is_in_shared(self, body: SharedBody) -> bool:
        return self.is_in(bytes(body))

    def _read(self, data: bytes, start: int, stop: int, before: _Ends) -> _Ends | None:
        """`None` if the phrase is found."""
        ends = list(before)
        for piece in _pieces(data[start:stop]):
            for undone, end in enumerate(ends):
                piece = _unescaped(piece) if undone else piece
                text = self._normalized(end + piece.casefold())
                if self._normal_form in text:
                    return None
                ends[undone] = text[-len(self._normal_form) :]
        return tuple(ends)

    def _normalized(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _collapsed(text) if self._has_spaces else text)
        return text.replace(" ", "") if self._ignores_spaces else text


class CachingPhrase(Phrase):
    """Reads once what several bodies share. It keeps their text alive, so it is for one pass over a store."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._clear()

    def _clear(self) -> None:
        self._has_any = functools.cache(_has_any)
        self._has_json_in_a_string = functools.cache(_has_json_in_a_string)
        # Of another phrase, since a cycle would keep the text until Python next collects garbage.
        self._read_once = functools.cache(Phrase(self.text)._read)
        self._seams: dict[bytes, bytes] = {}
        self._seam_bytes = 0

    def is_in_shared(self, body: SharedBody) -> bool:
        parts = body.leaves()[1]
        if len(parts) == 1:
            return self.is_in(parts[0])
        if self._seam_bytes > _MAX_CACHED_SEAM_BYTES:
            self._clear()
        sections = self._sections(parts)
        for spellings in self.clues:
            if not any(self._has_any(data, spellings) for data, _, _ in sections):
                return False
        if any(self._has_any(data, (self.as_typed,)) for data, _, _ in sections):
            return True
        ends = _no_ends(any(self._has_json_in_a_string(data) for data, _, _ in sections))
        for section in sections:
            after = self._read_once(*section, ends)
            if after is None:
                return True
            ends = after
        return False

    def _sections(self, parts: list[bytes]) -> list[_Section]:
        """The middle of each part, which is the same in every body that has the part, and the seams between those."""
        sections: list[_Section] = []
        seam: list[bytes] = []
        for part in parts:
            start, stop = _middle(part)
            if start < stop:
                sections += self._seam([*seam, part[:start]]), (part, start, stop)
                seam = [part[stop:]]
            else:
                seam.append(part)
        return [*sections, self._seam(seam)]

    def _seam(self, parts: list[bytes]) -> _Section:
        data = b"".join(parts)
        if data not in self._seams:
            self._seams[data] = data
            self._seam_bytes += len(data)
        return self._seams[data], 0, len(data)


def _middle(part: bytes) -> tuple[int, int]:
    """From a space or comma near its start to one near its end. The range is empty if there are none."""
    low, high = _LEAST_SEAM_SIDE, max(len(part) - _LEAST_SEAM_SIDE, 0)
    first = _SPACE_OR_COMMA.search(part, low, high)
    return (first.start(), max(part.rfind(b" ", low, high), part.rfind(b",", low, high))) if first else (0, 0)


def _has_any(data: bytes, spellings: tuple[bytes, ...]) -> bool:
    lowered = data.lower()
    return any(spelling in lowered for spelling in spellings)


def _has_json_in_a_string(data: bytes) -> bool:
    return bool(_JSON_IN_A_STRING.search(data))


def _no_ends(has_json_in_a_string: bool) -> _Ends:
    escapings = _MAX_ESCAPINGS if has_json_in_a_string else 1
    return ("",) * (escapings + 1)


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
