"""The framing of server-sent events, also where the server does not follow the standard.

A client's decoder follows the standard and waits for a blank line. A recorder must also read servers that leave it
out, send bare JSON lines, or label a whole reply as a stream. So a line that is a whole JSON object counts at once,
and only one that is not waits to be joined with the lines after it.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.repeats import LONG_LINE
from asgi_recorder._apis.folding.stream import KEEP_ALIVES, StreamFolder, event_in
from asgi_recorder._common.jsonlib import loads_exact, loads_keeping_digits
from asgi_recorder._common.sse import Lines, looks_like_stream

_TAIL_BYTES = 8 * 1024
_BLANK_LINE = re.compile(rb"\n\n")  # twice as fast as `bytes.split`
_BETWEEN_VALUES = re.compile(r"[\s,]*(?:data:\s*)?")
_DECODER = json.JSONDecoder(strict=False)


class SseFolder(StreamFolder):
    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        super().__init__(folds, limit)
        self._lines = Lines(self.max_event_bytes)
        self._name = self._oversize_tail = b""
        self._kept = False
        """Whether lines of this frame were kept as text."""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        if not content_type or content_type.startswith(b"text/plain"):
            return looks_like_stream(start)
        return content_type.startswith((b"text/event-stream", b"application/stream+json"))  # Cohere's bare lines

    @property
    def unfinished_bytes(self) -> int:
        return len(self._lines.held) + len(self._held) + len(self._oversize_tail)

    def feed(self, data: bytes) -> None:
        self._lines.max_bytes = self.max_event_bytes
        if self._lines.skipping:
            self._skip_oversize(data)
        frames = _BLANK_LINE.split(self._lines.feed(data))
        rest = frames.pop()
        self.read_frames(frames)
        if rest:
            for line in rest[:-1].split(b"\n"):
                self._read_line(line)
        if self._lines.skipping:
            self.note_gap()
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
        if (
            is_between_events
            and line.startswith(b"data:")
            and 10 not in line
            and (event := event_in(line[5:], self.cut))
        ):
            if self._take_value(name, event):
                return True
            self._name = name
            self._keep_frame(self.cut(line) if len(line) > LONG_LINE else line)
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
                self._fold.add_usage(_DECODER.raw_decode(usage.decode("utf-8", "replace").lstrip())[0])
        if self._name == b"error":
            self.signals.fail({"error": {"message": "The error was too large to read."}})
        elif event := next(filter(None, (fold.empty_event(self._name) for fold in self._folds)), None):
            self._take_value(self._name, event)

    def _take_value(self, name: bytes, value: Any) -> bool:
        """Folds in the JSON data of the event with this name. False if its shape is unknown."""
        if type(value) is dict:
            if name and "type" not in value and any(name.startswith(fold.type_prefixes) for fold in self._folds):
                value["type"] = name.decode("utf-8", "replace")
            return self.take(value, name == b"error") or _is_keep_alive(name)
        if name == b"error":
            self.signals.fail({"error": value[0] if type(value) is list and len(value) == 1 else value})
            return True
        if type(value) is not list or not value or any(type(event) is not dict for event in value):
            return False
        # Google wraps errors, and some gateways whole streams, in an array.
        results = [self._take_value(name, event) for event in value]
        return all(results)

    def _take_text(self, name: bytes, data: bytes) -> bool:
        """The same for data that is not a JSON object or array."""
        if data.startswith(b"[DONE]") or data == b'"[DONE]"':
            self.signals.closed = True
        elif name == b"error":
            self.signals.fail({"error": {"message": data.decode("utf-8", "replace")}})
        else:
            return _is_keep_alive(name) or _is_keep_alive(data)
        return True

    def _read_line(self, line: bytes) -> None:
        if len(line) > LONG_LINE:
            line = self.cut(line)
        if line.startswith(b"data:"):
            self._read_data(line[5:], line)
        elif not line:
            self._end_frame()
        elif line.startswith(b"event:"):
            self._flush()
            self._name = line[6:106].strip()
            self._kept = False
        elif line.startswith(b"error:"):
            self._flush()
            self._name = b"error"
            self._read_data(line[6:], line)
        elif line.startswith(b"id:"):
            self.signals.has_event_id = True
        elif not line.startswith((b":", b"retry:")):
            self._read_data(line, line)

    def _end_frame(self) -> None:
        self._flush()
        if self._kept:
            self.keep(b"\n")
        self._name = b""
        self._skipping = self._kept = False

    def _read_data(self, data: bytes, line: bytes) -> None:
        data = data.strip()
        if data[:1] not in (b"{", b"["):
            if self._held or self._skipping:
                self.hold(line + b"\n")
            elif data and not self._take_text(self._name, data):
                self._keep_frame(line)
            return
        if data == b"[DONE]":
            self._flush()
            self._take_text(self._name, data)
            return
        # After a comma, colon or bracket, even a whole object is a member of the value that is held.
        if self._held[-4:].rstrip().endswith((b",", b":", b"[")):
            self.hold(line + b"\n")
            return
        try:
            value = loads_keeping_digits(data)
        except ValueError:
            self.hold(line + b"\n")
            return
        self._flush()
        self._skipping = False
        if not self._take_value(self._name, value):
            self._keep_frame(line)

    def _flush(self) -> None:
        if not self._held:
            return
        raw = bytes(self._held[:-1])
        self._held.clear()
        data = raw.removeprefix(b"data:").removeprefix(b"error:").replace(b"\ndata: ", b"\n").replace(b"\ndata:", b"\n")
        rest = self._read_values(data)
        if rest and not self._take_text(self._name, rest):
            self._keep_frame(raw if rest is data else rest)

    def _read_values(self, data: bytes) -> bytes:
        """Reads a value, or several that follow one another with no line end, and returns the rest."""
        text = data.decode("utf-8-sig", "replace")
        done = 0
        while between := _BETWEEN_VALUES.match(text, done):
            try:
                end = _DECODER.raw_decode(text, between.end())[1]
                value = loads_exact(text[between.end() : end])
            except (ValueError, RecursionError):
                done = between.end() if done else 0
                break
            if not self._take_value(self._name, value):
                break
            done = end
        return text[done:].strip().encode() if done else data

    def _keep_frame(self, raw: bytes) -> None:
        name = b"event: %b\n" % self._name if self._name and not self._kept else b""
        self.keep(name + raw + b"\n")
        self._kept = True


def _is_keep_alive(word: bytes) -> bool:
    return len(word) < 12 and word.decode("latin-1").lower() in KEEP_ALIVES
