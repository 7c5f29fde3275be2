"""What a host adds to one exchange, written as JSON at once, so that later changes to the values do not count."""

from collections.abc import Callable
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.record import MAX_CONFIG_BYTES, MAX_LABEL_CHARS
from asgi_recorder._wire.media import cut_media
from asgi_recorder._wire.shorten import shorten

_MAX_KEYS = 256


def take_config(values: dict[str, Any]) -> bytes | None:
    """Takes out the value that describes a model's group rather than the exchange."""
    if not isinstance(values.get("config"), dict):
        return None
    return shorten(_written(values.pop("config"), 2), MAX_CONFIG_BYTES)


def _written(value: Any, depth: int) -> bytes:
    """Writing runs the host's own `__str__`, which may raise. A note then stands for that value alone."""
    try:
        return jsonlib.dumps(value)
    except Exception as error:
        if depth and type(value) is dict and all(type(key) is str for key in value):
            members = (b"%s:%s" % (jsonlib.dumps(key), _written(item, depth - 1)) for key, item in list(value.items()))
            return b"{%s}" % b",".join(members)
        return jsonlib.dumps(f"[unwritable {type(value).__name__}: {type(error).__name__}]")


class Annotations:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: dict[str, bytes] = {}
        self.size = 0
        self.truncated = False
        self.config: bytes | None = None

    def update(self, values: "dict[str, Any] | Annotations", reserve: Callable[[int], bool]) -> None:
        if isinstance(values, Annotations):
            self.truncated, self.config = self.truncated or values.truncated, values.config or self.config
            for key, data in values._members.copy().items():
                self._add(key, data, reserve)
            return
        self.config = take_config(values) or self.config
        for key, value in values.items():
            key = key[:MAX_LABEL_CHARS]
            self._add(key, cut_media(_written({key: value}, 2)), reserve)

    def _add(self, key: str, data: bytes, reserve: Callable[[int], bool]) -> None:
        others = self.size - len(self._members.get(key, b""))
        if others + len(data) > self._limit:
            # Room is left for the small values that tend to follow a large one.
            data, self.truncated = shorten(data, (self._limit - others) * 7 // 8), True
        size = others + len(data)
        has_place = key in self._members or len(self._members) < _MAX_KEYS
        if has_place and size <= self._limit and reserve(size - self.size):
            self._members[key], self.size = jsonlib.trimmed(data), size
        else:
            self.truncated = True

    def to_json(self) -> bytes:
        return b"{%s}" % b",".join([member[1:-1] for member in list(self._members.values())])

    def write_to(self, captured: Captured) -> None:
        captured.annotations, captured.config = self.to_json(), self.config
        captured.is_cut |= self.truncated
        captured.held += self.size + len(self.config or b"")
