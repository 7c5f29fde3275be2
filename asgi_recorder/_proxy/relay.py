"""Carries requests to a server and its replies back, each piece as soon as it has come, and records on the side.

Bytes are written on before they are parsed or recorded, and nothing is queued: while one side cannot take more, the
other is not read. Which server a request goes to, and what becomes of the two connections afterwards, is for the
caller to decide.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from asgi_recorder._capture.call import Head, Sinks, begin
from asgi_recorder._capture.socket_tap import open_tap
from asgi_recorder._proxy.framing import JSON, Framing
from asgi_recorder._proxy.replies import BadReply, ReplyParser
from asgi_recorder._proxy.requests import BadRequest, Request, next_request
from asgi_recorder._proxy.stream import Stream, wait_for
from asgi_recorder._proxy.websocket import WebSocketTap

_LINGER_SECONDS = 5.0


class UpstreamFailed(Exception):
    """For the record of an exchange whose reply did not come whole."""


async def read_request(client: Stream, server: Stream | None = None) -> Request | None:
    """`None` if the client ends first, or the server speaks or ends. A `BadRequest` leaves its bytes unread."""
    while (request := next_request(client.unread)) is None:
        if client.has_ended or (server and (server.unread or server.has_ended)):
            return None
        await wait_for(client, *filter(None, [server]))
    client.take(len(request.raw))
    return request


class Relay:
    """One request and its reply."""

    def __init__(self, client: Stream, request: Request, head: Head, sinks: Sinks, framing: Framing | None = None):
        """`head` is the request as it is to be recorded. Without `framing`, the reply passes byte for byte."""
        self.reply = ReplyParser(request.method == "HEAD")
        self.failure = ""
        """Why the server's reply is not whole."""
        self._client, self._request, self._head, self._sinks, self._framing = client, request, head, sinks, framing
        self._call = None if request.is_websocket else begin(sinks, head)
        self._server: Stream | None = None
        self._has_begun = False
        self._uploaded = b""
        """Of a request that may be tried again."""
        if self._call and request.body.is_done:
            self._call.request_data(b"", True)

    async def carry(self, server: Stream, head: bytes) -> None:
        """Sends `head` and the body. Returns when the exchange is over, or either side cannot go on with it.

        After a 101, that is when the connection ends. With `framing`, if the server fails before its reply has begun,
        the record stays open: for another try, or `refuse`, or `end`.
        """
        client, body = self._client, self._request.body
        self._server, self.reply, self.failure = server, ReplyParser(self._request.method == "HEAD"), ""
        try:
            self._upload(client.take(), head + self._uploaded)
            if not body.is_done:
                client.deliver_to(self._upload, server)
            server.deliver_to(self._download, client)
            while not (self._is_over() or server.has_ended or client.is_closed):
                if client.has_ended:
                    self.end()
                    if self._framing or self.reply.is_done:  # a hang-up is what stops a generation
                        break
                    server.write_eof()
                await wait_for(client, server)
            if server.has_ended and not (self.reply.is_done or self.failure):
                self._end_with_connection(server)
        finally:
            client.deliver_to(None)
            server.deliver_to(None)
            if self._has_begun or client.has_ended or not self._framing:
                self.end()
        if self.reply.status == 101:
            await self._switch_protocols(server)

    async def refuse(self, status: int, body: bytes) -> None:
        """Records an answer of our own. The rest of the request is read first, so that the record has all of it."""
        await self.skip_upload()
        if self._call:
            self._call.response_start(status, [JSON])
            self._call.response_data(body)
            self._call.end(complete=True)

    async def fail(self, reason: str) -> None:
        """Records that the server could not be reached."""
        self.failure = "" if self._client.has_ended else reason
        if self._call and self._request.header(b"expect") == b"":
            await self.skip_upload()
        self.end()

    async def skip_upload(self) -> None:
        self._server = None
        while not self._request.body.is_done and await self._client.peek(bool):
            self._upload(self._client.take())

    def end(self) -> None:
        """Ends the record, if it is still open: as failed where there is a `failure`, or else as left by the client."""
        if self._call:
            if not self._request.body.is_done:
                self._call.request_cut()
            message = f"The upstream {self._head.scheme}://{self._head.address} failed: {self.failure}."
            self._call.end(UpstreamFailed(message) if self.failure else None, self.reply.is_done)
            self._call = None

    async def _switch_protocols(self, server: Stream) -> None:
        if self._framing:
            self._client.write(self.reply.after_upgrade)
        tap = WebSocketTap.open(self._sinks, self._head, self.reply.headers) if self._request.is_websocket else None
        if tap is None:
            return await pipe(self._client, server)
        tap.from_server(self.reply.after_upgrade)
        try:
            return await pipe(self._client, server, tap.from_client, tap.from_server)
        finally:
            tap.close(has_server_left=server.ended_at < self._client.ended_at)

    def _is_over(self) -> bool:
        if self._framing:
            return self.reply.is_done or bool(self.failure)
        # A server that answers early may still read on. What cannot be parsed passes until the server closes.
        return self.reply.is_done and (self._request.body.is_done or self.reply.status == 101)

    def _upload(self, data: bytes, head: bytes = b"") -> None:
        body, size, content = self._request.body, 0, b""
        try:
            if data and not body.is_done:
                size, content = body.feed(data)
        except BadRequest:
            self._client.reset()
            return
        if self._server:
            self._server.write(head + data[:size])
        if self._request.is_repeatable:
            self._uploaded += data[:size]
        if body.is_done:
            self._client.unread += data[size:]
            self._client.deliver_to(None)
            self._client.wake()
        if self._call and size:
            self._call.request_data(content, body.is_done)

    def _download(self, data: bytes) -> None:
        reply, framing = self.reply, self._framing
        if not framing:
            self._client.write(data)
        if self.failure or (reply.is_done and not framing):
            return
        try:
            reply.feed(data)
        except BadReply as error:
            self.failure = "" if reply.is_done else str(error)
            self._client.wake()
        if reply.status:
            self._pass_on(reply.take())

    def _pass_on(self, content: bytes) -> None:
        reply, is_first, self._has_begun = self.reply, not self._has_begun, True
        if self._framing:
            head = self._framing.head(reply) if is_first else b""
            self._client.write(head + self._framing.body(content, reply.is_done))
        if is_first and self._request.is_websocket and reply.status >= 400:
            tap = open_tap(self._head, lambda: self._sinks)
            self._call = tap.begin_refused(reply.status) if tap else None
        if call := self._call:
            if is_first:
                call.response_start(reply.status, reply.headers)
            call.response_data(content)
        if reply.is_done:
            self.end()
            self._client.wake()

    def _end_with_connection(self, server: Stream) -> None:
        if not server.was_reset:
            self.reply.feed_end()
        if self.reply.is_done:
            self._pass_on(b"")
        else:
            when = "before its reply ended" if self.reply.status else "without a reply"
            self.failure = f"it closed the connection {when}"


async def pipe(
    client: Stream,
    server: Stream,
    on_upload: Callable[[bytes], None] | None = None,
    on_download: Callable[[bytes], None] | None = None,
) -> None:
    """Passes all bytes both ways, and each side's end as it came, until both have ended."""
    sides = (client, server, on_upload), (server, client, on_download)
    for source, sink, observer in sides:
        source.deliver_to(partial(_copy, sink, observer) if observer else sink.write, sink)
    while not (client.is_closed or server.is_closed or (client.has_ended and server.has_ended)):
        for source, sink, _ in sides:
            if source.has_ended:
                sink.write_eof()
        await wait_for(client, server)
    for source, sink, _ in sides:
        sink.reset() if source.was_reset else sink.close()


async def hang_up(client: Stream) -> None:
    """Closes once the client has. A close with its bytes unread would be a reset, which can cost it our reply."""
    client.write_eof()
    client.deliver_to(lambda data: None)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.peek(bool), _LINGER_SECONDS)  # nothing stays unread, so until its end
    client.close()


def _copy(sink: Stream, observer: Callable[[bytes], None], data: bytes) -> None:
    sink.write(data)
    observer(data)
