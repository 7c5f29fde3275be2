"""The framing of server-sent events. A frame that is one JSON object on one line takes a fast path."""

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import repeat

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.repeats import RunFolder
from asgi_recorder._apis.folding.sse_lines import DECODER, LineFolder
from asgi_recorder._apis.folding.stream import LONG_LINE, event_in
from asgi_recorder._common.sse import Lines, looks_like_stream
from asgi_recorder._wire.media import cut_media

_TAIL_BYTES = 8 * 1024


class SseFolder(LineFolder, RunFolder):
    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        super().__init__(folds, limit)
        self._lines = Lines(self.max_event_bytes)
        self._oversize_tail = b""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        if not content_type or content_type.startswith(b"text/plain"):
            return looks_like_stream(start)
        return content_type.startswith(b"text/event-stream")

    @property
    def unfinished_bytes(self) -> int:
        return len(self._lines.held) + len(self._held) + len(self._oversize_tail)

    def feed(self, data: bytes) -> None:
        self._lines.max_bytes = self.max_event_bytes
        if self._lines.skipping:
            self._skip_oversize(data)
        if lines := self._lines.feed(data):
            frames = _split_frames(lines)
            rest = frames.pop()
            if frames:
                self.read_frames(frames)
            if rest:
                for line in rest[:-1].split(b"\n"):
                    self._read_line(line)
        if self._lines.skipping:
            self._budget.truncated = self.signals.has_gap = True
            self._oversize_tail = self._oversize_tail or data[-_TAIL_BYTES:]

    def feed_after_gap(self, data: bytes) -> None:
        # What is unfinished has lost its end, and reading it would copy it several times when memory is short.
        self._lines.held.clear()
        self._held.clear()
        self.feed(b"\n\n" + data.partition(b"\n")[2])

    def finish(self) -> None:
        """A last frame counts without its blank line, and is kept as text if it was cut off."""
        if self._lines.held or self._held or self._lines.skipping:
            self.feed(b"\n\n")

    def read_frame(self, frame: bytes) -> bool:
        """Reads the lines before a blank line."""
        name, line = b"", frame
        if frame[:7] == b"event: ":
            first, _, line = frame.partition(b"\n")
            name = first[6:106].strip()
        is_between_events = not (self._name or self._held or self._skipping or self._kept)
        if is_between_events and line.startswith(b"data:") and 10 not in line and (event := event_in(line[5:])):
            if self._take_value(name, event):
                return True
            self._name = name
            self._keep_frame(cut_media(line) if len(line) > LONG_LINE else line)
            frame = b""
        for line in frame.split(b"\n"):
            self._read_line(line)
        self._end_frame()
        return False

    def _skip_oversize(self, data: bytes) -> None:
        """Of an event that is too large to read, the name says how the stream ended, and the end has the usage."""
        line = data.partition(b"\n")[0].partition(b"\r")[0]
        self._oversize_tail = (self._oversize_tail + line[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if len(line) == len(data):
            return
        _, found, usage = self._oversize_tail.rpartition(b'"usage":')
        self._oversize_tail = b""
        if found and self._fold is not None:
            with suppress(ValueError, RecursionError):
                self._fold.add_usage(DECODER.raw_decode(usage.decode("utf-8", "replace").lstrip())[0])
        if self._name == b"error":
            self.signals.fail({"error": {"message": "The error was too large to read."}})
        elif event := next(filter(None, (fold.empty_event(self._name) for fold in self._folds)), None):
            self._take_value(self._name, event)


def _split_frames(lines: bytes) -> list[bytes]:
    """`lines.split(b"\\n\\n")`. `readlines` searches several times as fast, and serves where each frame is one line."""
    if len(lines) > LONG_LINE:
        parts = BytesIO(lines).readlines()
        if parts[1::2].count(b"\n") * 2 == len(parts):
            return [*map(bytes.removesuffix, parts[::2], repeat(b"\n")), b""]
    return lines.split(b"\n\n")
