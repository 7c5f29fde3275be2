"""Named tuples as JSON lists, which unlike pickles are safe to read from anybody's file."""

from collections.abc import Callable
from types import UnionType
from typing import Any, get_args, get_origin

import orjson

from asgi_recorder._apis import dialect_named
from asgi_recorder._apis.base import Dialect


def to_json(value: tuple[Any, ...]) -> bytes:
    return orjson.dumps(value, lambda one: list(one) if isinstance(one, tuple) else one.name)


def reader_of(kind: Any) -> Callable[[Any], Any]:
    """Makes a value of this type from its parsed JSON."""
    if kind is Dialect:
        return dialect_named
    if hasattr(kind, "_fields"):
        readers = [(at, reader_of(field)) for at, field in enumerate(kind.__annotations__.values())]
        readers = [(at, read) for at, read in readers if read is not _unchanged]

        def read_fields(values: list[Any]) -> Any:
            for at, read in readers:
                values[at] = read(values[at])
            return tuple.__new__(kind, values)

        return read_fields
    if (holder := get_origin(kind)) is None:
        return _unchanged
    read = reader_of(get_args(kind)[holder is dict])
    if read is _unchanged:
        return _unchanged if holder is UnionType else holder
    if holder is dict:
        return lambda values: {key: read(value) for key, value in values.items()}
    return (lambda value: value and read(value)) if holder is UnionType else lambda values: holder(map(read, values))


def _unchanged(value: Any) -> Any:
    return value
