"""The export formats, one a file. No I/O: a format turns one record into bytes, so an export of any size streams."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from asgi_recorder._exports import curl, har, jsonl, markdown
from asgi_recorder._records.record import Stored


class Format(NamedTuple):
    content_type: str
    extension: str
    entry: Callable[[Stored, str], bytes]
    """Takes a record, and the base URL of the service that recorded it."""
    separator: bytes = b""
    head: bytes = b""
    tail: bytes = b""

    def write(self, records: Iterable[Stored], base_url: str) -> Iterator[bytes]:
        yield self.head
        for number, stored in enumerate(records):
            yield (self.separator if number else b"") + self.entry(stored, base_url)
        yield self.tail


FORMATS = {
    "jsonl": Format("application/x-ndjson", "jsonl", lambda stored, _: jsonl.line(stored)),
    "har": Format("application/json", "har", har.entry, b",\n", har.HEAD, har.TAIL),
    "markdown": Format("text/markdown; charset=utf-8", "md", markdown.section, b"\n"),
    "curl": Format("text/plain; charset=utf-8", "sh", curl.command, b"\n"),
}
