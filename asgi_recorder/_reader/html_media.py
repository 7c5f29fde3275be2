"""Writes an HTML export, and puts each content where its entry has a place for it."""

from asgi_recorder._exports import html_media
from asgi_recorder._reader.answers import Fetch, Write
from asgi_recorder._reader.media import Json, content_of, entries_of
from asgi_recorder._reader.query import Query
from asgi_recorder._record.record import Stored


class MediaEmbedder:
    def __init__(self, query: Query, fetch: Fetch, write: Write) -> None:
        self._query, self._fetch, self._write = query, fetch, write
        self._written: set[str] = set()
        """The digests of the contents that the page has."""

    async def write(self, data: bytes) -> None:
        """`data` is a whole entry, of a record that the caller may see."""
        stored: Stored | None = None
        entries: list[Json] = []
        for piece in html_media.split(data):
            if isinstance(piece, bytes):
                await self._write(piece)
                continue
            if stored is None and (stored := await self._query.view(piece.id, lambda stored: stored)):
                entries = await entries_of(self._query, stored)
            await self._write_media(stored, entries[piece.number] if piece.number < len(entries) else None)

    async def _write_media(self, stored: Stored | None, entry: Json | None) -> None:
        if not (stored and entry and entry["kept"]):
            await self._write(html_media.missing(entry))
        elif entry["digest"] in self._written:
            await self._write(html_media.repeated(entry))
        elif content := await content_of(self._query, self._fetch, stored, entry["n"]):
            self._written.add(entry["digest"])
            for piece in html_media.embedded(entry, content):
                await self._write(piece)
                await self._query.pace.yield_if_due()
        else:
            await self._write(html_media.missing(entry))
