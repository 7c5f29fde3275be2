"""The framing of AWS's binary event stream. Each frame is turned into JSON, which then takes the fast path.

An event becomes `{type: payload}`, as AWS's SDKs give it. A `chunk` holds the model's own event, in base64.
"""

import binascii
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import orjson

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.repeats import RunFolder
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.aws_frames import CHECKSUM_BYTES, PRELUDE_BYTES, lengths, read_headers

INVOCATION_METRICS = "amazon-bedrock-invocationMetrics"
"""Bedrock adds this to the last event of a model's own stream."""


class AwsFolder(RunFolder):
    def __init__(self, folds: Sequence[type[Fold]], limit: int) -> None:
        super().__init__(folds, limit)
        self._held = bytearray()
        self._wanted = self._to_skip = 0
        """The length of the frame that is held, once that is known. It is never allocated ahead."""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        return content_type.startswith(b"application/vnd.amazon.eventstream")

    @property
    def unfinished_bytes(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> None:
        self._held += data[self._to_skip :]
        self._to_skip = max(0, self._to_skip - len(data))
        if len(self._held) >= self._wanted:
            self._read_held()
        if not self.fits(self._wanted):
            self._skip(self._wanted - len(self._held))

    def finish(self) -> None:
        if self._held:
            self.keep(b"[%d bytes of a frame that was cut off]" % len(self._held))
            self._held.clear()

    def take(self, event: dict[str, Any], is_error: bool = False) -> bool:
        self.signals.closed |= INVOCATION_METRICS in event
        return super().take(event, is_error)

    def _read_held(self) -> None:
        data, start, events, known = bytes(self._held), 0, [], None
        while (body := start + PRELUDE_BYTES) <= len(data):
            length, headers_length = lengths(data[start:body])
            if not 0 < length <= len(data) - start:
                break
            if (headers := data[body : body + headers_length]) != known:
                known, as_json = headers, _reader_for(read_headers(headers))
            events.append(as_json(data[body + headers_length : start + length - CHECKSUM_BYTES]))
            start += length
        del self._held[:start]
        self.read_frames(events)
        self._wanted = length if body <= len(data) else 0
        if body <= len(data) and not length:
            self.keep(b"[a frame with a false length; the rest was not read]")
            self._budget.truncated = self.signals.has_gap = True
            self._skip(sys.maxsize)  # the next frame cannot be found

    def _skip(self, count: int) -> None:
        self._to_skip, self._wanted = count, 0
        self._held.clear()


def _reader_for(headers: dict[bytes, str]) -> Callable[[bytes], bytes]:
    """What makes JSON of the payload of a frame that has these headers."""
    if headers.get(b":message-type") in ("exception", "error"):
        return partial(_error, headers)
    if (name := headers.get(b":event-type", "")) == "chunk":
        return _chunk
    start, end = (b"{%b:" % jsonlib.dumps(name), b"}") if name else (b"", b"")
    return lambda payload: start + payload + end


def _error(headers: dict[bytes, str], payload: bytes) -> bytes:
    said = jsonlib.loads_object(payload) or {"message": payload.decode(errors="replace")}
    message = headers.get(b":error-message") or said.pop("Message", None) or said.get("message")
    kind = headers.get(b":exception-type") or headers.get(b":error-code")
    said.pop("p", None)
    return jsonlib.dumps({"error": said | {"type": kind, "message": message}})


def _chunk(payload: bytes) -> bytes:
    try:
        return binascii.a2b_base64(orjson.loads(payload)["bytes"], strict_mode=True)
    except (ValueError, TypeError, KeyError):
        return payload
