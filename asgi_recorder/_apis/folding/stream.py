"""One stream's way from bytes to its reply: a framing finds the events, and a fold builds the reply from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.repeats import LONG_LINE, read_run
from asgi_recorder._apis.folding.values import Text
from asgi_recorder._common.jsonlib import loads_keeping_digits
from asgi_recorder._common.sse import MAX_EVENT_BYTES
from asgi_recorder._wire.keeper import MediaKeeper
from asgi_recorder._wire.media import cut_media

UNKNOWN_KEY = "unrecognized_events"
"""Where a reply keeps, as text, the frames whose shape was not known."""
KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "keep_alive", "heartbeat")

_MIN_EVENT_BYTES = 64 * 1024
_OWN_SIZE = 1200


def event_in(data: bytes, cut: Callable[[bytes], bytes] = cut_media) -> dict[str, Any] | None:
    """`None` unless it is one JSON object."""
    try:
        value = loads_keeping_digits(cut(data) if len(data) > LONG_LINE else data)
    except ValueError:
        return None
    return value if type(value) is dict else None


class StreamFolder(ABC):
    """Folds a streamed reply into the object that the same call returns unstreamed.

    A subclass is one framing: it cuts the bytes into frames for `read_frames`, or into events for `take`, and calls
    `keep` for what it cannot read. No bytes may make it raise, and within the limit the result must not depend on how
    they are cut.
    """

    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        """The first of `folds` that claims an event folds the stream."""
        self.signals = Signals()
        self.max_event_bytes = max(limit, MAX_EVENT_BYTES)
        """The most that a framing may hold of one unfinished event."""
        self.cut: Callable[[bytes], bytes] = cut_media
        """Takes the media out of one event."""
        self._folds = folds
        self._budget = Budget(limit)
        self._fold: Fold | None = None
        self._unknown = Text(self._budget)
        self._held = bytearray()
        """What has come of an unfinished event."""
        self._skipping = False
        """Whether that event is too large to hold."""

    @staticmethod
    @abstractmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        """Whether a body of this type, in lower case, has this framing. `None` asks for more of its `start`."""

    @abstractmethod
    def feed(self, data: bytes) -> None: ...

    def finish(self) -> None:
        """Ends the body. An event that was cut off is kept as text."""
        if self._held:
            self.keep(self.cut(bytes(self._held)))
            self._held.clear()

    @property
    def unfinished_bytes(self) -> int:
        return len(self._held)

    def feed_after_gap(self, data: bytes) -> None:  # noqa: B027
        """Takes bytes that follow some that were skipped, if the framing can find the next event in them."""

    @property
    def truncated(self) -> bool:
        return self._budget.truncated

    @property
    def size(self) -> int:
        """An estimate of the bytes held."""
        return _OWN_SIZE + self._budget.size + self.unfinished_bytes + len(self.signals.error or b"")

    def keep_media(self, keeper: MediaKeeper) -> None:
        self.cut, self._budget.media = keeper.cut, keeper

    def set_limit(self, limit: int) -> None:
        """A lower limit stops growth and drops nothing that is folded. It also caps an unfinished event."""
        if limit < self._budget.limit:
            self.max_event_bytes = max(limit, _MIN_EVENT_BYTES)
        self._budget.limit = limit

    def reply(self) -> Any:
        """The reply so far: an object; the raw text if no event had a known shape; `None` if nothing came."""
        unknown = self._unknown.value()
        if self._fold is None:
            return unknown or None
        return self._fold.reply() | ({UNKNOWN_KEY: unknown} if unknown else {})

    def read_frames(self, frames: list[bytes]) -> None:
        """After a frame that only added text, those that repeat it take the fast path of `repeats`."""
        position, next_try, pause, count = 0, 0, 1, len(frames)
        while position < count:
            is_one_event = self.read_frame(frames[position])
            position += 1
            may_try = next_try <= position < count - 2 and is_one_event and self.signals.on_delta is None
            if may_try and (fold := self._fold) and fold.repeatable and self._budget.growths == 1:
                key, text = fold.repeatable
                length, run = read_run(frames, position, key, fold)
                text.add(run)
                position += length
                self.signals.fragments += length
                # In a stream without runs, the search is tried less and less often.
                pause = 1 if length > 2 else pause * 2
                next_try = position + pause - 1

    def read_frame(self, frame: bytes) -> bool:
        """True if it was one event, written as JSON in these very bytes, and it was folded."""
        if (event := event_in(frame, self.cut)) is not None and self.take(event):
            return True
        self.keep(self.cut(frame) + b"\n")
        return False

    def take(self, event: dict[str, Any], is_error: bool = False) -> bool:
        """Folds an event in. False if its shape is unknown."""
        if error := event.get("error"):
            # An error beside content is kept apart from it, since errors are shown where bodies are not.
            has_content = any(key in event for fold in self._folds for key in fold.content_keys)
            self.signals.fail({"error": error} if has_content else event)
        elif is_error:
            self.signals.fail(event)
        if self._fold is None and (kind := next((kind for kind in self._folds if kind.claims(event)), None)):
            self._fold = kind(self._budget, self.signals)
        if (fold := self._fold) is not None:
            fold.repeatable, self._budget.growths = None, 0
            try:
                if fold.apply(event):
                    return True
            except RecursionError:  # from a value that is nested a thousand deep
                return False
        if "error" in (event.get("type"), event.get("object")):
            self.signals.fail(event)
            return True
        return bool(error) or is_error or not event or event.get("type") in KEEP_ALIVES

    def keep(self, raw: bytes) -> None:
        """Keeps, as text, bytes that were not understood."""
        # Beside a known reply, unknown frames must leave room for its text.
        if self._fold is not None and (len(self._unknown.data) + len(raw)) * 4 > self._budget.limit:
            room = max(self._budget.limit // 4 - len(self._unknown.data), 0)
            self._unknown.add(raw[:room].decode("utf-8", "replace"))
            self._unknown.cut = self._budget.truncated = True
        else:
            self._unknown.add(raw.decode("utf-8", "replace"))

    def hold(self, data: bytes) -> None:
        """Adds to the unfinished event. One that is too large is dropped, until the framing clears `_skipping`."""
        if self._skipping or len(self._held) + len(data) > self.max_event_bytes:
            self._held.clear()
            self._skipping = True
            self.note_gap()
        else:
            self._held += data

    def note_gap(self) -> None:
        self._budget.truncated = self.signals.has_gap = True
