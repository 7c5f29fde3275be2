"""Copies the body of an `http.client` response as it comes from the socket.

Every way to read a response ends in that one `readinto`. Higher up, a read that waits for many chunks would hide when
each of them came.
"""

import io
import sys
import weakref
from typing import Any

from ..call import Call

_MAX_LINE_BYTES = 65536


class IncompleteRead(Exception):
    pass


class InvalidChunkLength(Exception):
    pass


def tee_response(call: Call, response: Any, owner: object = None) -> bool:
    """Call it before any of the body is read. False means that the response does not come from a socket.

    `owner` is an object that closes the response when it is collected.
    """
    reader = getattr(response, "fp", None)
    if not isinstance(reader, io.BufferedReader) or not hasattr(reader.raw, "__dict__"):
        return False
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in response.getheaders()]
    call.response_start(response.status, headers)
    if response.length == 0:
        call.end(complete=True)
    else:
        _Tee(call, response, owner)
    return True


class _Tee:
    def __init__(self, call: Call, response: Any, owner: object) -> None:
        self._call: Call | None = call
        self._body = _Body(response.chunked, response.length)
        # A `Call` that is dropped ends itself, in a way that is safe inside the garbage collector.
        self._owner = None if owner is None else weakref.ref(owner, lambda _: setattr(self, "_call", None))
        self._raw = raw = response.fp.raw
        self._readinto, self._close = raw.readinto, raw.close
        try:
            raw.readinto = lambda buffer: None  # "nothing yet", so that `peek` gives only what came with the head
            start = response.fp.peek()
        finally:
            raw.readinto, raw.close = self.readinto, self.close
        if start:
            self._take(start)

    def readinto(self, buffer: Any) -> int | None:
        try:
            size: int | None = self._readinto(buffer)
        except BaseException as error:
            self._end(error)
            raise
        if size is not None and len(buffer):
            self._take(buffer[:size])
        return size

    def close(self) -> None:
        self._end()
        self._close()

    def _take(self, data: Any) -> None:
        """No data means that the server has closed the connection."""
        if (call := self._call) is None:
            return
        try:
            if data:
                call.response_data(self._body.read(bytes(data)))
            elif not self._body.ends_with_connection:
                raise IncompleteRead("The connection closed before the end of the reply.")
            if self._body.is_whole or not data:
                self._end(complete=True)
        except (IncompleteRead, InvalidChunkLength) as error:
            self._end(error)
        except Exception as error:
            call.abandon(error)
            self._end()

    def _end(self, error: BaseException | None = None, complete: bool = False) -> None:
        call, self._call, self._owner = self._call, None, None
        vars(self._raw).pop("readinto", None)
        vars(self._raw).pop("close", None)
        if call:
            call.end(error, complete)


class _Body:
    """Removes the framing. `http.client` can do so only for a file that it reads itself."""

    def __init__(self, is_chunked: bool, length: int | None) -> None:
        self._is_chunked = is_chunked
        self.ends_with_connection = not is_chunked and length is None
        self._left = 0 if is_chunked else length or sys.maxsize
        """Of the body, or of its current chunk."""
        self._line = b""
        self.is_whole = False

    def read(self, data: bytes) -> bytes:
        source, pieces, self._line = io.BytesIO(self._line + data), [], b""
        while not self.is_whole and (piece := source.read(self._left) or source.readline()):
            if self._left:
                pieces.append(piece)
                self._left -= len(piece)
                self.is_whole = not (self._left or self._is_chunked)
            elif len(piece) > _MAX_LINE_BYTES:
                raise InvalidChunkLength("The line before a chunk of the reply is too long.")
            elif not piece.endswith(b"\n"):
                self._line = piece
            elif piece.strip():  # an empty line follows each chunk
                self._left = _chunk_size(piece)
                self.is_whole = not self._left
        return b"".join(pieces)


def _chunk_size(line: bytes) -> int:
    try:
        if 0 <= (size := int(line.partition(b";")[0], 16)) <= sys.maxsize:
            return size
    except ValueError:
        pass
    raise InvalidChunkLength("A chunk of the reply has no valid length.")
