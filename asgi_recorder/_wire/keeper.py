"""Keeps the contents that are cut out of one body, within a limit, and finds which stub stands for which.

A body is folded, shortened and redacted after it is cut, so the place of a stub is lost. Its text is not: each stub of
the final body is matched with the contents that were cut to the same text. Two contents may have one stub, since files
begin alike. They are then told apart by their order, and if some of them have gone, none is kept.

A reader of a body that is not base64 hands its bytes over like this, with `keep_media` on or off:

    incoming = keeper.open()
    incoming.add_bytes(chunk)    # for each chunk
    incoming.close()
    value = f"data:{media_type};base64,{incoming.stub}"    # goes into the JSON that the record keeps
"""

import binascii
import hashlib
import io
from collections import Counter
from collections.abc import Sequence

from asgi_recorder._wire.media import KEPT_CHARS, MediaCutter, cut_media
from asgi_recorder._wire.stubs import Cut, Kept, Missing, Stub, stubs_in, unescaped

MAX_CONTENTS = 10_000
"""In one body. Of a body with more, none is kept."""

_ENTRY_BYTES = 700
_HASHED_AT_ONCE = 2047
"""For more, hashlib lets go of the GIL, and the event loop would wait for another thread to give it back."""
_START_BYTES = KEPT_CHARS * 3 // 4
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class Incoming:
    """One content while it arrives, as base64 or as bytes."""

    def __init__(self, keeper: "MediaKeeper") -> None:
        self._keeper = keeper
        self._start, self._chars = b"", 0
        self._first_bytes, self._bytes = b"", 0
        self._undecoded, self._is_url_safe = b"", False
        self._data: io.BytesIO | None = io.BytesIO() if keeper.limit else None
        self._hash = hashlib.sha256()
        self.kept = Kept(missing=keeper.why_not)

    @property
    def stub(self) -> Stub:
        return Stub(self._start.decode(errors="replace"), self._chars - len(self._start))

    def add_bytes(self, data: bytes) -> None:
        self._first_bytes += data[: _START_BYTES - len(self._first_bytes)]
        self._bytes += len(data)
        self._start, self._chars = binascii.b2a_base64(self._first_bytes, newline=False), (self._bytes + 2) // 3 * 4
        self._write(data)

    def add(self, text: bytes) -> None:
        """Base64, which may have JSON's escapes. Fragments may each have their own padding, or none."""
        text = unescaped(text)
        self._start += text[: KEPT_CHARS - len(self._start)]
        self._chars += len(text)
        if self._data is None:
            return
        self._is_url_safe = self._is_url_safe or b"-" in text or b"_" in text
        if self._is_url_safe or b"\n" in text or b"\r" in text:
            text = text.translate(_TO_STANDARD, b"\r\n")
        text = self._undecoded + text
        *padded, rest = text.split(b"=") if b"=" in text else [text]
        whole = len(rest) - len(rest) % 4
        self._undecoded = rest[whole:]
        for part in (*padded, rest[:whole]):
            self._decode(part)

    def close(self, is_whole: bool = True) -> None:
        self._decode(self._undecoded)
        if not is_whole:
            self.give_up(Missing.UNREADABLE)
        if self._data is not None:
            content, self._data = self._data.getvalue(), None
            self.kept = Kept(self._hash.hexdigest()[:32], len(content), self._is_url_safe)
            self._keeper.hold(self.kept.digest, content)

    def give_up(self, why: Missing) -> None:
        if self._data is not None:
            self._keeper.arriving -= self._data.tell()
            self._data, self.kept = None, Kept(missing=why)

    def _decode(self, text: bytes) -> None:
        try:
            if text and self._data is not None:
                self._write(binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True))
        except binascii.Error:
            self.give_up(Missing.UNREADABLE)

    def _write(self, data: bytes) -> None:
        if self._keeper.arriving + len(data) > self._keeper.limit:
            self.give_up(Missing.TOO_LARGE)
        if self._data is not None:
            self._keeper.arriving += self._data.write(data)
            for start in range(0, len(data), _HASHED_AT_ONCE):
                self._hash.update(data[start : start + _HASHED_AT_ONCE])


class _Fragment:
    """Base64 that was cut out of a stream's event. It is not decoded yet, since a fold may join it with others."""

    def __init__(self) -> None:
        self.text, self.is_whole = b"", False

    def add(self, text: bytes) -> None:
        self.text += unescaped(text)

    def close(self, is_whole: bool) -> None:
        self.is_whole = is_whole


