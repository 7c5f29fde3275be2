"""Carries one request to the upstream, and its reply back, each piece as soon as it has come."""

import asyncio
import contextlib
import socket

from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._common.http_client import Connection
from asgi_recorder._common.http_reply import Headers
from asgi_recorder._serving.failures import cause
from asgi_recorder._serving.upstream import Upstream
from asgi_recorder._web.replies import json_reply

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_OURS = _HOP_BY_HOP | {b"host", b"expect"}
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
_CHECK_SECONDS = 1.0

CLIENT_TRANSPORT = "asgi_recorder.client_transport"
"""The key in the scope of the server's connection to the client."""


class UpstreamFailed(Exception):
    """Raised once the reply has begun, when all that is left is to record the cause and drop the client."""


class Relay:
    def __init__(self, upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
        self._upstream, self._scope, self._receive, self._send = upstream, scope, receive, send
        self._is_chunked = any(name == b"transfer-encoding" for name, _ in scope["headers"])
        self._is_uploading = True
        self._has_left = False

    async def run(self) -> None:
        first = await self._receive()
        if first["type"] != "http.request":
            return
        self._is_uploading = bool(first.get("more_body"))
        data = self._head() + self._framed(first)
        can_repeat = self._scope["method"] in _IDEMPOTENT and not self._is_uploading

        if connection := self._upstream.reuse(can_repeat):
            if await self._carry(connection, data):
                return
            # A server may close an idle connection just as it is reused. Nothing tells that from one that read first.
            if not can_repeat or connection.received:
                return await self._refuse(connection.failure)
        try:
            connection = await self._upstream.connect()
        except OSError as error:
            return await self._refuse(cause(error))
        if not await self._carry(connection, data):
            await self._refuse(connection.failure)

    async def _carry(self, connection: Connection, data: bytes) -> bool:
        """False means that the upstream failed before its reply began."""
        connection.begin(self._scope["method"] == "HEAD")
        connection.write(data)
        listener = asyncio.create_task(self._listen(connection))
        try:
            while not connection.status and not connection.is_closed:
                await connection.wait()
            if self._has_left or not connection.status:
                return self._has_left
            # uvicorn would wait for a body of the length that these statuses may state and never have.
            dropped = _HOP_BY_HOP | {b"content-length"} if connection.status in (204, 304) else _HOP_BY_HOP
            headers = _end_to_end(connection.headers, dropped)
            await self._send({"type": "http.response.start", "status": connection.status, "headers": headers})
            while not self._has_left:
                body, is_done = connection.take(), connection.is_done
                if is_done:
                    listener.cancel()
                if body or is_done:
                    await self._send({"type": "http.response.body", "body": body, "more_body": not is_done})
                elif connection.is_closed:
                    raise UpstreamFailed(self._failure_message(connection.failure))
                if is_done:
                    break
                if not connection.has_data_or_ended:
                    await connection.wait()
            return True
        finally:
            listener.cancel()
            if self._is_uploading:
                connection.close()
            self._upstream.release(connection)

    async def _listen(self, connection: Connection) -> None:
        """Sends the rest of the request, and then passes on a hang-up, which is what stops a generation."""
        while (message := await self._receive())["type"] == "http.request":
            connection.write(self._framed(message))
            self._is_uploading = bool(message.get("more_body"))
            if self._is_uploading:
                await self._drain(connection)
        self._has_left = True
        connection.close()

    async def _drain(self, connection: Connection) -> None:
        """While an upload is held back, the server does not read from its client, and would not see it reset."""
        client: asyncio.Transport = self._scope[CLIENT_TRANSPORT]
        while not client.is_closing():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    return await connection.drain()
            if not client.is_closing() and client.get_extra_info("socket").getsockopt(
                socket.SOL_SOCKET, socket.SO_ERROR
            ):
                client.abort()
        return await asyncio.sleep(0)

    async def _refuse(self, reason: str) -> None:
        while self._is_uploading:  # so that the record has all of the request
            self._is_uploading = bool((await self._receive()).get("more_body"))
        error = {"message": self._failure_message(reason), "type": "upstream_error", "param": None, "code": 502}
        await json_reply({"error": error}, 502)(self._scope, self._receive, self._send)

    def _failure_message(self, reason: str) -> str:
        return f"The upstream {self._upstream.origin} failed: {reason}."

    def _head(self) -> bytes:
        scope = self._scope
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        target = self._upstream.target_prefix + scope["raw_path"] + query
        lines = [b"%s %s HTTP/1.1" % (scope["method"].encode(), target), b"host: " + self._upstream.authority]
        lines += self._upstream.own_headers
        lines += map(b": ".join, _end_to_end(scope["headers"], _OURS))
        if self._is_chunked:
            lines.append(b"transfer-encoding: chunked")
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _framed(self, message: Message) -> bytes:
        body: bytes = message.get("body", b"")
        if not self._is_chunked:
            return body
        return (body and b"%x\r\n%s\r\n" % (len(body), body)) + (b"" if message.get("more_body") else b"0\r\n\r\n")


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection":
            # Without its length, the body would be read as the next request.
            dropped = dropped | ({word.strip() for word in value.lower().split(b",")} - {b"content-length"})
    return [header for header in headers if header[0] not in dropped]
