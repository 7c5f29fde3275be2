"""`truncation: "auto"`: leaves out the oldest turns of a conversation that is too long. The system prompt stays."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from gguf_engine._fitting.fixes import Messages

REPLY_SHARE = 8
"""Up to one part in so many of the context is kept free for the reply."""

Result = TypeVar("Result")


def cut_points(messages: Messages, context: int) -> list[int]:
    """Where the kept messages may begin, from all of them to the last turn alone. A result stays with its call.

    The points are far apart and depend on earlier messages only, so the next few turns are cut at the same one and
    find their prompt in the cache.
    """
    first = int(messages[0]["role"] == "system")
    cuts, last, characters = [first], first, 0
    for position in range(first + 1, len(messages)):
        characters += len(str(messages[position - 1]))
        role, before = messages[position]["role"], messages[position - 1]["role"]
        if role == "assistant" or (role == "user" and before != "tool"):
            last = position
            if characters >= context // 3:
                cuts.append(position)
                characters = 0
    return cuts if cuts[-1] == last else [*cuts, last]


def without_oldest(messages: Messages, cut: int) -> Messages:
    return messages[: messages[0]["role"] == "system"] + messages[cut:]


async def first_that_fits(cuts: Sequence[int], fitting: Callable[[int], Awaitable[Result | None]]) -> Result | None:
    if whole := await fitting(cuts[0]):
        return whole
    best, low, high = None, 1, len(cuts)
    while low < high:
        middle = (low + high) // 2
        if found := await fitting(cuts[middle]):
            best, high = found, middle
        else:
            low = middle + 1
    return best
