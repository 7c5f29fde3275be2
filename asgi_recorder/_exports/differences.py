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
    start = _common(old, new)
    end = _common(old[start:][::-1], new[start:][::-1])
    middles = old[start : len(old) - end], new[start : len(new) - end]
    pairs = [middles]
    if max(map(len, middles)) <= _MAX_WORDS:
        steps = difflib.SequenceMatcher(None, *middles, autojunk=False).get_opcodes()
        pairs = [(middles[0][a:b], middles[1][c:d]) for _, a, b, c, d in steps]
    pairs = [(old[:start], new[:start]), *pairs, (old[len(old) - end :], new[len(new) - end :])]
    return [("".join(left), "".join(right)) for left, right in pairs if left or right]


def marked_excerpts(before: str, after: str) -> tuple[Marked, Marked]:
    """Of two excerpts from around a difference. That one is cut off sooner than the other is no second difference."""
    pairs = differences(before, after)
    marks = [old != new for old, new in pairs]
    if sum(marks) > 1 and max(pairs[-1], key=len).startswith(min(pairs[-1], key=len)):
        marks[-1] = False
    old, new = ([(pair[side], mark) for pair, mark in zip(pairs, marks, strict=True)] for side in (0, 1))
    return old, new


def _common(old: list[str], new: list[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
