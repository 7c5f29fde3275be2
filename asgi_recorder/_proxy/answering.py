"""Answers model calls from a recording, in the place of their server."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from asgi_recorder._capture.call import Answer, Head, Sinks, begin
from asgi_recorder._proxy.framing import Framing, refusal
from asgi_recorder._proxy.played_socket import PlayedSocket, ProxyPlayer
from asgi_recorder._proxy.relay import UpstreamFailed, hang_up, read_request
from asgi_recorder._proxy.replies import ReplyParser
from asgi_recorder._proxy.requests import BadRequest, Origin, Request
from asgi_recorder._proxy.reverse import is_rebound
from asgi_recorder._proxy.serving import Listener
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._runtime.log import Faults

MAX_BODY_BYTES = 256 * 2**20


async def serve_recording(player: ProxyPlayer, listening: socket.socket, faults: Faults) -> None:
    """As a server with nothing behind it, until it is cancelled."""
    origin = Origin("http", *listening.getsockname()[:2])

    async def serve(client: Stream) -> None:
        try:
            while not client.is_closed and (request := await read_request(client)):
                if is_rebound(request):
                    client.write(refusal(403, "A browser must reach this server by a local name, such as localhost."))
                    break
                if not await answer(player, (), client, request, request.describe(origin, request.target)):
                    client.write(refusal(404, "This server answers model calls from a recording, and this is none."))
                    break
        except BadRequest as error:
            client.write(refusal(400, str(error)))
        await hang_up(client)

    await (listener := Listener(serve, faults)).start(listening)
    try:
        await asyncio.Event().wait()
    finally:
        await listener.close()


async def answer(
    player: ProxyPlayer,
    sinks: Sinks,
    client: Stream,
    request: Request,
    head: Head,
    connect: Callable[[], Awaitable[Stream]] | None = None,
) -> bool:
    """False leaves the body unread, for a `Relay`. After true, the client is closed unless it may send more.

    The player must not raise. `connect` leads to the server, for the calls on a WebSocket that the player lets pass.
    """
    if request.is_websocket:
        if replies := player.replies_for(head):
            await PlayedSocket(replies, sinks, client, request, head).serve(connect)
        return replies is not None
    if not player.may_answer(head):
        return False
    if request.values(b"expect") == [b"100-continue"]:
        client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    raw, content = bytearray(), bytearray()
    body = Request(request.raw).body  # the request's own stays at the start
    while not body.is_done:
        if not await client.peek(bool):
            client.close()
            return True
        size, piece = body.feed(bytes(client.unread))
        raw += client.take(size)
        content += piece
        if len(raw) > MAX_BODY_BYTES:
            raise BadRequest(f"A request of over {MAX_BODY_BYTES} bytes cannot be played.")
    if (found := player.answer(head, bytes(content))) is None:
        client.unread[:0] = raw
        return False
    _send(client, request, found)
    _record(sinks, head, bytes(content), found)
    return True


def _record(sinks: Sinks, head: Head, body: bytes, found: Answer) -> None:
    """As if the call had been sent."""
    if call := begin(sinks, head):
        call.request_data(body, True)
        if found.status:
            call.response_start(found.status, _headers(found))
        for chunk in found.chunks:
            call.response_data(chunk)
        kind = TimeoutError if found.failure == "timeout" else UpstreamFailed
        call.end(kind("The recorded reply broke off here.") if found.failure else None, not found.failure)


def _send(client: Stream, request: Request, found: Answer) -> None:
    framing, reply = Framing(request), ReplyParser(is_head=False)
    reply.status, reply.headers = found.status, _headers(found)
    if len(found.chunks) <= 1 and not found.failure:
        reply.headers.append((b"content-length", b"%d" % sum(map(len, found.chunks))))
    if found.status:
        client.write(framing.head(reply))
        for chunk in found.chunks:
            client.write(framing.body(chunk, is_last=False))
    if found.failure:
        # A reset could cost the client the events before it. It is needed only where a close would look like the end.
        client.close() if framing.has_own_end else client.reset()
        return
    client.write(framing.body(b"", is_last=True))
    if not framing.keeps_alive:
        client.close()


def _headers(found: Answer) -> list[tuple[bytes, bytes]]:
    """A file may have been edited, so a line break cannot be ruled out."""
    pairs = [(name.encode("latin-1", "replace"), value.encode("latin-1", "replace")) for name, value in found.headers]
    return [(b"".join(name.split()), b" ".join(value.splitlines())) for name, value in pairs]
