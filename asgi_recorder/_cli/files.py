"""Reads records from files as people keep them.

JSON lines are read one at a time. From a value that spans lines, as `jq` and editors write it, or from a very long line
that holds a list, the rest of the file is read as a `JsonStream`. Either way, reading goes on after a bad place at the
next line that can begin a value.
"""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import click

from asgi_recorder._build.importers import NotARecord, read_record, unwrap
from asgi_recorder._cli.databases import HEADER, is_database, read_database, read_piped_database
from asgi_recorder._cli.json_stream import (
    NOT_JSON,
    NOT_UTF8,
    VALUE_START,
    BadLine,
    JsonStream,
    TooLong,
    decode,
    first_undecoded,
)
from asgi_recorder._cli.output import say
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import Stored

MAX_VALUE_CHARS = 512 * 2**20

# What `curl` of the live feed and `docker model requests --follow` print around the records.
_NOISE = re.compile(
    r"(?:event|id|retry)?:|#|//|Connected to request stream|Stream closed by server|data: ?\{(?!.*\"url\")"
)
_SPANS_LINES = re.compile(r"\[|\{\s*$|\{\s*\"log\"|\{.*[\[{]$")
_HOLDS_A_LIST = re.compile(r'\s*(?:\[|\{\s*"(?:log|count)")')
_RECORD_START = re.compile(r'\{"id": ?"')
_IN_EVERY_RECORD = {"model", "method", "url", "timestamp", "status_code"}
_BLANKS = " \t\r\n\ufeff\x00\x1a\x1e"
_LONG_LINE = 4 * 2**20
_MAX_BREAKS_IN_LINE = 8
_MAX_REPORTED_LINES = 20
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_OTHER_PACKINGS = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}

OnShare = Callable[[float], None]
"""Is told how much of a file has been read, from 0 to 1, if its size is known."""


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _ignore(share: float) -> None:
    pass


def read_records(path: str, on_share: OnShare = _ignore) -> Iterator[Stored]:
    """A bad line costs no other. Only a file that has no good one is a mistake."""
    name = name_of(path)
    unreported: list[str] = []
    good = bad = 0
    for item in read_file(path, on_share):
        if isinstance(item, Stored):
            good += 1
            yield item
        elif (bad := bad + 1) <= _MAX_REPORTED_LINES:
            unreported.append(f"line {item.number}: {item.reason}")
        while good and unreported:
            say(f"{name}, {unreported.pop(0)}; skipped.")
    if unreported:
        raise click.ClickException(f"{name} holds no records; {unreported[0]}.")
    if bad > _MAX_REPORTED_LINES:
        say(f"{name}: {bad - _MAX_REPORTED_LINES} more bad lines were skipped.")


