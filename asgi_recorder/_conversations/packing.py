"""A `Digest` as bytes: compressed JSON with a list for each tuple, which is safe to read from anybody's file."""

import zlib
from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, get_origin

import orjson

from asgi_recorder._apis import dialect_named
from asgi_recorder._apis.base import Dialect
from asgi_recorder._conversations.digest import Digest

_Reader = Callable[[Any], Any]


def pack(digest: Digest) -> bytes:
    return zlib.compress(orjson.dumps(digest, lambda one: list(one) if isinstance(one, tuple) else one.name), 1)


def unpack(data: bytes) -> Digest:
    digest: Digest = _read_digest(orjson.loads(zlib.decompress(data)))
    return digest


def _reader_of(kind: Any) -> _Reader:
    """Makes a value of this type from its JSON."""
    if kind is Dialect:
        return dialect_named
    if hasattr(kind, "_fields"):
        readers = [(at, _reader_of(field)) for at, field in enumerate(kind.__annotations__.values())]
        readers = [(at, read) for at, read in readers if read is not _unchanged]

        def read_fields(values: list[Any]) -> Any:
            for at, read in readers:
                values[at] = read(values[at])
            return tuple.__new__(kind, values)

        return read_fields
    if (holder := get_origin(kind)) is None:
        return _unchanged
    read = _reader_of(get_args(kind)[holder is dict])
    if read is _unchanged:
        return _unchanged if holder is UnionType else holder
    if holder is dict:
        return lambda values: {key: read(value) for key, value in values.items()}
    return (lambda value: value and read(value)) if holder is UnionType else lambda values: holder(map(read, values))


def _unchanged(value: Any) -> Any:
    return value


_read_digest = _reader_of(Digest)
