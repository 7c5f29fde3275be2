"""Reads records from files as people keep them.

JSON lines are read one at a time. A value that spans lines, as `jq` and editors write it, makes the rest of the file
be read at once. Either way, reading goes on after a bad place at the next line that can begin a value.
"""

import codecs
import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from asgi_recorder._common import jsonlib
from asgi_recorder._records.importers import NotARecord, read_record, unwrap
from asgi_recorder._records.record import Stored

MAX_VALUE_CHARS = 512 * 2**20

# What `curl` of the live feed and `docker model requests --follow` print around the records.
_NOISE = re.compile(
    r"(?:event|id|retry)?:|#|//|Connected to request stream|Stream closed by server|data: ?\{(?!.*\"url\")"
)
_SPANS_LINES = re.compile(r"\[|\{\s*$|\{\s*\"log\"|\{.*[\[{]$")
_NEXT_START = re.compile(r"^[\[{]", re.MULTILINE)
_RECORD_START = re.compile(r'\{"id": ?"')
_NOT_BETWEEN = re.compile(r"[^\s\ufeff\x00\x1a\x1e,]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANKS = " \t\r\n\ufeff\x00\x1a\x1e"
_MAX_BREAKS_IN_LINE = 8
_NOT_UTF8 = "it is not UTF-8, so save the file in that encoding"
_NOT_JSON = "it is cut short, or is not valid JSON"

_decode = json.JSONDecoder().raw_decode


class BadLine(NamedTuple):
    number: int
    reason: str


def read_file(path: str) -> Iterator[Stored | BadLine]:
    number = 0
    with _open(path) as file:
        try:
            while raw := file.readline(MAX_VALUE_CHARS + 1):
                number += 1
                _check_size(path, raw)
                line = raw.strip(_BLANKS)
                if not line or _NOISE.match(line):
                    continue
                line = line.removeprefix("data:").strip()
                try:
                    if _has_undecoded(line):
                        raise ValueError(_NOT_UTF8)
                    value = jsonlib.loads(line.removesuffix(","))
                except ValueError:
                    if _SPANS_LINES.match(line) and not raw.startswith(("data:", '{"id"')):
                        rest = raw + file.read(MAX_VALUE_CHARS + 1)
                        _check_size(path, rest)
                        yield from _values(rest, number)
                        return
                    yield from _damaged(line, number)
                else:
                    yield from _records(value, number)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            yield BadLine(number + 1, "the compressed data is damaged or cut short from here")


@contextlib.contextmanager
def _open(path: str) -> Iterator[io.TextIOWrapper]:
    with contextlib.ExitStack() as stack:
        binary: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        if binary.peek(2).startswith(b"\x1f\x8b"):
            binary = stack.enter_context(gzip.open(binary))
        try:
            start = binary.peek(4)[:4]
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise click.ClickException(f"{path}: the compressed data is damaged.") from None
        # PowerShell's `>` writes UTF-16. A crash may leave a run of zeros, which tells nothing.
        is_marked = start.startswith(codecs.BOM_UTF32_LE) or start == codecs.BOM_UTF32_BE
        encoding = json.detect_encoding(start) if is_marked or b"\0\0" not in start else "utf-8"
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        yield stack.enter_context(io.TextIOWrapper(binary, encoding, errors))


def _values(text: str, number: int) -> Iterator[Stored | BadLine]:
    counted = position = 0
    while (start := _skip(text, position)) < len(text):
        number, counted = number + text.count("\n", counted, start), start
        try:
            value, position = _decode(text, start)
        except (ValueError, RecursionError) as error:
            following = _NEXT_START.search(text, start + 1)
            position = following.start() if following else len(text)
            broken = min(getattr(error, "pos", start), start + len(text[start:position].rstrip()))
            yield BadLine(number + text.count("\n", start, broken), _NOT_JSON)
        else:
            if undecoded := _UNDECODED.search(text, start, position):
                yield BadLine(number + text.count("\n", start, undecoded.start()), _NOT_UTF8)
            else:
                yield from _records(value, number)


def _damaged(line: str, number: int) -> Iterator[Stored | BadLine]:
    """A line may hold several records, or part of one and then those of the writer that came after a crash."""
    position = breaks = 0
    while position < len(line) and breaks < _MAX_BREAKS_IN_LINE:
        try:
            value, end = _decode(line, position)
            reason = _NOT_UTF8 if _has_undecoded(line[position:end]) else ""
        except (ValueError, RecursionError):
            reason = _NOT_JSON
        if not reason and isinstance(value, dict):
            yield from (item for item in _records(value, number) if not breaks or isinstance(item, Stored))
            position = _skip(line, end)
            continue
        if not breaks:
            yield BadLine(number, reason or _NOT_JSON)
        following = _RECORD_START.search(line, position + 1)
        position, breaks = following.start() if following else len(line), breaks + 1


def _skip(text: str, position: int) -> int:
    following = _NOT_BETWEEN.search(text, position)
    return following.start() if following else len(text)


def _records(value: Any, number: int) -> Iterator[Stored | BadLine]:
    try:
        for index, fields in enumerate(unwrap(value), 1):
            try:
                record = read_record(fields)
            except NotARecord as error:
                yield BadLine(number, str(error) if fields is value else f"in item {index}, {error}")
            else:
                config = fields.get("config")
                yield Stored.from_record(
                    record, None, jsonlib.dumps(config) if config and type(config) is dict else None
                )
    except NotARecord as error:
        yield BadLine(number, str(error))


def _has_undecoded(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))


def _check_size(path: str, text: str) -> None:
    if len(text) > MAX_VALUE_CHARS:
        raise click.ClickException(f"{path} holds a value of over {MAX_VALUE_CHARS} characters, which is the limit.")
