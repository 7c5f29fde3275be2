"""A client's side of TLS, with no I/O.

The event loop's own TLS gives no way to read what a peer sent before it reset the connection.
"""

import contextlib
import ssl


class Tls:
    """Its methods raise `ssl.SSLError`."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.is_ready = self.has_ended = False

    def encrypt(self, data: bytes) -> bytes:
        """All that is now to be sent, the handshake's own messages included."""
        rest = memoryview(data)
        while rest:
            rest = rest[self._session.write(rest) :]
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """Also takes the handshake a step further."""
        self._incoming.write(data)
        pieces = []
        with contextlib.suppress(ssl.SSLWantReadError):
            if not self.is_ready:
                self._session.do_handshake()
                self.is_ready = True
            while piece := self._session.read(2**16):
                pieces.append(piece)
            self.has_ended = True
        return b"".join(pieces)
