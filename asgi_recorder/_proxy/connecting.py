"""Opens connections to servers."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import aiohappyeyeballs

from asgi_recorder._common.addresses import TCP_KEEPALIVE
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.stream import Stream, wait_for
from asgi_recorder._proxy.tls import Tls

T = TypeVar("T")

_NEXT_ADDRESS_SECONDS = 0.25
_HALF_CLOSED_SECONDS = 1.0
_LOOKUPS = ThreadPoolExecutor(64, "asgi-recorder-lookup")
"""uvloop makes two at a time, so two names that get no answer would hold up every other."""


async def connect(origin: Origin, tls: ssl.SSLContext | None = None) -> Stream:
    """Raises `OSError`. Like most clients, it tries the next address while one hangs, and knows `*.localhost`."""
    loop = asyncio.get_running_loop()
    name = b"localhost" if origin.host.endswith(".localhost") else origin.host.encode()
    addresses = await loop.run_in_executor(_LOOKUPS, socket.getaddrinfo, name, origin.port, 0, socket.SOCK_STREAM)
    connected = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    with contextlib.suppress(OSError):  # it may have been reset already
        for option in TCP_KEEPALIVE:
            connected.setsockopt(*option)
    _, server = await loop.create_connection(Stream, sock=connected)
    if tls:
        await server.start_tls(Tls(tls, origin.host))
    return server


async def while_waiting(client: Stream, opening: Awaitable[T]) -> T:
    """Gives up, with `ConnectionAbortedError`, when the client does. So its time limit is the only one."""
    task = asyncio.ensure_future(opening)
    task.add_done_callback(lambda _: client.wake())
    try:
        while not (task.done() or client.is_closed):
            if client.has_ended:  # it may have closed only its own half, and still be waiting
                await asyncio.wait([task], timeout=_HALF_CLOSED_SECONDS)
                break
            await wait_for(client)
        if not task.done():
            raise ConnectionAbortedError("the client did not wait")
        return task.result()
    finally:
        task.cancel()
