"""Estimates what a JSON schema costs where llama.cpp holds a reply to it with a GBNF grammar, as it does a tool call.

Each branch of an `anyOf` has stacks of its own for as long as the text fits it. So we follow the branches side by
side into their items and properties, and count how many are alive at one value. Objects part at once where their
first properties differ in name or in constant value, which is how most unions are written.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gguf_engine._constraints import patterns
from gguf_engine._constraints.costs import ENDLESS, Cost, cost_of, cost_of_stacks
from gguf_engine._constraints.grammars import parse
from gguf_engine._constraints.limits import Refused
from gguf_engine._constraints.machine import Budget, TooIntricate
from gguf_engine._constraints.schemas import Schema, listed, target

MAX_ALIKE = 32
"""Branches that read one string or number. Their ways meet again after it, so within a token they multiply."""
STACKS = 4
"""That one branch has open at a time, for white space, escapes and the like."""

_ANY: Schema = {}


def cost_of_schema(root: Schema, vocabulary: int, budget: Budget) -> Cost:
    try:
        return _cost_of_schema(root, vocabulary, budget)
    except (TooIntricate, Refused):
        return ENDLESS


def _cost_of_schema(root: Schema, vocabulary: int, budget: Budget) -> Cost:
    cost, seen, unread = Cost(), set(), [[root]]
    pattern_costs: dict[str, Cost] = {}
    while unread and not cost.is_too_high:
        branches = [branch for schema in unread.pop() for branch in _branches(schema, root)]
        budget.spend(len(branches))
        if (key := frozenset(Counter(map(id, branches)).items())) in seen:
            continue
        seen.add(key)
        alike = Counter(
            kind for branch in branches for kind in ("string", "number", "integer") if _may_be(branch, kind)
        )
        alike.update(repr(value) for branch in branches for value in _values(branch) or ())
        if max(alike.values(), default=0) > MAX_ALIKE:
            return ENDLESS
        budget.spend(stacks := sum(map(_stacks, branches)))
        seconds = cost_of_stacks(stacks, vocabulary).seconds
        for pattern in (branch["pattern"] for branch in branches if isinstance(branch.get("pattern"), str)):
            if pattern not in pattern_costs:
                pattern_costs[pattern] = _cost_of_pattern(pattern, vocabulary, budget)
            seconds += pattern_costs[pattern].seconds
            cost |= pattern_costs[pattern]
        cost |= Cost(seconds)
        for inner in (*_items(branches), *_properties(branches, root)):
            budget.spend(len(inner))
            unread.append(inner)
    return cost


def loosened(schema: Schema) -> Schema:
    """The arguments' names and types alone."""
    loose: Schema = {}
    for name, inner in _map(schema.get("properties")).items():
        loose[name] = {"type": kind} if isinstance(kind := _map(inner).get("type"), str) else {}
    return {"type": "object", "properties": loose, "required": _needed(schema)} if loose else {"type": "object"}


def _branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Their number and depth have been checked."""
    # llama.cpp merges the parts of an `allOf` into one object, which has no more ways than they have side by side.
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in listed(schema.get(keyword))]
    parts += listed(target(schema, root))
    for part in parts:
        yield from _branches(part, root)
    if not parts or "properties" in schema:
        yield schema


def _values(branch: Schema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch["enum"] if isinstance(branch.get("enum"), list) else None


def _may_be(branch: Schema, kind: str) -> bool:
    if "type" in branch or _values(branch) is not None:
        return _values(branch) is None and kind in str(branch["type"])
    implied = {"object": "properties" in branch, "array": "items" in branch or "prefixItems" in branch}
    return implied.get(kind, False) or not any(implied.values())


def _map(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _needed(branch: Schema) -> list[str]:
    names = set(map(str, branch["required"])) if isinstance(branch.get("required"), list) else set()
    return [name for name in _map(branch.get("properties")) if name in names]


def _stacks(branch: Schema) -> int:
    if (values := _values(branch)) is not None:
        return len(values)
    return max(STACKS, len(_map(branch.get("properties"))) - len(_needed(branch)))


def _items(branches: list[Schema]) -> Iterator[list[Schema]]:
    arrays = [branch for branch in branches if _may_be(branch, "array")]
    rows = [listed(array.get("prefixItems")) + listed(array.get("items")) or [_ANY] for array in arrays]
    for position in range(max(map(len, rows), default=0)):
        yield [row[min(position, len(row) - 1)] for row in rows if position < len(row) or len(row) == 1]


def _properties(branches: list[Schema], root: Schema) -> Iterator[list[Schema]]:
    for group in _together([branch for branch in branches if _may_be(branch, "object")], root):
        named: dict[str, list[Schema]] = {}
        others = []
        for branch in group:
            for name, inner in _map(branch.get("properties")).items():
                named.setdefault(name, []).extend(listed(inner) or [_ANY])
            extra = branch.get("additionalProperties", "properties" not in branch)
            others += listed(extra) or [_ANY] * bool(extra)
        yield from (inner + others * (len(group) > 1) for inner in named.values())
        yield others


def _together(objects: list[Schema], root: Schema) -> Iterator[list[Schema]]:
    """The groups that can still be alive after the first property's value."""
    groups: dict[str, dict[str | None, list[Schema]]] = {}
    anywhere = [branch for branch in objects if not _needed(branch)]
    for branch in objects:
        for name in _needed(branch)[:1]:
            options = list(itertools.islice(_branches(_map(branch["properties"][name]), root), 2))
            values = _values(options[0]) if len(options) == 1 else None
            for value in set(map(repr, values)) if values else [None]:
                groups.setdefault(name, {}).setdefault(value, []).append(branch)
    for by_value in groups.values():
        free = by_value.get(None, []) + anywhere
        yield from ((free if value is None else group + free) for value, group in by_value.items())
    if anywhere:
        yield anywhere


def _cost_of_pattern(pattern: str, vocabulary: int, budget: Budget) -> Cost:
    try:
        return cost_of(parse(f'root ::= ({patterns.as_grammar(pattern)}) "\\""'), vocabulary, budget)
    except Refused:
        # llama.cpp takes any string for a pattern that it cannot read.
        return Cost(certain=False)
