r"""A schema's `pattern`, measured and rewritten for llama.cpp.

Its converter to GBNF takes any string in place of a pattern with `\d`, `\!` or no anchors, and lets `.` match the quote
that ends the string. So a pattern is rewritten in the few forms that it gets right. The result may match fewer
strings, never more: quotes, backslashes and control characters, which JSON escapes, are left out of classes.
"""

import re

from gguf_engine._constraints.limits import Refused, read_counts, repetitions
from gguf_engine._constraints.machine import inverted

MAX_CHARACTERS = 4000
MAX_NESTING = 20

Ranges = list[tuple[int, int]]

_ESCAPE = r"\\(?:[pPu]\{\w*\}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"""(?P<set>\[(?:[^\]\\]|\\.)*+\]|{_ESCAPE}|\.)
    |(?P<repeat>[*+?]|\{{[^{{}}]*+\}})\??
    |(?P<unclosed>\[.*)
    |(?P<group>\((?:\?:|\?P?<\w+>|(?!\?)))
    |.""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_COUNTS = re.compile(r"\{(\d{0,9}+)(?!\d)(,?)(\d{0,9})\}", re.ASCII)
_NEEDS_BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")

_PLAIN: Ranges = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7E), (0xA0, 0xD7FF), (0xE000, 0x10FFFF)]
_LINE_ENDS: Ranges = [(0x2028, 0x2029)]
_SHORTHANDS: dict[str, Ranges] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(0x20, 0x20)],
}
_OTHER_SPACES: Ranges = [(code, code) for code in (0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)]
_OTHER_SPACES += [(0x2000, 0x200A), *_LINE_ENDS]
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}


class CannotRewrite(Exception):
    """The message names the part at fault."""


def measure(pattern: str) -> int:
    """The grammar elements that the pattern comes to."""
    if len(pattern) > MAX_CHARACTERS:
        raise Refused(f"has a pattern of {len(pattern):,} characters, and the limit is {MAX_CHARACTERS:,}")
    size = depth = 0
    for token in _TOKEN.finditer(pattern):
        size += 1
        depth += token[0].startswith("(") - (token[0] == ")")
        if depth > MAX_NESTING:
            raise Refused(f"has a pattern that nests groups more than {MAX_NESTING} deep")
        if re.search(r"\d", written := token["repeat"] or ""):
            if not (counts := _COUNTS.fullmatch(written)):
                raise Refused(f"has `{written[:40]}` in a pattern, which is no count of up to nine digits")
            size += repetitions(*read_counts(counts), f"`{written}` in a pattern")
    return size


def needs_backtracking(pattern: str) -> bool:
    """Lookarounds, word boundaries and backreferences, which no grammar engine has."""
    return bool(_NEEDS_BACKTRACKING.search(pattern))


def rewrite(pattern: str) -> str:
    branches: list[list[str]] = [[]]
    depth, repeatable = 0, False
    for token in _TOKEN.finditer(pattern):
        text, branch = token[0], branches[-1]
        if repeat := token["repeat"]:
            if not repeatable or (repeat[0] == "{" and not re.fullmatch(r"\{\d+(,\d*)?\}", repeat)):
                raise CannotRewrite(text)
            branch.append(repeat)
        elif text == "|" and not depth:
            branches.append([])
        elif token["group"] or (text == ")" and depth):
            depth += 1 if token["group"] else -1
            branch.append(text[0])
        elif text == "|" or (text in "^$" and not depth):
            branch.append(text)
        elif token["unclosed"] or text in ("(", ")", "^", "$", "\\"):
            raise CannotRewrite(pattern[token.start() : token.start() + 3])
        else:
            branch.append(_write(_characters(text), text))
        repeatable = not (repeat or token["group"] or text in ("|", "^", "$"))
    if depth:
        raise CannotRewrite("(")
    written = "|".join(map(_unanchored, branches))
    return f"^({written})$" if len(branches) > 1 else f"^{written}$"


def as_grammar(pattern: str) -> str:
    """About the GBNF that llama.cpp makes of a pattern. A class that cannot be read counts as any character."""
    pieces = []
    for token in _TOKEN.finditer(pattern if pattern.startswith("^") and pattern.endswith("$") else ""):
        if token["repeat"] or token["group"] or token[0] in "()|":
            pieces.append(token["repeat"] or token[0][0])
        elif token[0] not in "^$":
            try:
                pieces.append(f"[{_write(_characters(token[0]), token[0]).strip('[]')}]")
            except CannotRewrite:
                pieces.append(".")
    return " ".join(pieces)


def _unanchored(branch: list[str]) -> str:
    anything = _write(_PLAIN, "") + "*"
    branch = branch[1:] if branch[:1] == ["^"] else [anything, *branch]
    branch = branch[:-1] if branch[-1:] == ["$"] else [*branch, anything]
    if "^" in branch or "$" in branch:
        raise CannotRewrite("^" if "^" in branch else "$")
    return "".join(branch)


def _characters(text: str) -> Ranges:
    if text == ".":
        return _without(_PLAIN, _LINE_ENDS)
    if not text.startswith("["):
        return _member(text, negated=False)
    negated, ranges = text.startswith("[^"), Ranges()
    for member in _MEMBER.finditer(text[1 + negated : -1]):
        first = _member(member[1], negated=negated)
        if member[2] is None:
            ranges += first
        elif {member[1].lower(), member[2].lower()} & {r"\d", r"\w", r"\s"}:
            ranges += [*first, (ord("-"), ord("-")), *_member(member[2], negated=negated)]
        else:
            ranges.append((first[0][0], _member(member[2], negated=negated)[0][0]))
            if ranges[-1][0] > ranges[-1][1]:
                raise CannotRewrite(member[0])
    return _without(_PLAIN, ranges) if negated else ranges


def _member(text: str, *, negated: bool) -> Ranges:
    r"""Validators differ on whether `\d`, `\w` and `\s` go beyond ASCII, so what is chosen suits them all."""
    letter = text[1:2]
    if shorthand := _SHORTHANDS.get(letter.lower()):
        if letter.isupper() != negated:
            shorthand = shorthand + (_OTHER_SPACES if letter in "sS" else [(0x80, 0x10FFFF)])
        return _without(_PLAIN, shorthand) if letter.isupper() else shorthand
    if re.fullmatch(r"\\[xuU][0-9a-fA-F]{2,8}", text):
        code = int(text[2:], 16)
    elif letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise CannotRewrite(text)
    else:
        code = _CONTROLS.get(letter, ord(text[-1]))
    return [(code, code)]


def _without(ranges: Ranges, removed: Ranges) -> Ranges:
    left = inverted(removed)
    return [(max(a, c), min(b, d)) for a, b in ranges for c, d in left if max(a, c) <= min(b, d)]


def _write(ranges: Ranges, source: str) -> str:
    kept = sorted((max(a, c), min(b, d)) for a, b in ranges for c, d in _PLAIN if max(a, c) <= min(b, d))
    if not kept:
        raise CannotRewrite(source)
    inside = "".join(_escape(a) if a == b else f"{_escape(a)}-{_escape(b)}" for a, b in kept)
    return inside if len(inside) == 1 else f"[{inside}]"


def _escape(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
    return f"\\u{code:04X}" if code < 0x10000 else f"\\U{code:08X}"
