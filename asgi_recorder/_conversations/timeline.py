"""The steps of a run, and where its time went.

A tool runs between the reply that calls it and the request that brings its result. So tools that one reply called
together have the same times, and one whose result never came is no step.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from asgi_recorder._apis.turns import Error, ToolCall, ToolResult, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import plain_question
from asgi_recorder._conversations.roles import Exchange, Roles
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Json
from asgi_recorder._record.record import Stored, ended_at, label

P = TypeVar("P")

_MAX_TEXT_CHARS = 1000
_OWN_KEYS = ("state", "status_code", "ttft_ms", "tokens", "cost", "cost_missing")


class _Open(NamedTuple):
    """A tool call that waits for its result."""

    id: str
    step: Json


class Timeline:
    """Give it the exchanges oldest first."""

    def __init__(self, now: float) -> None:
        self._now, self._roles = now, Roles()
        self._steps: list[Json] = []
        self._models: dict[str, Json] = {}
        """By their ids."""
        self._open: dict[str, list[_Open]] = {}
        """By the id of the exchange whose reply has them."""
        self._answered_at: dict[str, float] = {}
        self._results: set[int] = set()
        """Their hashes. A branch, a fork or a compacted history brings some of them again."""

    def add(
        self, stored: Stored, fields: Json, conversation: str | None, step: Step, turns: list[Turn], tried: str | None
    ) -> None:
        """`turns` are those that are new in it. `tried` is the id of the try before it."""
        is_in_flight = fields["state"] == "in_flight"
        errors = [part for turn in turns for part in turn.parts if isinstance(part, Error)]
        before = self._models.get(tried or step.previous_id or "")
        purpose = "compaction" if str(fields.get("url")).endswith("/compact") else fields.get("purpose")
        model = self._models[stored.id] = {
            "kind": "model",
            "key": stored.id,
            "name": stored.model,
            "started_at": stored.started_at,
            "duration_ms": _milliseconds(self._now - stored.started_at)
            if is_in_flight
            else fields.get("duration_ms") or 0,
            "failed": fields["state"] == "failed",
            "id": stored.id,
            "conversation": conversation,
            "retry_of": tried,
            "role": purpose if purpose in ("compaction", "side") else None,
            "previous_model": before["name"] if before and before["name"] != stored.model else None,
            **{key: fields.get(key) for key in _OWN_KEYS},
            "cause": stored.cause_id,
            "title": jsonlib.loads(stored.preview),
            "error": label(errors[0].message or " ".join(errors[0].codes), _MAX_TEXT_CHARS) if errors else None,
        }
        is_subagent = purpose == "subagent"
        # A sub-agent that inherits its parent's history has made-up results for the calls that are still running.
        if step.previous and not (step.is_retry or (is_subagent and self._roles.starts_subagent(step))):
            self._add_results(model, step, _parts(turns, "request", ToolResult))
        self._steps.append(model)
        calls = {f"{stored.id}/{number}": call for number, call in enumerate(_parts(turns, "response", ToolCall))}
        self._open[stored.id] = waiting = [_Open(call.id, _tool(key, call, model)) for key, call in calls.items()]
        for result in _parts(turns, "response", ToolResult):
            if called := _take(waiting, result):
                called |= {"started_at": stored.started_at, "failed": result.is_error, "by_provider": True}
                self._steps.append(called | {"result_in": stored.id})
        if conversation:
            self._roles.add(Exchange(conversation, step, turns, calls, ended_at(model), tried, is_subagent))

    def steps(self) -> list[Json]:
        """In order of start."""
        self._roles.decide(self._answered_at)
        parents = {line.parent.key for line in self._roles.lines if line.parent}
        unanswered = [one.step for waiting in self._open.values() for one in waiting if one.step["key"] in parents]
        steps, compactions = self._steps + unanswered, set(self._roles.compactions)
        for step in reversed(steps):
            own = self._roles.line_of.get(_exchange_of(step))
            step |= {"parent": own and own.parent and own.parent.key, "depth": own.depth if own else 0}
            if step["kind"] == "model":
                if step["id"] in compactions:
                    compactions.add(step["retry_of"])
                step["role"] = step["role"] or (
                    "compaction" if step["id"] in compactions else own.role if own else "main"
                )
        return sorted(steps, key=lambda step: step["started_at"])

    def _add_results(self, model: Json, step: Step, results: list[ToolResult]) -> None:
        """A call that was made before the run, or that its client made up, has no time of its own."""
        waiting = self._open.get(step.previous_id or "", [])
        for number, result in enumerate(results):
            is_new = (known := hash((result.id, plain_question(result)))) not in self._results
            self._results.add(known)
            if called := _take(waiting, result):
                called["duration_ms"] = _milliseconds(model["started_at"] - called["started_at"])
                called["started_at"] = min(called["started_at"], model["started_at"])
                self._answered_at[called["key"]] = model["started_at"]
            elif is_new and (result.is_error or step.previous_id not in self._models):
                called = _tool(f"{model['id']}/result/{number}", ToolCall(result.id, result.name, ""), model)
                called |= {"started_at": model["started_at"], "called_by": step.previous_id}
            else:
                continue
            self._steps.append(called | {"failed": result.is_error, "result_in": model["id"]})


def time_of(steps: list[Json], started_at: float, run_ended_at: float) -> Json:
    """Calls that overlap count once, and a model's time counts before a tool's, such as that of a sub-agent."""
    total = _milliseconds(run_ended_at - started_at)
    model = min(_covered(step for step in steps if step["kind"] == "model"), total)
    busy = min(_covered(steps), total)
    return {"total_ms": total, "model_ms": model, "tool_ms": round(busy - model, 3), "other_ms": round(total - busy, 3)}


def _covered(steps: Iterable[Json]) -> float:
    """In milliseconds, of steps that are in order of start."""
    seconds = until = 0.0
    for step in steps:
        seconds += max(ended_at(step) - max(step["started_at"], until), 0)
        until = max(until, ended_at(step))
    return _milliseconds(seconds)


def _tool(key: str, call: ToolCall, model: Json) -> Json:
    return {
        "kind": "tool",
        "key": key,
        "name": label(call.name),
        "started_at": ended_at(model),
        "duration_ms": 0.0,
        "failed": False,
        "conversation": model["conversation"],
        "arguments": label(call.arguments, _MAX_TEXT_CHARS),
        "called_by": model["id"],
        "result_in": None,
        "by_provider": False,
    }


def _exchange_of(step: Json) -> str:
    """A step's key begins with the id of the exchange in which it was first seen."""
    return str(step["id"] if step["kind"] == "model" else step["key"].rpartition("/")[0].removesuffix("/result"))


def _take(waiting: list[_Open], result: ToolResult) -> Json | None:
    """Some clients replace the ids of calls, and some APIs have none."""
    by_name = [one for one in waiting if one.step["name"] == label(result.name)]
    for found in (
        [one for one in by_name if one.id == result.id],
        [one for one in waiting if one.id == result.id],
        by_name if result.name else waiting[:1],
    ):
        if found:
            waiting.remove(found[0])
            return found[0].step
    return None


def _parts(turns: list[Turn], source: str, kind: type[P]) -> list[P]:
    return [part for turn in turns if turn.source == source for part in turn.parts if isinstance(part, kind)]


def _milliseconds(seconds: float) -> float:
    return round(max(seconds, 0) * 1000, 3)
