"""A WebSocket that ends here, and whose calls are answered from a recording.

The server is called only once a message has to be sent to it. Its messages then pass to the client as they come. What
is recorded is the client's side, so a call looks the same whoever has answered it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Protocol
from urllib.parse import quote

from websockets.frames import CloseCode
from websockets.protocol import Side, State
from websockets.utils import accept_key

from asgi_recorder._apis.session import SocketReplies
from asgi_recorder._capture.call import Answer, Head, Player, Sinks
from asgi_recorder._proxy.connecting import while_waiting
from asgi_recorder._proxy.framing import websocket_accepted
from asgi_recorder._proxy.relay import hang_up
from asgi_recorder._proxy.replies import BadReply, ReplyParser
from asgi_recorder._proxy.requests import Request
from asgi_recorder._proxy.stream import Stream, wait_for
from asgi_recorder._proxy.user_proxies import LOGIN
from asgi_recorder._proxy.websocket import Messages, WebSocketTap

_NOT_FOR_SERVER = (LOGIN, b"proxy-connection", b"sec-websocket-extensions")


class ProxyPlayer(Player, Protocol):
    def replies_for(self, handshake: Head) -> SocketReplies | None:
        """`None` for a WebSocket that is to pass."""


class PlayedSocket:
    def __init__(self, replies: SocketReplies, sinks: Sinks, client: Stream, request: Request, head: Head) -> None:
        self._replies, self._tap = replies, WebSocketTap.open(sinks, head, [])
        self._client, self._request, self._head = client, request, head
        self._asked: list[bytes] = []
        self._near, self._far = Messages(Side.SERVER, self._asked.append), Messages(Side.CLIENT, self._tell)
        self._server: Stream | None = None
        self._is_broken = False

    async def serve(self, connect: Callable[[], Awaitable[Stream]] | None) -> None:
        client = self._client
        key = accept_key(self._request.header(b"sec-websocket-key").decode("latin-1"))
        client.write(websocket_accepted(key, self._request.header(b"sec-websocket-protocol")))
        try:
            self._play(self._replies.greeting())
            while not self._is_broken and self._near.protocol.state is State.OPEN:
                if self._asked:
                    await self._take(self._asked.pop(0), connect)
                elif data := client.take():
                    if self._tap:
                        self._tap.from_client(data)
                    self._near.feed(data)
                    self._flush()
                elif client.has_ended:
                    break
                elif self._server and (self._server.has_ended or self._far.protocol.state is not State.OPEN):
                    self._is_broken = True
                else:
                    await self._wait()
        finally:
            if self._tap:
                self._tap.close(has_server_left=self._is_broken)
            if self._server:
                if self._far.protocol.state is State.OPEN:
                    self._far.protocol.send_close(CloseCode.NORMAL_CLOSURE)
                    self._flush()
                self._server.close()
        await hang_up(client)

    async def _wait(self) -> None:
        deadline = self._replies.deadline
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()):
                await wait_for(self._client, *filter(None, [self._server]))
        except TimeoutError:
            self._play(self._replies.give_up())

    def _play(self, messages: list[bytes]) -> None:
        self._tell(*messages)
        self._is_broken = self._replies.is_over
        if (reason := self._replies.close_reason) and self._near.protocol.state is State.OPEN:
            self._near.protocol.send_close(CloseCode.POLICY_VIOLATION, reason)
            self._flush()

    async def _take(self, message: bytes, connect: Callable[[], Awaitable[Stream]] | None) -> None:
        if (found := self._replies.answer(message)) is not None:
            return self._play(found)
        try:
            if not self._server and connect and (refusal := await while_waiting(self._client, self._call(connect))):
                return self._tell(*self._replies.messages(message, Answer(refusal.status, [], refusal.chunks)))
        except (OSError, BadReply):
            pass
        self._is_broken = not self._server or self._far.protocol.state is not State.OPEN
        if not self._is_broken:
            self._far.protocol.send_text(self._replies.for_server(message))
            self._flush()

    async def _call(self, connect: Callable[[], Awaitable[Stream]]) -> ReplyParser | None:
        """Repeats the client's handshake with the server. Returns a reply that refuses it."""
        server, reply, query = await connect(), ReplyParser(is_head=False), self._head.query
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(server.abort)
            target = quote(self._head.path).encode() + (query and b"?" + query)
            server.write(self._request.edited(target, dict.fromkeys(_NOT_FOR_SERVER, b"")))
            while not reply.is_done and await server.peek(bool):
                reply.feed(server.take())
            if reply.status != 101:
                return reply if reply.status >= 400 else None
            on_failure.pop_all()
        self._server = server
        server.unread[:0] = reply.after_upgrade
        server.deliver_to(self._download, self._client)
        return None

    def _download(self, data: bytes) -> None:
        if not self._far.feed(data):
            self._client.wake()
        self._flush()

    def _tell(self, *messages: bytes) -> None:
        for message in messages if self._near.protocol.state is State.OPEN else ():
            self._near.protocol.send_text(message)
        self._flush()

    def _flush(self) -> None:
        for data in self._near.protocol.data_to_send():
            self._client.write(data)
            if self._tap and data:
                self._tap.from_server(data)
        for data in self._far.protocol.data_to_send():
            if self._server:
                self._server.write(data)
