"""Lets the client read a feed of this process, with no socket. Unlike `ASGITransport`, it streams replies."""

from collections.abc import Iterator
from concurrent.futures import Future

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.from_thread import BlockingPortal
from starlette.types import ASGIApp, Message


class InProcessTransport(httpx2.BaseTransport):
    """For requests with no body. The app runs on the portal's event loop."""

    def __init__(self, app: ASGIApp, portal: BlockingPortal) -> None:
        self._app, self._portal = app, portal

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        sending, receiving = anyio.create_memory_object_stream[Message](1)
        body = _Body(self._portal, receiving, self._portal.start_task_soon(self._call, request, sending))
        start = body.next_message()
        return httpx2.Response(start["status"], headers=start["headers"], stream=body)

    async def _call(self, request: httpx2.Request, sending: ObjectSendStream[Message]) -> None:
        async def receive() -> Message:
            await anyio.sleep_forever()
            raise AssertionError

        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        async with sending:
            await self._app(scope, receive, sending.send)


class _Body(httpx2.SyncByteStream):
    def __init__(self, portal: BlockingPortal, messages: ObjectReceiveStream[Message], call: Future[None]) -> None:
        self._portal, self._messages, self._call = portal, messages, call

    def __iter__(self) -> Iterator[bytes]:
        has_more = True
        while has_more:
            message = self.next_message()
            has_more = message.get("more_body", False)
            yield message.get("body", b"")

    def next_message(self) -> Message:
        try:
            return self._portal.call(self._messages.receive)
        except anyio.EndOfStream:
            self.close()
            raise self._call.exception() or httpx2.ReadError("the reply was cut short") from None

    def close(self) -> None:
        self._portal.call(self._messages.aclose)
