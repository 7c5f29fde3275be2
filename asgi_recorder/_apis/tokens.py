"""Token counts with one meaning for every provider, from a server's own."""

from typing import Any

Usage = dict[str, int | None]
"""The server's counts, under our names but with its own meaning."""
Tokens = dict[str, int | None]
"""`input` includes `cached` and `cache_write`, and `output` includes `reasoning`."""

NAMES = ("input", "output", "cached", "cache_write", "reasoning")
_USAGE_NAMES = tuple(f"{name}_tokens" for name in (*NAMES, "total"))
_MOST_OVERESTIMATE = 1.25


def as_count(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**53 else None


def as_amount(value: Any) -> float | None:
    """A count, or a length that need not be whole."""
    if (count := as_count(value)) is not None:
        return count
    return float(value) if isinstance(value, float) and 0 <= value < 2**53 else None


def total(*counts: int | None) -> int | None:
    """`None` where none of them was reported."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def counts_reasoning_apart(usage: Usage) -> bool:
    """Most servers count reasoning inside the output. Where one does not, as xAI's chat, the counts show it.

    A gateway may estimate the reasoning, which then exceeds the output that holds it by a little.
    """
    if not usage.get("reasoning_tokens"):
        return False
    input, output, _, _, reasoning, stated = (as_count(usage.get(name)) or 0 for name in _USAGE_NAMES)
    return reasoning > output * _MOST_OVERESTIMATE or (reasoning > 0 and stated == input + output + reasoning)


def from_usage(usage: Usage, is_cache_apart: bool = False, is_reasoning_apart: bool = False) -> Tokens | None:
    """The two flags say what the API's own counts leave out. So do counts that would not add up otherwise."""
    input, output, cached, written, reasoning, stated = map(as_count, map(usage.get, _USAGE_NAMES))
    if input is output is cached is written is reasoning is None:
        return None
    in_cache = (cached or 0) + (written or 0)
    if input is not None and (is_cache_apart or in_cache > input or stated == input + in_cache + (output or 0)):
        input += in_cache
    if reasoning is not None and (is_reasoning_apart or counts_reasoning_apart(usage)):
        output = total(output, reasoning)
    elif reasoning and output:
        reasoning = min(reasoning, output)
    return {"input": input, "output": output, "cached": cached, "cache_write": written, "reasoning": reasoning}
