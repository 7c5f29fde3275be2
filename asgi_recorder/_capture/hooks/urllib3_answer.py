"""Gives a recorded reply to a pool of urllib3. The connection that the pool has taken goes back to it unused."""

import io
from collections import deque
from typing import Any

from ..call import Answer
from .answers import BROKEN, TIMED_OUT, on_the_wire


def make_request(library: Any, answer: Answer, pool: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
    """Takes and gives what `_make_request` does."""
    if not answer.status:
        conn._has_connected_to_proxy = True  # or else the pool would blame its proxy
        if answer.failure == "timeout":
            raise library.exceptions.ReadTimeoutError(pool, url, TIMED_OUT)
        raise library.exceptions.NewConnectionError(conn, BROKEN)
    reply = _future_reply(library, answer, method) if hasattr(library, "backend") else _reply(answer, method)
    if library.__version__.startswith("1."):
        return reply
    return library.HTTPResponse(
        body=reply,
        headers=library.HTTPHeaderDict(reply.msg.items()),
        status=reply.status,
        version=reply.version,
        reason=reply.reason,
        original_response=reply,
        request_method=method,
        request_url=url,
        pool=pool,
        connection=options["response_conn"],
        retries=options["retries"],
        preload_content=options["preload_content"],
        decode_content=options["decode_content"],
    )


def _reply(answer: Answer, method: str) -> Any:
    import http.client  # slow to import, and Pythons under `run` load this module

    socket: Any = _Socket(answer)
    reply = http.client.HTTPResponse(socket, method=method)
    reply.begin()
    return reply


def _future_reply(library: Any, answer: Answer, method: str) -> Any:
    """urllib3.future cannot read a response of `http.client`."""

    def read(size: object, stream_id: object) -> tuple[list[bytes], bool, None]:
        """With no size, it reads to the end."""
        if size is not None and chunks:
            return [chunks.popleft()], not (chunks or answer.failure), None
        if not answer.failure:
            return list(chunks), True, None
        raise TimeoutError(TIMED_OUT) if answer.failure == "timeout" else library.exceptions.ProtocolError(BROKEN)

    chunks, head = deque(filter(None, answer.chunks)), _reply(answer, method)
    head.close()
    headers = library.HTTPHeaderDict(head.getheaders())
    return library.backend.LowLevelResponse(method, head.status, head.version, head.reason, headers, read)


class _Socket(io.RawIOBase):
    """A read never gives more than one piece of the reply."""

    def __init__(self, answer: Answer) -> None:
        self._pieces = deque(memoryview(piece) for piece in on_the_wire(answer))
        self._times_out = answer.failure == "timeout"

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pieces:
            if self._times_out:
                raise TimeoutError(TIMED_OUT)
            return 0
        piece = self._pieces.popleft()
        size = min(len(piece), len(buffer))
        buffer[:size] = piece[:size]
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        return size
