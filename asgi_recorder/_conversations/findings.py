"""What went wrong in a run, and what that wasted. There is one finding for one cause, however many calls it spoiled."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from asgi_recorder._apis.prompts import TOKEN_LIMIT_REASONS
from asgi_recorder._apis.tokens import Tokens, as_count
from asgi_recorder._apis.turns import ToolCall, ToolResult, Turn
from asgi_recorder._conversations import cache
from asgi_recorder._conversations.contents import TOOLS, identity_of
from asgi_recorder._conversations.context import Context
from asgi_recorder._conversations.loops import Loop, Loops
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._cost.rates import PricedPrompt
from asgi_recorder._record.record import label

KINDS = ("loop", "cache_miss", "large_result", "unused_tools", "cut_off")

_LARGE_SHARE, _LARGE_PROMPT = 0.25, 10_000
_LEAST_CALLS_FOR_UNUSED = 5
_MAX_NAMED = 5
_NUMBERS = re.compile(r"[\d.,]+ \w+")


class Seen(NamedTuple):
    """One record of a run."""

    exchange: Exchange
    step: Step
    """It continues a record that is a step of the run, where a call has two."""
    fields: Json
    turns: list[Turn]
    """Those that are new in it."""
    tokens: Tokens
    cost: float | None
    priced: PricedPrompt | None

    @property
    def id(self) -> str:
        return self.exchange.stored.id


class Waste(NamedTuple):
    tokens: int | None
    cost: float | None


@dataclass
class _Finding:
    kind: str
    id: str
    message: str = ""
    step: str = ""
    wastes: list[Waste] = field(default_factory=list)
    """One for each call."""
    count: int = 0

    def to_json(self) -> Json:
        """A sum is unknown if any of its terms is."""
        tokens, costs = [one.tokens for one in self.wastes], [one.cost for one in self.wastes]
        return {
            "kind": self.kind,
            "id": self.id,
            "message": self.message,
            "cost": round(math.fsum(filter(None, costs)), 12) if costs and None not in costs else None,
            "tokens": sum(filter(None, tokens)) if tokens and None not in tokens else None,
            "count": self.count or len(self.wastes),
            "step": self.step or self.id,
        }


class _Miss(NamedTuple):
    id: str
    previous_started_at: float
    started_at: float
    reason: str
    waste: Waste


def waste_order(finding: Json) -> tuple[float, int]:
    return -(finding["cost"] or 0), -(finding["tokens"] or 0)


class Findings:
    """Give it the records oldest first."""

    def __init__(self) -> None:
        self._loops, self._misses = Loops(), list[_Miss]()
        self._spent: dict[str, Waste] = {}
        self._cut_off: dict[Hashable, _Finding] = {}
        self._large: dict[int, _Finding] = {}
        """Those that have no message were never large enough."""
        self._new_results: set[int] = set()
        """One that came before the run is a finding of the run that it came in."""
        self._tools = _ToolUse()

    def add_counts(self, seen: Seen) -> None:
        """For every record, since of a call that is recorded twice either may have the counts."""
        step = seen.exchange.step
        if not (step.previous and cache.is_missed(step)):
            return
        reason = seen.exchange.changes()["cache"]["reason"]
        start, end = seen.tokens["cached"] or 0, min(cache.expected_tokens(step) or 0, seen.tokens["input"] or 0)
        if reason.startswith(cache.UNEXPLAINED) or end <= start:
            return
        cost = seen.priced and max(0.0, seen.priced.cost_of(start, end) - (end - start) * seen.priced.rates.cached)
        times = step.previous.started_at, step.digest.started_at
        self._misses.append(_Miss(seen.id, *times, reason, Waste(end - start, cost)))

    def add_step(self, seen: Seen, context: Context | None) -> None:
        """`context` is `None` for a call whose prompt no model read."""
        input, output = seen.tokens["input"], seen.tokens["output"]
        self._spent[seen.id] = Waste(None if input is None else input + (output or 0), seen.cost)
        self._loops.add(seen.step, seen.turns)
        self._tools.add(seen, context)
        parts = (part for turn in seen.turns for part in turn.parts)
        self._new_results.update(identity_of(part) for part in parts if isinstance(part, ToolResult))
        if context:
            self._add_results(seen, context)
            if str(seen.fields.get("finish_reason")).lower() in TOKEN_LIMIT_REASONS:
                self._add_cut_off(seen)

    def result(self, steps: list[Json], step_of: dict[str, str], is_partial: bool) -> list[Json]:
        """Dearest first. `step_of` has the step of each record that is none itself."""
        compactions = [step["started_at"] for step in steps if step.get("role") == "compaction"]
        found = [
            *map(self._of_loop, self._loops.found.values()),
            *self._of_misses(compactions),
            *self._of_large_results(steps),
            *([] if is_partial else self._tools.unused()),
            *map(_with_others, self._cut_off.values()),
        ]
        keys = {step["key"] for step in steps}
        for finding in found:
            finding.step = finding.step if finding.step in keys else step_of.get(finding.id, finding.id)
        return sorted((finding.to_json() for finding in found), key=waste_order)

    def _of_loop(self, loop: Loop) -> _Finding:
        call, outcome = loop.third, "failed in the same way" if loop.has_failed else "gave the same result"
        arguments = f"the arguments {call.shown}" if call.shown not in ("", "{}") else "no arguments"
        message = f"{call.name} was called {loop.longest} times in a row with {arguments}, and {outcome} each time."
        wastes = [self._spent[id] for id in loop.needless]
        return _Finding("loop", call.exchange, message, call.step, wastes, loop.longest)

    def _of_misses(self, compactions: list[float]) -> Iterable[_Finding]:
        """A compaction changes the prompt on purpose, to make it cheaper."""
        by_cause: dict[str, list[_Miss]] = {}
        for miss in self._misses:
            if not any(miss.previous_started_at <= at <= miss.started_at for at in compactions):
                by_cause.setdefault(_NUMBERS.sub("", miss.reason), []).append(miss)
        for first, *others in by_cause.values():
            wastes = [one.waste for one in (first, *others)]
            calls = f" over {len(wastes)} calls" if others else ""
            message = f"The cache missed {sum(one.tokens or 0 for one in wastes):,} tokens{calls}. {first.reason}"
            yield _Finding("cache_miss", first.id, message, wastes=wastes)

    def _add_results(self, seen: Seen, context: Context) -> None:
        """A result is at the end of the prompt that brings it. Later it is taken to be cached, if as much was."""
        for result, tokens in context.largest.items():
            if result.identity not in self._new_results:
                continue
            is_new = result.identity not in self._large
            finding = self._large.setdefault(result.identity, _Finding("large_result", seen.id, step=result.name))
            start = max(0, context.tokens - tokens if is_new else (seen.tokens["cached"] or 0) - tokens)
            finding.wastes.append(Waste(tokens, seen.priced and seen.priced.cost_of(start, start + tokens)))
            if not finding.message and context.tokens >= _LARGE_PROMPT and tokens > _LARGE_SHARE * context.tokens:
                finding.message = (
                    f"One result of {result.name or 'a tool'} is about {tokens:,} tokens, "
                    f"{tokens / context.tokens:.0%} of a prompt of {context.tokens:,}."
                )

    def _of_large_results(self, steps: list[Json]) -> Iterable[_Finding]:
        for finding in (one for one in self._large.values() if one.message):
            tools = [one["key"] for one in steps if one.get("result_in") == finding.id and one["name"] == finding.step]
            finding.step = tools[0] if len(tools) == 1 else ""
            finding.message += f" It was sent in {len(finding.wastes)} calls." if len(finding.wastes) > 1 else ""
            yield finding

    def _add_cut_off(self, seen: Seen) -> None:
        """A request for one token only probes a quota, or reads a label."""
        request, output = seen.exchange.request(), seen.tokens["output"]
        limit = as_count(request.dialect.settings(request.settings()).get("max_tokens"))
        if limit is not None and limit <= 1:
            return
        message = f"A reply of {seen.exchange.stored.model or 'the model'} ended at its token limit"
        message += (
            f" of {limit:,}" if limit and limit == (output or limit) else f", after {output:,} tokens" if output else ""
        )
        finding = _Finding("cut_off", seen.id, f"{message}.")
        self._cut_off.setdefault((seen.exchange.stored.model, limit), finding).wastes.append(self._spent[seen.id])


def _with_others(finding: _Finding) -> _Finding:
    finding.message += f" So did {len(finding.wastes) - 1} more." if len(finding.wastes) > 1 else ""
    return finding


class _ToolUse:
    """A provider's own tools are left out, since a reply need not show that they were used."""

    def __init__(self) -> None:
        self._called, self._calls, self._input = set[str](), 0, 0
        self._tokens, self._costs, self._unpriced = Counter[str](), dict[str, float](), set[str]()
        self._first_in: dict[str, str] = {}

    def add(self, seen: Seen, context: Context | None) -> None:
        self._called |= {label(part.name) for turn in seen.turns for part in turn.parts if isinstance(part, ToolCall)}
        if context is None:
            return
        self._calls, self._input = self._calls + 1, self._input + context.tokens
        tools = {key.name: tokens for key, tokens in context.parts.items() if key.kind == TOOLS and key.name}
        whole = sum(tools.values())
        rate = seen.priced.cost_of(0, whole) / whole if seen.priced and whole else None  # they begin the prompt
        for name in tools.keys() - context.built_in:
            self._first_in.setdefault(name, seen.id)
            self._tokens[name] += tools[name]
            self._costs[name] = self._costs.get(name, 0) + tools[name] * (rate or 0)
        if rate is None:
            self._unpriced |= tools.keys()

    def unused(self) -> list[_Finding]:
        names = sorted(self._tokens.keys() - self._called, key=lambda name: (-self._tokens[name], name))
        tokens = sum(self._tokens[name] for name in names)
        if self._calls < _LEAST_CALLS_FOR_UNUSED or tokens <= _LARGE_SHARE * self._input:
            return []
        cost = math.fsum(self._costs[name] for name in names) if self._unpriced.isdisjoint(names) else None
        listed = ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else "")
        message = (
            f"{len(names)} of {len(self._tokens)} tools {'were' if names[1:] else 'was'} never used in {self._calls} "
            f"calls, and took about {tokens / self._input:.0%} of the input: {listed}."
        )
        return [_Finding("unused_tools", self._first_in[names[0]], message, "", [Waste(tokens, cost)], self._calls)]
