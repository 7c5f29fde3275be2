"""Copies the body of a response of urllib3.future, which niquests installs under the name `urllib3`.

It does not use `http.client`. Every way to read a response ends in one of two functions that the response holds.
"""

import weakref
from functools import partial
from typing import Any

from ..call import Call

_READERS = ("_LowLevelResponse__internal_read_st", "_stream_refill")


def tee_response(call: Call, response: Any) -> bool:
    """Call it before any of the body is read. False means that the response is another library's."""
    if _READERS[0] not in getattr(response, "__dict__", ()):
        return False
    headers = [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in response.msg.items()]
    call.response_start(response.status, headers)
    if response.closed:
        call.end(complete=True)
        return True
    for name in _READERS:
        if reader := getattr(response, name, None):
            setattr(response, name, partial(_read, call, reader))
    response.close = partial(_close, call, weakref.ref(response))
    return True


def _read(call: Call, reader: Any, *arguments: Any) -> Any:
    try:
        result = reader(*arguments)
    except BaseException as error:
        call.end(error)
        raise
    try:
        chunks, is_last, *_ = result
        call.response_data(b"".join(chunks) if isinstance(chunks, list) else chunks)
        if is_last:
            call.end(complete=True)
    except Exception as error:
        call.abandon(error)
    return result


def _close(call: Call, reference: "weakref.ref[Any]") -> None:
    call.end()
    if (response := reference()) is not None:
        type(response).close(response)
