"""Measures a GBNF grammar. Other faults in its syntax are left for llama.cpp to report."""

import graphlib
import re
from dataclasses import dataclass, field

from gguf_engine._constraints.limits import MAX_CHOICES, MAX_EXPANSION, Refused, repetitions

MAX_CHARACTERS = 2**17
MAX_NESTING = 100
MAX_RULES = 5000
OPTIONAL_WEIGHT = 20
"""The alternatives that an optional element counts as. A run of them takes time with the cube of its length."""

_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\#[^\r\n]*+)++)
    |(?P<name>[A-Za-z0-9-]++)(?P<defines>(?:\s|\#[^\r\n]*+)*+::=)?
    |(?P<text>"(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?|!?<[^>]*+>?|\.)
    |(?P<repeat>[*+?]|\{(?:[^}\#]|\#[^\r\n]*+)*+\}?)
    |.""",
    re.VERBOSE | re.DOTALL,
)
_COUNTS = re.compile(r"\{(\d{1,18}+)(?!\d)(,?)(\d{0,18})\}", re.ASCII)
_SHORT_FORMS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


@dataclass
class _Element:
    rule: str | None
    """`None` for a literal, a character class or a token."""
    size: int = 1
    optional: bool = False
    copies: int = 1


@dataclass
class _Rule:
    alternatives: list[list[_Element]] = field(default_factory=lambda: [[]])


def check_grammar(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise Refused(f"has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if "\0" in text:
        raise Refused("has a NUL character, at which llama.cpp would stop reading")
    _check_choices(_parse(text))


def _parse(text: str) -> dict[str, _Rule]:
    """A group in brackets becomes a rule of its own."""
    rules: dict[str, _Rule] = {}
    unclosed, expansion = [_Rule()], 0
    for token in _TOKEN.finditer(text):
        sequence = unclosed[-1].alternatives[-1]
        if token["defines"]:
            unclosed = [_Rule()]
            rules[token["name"]] = unclosed[0]
        elif token["name"]:
            sequence.append(_Element(token["name"]))
        elif literal := token["text"]:
            sequence.append(_Element(None, len(literal), optional=literal == '""'))
        elif token["repeat"] and sequence:
            expansion += _repeat(sequence[-1], token["repeat"])
        elif token[0] == "|":
            unclosed[-1].alternatives.append([])
        elif token[0] == "(":
            sequence.append(_Element(name := f"({token.start()}"))
            unclosed.append(rules.setdefault(name, _Rule()))
        elif token[0] == ")" and len(unclosed) > 1:
            unclosed.pop()
        if len(unclosed) > MAX_NESTING + 1:
            raise Refused(f"nests brackets more than {MAX_NESTING} deep")
        if len(rules) > MAX_RULES:
            raise Refused(f"has more than {MAX_RULES:,} rules and groups")
        if expansion > MAX_EXPANSION:
            raise Refused(f"has repetitions that come to more than {MAX_EXPANSION:,} elements")
    return rules


def _repeat(element: _Element, written: str) -> int:
    """Returns the size of the result."""
    counts = _COUNTS.fullmatch(re.sub(r"\s|#[^\r\n]*", "", _SHORT_FORMS.get(written, written)))
    if not counts:
        raise Refused(f"has the repetition `{written[:40]}`, which is not {{m}}, {{m,}} or {{m,n}}")
    least = int(counts[1])
    most = int(counts[3]) if counts[3] else None if counts[2] else least
    copies = max(1, repetitions(least, most, f"the repetition `{counts[0]}`"))
    if element.optional:
        element.copies *= copies
    elif element.rule:
        element.copies = copies
    element.size *= copies
    element.optional |= not least
    return element.size


def _check_choices(rules: dict[str, _Rule]) -> None:
    """llama.cpp keeps a stack for each way to reach a first character, so choices within choices multiply."""
    empty = _may_be_empty(rules)
    firsts = {name: _first_elements(rule, empty) for name, rule in rules.items()}
    begins_with = {name: [e.rule for e in elements if e.rule in rules] for name, elements in firsts.items()}
    try:
        order = list(graphlib.TopologicalSorter(begins_with).static_order())
    except graphlib.CycleError as cycle:
        named = next(name for name in cycle.args[1] if not name.startswith("("))
        raise Refused(f"has the rule `{named[:40]}`, which can begin with itself") from None
    choices: dict[str | None, int] = {}

    def count(elements: list[_Element]) -> int:
        total = 0
        for element in elements:
            # Each copy of something that may be empty is a place where the next character could be.
            copies = element.copies if element.rule is None or element.rule in empty else 1
            total += copies * (choices.get(element.rule, 1) + OPTIONAL_WEIGHT * element.optional)
        return total

    for name in order:
        choices[name] = min(count(firsts[str(name)]), MAX_CHOICES + 1)
    for rule in rules.values():
        for sequence in rule.alternatives:
            open_here = 0
            for element in sequence:
                open_here += count([element])
                if open_here > MAX_CHOICES:
                    raise Refused(_TOO_MANY)
                open_here *= element.optional or element.rule in empty
    if max(choices.values(), default=0) > MAX_CHOICES:
        raise Refused(_TOO_MANY)


_TOO_MANY = (
    f"has more than {MAX_CHOICES:,} alternatives open at one point, an optional element counting as {OPTIONAL_WEIGHT}"
)


def _first_elements(rule: _Rule, empty: set[str]) -> list[_Element]:
    elements = []
    for sequence in rule.alternatives:
        for element in sequence:
            elements.append(element)
            if not (element.optional or element.rule in empty):
                break
    return elements


def _may_be_empty(rules: dict[str, _Rule]) -> set[str]:
    waiting: dict[str | None, list[tuple[str, set[str | None]]]] = {}
    found = []
    for name, rule in rules.items():
        for sequence in rule.alternatives:
            needed = {element.rule for element in sequence if not element.optional}
            found += [] if needed else [name]
            for other in needed:
                waiting.setdefault(other, []).append((name, needed))
    for name in found:
        for user, needed in waiting.pop(name, ()):
            needed.discard(name)
            found += [] if needed else [user]
    return set(found)
