"""uvicorn's fast protocol, but its slow one for the clients that need it.

With httptools, uvicorn loses the body of a request that offers an upgrade, as Java's client does with every plain
request. With h11 it does not, but it then takes twice the CPU.
"""

from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Protocol(HttpToolsProtocol):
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
