"""Checks the JSON schemas of one request, and adjusts them in place so that llama.cpp holds a reply to them."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from gguf_engine._constraints import patterns
from gguf_engine._constraints.limits import MAX_CHOICES, MAX_EXPANSION, Refused, repetitions

MAX_OPTIONAL = 256
"""Of one object. llama.cpp writes out every run of them, which takes time with the cube of their number."""
MAX_PROPERTIES = 1000
MAX_NAME = 256
MAX_LITERAL = 10_000
MAX_INDIRECTION = 50
MAX_DEPTH = 400
"""With every definition inside the one before, which is how deep a compiler's stack can get."""
LARGEST_COUNT = 100_000
LARGEST_INTEGER = 10**18
LARGEST_MINIMUM = 10**14 - 1
"""From 16 digits on, llama.cpp writes a repetition whose minimum is above its maximum."""
STEP_DIGITS = 4
TOTALS = {
    "subschemas": 10_000,
    "references": 1000,
    "patterns": 300,
    "characters of patterns": 20_000,
    "enum values": 20_000,
    "pairs of optional properties": 100_000,
    "repeated elements": MAX_EXPANSION,
}

Schema = dict[str, Any]

_UNENFORCED = ("not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas", "propertyNames")
_COMBINERS = ("anyOf", "oneOf", "allOf")
_HOLDERS = ("items", "prefixItems", "additionalProperties", *_COMBINERS)
_MAPS = ("properties", "patternProperties")
_COUNTS = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties"))


class Unenforceable(Exception):
    """The message names what a strict schema has and llama.cpp would pass over."""


