"""The hook for aiohttp.

A session asks its connector for a connection once for each try, below redirects, retries and client middlewares.
`connect` is the only method that is patched in a class. The later steps are wrapped on the objects of a selected
request, so other requests pay nothing for them. OpenTelemetry and vcrpy patch the session, above all this.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ..call import Call, Head
from . import aiohttp_answer
from .aiohttp_socket import ClientSockets
from .hook import Hook, Library
from .once import wrap_once


class _Try:
    """It holds neither the request nor the response, which are freed as soon as they would be without it."""

    def __init__(self, call: Call, library: Any, connector: Any) -> None:
        self.call, self._library, self._connector = call, library, connector
        self._timer: Any = None
        self._writer: Any = None
        self._content: Any = None
        self._unwrap: Callable[[], None] | None = None
        self._decompresses = False
        self._unsent: float = math.inf

    def take_request(self, request: Any) -> None:
        self._timer, body = request._timer, request.body
        if isinstance(body, self._library.BytesPayload):
            body = body._value
        if isinstance(body, bytes | bytearray | memoryview):
            self.call.request_data(body, True)
        elif (length := request.headers.get("Content-Length", "")).isdecimal():
            self._unsent = int(length)  # a reply may come before the writer has found the end of its file

    def take_connection(self, request: Any, connection: Any) -> None:
        wrap_once(connection.protocol, "set_response_params", self._set_response_params)
        wrap_once(request, "send", self._send)
        if not self.call.is_sent:
            wrap_once(request, "write_bytes", self._write_bytes)

    def end(self, error: BaseException | None = None, complete: bool = False) -> None:
        if not (self._writer and self._writer._eof):
            self.call.request_cut()
        if not (complete or isinstance(error, Exception)) and getattr(self._timer, "_cancelled", False):
            error = TimeoutError()  # the total timeout works by cancelling the task
        if self._unwrap:
            self._unwrap()
        self._writer = self._content = self._unwrap = None
        self.call.end(error, complete)

    def _set_response_params(self, original: Any, *args: Any, **options: Any) -> Any:
        self._decompresses = options.get("auto_decompress", True)
        return original(*args, **options)

    def _write_bytes(self, original: Any, writer: Any, *args: Any, **options: Any) -> Any:
        self.call.guard(self._tee_upload, writer)
        return original(writer, *args, **options)

    def _tee_upload(self, writer: Any) -> None:
        trace = writer._on_chunk_sent

        async def on_chunk_sent(chunk: Any) -> None:
            if isinstance(chunk, bytes | bytearray | memoryview) and not self.call.is_sent:
                self.call.guard(self._take_upload, bytes(chunk))
            if trace:
                await trace(chunk)

        self._writer, writer._on_chunk_sent = writer, on_chunk_sent

    def _take_upload(self, chunk: bytes) -> None:
        self._unsent -= len(chunk)
        self.call.request_data(chunk, self._unsent <= 0)

    async def _send(self, original: Any, *args: Any, **options: Any) -> Any:
        response = await self.step(original(*args, **options))
        self.call.guard(wrap_once, response, "start", partial(self._start, response))
        return response

    async def _start(self, response: Any, original: Any, *args: Any, **options: Any) -> Any:
        result = await self.step(original(*args, **options))
        self.call.guard(self._tee_response, response)
        return result

    async def step(self, awaitable: Any) -> Any:
        try:
            return await awaitable
        except GeneratorExit:
            raise  # from the garbage collector, where only the `Call` itself can end the record safely
        except BaseException as error:
            self.call.guard(self.end, error)
            raise

    def _tee_response(self, response: Any) -> None:
        """The body is copied as it arrives, so no way to read it matters, nor how late the caller does so."""
        self._content = content = response.content
        if hasattr(content, "total_compressed_bytes"):
            is_decoded = content.total_compressed_bytes is not None
        else:
            encoding = response.headers.get("Content-Encoding", "").lower()
            is_decoded = self._decompresses and encoding in ("gzip", "deflate", "br")
        self.call.response_start(response.status, response.raw_headers, is_decoded)
        for chunk in getattr(content, "_buffer", ()):
            self.call.response_data(chunk)
        if content.is_eof() or content.exception():
            return self._finish()
        if (type(content._buffer), type(content._eof_callbacks)) != (deque, list):
            raise TypeError("This version of aiohttp holds a reply in a way that is not known.")
        buffer, callbacks = _Buffer(content._buffer), _EofCallbacks(content._eof_callbacks)
        buffer.on_append = partial(self.call.guard, self.call.response_data)
        callbacks.on_clear = partial(self.call.guard, self._finish)
        content._buffer, content._eof_callbacks = buffer, callbacks
        self._unwrap = wrap_once(response.connection.protocol, "connection_lost", self._connection_lost)
        return None

    def _connection_lost(self, original: Any, error: Exception | None) -> None:
        """A session that is closed does not tell the readers of its unfinished responses."""
        self._unwrap = None
        original(error)
        if self._content is not None:
            self.call.guard(self.end)

    def _finish(self) -> None:
        if self._content is None:
            return
        error = self._content.exception()
        # A response that is released or closed gives its reader an error of this very class.
        if error and (type(error) is self._library.ClientConnectionError or self._connector.closed):
            self.end()
        else:
            self.end(error, complete=not error)


class _Buffer(deque[bytes]):
    """A `StreamReader` has slots, so its methods cannot be wrapped. It appends each chunk here."""

    on_append: Callable[[bytes], None]

    def append(self, chunk: bytes) -> None:
        super().append(chunk)
        self.on_append(chunk)


class _EofCallbacks(list[Any]):
    """A `StreamReader` clears these when its body ends in any way. It calls them only if the body is whole."""

    on_clear: Callable[[], None]

    def clear(self) -> None:
        self.on_clear()
        super().clear()


def _head(request: Any) -> Head:
    url = request.url
    headers = [(name.lower().encode(), value.encode(errors="replace")) for name, value in request.headers.items()]
    if request.compress:  # the body is copied before that
        headers = [header for header in headers if header[0] != b"content-encoding"]
    query, proxy = url.raw_query_string.encode(), request.proxy and (request.proxy.raw_host, request.proxy.port)
    return Head(request.method, url.scheme, url.raw_host, url.port, url.path, query, headers, proxy)


def _install(library: Any, hook: Hook) -> None:
    sockets = ClientSockets(library, hook)

    def wrap(original: Any) -> Any:
        async def connect(self: Any, req: Any, *args: Any, **options: Any) -> Any:
            if hook.player is not None and (played := await sockets.connect_to_player(self, req, _head(req))):
                return played
            send = original
            if hook.player is not None and (player := hook.player_for(head := _head(req))) is not None:
                answer = player.answer(head, await aiohttp_answer.read_body(library, req))
                send = original if answer is None else partial(aiohttp_answer.connect, library, answer)
            try:
                is_wanted = hook.wants(req.method, req.url.path, req.url.raw_host, req.headers.items())
                call = hook.begin(_head(req)) if is_wanted else None
                if "Sec-WebSocket-Key" in req.headers:
                    sockets.watch_handshake(req, _head(req))
            except Exception as error:
                call = None
                hook.report(error)
            if call is None:
                return await send(self, req, *args, **options)
            attempt = _Try(call, library, self)
            call.guard(attempt.take_request, req)
            connection = await attempt.step(send(self, req, *args, **options))
            call.guard(attempt.take_connection, req, connection)
            return connection

        return connect

    hook.patch(library.BaseConnector, "connect", wrap)


AIOHTTP = Library("aiohttp", (3, 9), (4, 0), _install)
