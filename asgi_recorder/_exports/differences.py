"""Where two texts differ, word by word."""

import difflib
import re

_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+[ ]?|\s+|.", re.DOTALL)
_MAX_WORDS = 1500  # matching takes quadratic time, so past this the middle is marked whole

Marked = list[tuple[str, bool]]
"""A text in stretches, each with whether the other text lacks it."""


def differences(before: str, after: str) -> list[tuple[str, str]]:
    """Both texts as pairs of stretches. Those of a pair are equal, or one replaces the other."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    same_at_start = _common_length(old, new)
    same_at_end = _common_length(old[same_at_start:][::-1], new[same_at_start:][::-1])
    start, end = old[:same_at_start], old[len(old) - same_at_end :]
    old, new = old[same_at_start : len(old) - same_at_end], new[same_at_start : len(new) - same_at_end]
    middle = [(old, new)]
    if max(len(old), len(new)) <= _MAX_WORDS:
        steps = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        middle = [(old[old_from:old_to], new[new_from:new_to]) for _, old_from, old_to, new_from, new_to in steps]
    return [("".join(left), "".join(right)) for left, right in [(start, start), *middle, (end, end)] if left or right]


def marked_excerpts(before: str, after: str) -> tuple[Marked, Marked]:
    """Of two excerpts from around a difference. That one is cut off sooner than the other is no second difference."""
    pairs = differences(before, after)
    marks = [old != new for old, new in pairs]
    if sum(marks) > 1:
        shorter, longer = sorted(pairs[-1], key=len)
        marks[-1] = not longer.startswith(shorter)
    return (
        [(old, mark) for (old, _), mark in zip(pairs, marks, strict=True)],
        [(new, mark) for (_, new), mark in zip(pairs, marks, strict=True)],
    )


def _common_length(old: list[str], new: list[str]) -> int:
    for position, (one, other) in enumerate(zip(old, new, strict=False)):
        if one != other:
            return position
    return min(len(old), len(new))
