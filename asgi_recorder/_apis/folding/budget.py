"""The memory that one fold may use."""

from asgi_recorder._wire.keeper import NO_KEEPER

_MARGIN = 256
_FREE_OVERHEAD = 16 * 1024
"""Python's own overhead counts against the limit only past this, so that a small limit still holds some text."""


class Budget:
    """Text may fill the whole limit, and everything else three quarters of it. Per-token data is dropped first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.growths = 0
        """How often something has grown, or tried to, in the latest event."""
        self.truncated = False
        self.per_token: dict[int, bytearray] = {}
        """The buffers of per-token data such as logprobs, by their `id`."""
        self.per_token_dropped = False
        self.media = NO_KEEPER
        """Takes the contents that are cut out. They have a limit of their own."""
        self._extras = 0
        self._overhead = 0

    @property
    def room(self) -> int:
        return self.limit - self.used

    @property
    def size(self) -> int:
        return self.used + min(self._overhead, _FREE_OVERHEAD)

    @property
    def is_short(self) -> bool:
        """Whether what is given back now might not fit again."""
        return self.room < _MARGIN or (self._extras + _MARGIN) * 4 > self.limit * 3

    def take(self, size: int, overhead: int = 0, force: bool = False) -> bool:
        """Asks for room for what is not text. Negative amounts give room back."""
        self.growths += size > 0
        before, after = self._overhead, self._overhead + overhead
        if before > _FREE_OVERHEAD or after > _FREE_OVERHEAD:
            size += max(after, _FREE_OVERHEAD) - max(before, _FREE_OVERHEAD)
        if size > 0 and not force:
            allowed = (self._extras + size) * 4 <= self.limit * 3
            if allowed and size > self.room:
                self.drop_per_token()
            if not allowed or size > self.room:
                self.truncated = True
                return False
        self._overhead = after
        self._extras += size
        self.used += size
        return True

    def drop_per_token(self) -> None:
        """Drops all per-token data, now and from now on: a part of it would no longer line up with the text."""
        self.truncated = self.per_token_dropped = True
        for buffer in self.per_token.values():
            self.used -= len(buffer)
            buffer.clear()
        self.per_token.clear()
