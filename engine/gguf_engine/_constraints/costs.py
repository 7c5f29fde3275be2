"""Estimates how long llama.cpp can take over one token of a grammar. All other clients wait meanwhile.

When the token that it drew does not fit, llama.cpp tries the whole vocabulary on each stack. It follows the tokens that
match to the stacks of their next character, and so on, and never notices that two ways have met. So the time grows
with the stacks, and with the ways through them inside one token. In an ambiguous grammar both can double with each
character.

A grammar with no ambiguity is slow too if it spells out what a class could say, as in `("a" | "b" | ...)*`: the tokens
are then divided among so many ways that each beginning of a word has its own.

Ways only multiply where one character fits several stacks. From each such place we search for the text that keeps most
of them alive. No search can settle this for every grammar, so one that is cut short gives a cost that is not `certain`.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gguf_engine._constraints.grammars import Rule
from gguf_engine._constraints.machine import LAST_CHARACTER, Budget, Characters, Machine, Stack, TooIntricate

MAX_SECONDS = 0.4
"""For one token. A generation that is stopped takes two or three more."""
SLOW_SECONDS = 0.04
SEARCHED_CHARACTERS = 64
SUDDEN_CHARACTERS = 20
"""A cost that takes more text to build up does so over several tokens, in which the generation can be stopped. The
exception is a run of white space or punctuation, of which one token can hold a whole line."""
SEARCHED_TEXTS = 3
"""Of one length, from one place."""
SEARCHED_CALLERS = 3
WIDEST_PLACES = 20
MAX_DEPTHS = SEARCHED_CHARACTERS + 8
"""Stacks at one position. More than one for each character means that they multiply."""

# Seconds on one server core: for a token on a stack, for each range of its class, and to open a stack or compare two.
_TOKEN, _RANGE, _OPEN, _COMPARE = 5e-9, 0.5e-9, 4e-7, 3e-9
# Tokenizers seldom put characters of two of these kinds in one token.
_LETTER, _DIGIT, _SPACE, _PUNCTUATION = -1, -2, -3, -4
_KINDS: dict[int, Characters] = {
    _LETTER: ((0x41, 0x5A), (0x61, 0x7A), (0x80, LAST_CHARACTER)),
    _DIGIT: ((0x30, 0x39),),
    _SPACE: ((0, 0x20),),
    _PUNCTUATION: ((0x21, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7F)),
}
# Roughly the share of a vocabulary's tokens that go on with a character of each range.
_FREQUENCIES = {
    (0x61, 0x7A): 0.7,
    (0x41, 0x5A): 0.04,
    (0x20, 0x20): 0.05,
    (0x21, 0x40): 0.03,
    (0x400, 0x4FF): 0.02,
    (0x4E00, 0x9FFF): 0.02,
}


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    certain: bool = True

    @property
    def is_too_high(self) -> bool:
        return self.seconds > MAX_SECONDS

    @property
    def needs_watching(self) -> bool:
        return self.seconds > SLOW_SECONDS or not self.certain

    def __or__(self, other: "Cost") -> "Cost":
        return Cost(max(self.seconds, other.seconds), self.certain and other.certain)


ENDLESS = Cost(math.inf)


def cost_of_stacks(count: int, vocabulary: int) -> Cost:
    return Cost(count * (vocabulary * _TOKEN + _OPEN + count * _COMPARE))


def cost_of(rules: dict[str, Rule], vocabulary: int, budget: Budget) -> Cost:
    try:
        return _Search(Machine(rules, budget, SEARCHED_CHARACTERS + 2), vocabulary).run()
    except TooIntricate:
        return ENDLESS


@dataclass(frozen=True)
class _Reading:
    """The state after some text."""

    rule: int
    """Whose end the empty stack is."""
    ways: frozenset[tuple[Stack, int]]
    """Each stack, with the number of ways to it since the token began."""
    kind: int = 0
    share: float = 1.0
    """Of the vocabulary, which has matched so far."""
    seconds: float = 0.0
    """Spent on the token so far."""
    length: int = 0
    is_one_run: bool = True


class _Search:
    def __init__(self, machine: Machine, vocabulary: int) -> None:
        self._machine, self._vocabulary = machine, vocabulary
        self._seconds, self._certain = 0.0, True
        self._seen: set[tuple[int, int, frozenset[tuple[Stack, int]]]] = set()
        self._callers: dict[int, list[int]] = {}
        self._returns: dict[int, list[int]] = {}
        self._classes: dict[Characters, int] = {}
        self._class_at = [
            self._classes.setdefault(s, len(self._classes)) if isinstance(s, tuple) else 0 for s in machine.code
        ]
        self._characters = list(self._classes)
        self._trying = [vocabulary * (_TOKEN + _RANGE * machine.widths.get(one, 1)) for one in self._characters]
        """Seconds to try the whole vocabulary on a stack, by the class on its top."""
        self._frequencies = list(map(_frequency, self._characters))
        self._parts: dict[frozenset[int], dict[frozenset[int], Characters]] = {}
        for position, symbol in enumerate(machine.code):
            if isinstance(symbol, int):
                self._callers.setdefault(symbol, []).append(position)

    def run(self) -> Cost:
        self._seconds, places = max(self._trying, default=0), []
        for reading in self._places():
            if self._seconds > MAX_SECONDS:
                break
            self._follow(reading)
            places.append(reading)
        for reading in heapq.nlargest(WIDEST_PLACES, places, self._breadth) if self._seconds <= MAX_SECONDS else ():
            self._seconds = max(self._seconds, self._spreading(reading))
        return Cost(self._seconds, self._certain)

    def _places(self) -> Iterator[_Reading]:
        """The start, and wherever a rule is used."""
        machine = self._machine
        if (root := machine.numbers.get("root")) is not None:
            yield _Reading(root, frozenset(((start,), 1) for start in machine.starts[root]))
        for position, (symbol, rule) in enumerate(zip(machine.code, machine.owners, strict=True)):
            if isinstance(symbol, int) and rule not in machine.copies:
                yield from self._in_callers(_Reading(rule, frozenset({((position,), 1)})))

    def _follow(self, start: _Reading) -> None:
        readings = [start]
        for _ in range(SEARCHED_CHARACTERS):
            found = [later for reading in readings for step in self._steps(reading) for later in self._in_callers(step)]
            if not found or self._seconds > MAX_SECONDS:
                return
            self._certain &= len(found) <= SEARCHED_TEXTS
            # Of the best, one is chosen for its stacks and the others for their ways.
            found.sort(key=lambda reading: (len(reading.ways), reading.share))
            readings = [found.pop()]
            found.sort(key=lambda reading: sum(ways for _, ways in reading.ways))
            readings += found[1 - SEARCHED_TEXTS :]
        self._certain = False

    def _steps(self, reading: _Reading) -> Iterator[_Reading]:
        """Counts the cost of the reading, and gives those after each character that leaves more than one way."""
        machine, opened = self._machine, Counter[Stack]()
        if (key := (reading.rule, reading.kind, reading.ways)) in self._seen:
            return
        self._seen.add(key)
        for stack, ways in reading.ways:
            machine.spend(len(machine.open(stack)))
            for one in filter(None, machine.open(stack)):
                opened[one] += ways
        by_class: dict[int, list[tuple[Stack, int]]] = {}
        afresh, continued = 0.0, reading.seconds
        for stack, ways in opened.items():
            by_class.setdefault(number := self._class_at[stack[-1]], []).append((after := machine.after(stack), ways))
            trying, opening = self._trying[number], self._opening(after)
            afresh += trying + opening
            continued += ways * (trying * reading.share + opening)
        multiplies = max(Counter(stack[-1] for stack in opened).values(), default=0) > MAX_DEPTHS
        if multiplies:
            self._seconds = math.inf
        elif reading.length <= SUDDEN_CHARACTERS or (reading.is_one_run and reading.kind in (_SPACE, _PUNCTUATION)):
            self._seconds = max(self._seconds, afresh, continued)
        self._certain &= max(afresh, continued) <= SLOW_SECONDS
        for members, characters in self._divided(frozenset(by_class)).items():
            kind, matching = min(members), [pair for number in members for pair in by_class.get(number, ())]
            same_token, after_it = kind == reading.kind, Counter[Stack]()
            machine.spend(1 + len(matching))
            for stack, ways in matching:
                after_it[stack] += ways if same_token else 1
            if after_it.total() > 1:
                letters = sum(min(high, 0x7F) - low + 1 for low, high in characters if low < 0x80) * (kind == _LETTER)
                yield _Reading(
                    rule=reading.rule,
                    ways=frozenset(after_it.items()),
                    kind=kind,
                    share=(reading.share if same_token else 1) * (0.8 if letters > 9 else 0.15),
                    seconds=continued if same_token else afresh,
                    length=reading.length + 1,
                    is_one_run=reading.is_one_run and (same_token or reading.length <= 1),
                )

    def _breadth(self, reading: _Reading) -> float:
        """How many tokens go on from here, and over how many stacks."""
        tops = [one[-1] for stack, _ in reading.ways for one in self._machine.open(stack) if one]
        return len(tops) * sum(self._frequencies[self._class_at[top]] for top in tops)

    def _spreading(self, start: _Reading) -> float:
        """Seconds to follow all tokens at once. A way is followed if at least one token takes it."""
        machine, seconds = self._machine, 0.0
        tokens = {stack: float(self._vocabulary) for stack, _ in start.ways}
        ways = dict.fromkeys(tokens, 1.0)
        for _ in range(SUDDEN_CHARACTERS):
            later_tokens, later_ways = defaultdict[Stack, float](float), defaultdict[Stack, float](float)
            for stack, count in tokens.items():
                if count < 1:
                    continue
                taken = min(ways[stack], count)
                machine.spend(len(machine.open(stack)))
                for one in filter(None, machine.open(stack)):
                    seconds += taken * self._opening(after := machine.after(one)[-SEARCHED_CALLERS:])
                    later_tokens[after] += count * self._frequencies[self._class_at[one[-1]]]
                    later_ways[after] += taken
            # No more tokens go on than there are. What ambiguity adds to that is counted by the search.
            excess = max(1, sum(later_tokens.values()) / max(1, 0.8 * sum(tokens.values())))
            tokens, ways = {stack: count / excess for stack, count in later_tokens.items()}, later_ways
        return seconds

    def _opening(self, stack: Stack) -> float:
        count = len(self._machine.open(stack))
        return count * (_OPEN + count * _COMPARE)

    def _divided(self, classes: frozenset[int]) -> dict[frozenset[int], Characters]:
        if classes not in self._parts:
            self._parts[classes] = self._machine.divide(_KINDS | {n: self._characters[n] for n in classes})
        return self._parts[classes]

    def _in_callers(self, reading: _Reading, depth: int = 0) -> Iterator[_Reading]:
        """Where the rule can end, what may follow depends on who called it."""
        machine = self._machine
        machine.spend(len(reading.ways))
        can_end = any(() in machine.open(stack) for stack, _ in reading.ways)
        returns = self._returns_of(reading.rule) if can_end else []
        if not returns or depth == SEARCHED_CALLERS:
            self._certain &= not returns
            yield reading
            return
        for position in returns:
            ways = frozenset(((position, *stack), count) for stack, count in reading.ways)
            yield from self._in_callers(replace(reading, rule=machine.owners[position], ways=ways), depth + 1)

    def _returns_of(self, rule: int) -> list[int]:
        if rule not in self._returns:
            machine, rules, returns = self._machine, [rule], []
            seen = {rule}
            for callee in rules:
                for position in self._callers.get(callee, ()):
                    machine.spend(1)
                    owner = machine.owners[position]
                    if machine.code[position + 1] is None:
                        rules += [owner] * (owner not in seen)
                        seen.add(owner)
                    elif owner not in machine.copies:
                        returns.append(position + 1)
            self._returns[rule] = returns
        return self._returns[rule]


def _frequency(characters: Characters) -> float:
    return sum(
        share * max(0, min(high, last) - max(low, first) + 1) / (last - first + 1)
        for (first, last), share in _FREQUENCIES.items()
        for low, high in characters
    )
