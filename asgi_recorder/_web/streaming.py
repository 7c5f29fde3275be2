"""A streamed reply that ends when its client leaves, its time is up, or the server is told to stop."""

from collections.abc import Awaitable, Callable

import anyio
from starlette.types import Receive, Scope, Send

from asgi_recorder._web.replies import HEADERS
from asgi_recorder._web.shutdown import on_shutdown

_BUFFER_BYTES = 64 * 1024
_CLOSING_SECONDS = 0.5


class Writer:
    """Gathers small pieces into few sends, and cuts large ones so that the server's flow control can act."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._pieces: list[bytes] = []
        self._size = 0
        self.sent_at = anyio.current_time()

    async def write(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._size >= _BUFFER_BYTES:
            await self.flush()

    async def flush(self) -> None:
        data, self._pieces, self._size = b"".join(self._pieces), [], 0
        for start in range(0, len(data), 2 * _BUFFER_BYTES):
            piece = data[start : start + 2 * _BUFFER_BYTES]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            self.sent_at = anyio.current_time()


class Streamed:
    def __init__(
        self,
        produce: Callable[[Writer], Awaitable[None]],
        content_type: str,
        headers: dict[str, str] | None = None,
        endless: bool = False,
        seconds: float | None = None,
    ) -> None:
        self._produce = produce
        self._headers = {**HEADERS, "content-type": content_type, **(headers or {})}
        self._endless = endless
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        is_whole, has_left = scope["method"] == "HEAD", False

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

        try:
            with on_shutdown() as shutdown:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(wait_for_disconnect)
                    tasks.start_soon(wait_for_shutdown)
                    if not is_whole:
                        writer = Writer(send)
                        await self._produce(writer)
                        await writer.flush()
                        is_whole = True
                    tasks.cancel_scope.cancel()
                if is_whole:
                    await send({"type": "http.response.body", "body": b""})
                elif not has_left:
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
