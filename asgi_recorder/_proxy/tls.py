"""One side of TLS, with no I/O.

The event loop's own TLS gives no way to read what a peer sent before it reset the connection, nor to close one half.
"""

import contextlib
import ssl


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str | None = None) -> None:
        """A client names the server's `host`."""
        self._incoming, self.output = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self._incoming, self.output, server_side=host is None, server_hostname=host)
        self.is_ready = self.has_ended = False
        self.error: ssl.SSLError | None = None

    def encrypt(self, data: bytes) -> bytes:
        """All that is now to be sent, the handshake's own messages included."""
        try:
            if data:
                self.session.write(data)  # a memory buffer takes all of it
        except ssl.SSLError as error:
            self.error = self.error or error
        return self.output.read()

    def decrypt(self, data: bytes) -> bytes:
        """Also takes the handshake a step further."""
        self._incoming.write(data)
        pieces = []
        try:
            if not self.is_ready:
                self.session.do_handshake()
                self.is_ready = True
            while self._incoming.pending and not self.has_ended:
                pieces.append(piece := self.session.read(2**14))  # the size of the largest record
                self.has_ended = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.has_ended = True
        except ssl.SSLError as error:
            self.error = error
        return b"".join(pieces)

    def end(self) -> None:
        """The next `encrypt` tells the peer that nothing more will be sent."""
        with contextlib.suppress(ssl.SSLError):
            self.session.unwrap()
