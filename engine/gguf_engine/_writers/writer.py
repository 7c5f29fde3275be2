"""What the writers of all APIs share: the generations so far, and their sums."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from asgi_recorder._common.sse import escape
from gguf_engine._errors import RequestError
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Event, Finish, Logprob, Progress


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def frame(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % escape(orjson.dumps(data))


def named_frame(data: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), frame(data))


@dataclass
class Call:
    name: str
    id: str = field(default_factory=lambda: new_id("call_"))
    arguments: str = ""


@dataclass
class Choice:
    generated: int = 0
    cached: int = 0
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    reasoning_tokens: int = 0
    calls: list[Call] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None


class Writer(ABC):
    """Told of every event by `note`. A stream then asks for the event's bytes; otherwise `whole` is asked, once."""

    def __init__(self, jobs: Sequence[Job], *, per_prompt: int, streamed: bool) -> None:
        self.streamed = streamed
        self.complete = False
        self.created = int(time.time())
        self.choices = [Choice() for _ in jobs]
        self.per_prompt = per_prompt
        self.prompt_tokens = sum(job.prompt.size for job in jobs[::per_prompt])
        self.generated = 0
        self._unfinished = len(jobs)

    def note(self, event: Event) -> None:
        choice = self.choices[event.index]
        if isinstance(event, Progress):
            choice.cached = event.cached
            return
        generated = event.generated if isinstance(event, Delta) else event.timings.get("predicted_n", 0)
        self.generated += generated - choice.generated
        choice.generated = generated
        if isinstance(event, Finish):
            choice.finish = event
            self._unfinished -= 1
            self.complete = not self._unfinished
            return
        if event.reasoning:
            choice.reasoning_tokens = generated
        for piece in event.calls:
            if piece.number == len(choice.calls):
                choice.calls.append(Call(piece.name))
            choice.calls[piece.number].arguments += piece.arguments
        if not self.streamed:
            choice.text.append(event.text)
            choice.reasoning.append(event.reasoning)
            choice.logprobs += event.logprobs

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached for choice in self.choices[:: self.per_prompt])

    def timings(self) -> dict[str, Any]:
        """llama.cpp's own figures. Those of several generations are summed."""
        parts = [choice.finish.timings for choice in self.choices if choice.finish]
        if len(parts) == 1 and "predicted_per_second" in parts[0]:
            return parts[0]
        keys = ("cache_n", "prompt_n", "prompt_ms", "predicted_n", "predicted_ms")
        sums = {key: sum(part.get(key, 0) for part in parts) for key in keys}
        for phase in ("prompt", "predicted"):
            count, spent = sums[f"{phase}_n"], sums[f"{phase}_ms"]
            sums[f"{phase}_per_token_ms"] = spent / count if count else 0.0
            sums[f"{phase}_per_second"] = count * 1000 / spent if spent else 0.0
        return sums

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def keepalive(self, index: int) -> bytes: ...

    @abstractmethod
    def delta(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def finish(self, finish: Finish) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The last bytes of a stream that cannot go on."""
