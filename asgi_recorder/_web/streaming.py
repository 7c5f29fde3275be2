"""A streamed reply that ends when its client leaves, its time is up, it is cut off, or the server is told to stop."""

import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

import anyio
from starlette.types import Receive, Scope, Send

from asgi_recorder._reader.answers import Answer
from asgi_recorder._web.budget import SMALL_BYTES, Slot
from asgi_recorder._web.replies import HEADERS
from asgi_recorder._web.shutdown import on_shutdown

_CLOSING_SECONDS = 0.5


class Writer:
    """Gathers small pieces into few sends, and cuts large ones so that the server's flow control can act."""

    def __init__(self, send: Send, slot: Slot) -> None:
        self._send = send
        self.slot = slot
        self._pieces: list[bytes] = []
        self._size = 0
        self.sent_at = anyio.current_time()

    async def write(self, data: bytes) -> None:
        """Large data is the record that the reader holds. Others may share it, so it is never copied whole."""
        if self._size + len(data) > SMALL_BYTES:
            await self.flush()
        if len(data) <= SMALL_BYTES:
            self._pieces.append(data)
            self._size += len(data)
            return
        for start in range(0, len(data), SMALL_BYTES):
            await self._send_body(data[start : start + SMALL_BYTES])
        self.slot.release()

    async def flush(self) -> None:
        data, self._pieces, self._size = b"".join(self._pieces), [], 0
        if data:
            await self._send_body(data)

    async def close(self) -> None:
        await self._send_body(b"", more_body=False)

    async def _send_body(self, data: bytes, more_body: bool = True) -> None:
        self.slot.blocked_since = monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more_body})
        self.slot.blocked_since, self.sent_at = math.inf, anyio.current_time()


class Reply(NamedTuple):
    produce: Callable[[Writer], Awaitable[None]]
    headers: dict[str, str]
    seconds: float | None = None
    """After which it ends."""

    @classmethod
    def of(cls, answer: Answer, headers: dict[str, str]) -> "Reply":
        return cls(lambda out: answer.write_to(out.write), headers)

    @classmethod
    def of_json(cls, data: bytes) -> "Reply":
        """In pieces, since a server would copy all of a reply that it is given at once."""
        return cls(lambda out: out.write(data), {"content-length": str(len(data))})


class Streamed:
    def __init__(self, slot: Slot, reply: Reply) -> None:
        self._slot, self._reply = slot, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fields = HEADERS | {"content-type": "application/json"} | self._reply.headers
        headers = [(name.encode(), value.encode()) for name, value in fields.items()]
        is_whole = has_left = False

        async def wait_for_disconnect() -> None:
            nonlocal has_left
            while (await receive())["type"] != "http.disconnect":
                pass
            has_left = True
            tasks.cancel_scope.cancel()

        async def wait_for_shutdown() -> None:
            with anyio.move_on_after(self._reply.seconds):
                await shutdown.wait()
            if not self._slot.is_stream:
                await anyio.sleep(_CLOSING_SECONDS)
            tasks.cancel_scope.cancel()

        async def wait_for_cut_off() -> None:
            await self._slot.cut_off.wait()
            tasks.cancel_scope.cancel()

        try:
            with on_shutdown() as shutdown:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                writer = Writer(send, self._slot)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(wait_for_shutdown)
                    tasks.start_soon(wait_for_cut_off)
                    # Servers tell of a disconnect during the last send too, which must not cancel it.
                    async with anyio.create_task_group() as listening:
                        listening.start_soon(wait_for_disconnect)
                        if scope["method"] != "HEAD":
                            await self._reply.produce(writer)
                            await writer.flush()
                        listening.cancel_scope.cancel()
                    if not has_left:
                        await writer.close()
                        is_whole = True
                    tasks.cancel_scope.cancel()
                if not (is_whole or has_left):
                    await self._hang_up(receive, send)
        except* OSError:
            pass  # the client has gone

    async def _hang_up(self, receive: Receive, send: Send) -> None:
        """A feed may end anywhere. A list that was cut short must not look whole."""
        if self._slot.is_stream:
            with anyio.move_on_after(_CLOSING_SECONDS):
                await send({"type": "http.response.body", "body": b""})
                return
        # ASGI has no way to drop a connection, and uvicorn would wait for ever on a client that reads nothing.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        if hasattr(transport, "abort"):
            transport.abort()  # type: ignore[union-attr]
            await anyio.sleep(0)
