"""Looks for a phrase in a body as a browser's own search does in the text that is shown of it.

That text has the body's JSON escapes undone, and again inside a string that holds JSON, such as a tool's arguments.
The body is never parsed, so one that was cut is searched too. It is read a piece at a time, in linear time.
"""

import json
import re
import string
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._record.pieces import LEAST_PIECE

_PIECE_BYTES = 32 * 1024
_MAX_ESCAPINGS = 3
_MAX_WINDOWS = 100_000
"""That one `Search` remembers."""

# These keep a match of the quick test shorter than `LEAST_PIECE`.
_MAX_WORDS = 5
"""Each more also multiplies the ways in which a text can nearly match."""
_MAX_STRETCH_BYTES = 128
_MAX_GAP = 32
_MAX_WORD_CHARS = 16

_WHITE_SPACE = [char for char in map(chr, range(0x3001)) if char.isspace() and char != " "]
_SPACES = re.compile("  +")
_SHORT_ESCAPES = {"\\n": "\n", '\\"': '"', "\\t": "\t", "\\r": "\r", "\\/": "/", "\\f": "\f", "\\b": "\b"}
_UNICODE_ESCAPES = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_ESCAPED_NUL = "\udc00"
"""It stands for a NUL while a NUL stands for a backslash. Decoded text has no lone surrogate."""
_JSON_IN_A_STRING = re.compile(rb'[{\[](?: |\\++[nrt])*+\\++(?:"|u0022)')
_SPACED_JSON = re.compile(r'": |[{\[] | [}\]]|, ["{\[]')
# A cut before these splits no character, no escape and no pair of surrogates.
_SAFE_CUT = re.compile(rb"[ ,\xc2-\xf4]|(?<!\\)\\++(?!u[dD][c-fC-F])")
_IN_WORD = (string.ascii_lowercase + string.digits).encode()
_IN_GAP = rb"(?:[^a-z0-9]|(?<=[\\c])(?:u[0-9a-f]{4}|[bfnrt]))"
"""A byte or an escape between two words. An escaped backslash may end in "c"."""
# No encoder escapes an ASCII letter or digit, but "ss" may stand for an escaped "ß".
_HAS_OTHER_SPELLINGS = re.compile(rb"ss+|[\x80-\xff]+")

ReadPieces = Callable[[Collection[Any]], Mapping[Any, bytes]]


class Phrase:
    """Case and Unicode's composition do not count, and any run of white space is one space."""

    def __init__(self, text: str) -> None:
        self.text = text
        folded = _collapsed(unicodedata.normalize("NFC", jsonlib.fix_surrogates(text).casefold()))
        # JSON is shown indented, however it was spaced on the wire.
        self._ignores_spaces = bool(_SPACED_JSON.search(folded))
        self._has_spaces = " " in folded
        self._normal_form = self._normalized(folded)
        self._longest_word = max(folded.split(" "), key=len)[:_MAX_WORD_CHARS]
        self._as_typed = folded.encode()
        self._pattern = _quick_pattern(folded)
        self.words = [word.decode() for word in _plain_words(folded)]
        """Of ASCII letters and digits. A body that has the phrase has these in this order, once it is in lower case."""

    def is_in(self, body: bytes) -> bool:
        lowered = body.lower()
        if self._as_typed in lowered:
            return True
        if (self._pattern and not self._pattern.search(lowered)) or _lacks_letters_of(self._as_typed, body):
            return False
        return self._shows(self._normal_form, body, _MAX_ESCAPINGS if _JSON_IN_A_STRING.search(body) else 1)

    def may_be_in(self, text: bytes) -> bool:
        """A quick test. If a body has the phrase, a part of it no longer than `LEAST_PIECE` passes this."""
        if self._pattern:
            return bool(self._pattern.search(text.lower()))
        word = self._longest_word
        return not _lacks_letters_of(word.encode(), text) and self._shows(word, text, _MAX_ESCAPINGS)

    def is_in_pieces(self, pieces: Sequence[bytes]) -> bool:
        return self.is_in(b"".join(pieces))

    def _shows(self, sought: str, body: bytes, escapings: int) -> bool:
        ends = [""] * (escapings + 1)  # of what was read: as it is, with one escaping undone, and so on
        for piece in _pieces(body):
            for undone, end in enumerate(ends):
                piece = _unescaped(piece) if undone else piece
                text = self._normalized(end + piece.casefold())
                if sought in text:
                    return True
                ends[undone] = text[-len(sought) :]
        return False

    def _normalized(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _collapsed(text) if self._has_spaces else text)
        return text.replace(" ", "") if self._ignores_spaces else text


