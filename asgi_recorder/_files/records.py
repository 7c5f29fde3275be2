"""Reads records from files as people keep them: a database, or JSON in any of its layouts, gzipped or not."""

import codecs
import contextlib
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from asgi_recorder._build.har import HarReader, is_foreign_entry
from asgi_recorder._build.importers import NotARecord, read_record, unwrap
from asgi_recorder._common import jsonlib
from asgi_recorder._common.extras import MissingExtra, needs_extra
from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._files.databases import HEADER, is_database, read_database, read_piped_database
from asgi_recorder._files.json_stream import MAX_VALUE_CHARS, BadLine, JsonStream, TooLong, Value
from asgi_recorder._files.problems import BadFile
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall

_IN_EVERY_RECORD = {"model", "method", "url", "timestamp", "status_code", "request"}
_CHARS_AT_ONCE = 2**18
_MAX_REPORTED_LINES = 20
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_OTHER_PACKINGS = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}

Item = Stored | UnreadCall | BadLine | None
"""`None` stands for an entry of a HAR file that is no call to a model."""
OnShare = Callable[[float], None]
"""Is told how much of a file has been read, from 0 to 1, if its size is known."""


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _ignore(value: object) -> None:
    pass


def read_records(
    path: str, say: Callable[[str], object], on_share: OnShare = _ignore, on_unread: Callable[[Stored], None] = _ignore
) -> Iterator[Stored]:
    """A bad line costs no other. Only a file that has no good one is a mistake."""
    name = name_of(path)
    unreported: list[str] = []
    good = bad = other_entries = 0
    for item in read_file(path, on_share):
        if isinstance(item, Stored):
            good += 1
            yield item
        elif isinstance(item, UnreadCall):
            on_unread(item.stored)
        elif item is None:
            other_entries += 1
        elif (bad := bad + 1) <= _MAX_REPORTED_LINES:
            unreported.append(f"line {item.number}: {item.reason}")
        while good and unreported:
            say(f"{name}, {unreported.pop(0)}; skipped.")
    if unreported:
        raise BadFile(f"{name} holds no records; {unreported[0]}. Give a database, or a JSONL or HAR file.")
    if other_entries and not good:
        raise BadFile(f"{name} is a HAR file, but none of its {other_entries:,} entries is a call to a model.")
    if other_entries:
        say(f"{name}: left out {other_entries:,} of its entries, which are not calls to a model.")
    if bad > _MAX_REPORTED_LINES:
        say(f"{name}: {bad - _MAX_REPORTED_LINES} more bad lines were skipped.")


def read_file(path: str, on_share: OnShare = _ignore) -> Iterator[Item]:
    name = name_of(path)
    if isinstance(path, PostgresUrl):
        yield from _read_postgres(path, on_share)
        return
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
            raise BadFile(f"{name}: the compressed data is damaged.") from None
        if packing := next((kind for mark, kind in _OTHER_PACKINGS.items() if start.startswith(mark)), None):
            raise BadFile(f"{name} is packed with {packing}. Unpack it first: only gzip is read.")
        for item in _read_text(stack.enter_context(_as_text(binary, start[:4])), name):
            if size:
                on_share(min(raw.tell() / size, 1))
            yield item


def _read_postgres(url: PostgresUrl, on_share: OnShare) -> Iterator[Item]:
    try:
        with needs_extra("postgres", "a postgresql:// database"):
            from asgi_recorder._files.postgres import read_postgres
        yield from read_postgres(url, on_share)
    except (MissingExtra, ValueError) as error:
        raise BadFile(str(error).removeprefix("asgi-recorder: ").rstrip(".") + ".") from None


def _read_text(file: io.TextIOWrapper, name: str) -> Iterator[Item]:
    stream, har = JsonStream(iter(lambda: file.readline(_CHARS_AT_ONCE), "")), HarReader()
    try:
        for item in stream:
            if isinstance(item, BadLine):
                yield item
            elif not item.is_after_break or item.value.keys() >= _IN_EVERY_RECORD:
                yield from _records(item, har)
            elif "id" not in item.value:  # any other may be a part of the torn record, such as its `cause`
                yield from (found for found in _records(item, har) if isinstance(found, Stored))
    except _GZIP_ERRORS:
        yield BadLine(stream.line, "the compressed data is damaged or cut short from here")
    except TooLong:
        reason = f"{name} holds a value of over {MAX_VALUE_CHARS} characters, which is the limit."
        raise BadFile(reason) from None


def _as_text(binary: Any, start: bytes) -> io.TextIOWrapper:
    # PowerShell's `>` writes UTF-16. A crash may leave a run of zeros, which tells nothing.
    is_marked = start.startswith(codecs.BOM_UTF32_LE) or start == codecs.BOM_UTF32_BE
    encoding = json.detect_encoding(start) if is_marked or b"\0\0" not in start else "utf-8"
    return io.TextIOWrapper(binary, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def _records(piece: Value, har: HarReader) -> Iterator[Item]:
    for fields in unwrap(piece.value):
        try:
            if is_foreign_entry(fields):
                yield from har.read(fields) or (None,)
                continue
            record = read_record(fields)
        except NotARecord as error:
            yield BadLine(piece.line, str(error))
            continue
        beside = own if isinstance(own := fields.get("_record"), dict) else fields
        config = beside.get("config")
        stored = Stored.from_record(record, None, jsonlib.dumps(config) if config and type(config) is dict else None)
        try:
            stored.cause_request = _request(beside.get("cause_request"), stored)
        except NotARecord as error:
            yield BadLine(piece.line, f"its cause_request alone is bad, as {error}")
        yield stored


def _request(fields: Any, call: Stored) -> Stored | None:
    if not isinstance(fields, dict):  # a table's tool writes null or NaN where a line has none
        return None
    request = read_record({"tokens": None} | fields)
    if request.id != call.cause_id:
        raise NotARecord("its id is not that of the record's cause")
    return Stored.from_record(request)
