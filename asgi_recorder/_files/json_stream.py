"""The JSON values of a text of any size, in the memory of about one record.

Python's decoder reads each record. This only steps into what holds records (a list, a group of the feed, a HAR file),
and gives it in pieces that have one record each. Streaming parsers stop for good at the first bad byte, and tell no
line. Here a bad place is reported, whole objects that follow it are picked up, and reading goes on at the next value.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib

MAX_VALUE_CHARS = 512 * 2**20

_NOT_UTF8 = "it is not UTF-8, so save the file in that encoding"
_NOT_JSON = "it is cut short, or is not valid JSON"
_NOT_SPACE = re.compile(r"\S")
# What editors, crashes and other tools leave between values, and what is left of a broken one.
_NOT_BETWEEN_VALUES = re.compile(r"[^\s\ufeff\x00\x1a\x1e,\]}]")
# What `curl` of the live feed and `docker model requests --follow` print around the records.
_NOISE = re.compile(
    r'(?:(?:event|id|retry)?:|#|//|Connected to request stream|Stream closed by server|data: ?\{(?!.*"url")).*|data:'
)
_HOLDS_RECORDS = re.compile(r'\{\s*"(?:count|model|config|records|log|version|creator|pages|entries|browser|comment)"')
_OBJECT_OR_LINE = re.compile(r'(?<=\n).|\{ ?"id"')
_OBJECT_OR_OPENING_LINE = re.compile(r'(?<=\n)[\[{]|\{(?:\n| ?"id")')
_OPENING_LINE = re.compile(r"(?<=\n)[\[{]")
_TRAILING_COMMA = re.compile(r",(?=\s*[\]}])")
_NEAR = 64
"""Characters: more than any token or first key has, with its indentation."""


class Value(NamedTuple):
    line: int
    value: Any
    is_after_break: bool = False
    """If so, it may be only a part of the broken value."""


class BadLine(NamedTuple):
    number: int
    reason: str


class TooLong(Exception):
    pass


class _Broken(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


class JsonStream:
    def __init__(self, lines: Iterator[str]) -> None:
        """A long line may come in parts. A byte that was not UTF-8 is a lone surrogate."""
        self._lines, self._text, self._position = lines, "", 0
        self.line = 1
        """That of `_position`."""
        self._undecoded_line: int | None = None
        """Where the piece that is being read has a byte that is not UTF-8."""

    def __iter__(self) -> Iterator[Value | BadLine]:
        """Raises `TooLong` for a piece of over `MAX_VALUE_CHARS`."""
        while self._skip_to(_NOT_BETWEEN_VALUES):
            if noise := _NOISE.match(self._text, self._position):
                self._move_to(noise.end())
                continue
            first_line = self.line
            try:
                yield from map(self._unless_undecoded, self._pieces())
            except (_Broken, RecursionError) as error:
                line = self._line_of_break(error.position) if isinstance(error, _Broken) else self.line
                yield BadLine(line, _NOT_JSON)
                if self.line == first_line:
                    self._move_to(min(self._position + 1, len(self._text)))
                yield from self._after_break(line, _OBJECT_OR_LINE if line == first_line else _OBJECT_OR_OPENING_LINE)

    def _after_break(self, bad_line: int, pattern: re.Pattern[str]) -> Iterator[Value | BadLine]:
        """The objects up to the line that the pattern finds. They may be from the writer that came after a crash."""
        self._undecoded_line = None
        while self._skip_to(pattern) and self._text[self._position - 1] != "\n":
            try:
                yield self._unless_undecoded(Value(self.line, self._value(), is_after_break=True))
            except _Broken as error:
                if (line := self._line_of_break(error.position)) > bad_line:
                    yield BadLine(bad_line := line, _NOT_JSON)
                self._move_to(self._position + 1)

    def _unless_undecoded(self, piece: Value) -> Value | BadLine:
        line, self._undecoded_line = self._undecoded_line, None
        return piece if line is None else BadLine(line, _NOT_UTF8)

    def _pieces(self) -> Iterator[Value]:
        if self._skip_to(_NOT_SPACE) == "[":
            for _ in self._items("]"):
                yield from self._pieces()
        elif _HOLDS_RECORDS.match(self._text, self._position):
            yield from self._pieces_of_object()
        else:
            yield Value(self.line, self._value())

    def _pieces_of_object(self) -> Iterator[Value]:
        """A group has a list of `records`, and a HAR file's `log` has `entries`. Any other object is one piece."""
        line, is_split = self.line, False
        members: dict[str, Any] = {}
        for _ in self._items("}"):
            if self._skip_to(_NOT_SPACE) != '"':
                raise _Broken(self._position)
            key = self._value()
            self._take(":")
            first = self._skip_to(_NOT_SPACE)
            if key in ("records", "entries") and first == "[":
                is_split = True
                yield from (Value(self.line, members | {key: [self._value()]}) for _ in self._items("]"))
            elif key == "log" and first == "{":
                is_split = True
                yield from (Value(piece.line, {key: piece.value}) for piece in self._pieces_of_object())
            else:
                members[key] = self._value()
        if not is_split:
            yield Value(line, members)

    def _items(self, closing: str) -> Iterator[None]:
        """From the bracket that opens them. Yields at the start of each item, which the caller reads."""
        self._move_to(self._position + 1)
        while self._skip_to(_NOT_SPACE) != closing:
            yield
            if self._skip_to(_NOT_SPACE) != closing:
                self._take(",")
        self._take(closing)

    def _take(self, char: str) -> None:
        if self._skip_to(_NOT_SPACE) != char:
            raise _Broken(self._position)
        self._move_to(self._position + 1)

    def _value(self) -> Any:
        while True:
            text, start = self._text, self._position
            if len(text) - start > 2 * MAX_VALUE_CHARS:
                raise TooLong
            try:
                value, end = jsonlib.decode_exact(text, start)
                break
            except json.JSONDecodeError as error:
                comma = text.rfind(",", start, error.pos + 1)
                is_at_end = error.msg.startswith("Unterminated") or error.pos + _NEAR >= len(text)
                if comma >= 0 and not text[comma + 1 : error.pos].strip() and _TRAILING_COMMA.match(text, comma):
                    self._text = f"{text[:comma]} {text[comma + 1 :]}"
                elif not (is_at_end and self._read(len(text) - start)):  # twice as much, so that time stays linear
                    raise _Broken(error.pos) from None
            except (ValueError, RecursionError):
                raise _Broken(start) from None
        if end - start > MAX_VALUE_CHARS:
            raise TooLong
        try:
            text[start:end].encode()
        except UnicodeEncodeError as error:
            self._undecoded_line = self._line_at(start + error.start)
        self._move_to(end)
        return value

    def _skip_to(self, pattern: re.Pattern[str]) -> str:
        """Gives the first character of what it finds, or nothing at the end of the text."""
        while not (found := pattern.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read(1):
                return ""
        self._move_to(found.start())
        if len(self._text) - self._position < _NEAR:
            self._read(_NEAR)
        return found[0][0]

    def _read(self, count: int) -> bool:
        """At least so many characters. Drops those passed, but for one, which tells whether a line begins."""
        kept_from, more = max(self._position - 1, 0), []
        while count > 0 and (line := next(self._lines, "")):
            more.append(line)
            count -= len(line)
        if more:
            self._text, self._position = "".join([self._text[kept_from:], *more]), self._position - kept_from
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line, self._position = self._line_at(position), position

    def _line_at(self, position: int) -> int:
        return self.line + self._text.count("\n", self._position, position)

    def _line_of_break(self, position: int) -> int:
        """A torn value ends before the line that opens the next."""
        following = _OPENING_LINE.search(self._text, self._position + 1)
        rest = self._text[self._position : following.start() if following else None]
        return self._line_at(min(position, self._position + len(rest.rstrip())))