class MediaKeeper:
    """It holds `limit` bytes of whole contents, the newest if there are more, and as much again of unfinished ones."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.why_not = Missing.NOT_KEPT
        """Why the limit is 0."""
        self.arriving = 0
        self._all: dict[Incoming, None] = {}
        self._contents: dict[str, bytes] = {}
        """By digest, the oldest first."""
        self._held = 0
        self._fragments: list[_Fragment] = []

    @property
    def size(self) -> int:
        fragments = sum(len(fragment.text) for fragment in self._fragments)
        return self._held + self.arriving + fragments + _ENTRY_BYTES * len(self._all)

    def open(self) -> Incoming:
        if len(self._all) >= MAX_CONTENTS:
            self.drop(Missing.TOO_LARGE)
        incoming = Incoming(self)
        if self.limit:
            self._all[incoming] = None
        return incoming

    def discard(self, incoming: Incoming) -> None:
        incoming.give_up(Missing.NOT_KEPT)
        self._all.pop(incoming, None)

    def cutter(self) -> MediaCutter:
        return MediaCutter(self.open if self.limit else None)

    def cut(self, event: bytes) -> bytes:
        """As `cut_media`, for one event of a stream."""
        if not self.limit or len(event) <= KEPT_CHARS:
            return cut_media(event)
        self._settle_fragments()
        return MediaCutter(self._open_fragment).feed(event, last=True)

    def take_back(self, start: str, removed: int) -> bytes | None:
        """The base64 that the last `cut` made this stub of."""
        for fragment in self._fragments:
            text = fragment.text
            if fragment.is_whole and len(text) == len(start) + removed and text.startswith(start.encode()):
                self._fragments.remove(fragment)
                return text
        return None

    def hold(self, digest: str, content: bytes) -> None:
        self.arriving -= len(content)
        self._held += 0 if self._contents.pop(digest, None) else len(content)
        self._contents[digest] = content
        while self._held > self.limit:
            self._held -= len(self._contents.pop(next(iter(self._contents))))

    def drop(self, why: Missing) -> None:
        """Keeps nothing from now on."""
        if self.limit:
            for incoming in self._all:
                incoming.give_up(why)
            self.limit, self.why_not, self._held = 0, why, 0
            self._all, self._contents, self._fragments = {}, {}, []

    def finish(self, body: bytes, is_whole_stream: bool) -> tuple[Cut, ...]:
        """One for each stub of the body as it is kept. None at all if `keep_media` is off."""
        if not self.limit and self.why_not is Missing.NOT_KEPT:
            return ()
        self._settle_fragments()
        for incoming in self._all:
            incoming.close()
        cuts = [Cut(incoming.stub, incoming.kept) for incoming in self._all]
        found = matched(body, cuts, may_repeat=is_whole_stream, otherwise=self.why_not)
        return tuple(Cut(stub, self._with_content(kept)) for stub, kept in found)

    def _with_content(self, kept: Kept) -> Kept:
        if content := self._contents.get(kept.digest):
            return kept._replace(content=content)
        return kept if kept.missing else Kept(missing=Missing.TOO_LARGE)

    def _open_fragment(self) -> _Fragment:
        self._fragments.append(_Fragment())
        return self._fragments[-1]

    def _settle_fragments(self) -> None:
        """Those that no fold has taken are contents of their own."""
        fragments, self._fragments = self._fragments, []
        for fragment in fragments:
            incoming = self.open()
            incoming.add(fragment.text)
            incoming.close(fragment.is_whole)


NO_KEEPER = MediaKeeper(0)
"""It never changes, so all bodies share it while `keep_media` is off."""


def matched(
    body: bytes, cuts: Sequence[Cut], may_repeat: bool = False, otherwise: Missing = Missing.NOT_KEPT
) -> list[Cut]:
    """One for each stub of the body.

    `may_repeat` is for a whole stream. It may have sent a content twice, or a preview before it.
    """
    stubs = [placed.stub for placed in stubs_in(body)]
    by_stub: dict[Stub, list[Kept]] = {}
    for stub, kept in cuts:
        by_stub.setdefault(stub, []).append(kept)

    def in_order(candidates: list[Kept], count: int) -> list[Kept]:
        distinct = list({kept.digest or kept.missing: kept for kept in candidates}.values())
        if len(candidates) == count:
            return candidates
        if len(distinct) == 1 and (may_repeat or count < len(candidates)):
            return distinct * count
        if may_repeat and len(distinct) == count:
            return distinct
        if may_repeat and candidates and count == 1:
            return candidates[-1:]
        return [Kept(missing=Missing.AMBIGUOUS if candidates else otherwise)] * count

    queues = {stub: iter(in_order(by_stub.get(stub, []), count)) for stub, count in Counter(stubs).items()}
    return [Cut(stub, next(queues[stub])) for stub in stubs]
