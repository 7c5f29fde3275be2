"""Events as the bytes of each framing."""

import base64
from abc import ABC, abstractmethod
from typing import ClassVar

from asgi_recorder._apis.folding import aws
from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.folding.unfold import Json, without
from asgi_recorder._common import sse
from asgi_recorder._common.jsonlib import dumps


class Writer(ABC):
    content_type: ClassVar[str]
    done_marker: ClassVar[bytes] = b""

    @abstractmethod
    def event(self, event: Json, name: str = "") -> bytes: ...

    def error(self, error: Json) -> bytes:
        return self.event(error)

    def enclosed(self, chunks: list[bytes], has_end: bool) -> list[bytes]:
        return chunks


class SseWriter(Writer):
    content_type = "text/event-stream"
    done_marker = b"data: [DONE]\n\n"

    def event(self, event: Json, name: str = "") -> bytes:
        if name and name.isprintable():
            return sse.encode(name, dumps(event))
        return b"data: %b\n\n" % sse.escape(dumps(event))


class NamedSseWriter(SseWriter):
    def event(self, event: Json, name: str = "") -> bytes:
        return super().event(event, name or as_label(event.get("type")))

    def error(self, error: Json) -> bytes:
        return self.event(error, "error")


class NdjsonWriter(Writer):
    content_type = "application/x-ndjson"

    def event(self, event: Json, name: str = "") -> bytes:
        return sse.escape(dumps(event)) + b"\n"


class JsonArrayWriter(Writer):
    content_type = "application/json"

    def event(self, event: Json, name: str = "") -> bytes:
        return dumps(event, indent=True)

    def enclosed(self, chunks: list[bytes], has_end: bool) -> list[bytes]:
        members = [(b"\n,\r\n" if number else b"[") + chunk for number, chunk in enumerate(chunks)]
        return [*members, b"\n]" if members else b"[]"] if has_end else members


class InvokeWriter(Writer):
    """Each of the model's own events is a `chunk` of AWS's stream."""

    content_type = aws.CONTENT_TYPE

    def event(self, event: Json, name: str = "") -> bytes:
        return _aws_frame("event", "chunk", {"bytes": base64.b64encode(dumps(event)).decode()})

    def error(self, error: Json) -> bytes:
        is_of_aws = error.keys() == {"error"} and as_label(as_object(error["error"]).get("type")).endswith("Exception")
        return _aws_exception(error) if is_of_aws else self.event(error)


class ConverseWriter(InvokeWriter):
    def event(self, event: Json, name: str = "") -> bytes:
        kind = next(iter(event), "")
        return _aws_frame("event", kind, as_object(event.get(kind)))

    def error(self, error: Json) -> bytes:
        return _aws_exception(error)


def _aws_exception(error: Json) -> bytes:
    said = as_object(error.get("error"))
    return _aws_frame("exception", as_label(said.get("type")), without(said, "type"))


def _aws_frame(message_type: str, kind: str, payload: Json) -> bytes:
    headers = {f":{message_type}-type": kind[:256], ":content-type": "application/json", ":message-type": message_type}
    return aws.write_frame(headers, dumps(payload))
