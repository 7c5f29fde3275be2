"""Reads a GBNF grammar, and checks its size. Other faults in its syntax are left for llama.cpp to report."""

import graphlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gguf_engine._constraints.limits import MAX_CHOICES, MAX_EXPANSION, MAX_REPEAT, Refused, read_counts, repetitions

MAX_CHARACTERS = 2**17
MAX_NESTING = 100
MAX_RULES = 5000
MAX_OPTIONAL_RUN = 200
"""Elements in a row that may be empty. Each token takes time with the cube of their number."""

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


@dataclass(frozen=True)
class Repeat:
    least: int
    most: int | None

    def __str__(self) -> str:
        return f"{{{self.least},{'' if self.most is None else self.most}}}"


@dataclass
class Element:
    rule: str | None
    """`None` for a literal, a character class or a token."""
    size: int = 1
    optional: bool = False
    copies: int = 1
    empty_copies: int = 1
    """Of something that was optional before it was repeated, as in `"a"?{9}`."""
    text: str = ""
    """Of what is no rule, as it was written."""
    repeats: list[Repeat] = field(default_factory=list)


@dataclass
class Rule:
    alternatives: list[list[Element]] = field(default_factory=lambda: [[]])


def check_grammar(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise Refused(f"has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if "\0" in text:
        raise Refused("has a NUL character, at which llama.cpp would stop reading")
    if len(rules := parse(text)) > MAX_RULES:
        raise Refused(f"has more than {MAX_RULES:,} rules and groups")
    _check_choices(rules)


def can_end(rules: dict[str, Rule]) -> bool:
    return "root" in _completed(rules, lambda element: element.optional or element.rule is None)


def parse(text: str) -> dict[str, Rule]:
    """A group in brackets becomes a rule of its own."""
    rules: dict[str, Rule] = {}
    unclosed, expansion = [Rule()], 0
    for token in _TOKEN.finditer(text):
        sequence = unclosed[-1].alternatives[-1]
        if token["defines"]:
            unclosed = [Rule()]
            rules[token["name"]] = unclosed[0]
        elif token["name"]:
            sequence.append(Element(token["name"]))
        elif literal := token["text"]:
            sequence.append(Element(None, len(literal), optional=literal == '""', text=literal))
        elif token["repeat"] and sequence:
            expansion += _repeat(sequence[-1], token["repeat"])
        elif token[0] == "|":
            unclosed[-1].alternatives.append([])
        elif token[0] == "(":
            sequence.append(Element(name := f"({token.start()}"))
            unclosed.append(rules.setdefault(name, Rule()))
        elif token[0] == ")" and len(unclosed) > 1:
            unclosed.pop()
        if len(unclosed) > MAX_NESTING + 1:
            raise Refused(f"nests brackets more than {MAX_NESTING} deep")
        if expansion > MAX_EXPANSION:
            raise Refused(f"has repetitions that come to more than {MAX_EXPANSION:,} elements")
    return rules


def _repeat(element: Element, written: str) -> int:
    """Returns the size of the result."""
    counts = _COUNTS.fullmatch(re.sub(r"\s|#[^\r\n]*", "", _SHORT_FORMS.get(written, written)))
    if not counts:
        raise Refused(f"has the repetition `{written[:40]}`, which is not {{m}}, {{m,}} or {{m,n}}")
    least, most = read_counts(counts)
    copies = max(1, repetitions(least, most, f"the repetition `{counts[0]}`"))
    element.repeats.append(Repeat(least, None if most is None or most > MAX_REPEAT else most))
    element.copies *= copies
    element.empty_copies *= copies if element.optional else 1
    element.size *= copies
    element.optional |= not least
    return element.size


def _check_choices(rules: dict[str, Rule]) -> None:
    """llama.cpp keeps a stack for each way to reach a first character, so choices within choices multiply."""
    empty = _completed(rules, lambda element: element.optional)
    firsts = {name: _first_elements(rule, empty) for name, rule in rules.items()}
    begins_with = {name: [e.rule for e in elements if e.rule in rules] for name, elements in firsts.items()}
    try:
        order = list(graphlib.TopologicalSorter(begins_with).static_order())
    except graphlib.CycleError as cycle:
        named = next(name for name in cycle.args[1] if not name.startswith("("))
        raise Refused(f"has the rule `{named[:40]}`, which can begin with itself") from None
    known: dict[str | None, tuple[int, int]] = {}

    def stretches(sequence: list[Element]) -> Iterator[tuple[int, int]]:
        """The open alternatives and the optional elements of each stretch that one character can pass through."""
        choices = run = 0
        for element in sequence:
            inner_choices, inner_run = known.get(element.rule, (1, 0))
            # Each copy of something that may be empty is a place where the next character could be.
            places = element.copies if element.rule in empty else element.empty_copies
            passable = element.optional or element.rule in empty
            choices, run = choices + places * inner_choices, run + places * max(inner_run, passable)
            if not passable:
                yield _within_limits(choices, run)
                choices = run = 0
        yield _within_limits(choices, run)

    for name in order:
        beginnings = [next(stretches(sequence)) for sequence in rules[str(name)].alternatives]
        known[name] = _within_limits(sum(choices for choices, _ in beginnings), max(run for _, run in beginnings))
    for rule in rules.values():
        for sequence in rule.alternatives:
            deque(stretches(sequence), maxlen=0)


def _within_limits(choices: int, run: int) -> tuple[int, int]:
    if choices > MAX_CHOICES:
        raise Refused(f"has more than {MAX_CHOICES:,} alternatives open at one point")
    if run > MAX_OPTIONAL_RUN:
        raise Refused(f"has more than {MAX_OPTIONAL_RUN} optional elements in a row")
    return choices, run


def _first_elements(rule: Rule, empty: set[str]) -> list[Element]:
    elements = []
    for sequence in rule.alternatives:
        for element in sequence:
            elements.append(element)
            if not (element.optional or element.rule in empty):
                break
    return elements


def _completed(rules: dict[str, Rule], is_given: Callable[[Element], bool]) -> set[str]:
    """The rules that can be made of given elements alone."""
    waiting: dict[str | None, list[tuple[str, set[str | None]]]] = {}
    found = []
    for name, rule in rules.items():
        for sequence in rule.alternatives:
            needed = {element.rule for element in sequence if not is_given(element)}
            found += [] if needed else [name]
            for other in needed:
                waiting.setdefault(other, []).append((name, needed))
    for name in found:
        for user, needed in waiting.pop(name, ()):
            needed.discard(name)
            found += [] if needed else [user]
    return set(found)