class Search(Phrase):
    """Reads once what several bodies share. It may keep their text alive, so it is for one pass over a store.

    A window is a piece with the start of what follows it. A body is read whole only if one of its windows may have the
    phrase, and none is known to.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._tested: set[Hashable] = set()
        self._possible: set[Hashable] = set()
        self._certain: set[Hashable] = set()

    def is_in_pieces(self, pieces: Sequence[Any], read: ReadPieces | None = None) -> bool:
        """With `read`, the pieces are keys, and that gives their text."""
        if len(self._tested) > _MAX_WINDOWS:
            self._tested, self._possible, self._certain = set(), set(), set()
        read = read or (lambda some: {piece: piece for piece in some})
        windows = {*zip(pieces, pieces[1:], pieces[2:], strict=False), tuple(pieces[-2:]), tuple(pieces[-1:])}
        new = windows - self._tested
        texts = read({piece for window in new for piece in window}) if new else {}
        for window in new:
            text = texts[window[0]] + b"".join(texts[piece] for piece in window[1:])[:LEAST_PIECE]
            if self.may_be_in(text):
                # A backslash at its start may be the second of a pair.
                (self._certain if self.is_in(text.lstrip(b"\\")) else self._possible).add(window)
        self._tested |= new
        if not windows.isdisjoint(self._certain):
            return True
        return not windows.isdisjoint(self._possible) and self.is_in(b"".join(map(read(pieces).__getitem__, pieces)))


def _quick_pattern(folded: str) -> re.Pattern[bytes] | None:
    """It is found in every body that has the phrase, once that is in lower case."""
    if char := next(filter(_has_one_form, folded), None):
        return re.compile(b"%s|%s" % (char.encode(), json.dumps(char)[-6:-1].encode()))
    if not (words := _plain_words(folded)):
        return None
    pattern = words.pop()
    for word in reversed(words):
        # Most places are ruled out by the next letter, at a tenth of the cost of the gap.
        not_another_word = b"(?! ?[%s])" % _IN_WORD.replace(pattern[:1], b"")
        rest = b"%s{0,%d}?%s|%s{%d}" % (_IN_GAP, _MAX_GAP, pattern, _IN_GAP, _MAX_GAP)
        pattern = b"%s%s(?:%s)" % (word, not_another_word, rest)
    return re.compile(pattern)


def _plain_words(folded: str) -> list[bytes]:
    stretch = max(_HAS_OTHER_SPELLINGS.split(folded.encode()), key=len)[:_MAX_STRETCH_BYTES]
    return re.findall(rb"[a-z0-9]+", stretch)[:_MAX_WORDS]


def _lacks_letters_of(sought: bytes, body: bytes) -> bool:
    return not sought.isascii() and body.isascii() and b"\\u" not in body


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
    return _UNICODE_ESCAPES.sub(_characters, text).replace("\0", "\\").replace(_ESCAPED_NUL, "\0")


def _characters(escapes: re.Match[str]) -> str:
    return jsonlib.fix_surrogates(str(jsonlib.loads(f'"{escapes[0]}"'))).replace("\0", _ESCAPED_NUL)
