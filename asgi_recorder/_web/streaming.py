"""A streamed reply that ends when its client leaves, its time is up, it is cut off, or the server is told to stop."""

import math
from collections.abc import Awaitable, Callable, Hashable
from time import monotonic

import anyio
from starlette.types import Receive, Scope, Send

from asgi_recorder._web.readers import SMALL_BYTES, Reader, Render, View
from asgi_recorder._web.replies import HEADERS
from asgi_recorder._web.shutdown import on_shutdown

_CLOSING_SECONDS = 0.5


class Writer:
    """Gathers small pieces into few sends, and cuts large ones so that the server's flow control can act."""

    def __init__(self, send: Send, reader: Reader) -> None:
        self._send = send
        self.reader = reader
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
        self.reader.release()

    async def write_record(self, before: bytes, view: View, render: Render, form: Hashable) -> bool:
        """False, with nothing written, if the record has gone."""
        if (data := await self.reader.fetch(view, render, form)) is None:
            return False
        await self.write(before)
        await self.write(data)
        return True

    async def flush(self) -> None:
        data, self._pieces, self._size = b"".join(self._pieces), [], 0
        if data:
            await self._send_body(data)

    async def close(self) -> None:
        await self._send_body(b"", more_body=False)

    async def _send_body(self, data: bytes, more_body: bool = True) -> None:
        self.reader.blocked_since = monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more_body})
        self.reader.blocked_since, self.sent_at = math.inf, anyio.current_time()


class Streamed:
    def __init__(
        self,
        reader: Reader,
        produce: Callable[[Writer], Awaitable[None]],
        content_type: str,
        headers: dict[str, str] | None = None,
        seconds: float | None = None,
    ) -> None:
        self._reader, self._produce = reader, produce
        self._headers = {**HEADERS, "content-type": content_type, **(headers or {})}
        self._endless = reader.is_stream
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        is_whole = has_left = False

        async def wait_for_disconnect() -> None:
            nonlocal has_left
            while (await receive())["type"] != "http.disconnect":
                pass
            has_left = True
            tasks.cancel_scope.cancel()

        async def wait_for_shutdown() -> None:
            with anyio.move_on_after(self._seconds):
                await shutdown.wait()
            if not self._endless:
                await anyio.sleep(_CLOSING_SECONDS)
            tasks.cancel_scope.cancel()

        async def wait_for_cut_off() -> None:
            await self._reader.cut_off.wait()
            tasks.cancel_scope.cancel()

        try:
            with on_shutdown() as shutdown:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                writer = Writer(send, self._reader)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(wait_for_shutdown)
                    tasks.start_soon(wait_for_cut_off)
                    # Servers tell of a disconnect during the last send too, which must not cancel it.
                    async with anyio.create_task_group() as listening:
                        listening.start_soon(wait_for_disconnect)
                        if scope["method"] != "HEAD":
                            await self._produce(writer)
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
        if self._endless:
            with anyio.move_on_after(_CLOSING_SECONDS):
                await send({"type": "http.response.body", "body": b""})
                return
        # ASGI has no way to drop a connection, and uvicorn would wait for ever on a client that reads nothing.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        if hasattr(transport, "abort"):
            transport.abort()  # type: ignore[union-attr]
            await anyio.sleep(0)


def streamed_json(reader: Reader, data: bytes) -> Streamed:
    """In pieces, since a server would copy all of a reply that it is given at once."""
    return Streamed(reader, lambda out: out.write(data), "application/json", {"content-length": str(len(data))})
