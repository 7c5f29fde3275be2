"""A grammar as llama.cpp runs it: each way to read the text so far is a stack of positions in the rules."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from gguf_engine._constraints.grammars import Element, Repeat, Rule

LAST_CHARACTER = 0x10FFFF
MAX_WORK = 1_000_000
"""Steps of following the grammars of one request, which come to about two seconds."""

Characters = tuple[tuple[int, int], ...]
Symbol = int | Characters | str
"""A rule's number, one character of these ranges, or an element that is kept as it was written."""
Stack = tuple[int, ...]

ANY: Characters = ((0, LAST_CHARACTER),)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_ONE = re.compile(_CHARACTER, re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {r"\t": 9, r"\n": 10, r"\r": 13}


class TooIntricate(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self._left = MAX_WORK

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise TooIntricate


class Machine:
    def __init__(
        self,
        rules: dict[str, Rule],
        budget: Budget,
        longest: int,
        kept: Callable[[Element], str | None] = lambda _: None,
    ) -> None:
        """No repetition is written out more than `longest` times. An element for which `kept` gives text is that."""
        self.numbers = {name: number for number, name in enumerate(rules)}
        self.code: list[Symbol | None] = []
        """All alternatives in a row, each ended by `None`."""
        self.owners: list[int] = []
        """The rule of each position."""
        self.starts: list[list[int]] = [[] for _ in rules]
        self.copies: set[int] = set()
        """Rules that stand for the middle of a counted repetition, and so are just like their neighbours."""
        self.widths: dict[Characters, int] = {}
        """How many members a class was written with, all of which llama.cpp goes through."""
        self.spend, self._longest, self._kept = budget.spend, longest, kept
        self._opened: dict[Stack, list[Stack]] = {}
        for number, rule in enumerate(rules.values()):
            alternatives = [
                [s for element in sequence for s in self._symbols(element)] for sequence in rule.alternatives
            ]
            self._define(number, alternatives)

    def open(self, stack: Stack) -> list[Stack]:
        """The stacks with a character on top that this one stands for. The empty one is among them if it can end."""
        if (known := self._opened.get(stack)) is not None:
            return known
        opened, seen, unread = [], set(), [stack]
        while unread:
            if (current := unread.pop()) in seen:
                continue
            seen.add(current)
            self.spend(1 + len(current) // 16)
            symbol = self.code[current[-1]] if current else ""
            if symbol is None:
                unread.append(current[:-1])
            elif isinstance(symbol, int):
                rest = self.after(current)
                unread += [(*rest, start) for start in self.starts[symbol]]
            else:
                opened.append(current)
        self._opened[stack] = opened
        return opened

    def after(self, stack: Stack) -> Stack:
        """With the symbol on top read."""
        following = stack[-1] + 1
        return stack[:-1] if self.code[following] is None else (*stack[:-1], following)

    def divide(self, sets: Mapping[int, Characters]) -> dict[frozenset[int], Characters]:
        """The characters, by which of the sets they are in."""
        edges: dict[int, set[int]] = {}
        for key, characters in sets.items():
            for low, high in characters:
                edges.setdefault(low, set()).add(key)
                edges.setdefault(high + 1, set()).add(key)
        inside, parts = frozenset[int](), dict[frozenset[int], list[tuple[int, int]]]()
        for low, end in itertools.pairwise(sorted(edges)):
            if inside := inside ^ edges[low]:
                parts.setdefault(inside, []).append((low, end - 1))
            self.spend(1 + len(inside) // 8)
        return {keys: tuple(ranges) for keys, ranges in parts.items()}

    def _symbols(self, element: Element) -> list[Symbol]:
        if text := self._kept(element):
            return [text]
        symbols = list[Symbol]([self.numbers.get(element.rule, ())] if element.rule else _characters(element.text))
        if element.text.startswith("[") and isinstance(characters := symbols[0], tuple):
            self.widths[characters] = max(self.widths.get(characters, 0), len(_RANGE.findall(element.text[1:-1])))
        for repeat in element.repeats:
            symbols = self._repeated(symbols, repeat)
        return symbols

    def _repeated(self, symbols: list[Symbol], repeat: Repeat) -> list[Symbol]:
        optional = 1 if repeat.most is None else min(repeat.most - repeat.least, self._longest)
        rest: list[Symbol] = []
        for copy in range(optional):
            number = len(self.starts)
            self.starts.append([])
            self._define(number, [[*symbols, *([number] if repeat.most is None else rest)], []])
            rest = [number]
            if 1 < copy < optional - 1:
                self.copies.add(number)
        self.spend(len(symbols) * min(repeat.least, self._longest) // 8)
        return symbols * min(repeat.least, self._longest) + rest

    def _define(self, number: int, alternatives: list[list[Symbol]]) -> None:
        for symbols in alternatives:
            self.starts[number].append(len(self.code))
            self.code += [*symbols, None]
            self.owners += [number] * (len(symbols) + 1)
            self.spend(1 + len(symbols) // 8)


def merged(ranges: Iterable[tuple[int, int]]) -> Characters:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        elif low <= high:
            result.append((low, high))
    return tuple(result)


def inverted(ranges: Iterable[tuple[int, int]]) -> Characters:
    edges = [-1, *itertools.chain(*merged(ranges)), LAST_CHARACTER + 1]
    return merged((low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True))


def _characters(text: str) -> Iterator[Characters]:
    if text.startswith('"'):
        yield from (((code, code),) for code in map(_code, _ONE.findall(text[1:-1])))
    elif text.startswith("[^"):
        yield inverted(_class(text[2:-1]))
    else:
        # A token may be any text.
        yield _class(text[1:-1]) if text.startswith("[") else ANY


def _class(members: str) -> Characters:
    return merged((_code(first), _code(last or first)) for first, last in _RANGE.findall(members))


def _code(written: str) -> int:
    return int(written[2:], 16) if len(written) > 2 else _ESCAPES.get(written, ord(written[-1]))
