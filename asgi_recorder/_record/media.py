"""A record's inline media: what its bodies say of each, where its turns have them, and the bodies as they were sent."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asgi_recorder._apis import turns as parts
from asgi_recorder._apis.turns import Inline, Media, Part, Turn
from asgi_recorder._record.record import Stored
from asgi_recorder._wire import media_types
from asgi_recorder._wire.stubs import Kept, Missing, Placed, Stub, put_back, stubs_in

_MARKER_START = "...[truncated "
_WHY_MISSING = {
    Missing.NOT_KEPT: "Only its start was kept. To keep it all, record with keep_media=True, "
    "ASGI_RECORDER_KEEP_MEDIA=true or proxy --keep-media.",
    Missing.TOO_LARGE: "It was too large to keep. A record keeps its newest media, up to half of max_bytes and a "
    "quarter of database_max_bytes.",
    Missing.NO_MEMORY: "It was too large to keep beside the other exchanges in flight. Raise max_bytes.",
    Missing.UNREADABLE: "It was not kept, since its base64 was cut off or not valid.",
    Missing.AMBIGUOUS: "It was not kept: redact or a limit removed other media with the same start and length, so "
    "which this is could not be told.",
    Missing.REDACTED: "It was not kept, since it may be text that redact_text has not seen.",
}
_IN_FLIGHT = "Media is kept only when its exchange has ended."
_UNAVAILABLE = "The store cannot be reached now."


class Place(NamedTuple):
    source: str
    """`request` or `response`."""
    placed: Placed


class RecordMedia:
    def __init__(self, stored: Stored) -> None:
        self._stored, self._bodies = stored, {"request": stored.request, "response": stored.response or b""}
        self.places = [Place(source, placed) for source, body in self._bodies.items() for placed in stubs_in(body)]
        """Each at its number."""
        self._is_in_flight = stored.fields()["state"] == "in_flight"

    def numbers(self, source: str) -> list[int]:
        return [number for number, place in enumerate(self.places) if place.source == source]

    def inline(self, number: int) -> Inline:
        source, placed = self.places[number]
        media_type = media_types.type_of(self._bodies[source], placed, self._bodies["request"])
        kind, size = media_types.kind_of(media_type), placed.stub.size
        return Inline(self._stored.id, number, kind, media_type, size, self._is_in_flight or None)

    def entry(self, number: int, media: Sequence[Kept], is_store_away: bool) -> dict[str, Any]:
        """As the list of a record's media has it."""
        inline, kept = self.inline(number), media[number] if number < len(media) else Kept(missing=Missing.NOT_KEPT)
        entry = {"n": number, "source": self.places[number].source, "kind": inline.kind, "type": inline.type}
        entry |= {"bytes": kept.size or inline.bytes, "kept": not kept.missing}
        if not kept.missing:
            return entry | {"digest": kept.digest, "viewable": media_types.can_be_shown(inline.type)}
        if self._is_in_flight:
            return entry | {"reason": "in_flight", "message": _IN_FLIGHT}
        if is_store_away and not media:
            return entry | {"reason": "unavailable", "message": _UNAVAILABLE}
        return entry | {"reason": kept.missing, "message": _WHY_MISSING[kept.missing]}

    def put_back(self, media: Sequence[Kept], sources: Sequence[str]) -> Stored:
        """The record with the contents in place of their stubs, in these bodies."""
        bodies = dict(self._bodies)
        for source in sources:
            bodies[source] = put_back(bodies[source], [media[number] for number in self.numbers(source)])
        stored = self._stored
        whole = bodies["request"], stored.response and bodies["response"], stored.error
        return Stored(stored.fields(), *whole, stored.annotations, stored.config)


def with_whole_reply(stored: Stored) -> Stored:
    """Of a record that carries its `media`."""
    return RecordMedia(stored).put_back(stored.media, ["response"]) if stored.media else stored


def with_inline(turns: list[Turn], stored: Stored, has_whole_request: bool) -> list[Turn]:
    """Gives each stub in them a `Media` part with its `inline`, whichever API or tool wrote it, and wherever.

    The turns may be only the last of the request, so stubs with the same text are matched from the end.
    """
    texts = (_text_of(part) for turn in turns for part in _leaves(turn.parts))
    unread = [stored.response or b"", stored.request if has_whole_request else b""]
    if not (any(_MARKER_START in text for text in texts) or any(_MARKER_START.encode() in body for body in unread)):
        return turns
    media = RecordMedia(stored)
    for source in ("request", "response"):
        left: dict[Stub, list[int]] = {}
        for number in media.numbers(source):
            left.setdefault(media.places[number].placed.stub, []).append(number)
        own = [turn for turn in turns if turn.source == source and turn.role not in ("settings", "error")]
        for turn in reversed(own):
            turn.parts = _with_numbers(turn.parts, left, media)
        if own and (source == "response" or has_whole_request):
            for number in sorted(number for numbers in left.values() for number in numbers):
                _add_unplaced(own, media.inline(number))
    return turns


def _with_numbers(given: list[Part], left: dict[Stub, list[int]], media: RecordMedia) -> list[Part]:
    found: list[Part] = []
    for part in reversed(given):
        if isinstance(part, parts.ToolResult):
            part = dataclasses.replace(part, parts=_with_numbers(part.parts, left, media))
        stubs = [placed.stub for placed in stubs_in(_text_of(part).encode(errors="replace"))]
        inlines = [media.inline(left[stub].pop()) for stub in reversed(stubs) if left.get(stub)]
        if inlines and isinstance(part, Media):
            part = dataclasses.replace(part, inline=inlines.pop())
        found += [*(Media(inline.kind, inline.type, inline=inline) for inline in inlines), part]
    return found[::-1]


def _add_unplaced(turns: list[Turn], inline: Inline) -> None:
    """No part has its stub. One may describe it, as a chat's audio is described by its transcript."""
    for turn in turns:
        for position, part in enumerate(turn.parts):
            if isinstance(part, Media) and part.kind == inline.kind and not (part.inline or part.details):
                turn.parts[position] = dataclasses.replace(part, inline=inline)
                return
    turns[-1].parts = [*turns[-1].parts, Media(inline.kind, inline.type, inline=inline)]


def _leaves(given: list[Part]) -> Iterator[Part]:
    for part in given:
        yield part
        yield from _leaves(part.parts) if isinstance(part, parts.ToolResult) else ()


def _text_of(part: Part) -> str:
    match part:
        case Media(description=description, details=details):
            return details if _MARKER_START in details else description
        case parts.Text(text=text) | parts.Data(text=text) | parts.Raw(text=text) | parts.ToolCall(arguments=text):
            return text
    return ""
