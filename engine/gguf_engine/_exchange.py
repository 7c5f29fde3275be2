"""One HTTP request and its reply, over ASGI."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import quote

import orjson
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from gguf_engine._errors import RequestError

MAX_CORRELATION_ID = 256
STALL_TIMEOUT = 60.0
"""A client that reads nothing for this long, or up to twice as long, is dropped: it would keep its model loaded."""

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class ClientGone(BaseException):
    """Not an `Exception`, since like a cancellation it is nobody's fault and nothing should handle it on its way."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.headers = Headers(scope=scope)
        self.reply_headers: dict[str, str] = {}
        self.body_size = 0
        self.streaming = False
        self.answered = False
        self.last_words: Callable[[RequestError], bytes] | None = None
        """How the stream that is under way reports an error."""
        self._receive = receive
        self._send = send
        self._unsent: Message | None = None

    def read_correlation_id(self) -> None:
        if given := self.headers.get("x-correlation-id"):
            if not re.fullmatch(rf"[ -~]{{1,{MAX_CORRELATION_ID}}}", given):
                message = f"X-Correlation-ID must be at most {MAX_CORRELATION_ID} printable ASCII characters."
                raise RequestError(400, "invalid_header", message)
            self.reply_headers["x-correlation-id"] = given

    def report_unknown(self, names: list[str]) -> None:
        if names:
            self.reply_headers["x-ignored-parameters"] = ", ".join(quote(name[:40]) for name in names[:10])

    async def read_body(self, limit: int) -> bytes:
        # A web page can post any other type to a local port without its browser asking first.
        if not re.match(r"application/([\w.-]+\+)?json\s*(;|$)", self.headers.get("content-type", "").lower()):
            raise RequestError(400, "json_parse_error", "Send JSON, with `Content-Type: application/json`.")
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise RequestError(415, "unsupported_encoding", f"Send the body uncompressed, not as {encoding[:40]}.")
        too_large = RequestError(413, "request_too_large", f"The body is over max_request_bytes, which is {limit}.")
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
            raise too_large
        body = bytearray()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            body += message.get("body", b"")
            if len(body) > limit:
                raise too_large
            if not message.get("more_body"):
                self.body_size = len(body)
                return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Does the work, and cancels it if the client leaves before it has its answer."""
        task, watcher = asyncio.create_task(work), asyncio.create_task(self._until_disconnect())
        # Servers report a disconnect after a whole reply too, while the work may still be handing back its slot.
        watcher.add_done_callback(lambda _: self.answered or task.cancel())
        try:
            stalled = None
            while not task.done():
                if stalled is not None and stalled is self._unsent:
                    task.cancel()
                stalled = self._unsent
                await asyncio.wait([task], timeout=STALL_TIMEOUT)
        finally:
            watcher.cancel()
            task.cancel()
        if task.cancelled():
            raise ClientGone
        task.result()

    async def send_json(self, data: Any, status: int = 200) -> None:
        body = orjson.dumps(data)
        self.answered = True
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._pass({"type": "http.response.body", "body": body})

    async def send_chunk(self, data: bytes, *, last: bool) -> None:
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        self.answered = last
        if data or last:
            await self._pass({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        # By this header a recorder knows that the model's name has no list price.
        headers = headers | self.reply_headers | {"x-powered-by": "gguf-engine"}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._pass({"type": "http.response.start", "status": status, "headers": encoded})

    async def _pass(self, message: Message) -> None:
        self._unsent = message
        try:
            await self._send(message)
        except OSError:
            raise ClientGone from None
        self._unsent = None

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
