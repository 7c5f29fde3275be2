"""The framing of AWS's binary event stream.

An event becomes `{type: payload}`, as AWS's SDKs give it. A `chunk` holds the model's own event, in base64.
"""

import binascii
from collections.abc import Sequence
from contextlib import suppress

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.repeats import RunFolder
from asgi_recorder._apis.folding.sse_lines import LONG_LINE
from asgi_recorder._common import jsonlib
from asgi_recorder._wire import aws_frames
from asgi_recorder._wire.aws_frames import PRELUDE_BYTES
from asgi_recorder._wire.media import cut_media

INVOCATION_METRICS = "amazon-bedrock-invocationMetrics"
"""Bedrock adds this to the last event of a model's own stream."""

_CHUNK_STARTS = (b'{"bytes":"', b'{"bytes": "')


class AwsFolder(RunFolder):
    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        super().__init__(folds, limit)
        self._held = bytearray()
        self._wanted = PRELUDE_BYTES
        """How many bytes must be held before another frame can be whole. They are never allocated ahead."""
        self._to_skip = 0
        self._is_lost = False
        self._chunk_head = b""
        """What stands before the base64 in the latest chunk."""
        self._is_decoded = False
        """Whether the frames being read are the contents of chunks."""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        return content_type.startswith(b"application/vnd.amazon.eventstream")

    @property
    def unfinished_bytes(self) -> int:
        return len(self._held) + len(self._chunk_head)

    def feed(self, data: bytes) -> None:
        if self._to_skip:
            data, self._to_skip = data[self._to_skip :], max(0, self._to_skip - len(data))
        if self._is_lost:
            return
        if self._held and len(self._held) + len(data) < self._wanted:
            self._held += data
            return self._check_held()
        data = bytes(self._held) + data if self._held else data
        frames, end = aws_frames.split(data)
        self._held[:] = data[end:]
        self._read_all(frames)
        self._check_held()

    def finish(self) -> None:
        if self._held:
            self.keep(b"[%d bytes of a frame that was cut off]" % len(self._held))
            self._held.clear()

    def read_frame(self, frame: bytes) -> bool:
        if self._is_decoded:
            return self._read_event(frame)
        headers, payload = aws_frames.read(frame)
        name = headers.get(b":event-type", "")
        if headers.get(b":message-type") in ("exception", "error"):
            said = jsonlib.loads_object(payload) or {"message": payload.decode(errors="replace")}
            message = headers.get(b":error-message") or said.pop("Message", None) or said.get("message")
            kind = headers.get(b":exception-type") or headers.get(b":error-code")
            said.pop("p", None)
            self.signals.fail({"error": said | {"type": kind, "message": message}})
        elif name != "chunk":
            return self._read_event(payload, name)
        else:
            self._read_chunk(frame[: len(frame) - len(payload)], payload)
        return False

    def _read_chunk(self, head: bytes, payload: bytes) -> None:
        if start := next(filter(payload.startswith, _CHUNK_STARTS), b""):
            if len(head) < LONG_LINE:
                self._chunk_head = head + start
            with suppress(binascii.Error):
                self._read_event(binascii.a2b_base64(payload[len(start) :].partition(b'"')[0], strict_mode=True))
                return
        if decoded := _decoded(jsonlib.loads_object(payload).get("bytes")):
            self._read_event(decoded)
        else:
            self.keep(cut_media(payload) + b"\n")

    def _read_all(self, frames: list[bytes]) -> None:
        """Chunks are decoded first, so that their events can take the fast path."""
        if not frames or self.read_frame(frames[0]) or not (head := self._chunk_head):
            return self.read_frames(frames[1:])
        events, size, decode = [], len(head), binascii.a2b_base64
        with suppress(binascii.Error):
            for frame in frames[1:]:
                if frame[:size] != head:
                    break
                events.append(decode(frame[size:].partition(b'"')[0], strict_mode=True))
        self._is_decoded = True
        self.read_frames(events)
        self._is_decoded = False
        self.read_frames(frames[1 + len(events) :])

    def _read_event(self, payload: bytes, name: str = "") -> bool:
        payload = cut_media(payload) if len(payload) > LONG_LINE else payload
        event = jsonlib.loads_object(payload, keeps_digits=True)
        self.signals.closed |= INVOCATION_METRICS in event
        if (event or payload == b"{}") and self.take({name: event} if name else event):
            return True
        self.keep(b"%b%b\n" % (f"{name}: ".encode() if name else b"", payload))
        return False

    def _check_held(self) -> None:
        """After a length that cannot be trusted, the next frame cannot be found."""
        self._wanted = PRELUDE_BYTES
        if len(self._held) < PRELUDE_BYTES:
            return
        self._wanted = length = aws_frames.frame_length(bytes(self._held[:PRELUDE_BYTES]))
        if not length:
            self.keep(b"[a frame with a false length; the rest was not read]")
            self._is_lost = self._budget.truncated = self.signals.has_gap = True
            self._held.clear()
        elif not self.fits(length):
            self._to_skip = length - len(self._held)
            self._held.clear()


def _decoded(text: object) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True) if isinstance(text, str) else b""
    except ValueError:
        return b""
