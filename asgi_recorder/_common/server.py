"""uvicorn, as our commands run it."""

from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

GRACE_SECONDS = 5
"""How long requests under way get to finish after Ctrl-C or SIGTERM."""


class Server(uvicorn.Server):
    def __init__(self, app: Any, **options: Any) -> None:
        shared: Any = {"interface": "asgi3", "lifespan": "on", "ws": "none", "timeout_graceful_shutdown": GRACE_SECONDS}
        super().__init__(uvicorn.Config(app, http=_Protocol, **shared, **options))


class _Protocol(HttpToolsProtocol):
    """httptools, but h11 for a connection whose first request offers an upgrade, as Java's client does.

    With httptools, uvicorn loses the body of such a request. With h11 it does not, but takes twice the CPU.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._made_with = arguments, keywords
        self._is_new = True

    def data_received(self, data: bytes) -> None:
        is_first, self._is_new = self._is_new, False
        if not is_first or b"\r\nupgrade:" not in data.partition(b"\r\n\r\n")[0].lower():
            return super().data_received(data)
        other = H11Protocol(*self._made_with[0], **self._made_with[1])
        self.connections.discard(self)
        self.transport.set_protocol(other)
        other.connection_made(self.transport)
        return other.data_received(data)