class Schemas:
    """The limits on totals hold over all the schemas that are checked, since they become one grammar."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()

    def check(self, root: Schema, *, strict: bool, whole_reply: bool = False) -> None:
        """The schema of a tool that is not strict loses only what would be unsafe."""
        followed: set[str] = set()
        choices: dict[int, int | None] = {}
        found: dict[int, Schema] = {}
        combined: set[int] = set()
        deepest: dict[str, int] = {}
        unread = [(root, "", 1)]
        while unread:
            schema, home, depth = unread.pop()
            self._spend("subschemas", 1)
            self._measure(schema)
            _check_step(schema, strict)
            self._count_choices(schema, root, choices, 0)
            found[id(schema)] = schema
            unread += [(inner, home, depth + 1) for inner in _subschemas(schema)]
            if (referred := target(schema, root)) is not None:
                deepest[home] = max(depth, deepest.get(home, 0))
                if schema["$ref"] not in followed:
                    self._spend("references", 1)
                    followed.add(schema["$ref"])
                    unread.append((referred, schema["$ref"], 1))
            for part in listed(schema.get("allOf")):
                combined |= {id(schema), id(part), id(target(part, root))}
        if sum(deepest.values()) > MAX_DEPTH:
            raise Refused(f"has references that could nest it more than {MAX_DEPTH} levels deep")
        for schema in found.values() if strict or whole_reply else ():
            _make_enforceable(schema, strict)
            if whole_reply and id(schema) not in combined:
                _close(schema)

    @property
    def subschemas(self) -> int:
        return self._spent["subschemas"]

    @property
    def patterns(self) -> int:
        return self._spent["patterns"]

    def _spend(self, what: str, amount: int) -> None:
        self._spent[what] += amount
        if self._spent[what] > TOTALS[what]:
            raise Refused(f"brings the request to more than {TOTALS[what]:,} {what}")

    def _measure(self, schema: Schema) -> None:
        if isinstance(kinds := schema.get("type"), list) and len(set(map(str, kinds))) < len(kinds):
            raise Refused("names a `type` twice in one list")
        for keywords in _COUNTS:
            self._spend("repeated elements", _count(schema, *keywords))
        _check_range(schema)
        if isinstance(pattern := schema.get("pattern"), str):
            self._spend("patterns", 1)
            self._spend("repeated elements", patterns.measure(pattern))
            self._spend("characters of patterns", len(pattern))
        values = schema["enum"] if isinstance(schema.get("enum"), list) else []
        self._spend("enum values", len(values))
        if any(len(str(value)) > MAX_LITERAL for value in (*values, schema.get("const"))):
            raise Refused(f"has a `const` or `enum` value of more than {MAX_LITERAL:,} characters")
        _check_numbers([values, schema.get("const")])
        if isinstance(properties := schema.get("properties"), dict):
            if len(properties) > MAX_PROPERTIES:
                raise Refused(f"has an object of {len(properties):,} properties, and the limit is {MAX_PROPERTIES:,}")
            if max(map(len, properties), default=0) > MAX_NAME:
                raise Refused(f"has a property whose name is over {MAX_NAME} characters")
            if (optional := len(properties.keys() - _required(schema))) > MAX_OPTIONAL:
                raise Refused(f"has an object of {optional:,} optional properties, and the limit is {MAX_OPTIONAL}")
            self._spend("pairs of optional properties", optional * (optional - 1) // 2)

    def _count_choices(self, schema: Schema, root: Schema, known: dict[int, int | None], depth: int) -> int:
        """The alternatives for one value, with references written out. `None` marks those being counted."""
        if count := known.get(id(schema)):
            return count
        if id(schema) in known:
            raise Refused("has a `$ref` that leads back to itself with no object or array between")
        if depth > MAX_INDIRECTION:
            raise Refused(f"has more than {MAX_INDIRECTION} references or combinations inside each other")
        known[id(schema)] = None
        parts = [part for keyword in _COMBINERS for part in listed(schema.get(keyword))]
        parts += listed(target(schema, root))
        count = sum(self._count_choices(part, root, known, depth + 1) for part in parts)
        count += len(schema["enum"]) if isinstance(schema.get("enum"), list) else 0
        if count > MAX_CHOICES:
            raise Refused(f"has more than {MAX_CHOICES:,} alternatives for one value")
        if "allOf" in schema:
            self._check_merged(schema, root)
        known[id(schema)] = count or 1
        return count or 1

    def _check_merged(self, schema: Schema, root: Schema) -> None:
        """llama.cpp makes one object of the parts of an `allOf`, and compiles their properties anew for it."""
        count, parts = 0, listed(schema["allOf"])
        for part in parts:
            parts += listed(target(part, root)) + listed(part.get("anyOf")) + listed(part.get("oneOf"))
            count += len(part["properties"]) if isinstance(part.get("properties"), dict) else 0
            inside = [part]
            for inner in inside:
                self._spend("subschemas", 1)
                inside += _subschemas(inner)
        if count > MAX_OPTIONAL:
            raise Refused(f"has an `allOf` of {count:,} properties, and the limit is {MAX_OPTIONAL}")
        self._spend("pairs of optional properties", count * (count - 1) // 2)


def listed(value: Any) -> list[Schema]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _subschemas(schema: Schema) -> Iterator[Schema]:
    for keyword in _HOLDERS:
        yield from listed(schema.get(keyword))
    for keyword in _MAPS:
        if isinstance(members := schema.get(keyword), dict):
            yield from listed(list(members.values()))


def _required(schema: Schema) -> set[str]:
    return set(map(str, names)) if isinstance(names := schema.get("required"), list) else set()


def target(schema: Schema, root: Schema) -> Schema | None:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    if len(reference) > 4 * MAX_NAME:
        raise Refused(f"has a `$ref` of more than {4 * MAX_NAME:,} characters")
    node: Any = root
    for step in reference.split("/")[1:]:
        decoded = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, dict) and (step in node or decoded in node):
            node = node[step if step in node else decoded]
        elif isinstance(node, list) and step.isascii() and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        else:
            raise Refused(f"has the `$ref` {reference[:100]!r}, which leads nowhere")
    return node if isinstance(node, dict) else None


def _count(schema: Schema, low: str, high: str) -> int:
    for keyword in (low, high):
        if (value := schema.get(keyword)) is None:
            schema.pop(keyword, None)
        elif type(value) not in (int, float) or value < 0 or value != int(value):
            raise Refused(f"has a `{keyword}` that is not a whole number from 0 up")
        else:
            schema[keyword] = int(value)
    least, most = schema.get(low, 0), schema.get(high)
    if most is not None and most > LARGEST_COUNT:
        # No reply gets that far, and llama.cpp would read it into 32 bits.
        del schema[high]
    written = f"`{low}` {least}" + ("" if most is None else f" and `{high}` {most}")
    return repetitions(least, most, written) if least or most else 0


def _check_range(schema: Schema) -> None:
    bounds: dict[str, float] = {}
    for keyword, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        if type(value := schema.get(keyword)) not in (int, float):
            continue
        if sign * schema[keyword] > LARGEST_MINIMUM:
            raise Refused(f"has a `{keyword}` of {value}, and no bound may demand a number of more than 14 digits")
        if abs(schema[keyword]) > LARGEST_INTEGER:
            # As a 64-bit integer it would overflow.
            del schema[keyword]
        else:
            bounds[keyword] = schema[keyword]
    low, above = bounds.get("minimum", -math.inf), bounds.get("exclusiveMinimum", -math.inf)
    high, below = bounds.get("maximum", math.inf), bounds.get("exclusiveMaximum", math.inf)
    empty = low > high or max(low, above) >= below or above >= high
    if "integer" in str(schema.get("type")) and math.isfinite(max(low, above)):
        first = math.ceil(low) if low > above else math.floor(above) + 1
        empty = empty or first > high or first >= below
    if empty:
        shown = " and ".join(f"`{keyword}` {value}" for keyword, value in bounds.items())
        raise Refused(f"has {shown}, which no number satisfies")


def _check_numbers(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > LARGEST_INTEGER:
            raise Refused(f"has the literal {value}, and llama.cpp writes numbers of up to 18 digits")


def _check_step(schema: Schema, strict: bool) -> None:
    """llguidance can hang on a `multipleOf` of many digits."""
    step = schema.get("multipleOf", 1)
    digits = str(step).removesuffix(".0").replace(".", "") if type(step) in (int, float) and step else ""
    if digits.isdecimal() and len(digits) <= STEP_DIGITS:
        return
    if strict:
        raise Unenforceable(f"a `multipleOf` of {str(step)[:40]}")
    del schema["multipleOf"]


def _make_enforceable(schema: Schema, strict: bool) -> None:
    for keyword in _UNENFORCED if strict else ():
        if schema.get(keyword, False) is not False:
            raise Unenforceable(f"`{keyword}`")
    if isinstance(pattern := schema.get("pattern"), str):
        try:
            schema["pattern"] = patterns.rewrite(pattern)
        except patterns.CannotRewrite as part:
            if strict:
                raise Unenforceable(f"`{part}` in the `pattern` {pattern[:200]}") from None
            if patterns.needs_backtracking(pattern):
                del schema["pattern"]


def _close(schema: Schema) -> None:
    """A small model would make up further properties until its tokens ran out."""
    properties = schema.get("properties")
    named_elsewhere = schema.keys() & {"$ref", "patternProperties", "minProperties", *_COMBINERS}
    if properties and isinstance(properties, dict) and not named_elsewhere and _required(schema) <= properties.keys():
        schema.setdefault("additionalProperties", False)
