"""The export formats, one a file. No I/O: a format turns one record into bytes, so an export of any size streams."""

from collections.abc import Callable
from typing import NamedTuple

from asgi_recorder._exports import curl, har, html, jsonl, markdown, playback
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.entries import Entries, Entry
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._record.record import Stored
from asgi_recorder._recordings import file


class Document(NamedTuple):
    """How a format writes a conversation or a run, each turn once."""

    opening: Callable[[Outline], bytes]
    run_opening: Callable[[RunOutline], bytes]
    exchange: Callable[[Entries, Entry], bytes]
    is_default: bool = False
    """Whether the format writes conversations also when none is asked for by its id."""


class Format(NamedTuple):
    content_type: str
    extension: str
    entry: Callable[[Stored, Stored | None, str], bytes]
    """Takes a record, the request that caused it, and the base URL of the service that recorded it."""
    separator: bytes = b""
    head: bytes = b""
    tail: bytes = b""
    document: Document | None = None
    writer: Callable[[], Callable[[Stored], bytes | None]] | None = None
    """In place of `entry`, where an entry depends on those before it. It makes one for each export."""
    embeds_media: bool = False


FORMATS = {
    "jsonl": Format("application/x-ndjson", "jsonl", lambda stored, request, _: jsonl.line(stored, request)),
    "har": Format("application/json", "har", har.entry, b",\n", har.HEAD, har.TAIL),
    "markdown": Format(
        "text/markdown; charset=utf-8",
        "md",
        markdown.section,
        separator=b"\n",
        document=Document(markdown.opening, markdown.run_opening, markdown.exchange),
    ),
    "html": Format(
        "text/html; charset=utf-8",
        "html",
        html.section,
        head=html.HEAD,
        tail=html.TAIL,
        document=Document(html.opening, html.run_opening, html.exchange, is_default=True),
        embeds_media=True,
    ),
    "playback": Format(
        "application/json", "json", playback.entry, file.SEPARATOR, file.HEAD, file.TAIL, writer=playback.writer
    ),
    "curl": Format("text/plain; charset=utf-8", "sh", curl.command, b"\n"),
}
