"""Stop strings, found in text that arrives in pieces.

llama.cpp can do this too, but it loses the text that it was holding back when a stream reaches its token limit, and
it lets a stop string cut reasoning and tool calls short.
"""

from collections import deque
from collections.abc import Sequence

from gguf_engine._pipeline.events import Logprob


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self._released = 0
        self._logprobs: deque[tuple[int, list[Logprob]]] = deque()

    def feed(self, text: str, logprobs: list[Logprob]) -> tuple[str, list[Logprob]]:
        """The text that cannot be part of a stop string, and the log probabilities of the tokens that begin in it."""
        if logprobs:
            self._logprobs.append((self._released + len(self._held), logprobs))
        held = self._held = self._held + text
        if self._first_characters.isdisjoint(held):
            return self.flush()
        # The one that is complete first wins, so the result does not depend on how the text was cut into tokens.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := held.find(stop)) >= 0]
        if matches:
            _, start, self.found = min(matches)
            return self._release(start)
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return self._release(next(starts, len(held)))

    def flush(self) -> tuple[str, list[Logprob]]:
        return self._release(0 if self.found else len(self._held))

    def _release(self, length: int) -> tuple[str, list[Logprob]]:
        text, self._held = self._held[:length], self._held[length:]
        self._released += length
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < self._released:
            logprobs += self._logprobs.popleft()[1]
        return text, logprobs
