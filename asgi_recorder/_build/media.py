"""Gives a record the media of its stubs, once sampling and `redact` have made it what it will stay."""

from collections.abc import Sequence
from typing import NamedTuple

from asgi_recorder._record.media import RecordMedia
from asgi_recorder._record.record import KEPT_OVERHEAD, Stored
from asgi_recorder._wire.keeper import matched
from asgi_recorder._wire.media_types import may_be_text
from asgi_recorder._wire.stubs import Cut, Kept, Missing


class CutMedia(NamedTuple):
    """What was cut out of an exchange's bodies."""

    request: Sequence[Cut] = ()
    response: Sequence[Cut] = ()

    @property
    def size(self) -> int:
        return sum({kept.digest: kept.size for _, kept in (*self.request, *self.response)}.values())


def with_media(stored: Stored, media: CutMedia, limit: int, keeps_text: bool = True) -> Stored:
    """The newest contents that fit. With them the record takes at most twice the limit, which a store has room for."""
    if not (media.request or media.response):
        return stored
    cuts = matched(stored.request, media.request) + matched(stored.response or b"", media.response)
    if not keeps_text:
        found, withheld = RecordMedia(stored), Kept(missing=Missing.REDACTED)
        cuts = [Cut(cut.stub, withheld) if may_be_text(found.inline(n).type) else cut for n, cut in enumerate(cuts)]
    room = min(limit, 2 * limit - stored.size - KEPT_OVERHEAD * len(cuts))
    if room < 0:
        return stored
    fitting: dict[str, bool] = {}
    for _, kept in reversed(cuts):
        if kept.digest not in fitting:
            fitting[kept.digest] = kept.size <= room
            room -= kept.size * fitting[kept.digest]
    return stored.with_media([kept if fitting[kept.digest] else Kept(missing=Missing.TOO_LARGE) for _, kept in cuts])
