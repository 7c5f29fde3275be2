"""Reads a record's media. A content is found by its record and number alone, so the record's filters protect it."""

from collections.abc import Sequence
from typing import Any

from asgi_recorder._reader.answers import Fetch, Render
from asgi_recorder._reader.query import Query
from asgi_recorder._record.media import RecordMedia
from asgi_recorder._record.record import Stored

Json = dict[str, Any]


async def entries_of(query: Query, stored: Stored) -> list[Json]:
    media = await query.store.media(stored.id)

    def entries() -> list[Json]:
        found = RecordMedia(stored)
        return [found.entry(number, media, query.store.degraded) for number in range(len(found.places))]

    return await query.worker.run(entries, is_heavy=True)


async def content_of(query: Query, fetch: Fetch, stored: Stored, number: int) -> bytes | None:
    """It counts against the readers' budget, as a record does. `None` if it has just gone."""
    content: bytes | None = None

    async def view(bounded: Render) -> bytes | None:
        nonlocal content
        media = await query.store.media(stored.id, [number])
        content = media[number].content if number < len(media) else None
        try:
            return content and bounded(stored)
        finally:
            content = None  # a reader that has to wait for room holds nothing meanwhile

    return await fetch(view, lambda _: content or b"", ("media", number))


async def with_contents(query: Query, stored: Stored, sources: Sequence[str]) -> Stored:
    """With the media that was kept in place of its stubs, in these bodies."""
    found = await query.worker.run(RecordMedia, stored, is_heavy=stored.is_heavy)
    wanted = {number for source in sources for number in found.numbers(source)}
    if not (wanted and (media := await query.store.media(stored.id, wanted))):
        return stored
    return await query.worker.run(found.put_back, media, sources, is_heavy=True)
