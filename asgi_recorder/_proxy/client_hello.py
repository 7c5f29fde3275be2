"""What a TLS client offers. The `ssl` module tells that only once it has answered. No I/O."""

from typing import NamedTuple

HANDSHAKE = b"\x16\x03"
"""How a record of a handshake begins."""
_MAX_BYTES = 2**16
_SERVER_NAME, _PROTOCOLS = 0, 16


class ClientHello(NamedTuple):
    server_name: str
    protocols: tuple[bytes, ...]
    """Of ALPN."""
    ciphers: bytes


def read_hello(data: bytes | bytearray) -> ClientHello | None:
    """`None` if more has to come. Raises `ValueError` for what is not a ClientHello."""
    message, rest = b"", bytes(data)
    while len(message) < 4 + int.from_bytes(message[1:4]):
        if not HANDSHAKE.startswith(rest[:2]) or len(message) > _MAX_BYTES:
            raise ValueError("not a TLS handshake")
        if len(rest) < (end := 5 + int.from_bytes(rest[3:5])):
            return None
        message, rest = message + rest[5:end], rest[end:]
    if message[0] != 1:
        raise ValueError("not a ClientHello")
    _, rest = _vector(message[38:], 1)  # after its type, length, version and random bytes: the session's id
    ciphers, rest = _vector(rest, 2)
    _, rest = _vector(rest, 1)  # compression methods
    rest, extensions = _vector(rest, 2)[0], {}
    while rest:
        kind = int.from_bytes(rest[:2])
        extensions[kind], rest = _vector(rest[2:], 2)
    rest, protocols = extensions.get(_PROTOCOLS, b"")[2:], []
    while rest:
        protocol, rest = _vector(rest, 1)
        protocols.append(protocol)
    return ClientHello(extensions.get(_SERVER_NAME, b"")[5:].decode("ascii"), tuple(protocols), ciphers)


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """The bytes whose number stands before them, and what follows."""
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]
