"""Opens the TLS between a client and a server, where that changes nothing for either."""

import asyncio
import contextlib
import re
import ssl
from collections import Counter
from typing import Any
from weakref import WeakSet

from asgi_recorder._common.failures import cause
from asgi_recorder._proxy.client_hello import ClientHello
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._proxy.tls import Tls
from asgi_recorder._proxy.trust import Trust

_HANDSHAKE, _CERTIFICATE_REQUEST = 22, 13
_HOST = re.compile(r"[\w:-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_PIN_CHECK_SECONDS = 1.0
_REFUSED = "a client refused the certificate of `run`, which failed that one connection"


def host_in(hello: ClientHello, origin: Origin) -> str:
    """The name that the client will look for in a certificate. Empty if none can have it."""
    host = hello.server_name or origin.host
    return host if _HOST.fullmatch(host) else ""


class Interceptor:
    def __init__(self, trust: Trust, unread: dict[Origin, str]) -> None:
        """`unread` gets the reason for each host that it leaves alone."""
        self._trust, self._unread = trust, unread
        self._given_up: set[Origin] = set()
        self._doubts = Counter[tuple[Origin, bytes, tuple[bytes, ...]]]()
        """For a host and a kind of client: -1 after a request, and one more for each hang-up before any."""
        self._asked_for_certificate: WeakSet[ssl.SSLObject] = WeakSet()

    def wants(self, origin: Origin, hello: ClientHello) -> bool:
        if hello.protocols and b"http/1.1" not in hello.protocols:
            self._unread.setdefault(origin, "a client speaks only HTTP/2 to it, as gRPC does")
            return False
        return origin not in self._given_up and self._doubts[origin, hello.ciphers, hello.protocols] < 1

    async def check_server(self, server: Stream, origin: Origin, hello: ClientHello) -> ssl.SSLContext | None:
        """Shakes hands with the server, and gives the context to show the client.

        `None` means that the client has to meet the server itself, on a new connection, and judge it by its own rules.
        """
        host, context = host_in(hello, origin), self._trust.context
        context.set_alpn_protocols(["http/1.1"] if hello.protocols else [])
        # Nothing public in `ssl` tells that a server has asked for a certificate.
        context._msg_callback = self._note_message  # type: ignore[attr-defined]
        if not host:
            return None
        tls = Tls(context, host)
        try:
            await server.start_tls(tls)
        except ssl.SSLCertVerificationError as error:
            self._give_up(origin, f"its certificate could not be verified: {error.verify_message}")
        except OSError as error:
            self._unread.setdefault(origin, f"its TLS handshake failed: {cause(error)}")
        if tls.session in self._asked_for_certificate:
            self._give_up(origin, "it asks for a client's certificate, which only the program has")
        elif tls.is_ready and (authority := self._trust.authority_for(tls.session)):
            tls.session.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or the callback would run for each record
            return authority.context_for(host)
        return None

    async def greet_client(self, client: Stream, context: ssl.SSLContext, origin: Origin, hello: ClientHello) -> bool:
        """Returns whether it has accepted the certificate."""
        if client.has_ended:
            return False
        tls, kind = Tls(context), (origin, hello.ciphers, hello.protocols)
        with contextlib.suppress(OSError):
            await client.start_tls(tls)
            # One that pins a key checks it after the handshake.
            await asyncio.wait_for(client.peek(bool), _PIN_CHECK_SECONDS)
        if client.unread:
            self._doubts[kind] = -1
        elif tls.error:
            self._give_up(origin, _REFUSED)
        elif client.has_ended:
            # Some clients refuse a certificate by closing, with no alert. So do those that are merely cancelled. That
            # must not end the recording of other clients, nor at once that of one which has accepted it before.
            self._doubts[kind] += 1
            if self._doubts[kind] >= 1:
                self._unread[origin] = _REFUSED
        return bool(client.unread) or not client.has_ended

    def _give_up(self, origin: Origin, reason: str) -> None:
        self._given_up.add(origin)
        self._unread[origin] = reason

    def _note_message(
        self, session: ssl.SSLObject, direction: str, version: Any, kind: int, message: int, _: Any
    ) -> None:
        if (kind, message) == (_HANDSHAKE, _CERTIFICATE_REQUEST):
            self._asked_for_certificate.add(session)
