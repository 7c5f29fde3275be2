"""One stream's way from bytes to its reply: lines, then frames, then the fold of its API."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import orjson

from asgi_recorder._bodies.media import cut_media
from asgi_recorder._dialects.budget import Budget
from asgi_recorder._dialects.chat import ChatFold
from asgi_recorder._dialects.completions import CompletionsFold
from asgi_recorder._dialects.fold import Delta, Fold, Signals
from asgi_recorder._dialects.frames import DECODER, LONG_LINE, FrameReader
from asgi_recorder._dialects.llama_cpp import LlamaCppFold
from asgi_recorder._dialects.messages import MessagesFold
from asgi_recorder._dialects.repeats import read_run
from asgi_recorder._dialects.responses import ResponsesFold
from asgi_recorder._dialects.values import Text
from asgi_recorder._sse import MAX_EVENT_BYTES, Lines

UNKNOWN_KEY = "unrecognized_events"
"""Where a reply keeps, as text, the frames whose shape was not known."""

FOLDS: Mapping[str, type[Fold]] = {
    "chat": ChatFold,
    "completions": CompletionsFold,
    "responses": ResponsesFold,
    "messages": MessagesFold,
    "llama.cpp": LlamaCppFold,
}

_MIN_EVENT_BYTES = 64 * 1024
_SKIMMED_BYTES = 8 * 1024
_OWN_SIZE = 1200
_KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "keep_alive", "heartbeat")
_TYPED_NAMES = (b"response.", b"message_", b"content_block_")


class Folder(FrameReader):
    """Folds a streamed reply into the object that the same call returns without `stream`.

    No bytes make it raise, and within the limit the result does not depend on how they are cut.
    """

    def __init__(self, api: str, limit: int) -> None:
        super().__init__()
        self._api = api
        self._budget = Budget(limit)
        self._signals = Signals()
        self._lines = Lines(max(limit, MAX_EVENT_BYTES))
        self._fold: Fold | None = None
        self._unknown: Text | None = None
        self._skimmed = b""

    @property
    def has_token(self) -> bool:
        """Whether any text, reasoning, refusal, audio or tool call has been generated."""
        return self._signals.has_token

    @property
    def closed(self) -> bool:
        """Whether the API's closing event has come."""
        return self._signals.closed

    @property
    def error(self) -> bytes | None:
        """The first error frame, as JSON."""
        return self._signals.error

    @property
    def truncated(self) -> bool:
        return self._budget.truncated

    @property
    def size(self) -> int:
        """An estimate of the bytes held."""
        unfinished = len(self._lines.held) + len(self._held) + len(self._skimmed)
        return _OWN_SIZE + self._budget.size + unfinished + len(self._signals.error or b"")

    @property
    def limit(self) -> int:
        """Lowering it stops growth and drops nothing that is folded. It then also caps an unfinished event."""
        return self._budget.limit

    @limit.setter
    def limit(self, limit: int) -> None:
        if limit < self._budget.limit:
            self._lines.max_bytes = max(limit, _MIN_EVENT_BYTES)
        self._budget.limit = limit

    @property
    def on_delta(self) -> Callable[[Delta], object] | None:
        return self._signals.on_delta

    @on_delta.setter
    def on_delta(self, callback: Callable[[Delta], object] | None) -> None:
        self._signals.on_delta = callback

    def feed(self, data: bytes) -> None:
        if self._lines.skipping:
            self._skim(data)
        if lines := self._lines.feed(data):
            *frames, rest = _split_frames(lines)
            if frames:
                self._read_frames(frames)
            if rest:
                for line in rest[:-1].split(b"\n"):
                    self._read_line(line)
            # Someone who watches is fed a frame at a time, and the last one is worth remembering.
            if self._fold is not None and (self._signals.on_delta is None or len(lines) > LONG_LINE):
                self._fold.rest()
        if self._lines.skipping:
            self._budget.truncated = True
            self._skimmed = self._skimmed or data[-_SKIMMED_BYTES:]

    def finish(self) -> None:
        """Ends the body. A last frame counts without its blank line, and is kept as text if it was cut off."""
        if self._lines.held or self._held or self._lines.skipping:
            self.feed(b"\n\n")

    def reply(self) -> Any:
        """The reply so far: an object; the raw text if no event had a known shape; `None` if nothing came."""
        unknown = self._unknown.value() if self._unknown else ""
        if self._fold is None:
            return unknown or None
        reply = self._fold.reply()
        if unknown:
            reply[UNKNOWN_KEY] = unknown
        return reply

    def _read_frames(self, frames: list[bytes]) -> None:
        position, count = 0, len(frames)
        next_try, pause = 0, 1
        while position < count:
            single = self._read_frame(frames[position])
            position += 1
            fold = self._fold
            if not single or fold is None or fold.plain is None:
                continue
            if next_try <= position < count - 2 and self._signals.on_delta is None:
                key, text = fold.plain
                length, run = read_run(frames, position, key, fold.padding)
                text.add(run)
                position += length
                # A stream without runs pays for the search less and less often.
                pause = 1 if length > 2 else pause * 2
                next_try = position + pause - 1

    def _read_frame(self, frame: bytes) -> bool:
        """Reads the lines before a blank line. True if they were one event on one line, and it was folded."""
        name, line = b"", frame
        if frame[:7] == b"event: ":
            first, _, line = frame.partition(b"\n")
            name = first[6:106].strip()
        if (
            line.startswith((b"data: {", b"data:{"))
            and 10 not in line
            and not (self._name or self._held or self._skipping or self._kept)
        ):
            if len(line) > LONG_LINE:
                line = cut_media(line)
            try:
                value = orjson.loads(line[5:])
            except orjson.JSONDecodeError:
                value = None
            if type(value) is dict:
                if self._take(name, value):
                    return True
                self._name = name
                self._keep_frame(line)
                self._end_frame()
                return False
        for line in frame.split(b"\n"):
            self._read_line(line)
        self._end_frame()
        return False

    def _take(self, name: bytes, value: Any) -> bool:
        if type(value) is not dict:
            return self._take_other(name, value)
        if name and "type" not in value and name.startswith(_TYPED_NAMES):
            value["type"] = name.decode("utf-8", "replace")
        failed = False
        if value.get("error") or name == b"error":
            failed = True
            # An error beside content is kept apart from it, since errors are shown where bodies are not.
            has_content = value.get("error") and ("choices" in value or "output" in value or "response" in value)
            self._signals.fail({"error": value["error"]} if has_content else value)
        fold = self._fold or self._choose(value)
        if fold is not None:
            fold.plain = None
            try:
                if fold.apply(value):
                    return True
            except RecursionError:
                # Comparing two values that are nested a thousand deep.
                fold.rest()
                return False
        if "error" in (value.get("type"), value.get("object")):
            self._signals.fail(value)
            return True
        return failed or not value or value.get("type") in _KEEP_ALIVES or _is_keep_alive(name)

    def _take_other(self, name: bytes, value: Any) -> bool:
        if name == b"error":
            self._signals.fail({"error": value[0] if type(value) is list and len(value) == 1 else value})
            return True
        if type(value) is not list or not value or any(type(event) is not dict for event in value):
            return False
        # Google wraps errors, and some gateways whole streams, in an array.
        results = [self._take(name, event) for event in value]
        return all(results)

    def _take_text(self, name: bytes, data: bytes) -> bool:
        if data.startswith(b"[DONE]") or data == b'"[DONE]"':
            self._signals.closed = True
        elif name == b"error":
            self._signals.fail({"error": {"message": data.decode("utf-8", "replace")}})
        else:
            return _is_keep_alive(name) or _is_keep_alive(data)
        return True

    def _skim(self, data: bytes) -> None:
        """An event too large to read still tells by its name how the stream ended, and by its end the usage."""
        line = data.partition(b"\n")[0].partition(b"\r")[0]
        self._skimmed = (self._skimmed + line[-_SKIMMED_BYTES:])[-_SKIMMED_BYTES:]
        if len(line) == len(data):
            return
        _, found, usage = self._skimmed.rpartition(b'"usage":')
        self._skimmed = b""
        if found and self._fold is not None:
            with suppress(ValueError, RecursionError):
                self._fold.add_usage(DECODER.raw_decode(usage.decode("utf-8", "replace").lstrip())[0])
        if self._name == b"error":
            self._signals.fail({"error": {"message": "The error was too large to read."}})
        elif self._name in (b"response.completed", b"response.incomplete", b"response.failed"):
            self._take(self._name, {"response": {}})

    def _choose(self, event: dict[str, Any]) -> Fold | None:
        """The API that the path names, unless the first event of a known shape belongs to another."""
        for kind in (FOLDS.get(self._api), *FOLDS.values()):
            if kind is not None and kind.claims(event):
                self._fold = kind(self._budget, self._signals)
                break
        return self._fold

    def _keep(self, raw: bytes) -> None:
        if self._unknown is None:
            self._unknown = Text(self._budget)
        # Beside a known reply, unknown frames must not crowd out its text.
        if self._fold is not None and (len(self._unknown.data) + len(raw)) * 4 > self._budget.limit:
            room = max(self._budget.limit // 4 - len(self._unknown.data), 0)
            self._unknown.add(raw[:room].decode("utf-8", "replace"))
            self._unknown.cut = self._budget.truncated = True
        else:
            self._unknown.add(raw.decode("utf-8", "replace"))

    def _fits(self, size: int) -> bool:
        self._budget.truncated |= size > self._lines.max_bytes
        return size <= self._lines.max_bytes


def _split_frames(lines: bytes) -> list[bytes]:
    """`lines.split(b"\\n\\n")`. A search for one byte is ten times as fast, and serves where each frame is one line."""
    parts = lines.split(b"\n")
    frames = parts[::2]
    return frames if len(parts) % 2 and not any(parts[1::2]) and all(frames[:-1]) else lines.split(b"\n\n")


def _is_keep_alive(word: bytes) -> bool:
    return len(word) < 12 and word.decode("latin-1").lower() in _KEEP_ALIVES
