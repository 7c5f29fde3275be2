"""What passes from the dispatch stage to the respond stage. `index` is the position of the generation's job."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Reason = Literal["stop", "length", "tool_calls"]
Logprob = dict[str, Any]
"""As llama.cpp gives it: `token`, `logprob`, `bytes` and `top_logprobs`."""


@dataclass(slots=True)
class Step:
    """A chunk of an answer, and the number of tokens since the last one. `token` is the last of those, if known."""

    text: str
    count: int
    token: int | None


@dataclass(slots=True)
class Unscored:
    """Stands in a `Logprob`, under `unscored`, until the runner has scored `steps[number]`."""

    prompt: list[int] | None
    """`None` where the runner rendered a chat itself."""
    steps: list[Step]
    number: int


@dataclass(slots=True)
class Progress:
    """The prompt is being read."""

    index: int
    cached: int


@dataclass(slots=True)
class CallPiece:
    """A part of a tool call. The first of each call has its name."""

    number: int
    arguments: str
    name: str = ""


@dataclass(slots=True)
class Delta:
    index: int
    generated: int
    text: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(slots=True)
class Finish:
    index: int
    reason: Reason
    timings: dict[str, Any]
    stop: str | None = None
    """The stop string that ended the text."""


Event = Progress | Delta | Finish
Emit = Callable[[list[Event]], Awaitable[None]]


def prompt_timings(timings: dict[str, Any]) -> dict[str, Any]:
    return {key: timings[key] for key in ("cache_n", "prompt_n", "prompt_ms") if key in timings}