def read_file(path: str, on_share: OnShare = _ignore) -> Iterator[Stored | BadLine]:
    name = name_of(path)
    if is_database(path):
        yield from read_database(path, name, on_share)
        return
    with contextlib.ExitStack() as stack:
        raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
        binary: Any = stack.enter_context(gzip.open(raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            if (start := binary.peek(len(HEADER))).startswith(HEADER):
                yield from read_piped_database(binary, name, on_share)
                return
        except _GZIP_ERRORS:
            raise click.ClickException(f"{name}: the compressed data is damaged.") from None
        if packing := next((kind for mark, kind in _OTHER_PACKINGS.items() if start.startswith(mark)), None):
            raise click.ClickException(f"{name} is packed with {packing}. Unpack it first: only gzip is read.")
        for item in _read_text(stack.enter_context(_as_text(binary, start[:4])), name):
            if size:
                on_share(min(raw.tell() / size, 1))
            yield item


def _read_text(file: io.TextIOWrapper, name: str) -> Iterator[Stored | BadLine]:
    number = 0
    try:
        while raw := file.readline(_LONG_LINE):
            number += 1
            if not raw.endswith("\n"):
                if len(raw) == _LONG_LINE and _HOLDS_A_LIST.match(raw):
                    yield from _rest_as_stream(raw, file, number)
                    return
                raw += file.readline(MAX_VALUE_CHARS + 1)
            if len(raw) > MAX_VALUE_CHARS:
                raise TooLong
            line = raw.strip(_BLANKS)
            if not line or _NOISE.match(line):
                continue
            line = line.removeprefix("data:").strip()
            try:
                if first_undecoded(line) is not None:
                    raise ValueError(NOT_UTF8)
                value = jsonlib.loads(whole := line.removesuffix(","))
            except ValueError:
                if _SPANS_LINES.match(line) and not raw.startswith(("data:", '{"id"')):
                    yield from _rest_as_stream(raw, file, number)
                    return
                yield from _damaged(line, number)
            else:
                yield from _records(value if _is_plain(value) else jsonlib.with_digits(value, whole.encode()), number)
    except _GZIP_ERRORS:
        yield BadLine(number + 1, "the compressed data is damaged or cut short from here")
    except TooLong:
        reason = f"{name} holds a value of over {MAX_VALUE_CHARS} characters, which is the limit."
        raise click.ClickException(reason) from None


def _is_plain(value: Any) -> bool:
    """Whether it is a record that has the user's own numbers only inside strings."""
    if type(value) is not dict or "id" not in value or value.get("annotations") or value.get("config"):
        return False
    return not any(isinstance(value.get(name), dict | list) for name in ("request", "response", "error"))


def _as_text(binary: Any, start: bytes) -> io.TextIOWrapper:
    # PowerShell's `>` writes UTF-16. A crash may leave a run of zeros, which tells nothing.
    is_marked = start.startswith(codecs.BOM_UTF32_LE) or start == codecs.BOM_UTF32_BE
    encoding = json.detect_encoding(start) if is_marked or b"\0\0" not in start else "utf-8"
    return io.TextIOWrapper(binary, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def _rest_as_stream(start: str, file: io.TextIOWrapper, number: int) -> Iterator[Stored | BadLine]:
    for item in JsonStream(start, file, number, MAX_VALUE_CHARS):
        if isinstance(item, BadLine):
            yield item
        else:
            yield from _records(item.value, item.line)


def _damaged(line: str, number: int) -> Iterator[Stored | BadLine]:
    """A line may hold several records, or part of one and then those of the writer that came after a crash."""
    position = breaks = 0
    while position < len(line) and breaks < _MAX_BREAKS_IN_LINE:
        try:
            value, end = decode(line, position)
            reason = "" if first_undecoded(line[position:end]) is None else NOT_UTF8
        except (ValueError, RecursionError):
            reason = NOT_JSON
        if not reason and isinstance(value, dict):
            # After a break, an object with an id may be a part of the torn record, such as its `cause`.
            if not breaks or "id" not in value or value.keys() >= _IN_EVERY_RECORD:
                yield from (item for item in _records(value, number) if not breaks or isinstance(item, Stored))
            position = _skip(line, end)
            continue
        if not breaks:
            yield BadLine(number, reason or NOT_JSON)
        following = _RECORD_START.search(line, position + 1)
        position, breaks = following.start() if following else len(line), breaks + 1


def _skip(text: str, position: int) -> int:
    following = VALUE_START.search(text, position)
    return following.start() if following else len(text)


def _records(value: Any, number: int) -> Iterator[Stored | BadLine]:
    try:
        items = list(unwrap(value))
        for index, fields in enumerate(items, 1):
            try:
                record = read_record(fields)
            except NotARecord as error:
                yield BadLine(number, f"in item {index}, {error}" if len(items) > 1 else str(error))
            else:
                config = fields.get("config")
                yield Stored.from_record(
                    record, None, jsonlib.dumps(config) if config and type(config) is dict else None
                )
    except NotARecord as error:
        yield BadLine(number, str(error))
