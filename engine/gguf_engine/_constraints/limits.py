"""The bounds that schemas and grammars share."""

import re

MAX_REPEAT = 2000
"""The largest minimum count. llama.cpp's grammars take a larger maximum for no maximum."""
MAX_EXPANSION = 200_000
"""Grammar elements after every repetition has been written out, as llama.cpp does."""
MAX_CHOICES = 2000
"""Alternatives that are open at one point. llama.cpp compares each with all the others, for every token."""


class Refused(ValueError):
    """The message is a clause about the schema or grammar, such as "has a `minItems` above its `maxItems`"."""


def read_counts(counts: re.Match[str]) -> tuple[int, int | None]:
    """The minimum and maximum of `{m}`, `{m,}` or `{m,n}`, from its three groups: m, the comma and n."""
    least = int(counts[1] or 0)
    return least, int(counts[3]) if counts[3] else None if counts[2] else least


def repetitions(least: int, most: int | None, written: str) -> int:
    """How many copies llama.cpp makes of what is repeated."""
    if most is not None and least > most:
        raise Refused(f"has {written}, whose minimum is above its maximum")
    if least > MAX_REPEAT:
        raise Refused(f"has {written}, and a minimum can be at most {MAX_REPEAT:,}")
    return least + 1 if most is None or most > MAX_REPEAT else most
