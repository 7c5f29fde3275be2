"""The framing of one JSON object to a line."""

from collections.abc import Sequence

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.repeats import LONG_LINE
from asgi_recorder._apis.folding.stream import StreamFolder, event_in
from asgi_recorder._common.sse import Lines

_TYPES = (b"application/x-ndjson", b"application/ndjson", b"application/jsonl")


class NdjsonFolder(StreamFolder):
    """A stream whose first line is of no known API is somebody's own, and all of it is kept as text."""

    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        super().__init__(folds, limit)
        self._lines = Lines(self.max_event_bytes)
        self._held = self._lines.held
        self._end = b"\n"
        self._is_foreign = False

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        if content_type.startswith(_TYPES):
            return True
        # Gateways relabel such a stream. A whole reply has no second line that begins an object.
        if content_type and not content_type.startswith((b"application/json", b"text/plain")):
            return False
        line, _, rest = start.partition(b"\n")
        if not rest:
            return None if line[:1] in (b"", b"{") else False
        return len(line) < LONG_LINE and rest[:1] == line[:1] == b"{" and line.rstrip().endswith(b"}")

    def feed(self, data: bytes) -> None:
        self._lines.max_bytes = self.max_event_bytes
        self.read_frames(self._lines.feed(data).split(b"\n")[:-1])
        if self._lines.skipping:
            self.note_gap()

    def feed_after_gap(self, data: bytes) -> None:
        self._held.clear()
        self.feed(data.partition(b"\n")[2])

    def finish(self) -> None:
        if self._held:
            self._end = b""
            self.feed(b"\n")

    def read_frame(self, frame: bytes) -> bool:
        if not self._is_foreign:
            if not frame.strip():
                return False
            event = event_in(frame, self.cut) or {}
            is_ours = self._fold or "error" in event or any(fold.claims(event) for fold in self._folds)
            if event and is_ours and self.take(event):
                return True
        self._is_foreign = self._fold is None
        self.keep((self.cut(frame) if len(frame) > LONG_LINE else frame) + self._end)
        return False
