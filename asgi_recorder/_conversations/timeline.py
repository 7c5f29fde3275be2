"""The steps of a run, and where its time went.

A tool whose call to its server was recorded has that record's times. Any other runs between the reply that calls it and
the request that brings its result. So those that one reply called together have the same times, and one whose result
never came is no step.
"""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple, TypeVar

from asgi_recorder._apis.turns import Error, ToolCall, ToolResult, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.contents import text_of
from asgi_recorder._conversations.fingerprints import plain_question
from asgi_recorder._conversations.roles import Exchange, Roles
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Json
from asgi_recorder._record.record import Stored, ended_at, label
from asgi_recorder._record.tool_calls import Outline, likeness

P = TypeVar("P")

_MAX_TEXT_CHARS = 1000
_MAX_REPLIES_BACK = 64
_OWN_KEYS = ("state", "status_code", "ttft_ms", "tokens", "cost", "cost_missing")


class _Open(NamedTuple):
    """A tool call that waits for its result."""

    id: str
    name: str
    """The model's name for the tool."""
    outline: Outline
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
        self._asked: dict[str, list[_Open]] = {}
        """The same, with those that have their result."""
        self._answered_at: dict[str, float] = {}
        self._results: set[int] = set()
        """Their hashes. A branch, a fork or a compacted history brings some of them again."""

    def add(
        self, stored: Stored, fields: Json, conversation: str | None, step: Step, turns: list[Turn], tried: str | None
    ) -> None:
        """`turns` are those that are new in it. `tried` is the id of the try before it."""
        before = self._models.get(tried or step.previous_id or "")
        purpose = "compaction" if str(fields.get("url")).endswith("/compact") else fields.get("purpose")
        model = self._models[stored.id] = {
            "kind": "model",
            "key": stored.id,
            "name": stored.model,
            "started_at": stored.started_at,
            "duration_ms": self._duration(stored, fields),
            "failed": fields["state"] == "failed",
            "id": stored.id,
            "conversation": conversation,
            "retry_of": tried,
            "role": purpose if purpose in ("compaction", "side") else None,
            "previous_model": before["name"] if before and before["name"] != stored.model else None,
            **{key: fields.get(key) for key in _OWN_KEYS},
            "cause": stored.cause_id,
            "title": jsonlib.loads(stored.preview),
            "error": _error_in(turns),
        }
        is_subagent = purpose == "subagent"
        # A sub-agent that inherits its parent's history has made-up results for the calls that are still running.
        if step.previous and not (step.is_retry or (is_subagent and self._roles.starts_subagent(step))):
            self._add_results(model, step, _parts(turns, "request", ToolResult))
        self._steps.append(model)
        calls = {f"{stored.id}/{number}": call for number, call in enumerate(_parts(turns, "response", ToolCall))}
        waiting = [
            _Open(one.id, label(one.name), Outline.of(one), _tool(key, one, model)) for key, one in calls.items()
        ]
        self._open[stored.id], self._asked[stored.id] = waiting, waiting.copy()
        for result in _parts(turns, "response", ToolResult):
            if called := _take(waiting, result):
                called |= {"started_at": stored.started_at, "failed": result.is_error, "by_provider": True}
                self._steps.append(called | {"result_in": stored.id})
        if conversation:
            self._roles.add(Exchange(conversation, step, turns, calls, ended_at(model), tried, is_subagent))

    def add_tool_call(self, stored: Stored, fields: Json, turns: list[Turn]) -> None:
        """Of a record of a call to a tool server. It fills in the step of the model's call that asked for it."""
        call = next(iter(_parts(turns, "request", ToolCall)), ToolCall("", fields["tool"], ""))
        step = self._asked_for(Outline.of(call), fields.get("called_by"))
        if step is None:
            caller = self._models.get(fields.get("called_by", ""), {"id": None, "conversation": None})
            self._steps.append(step := _tool(stored.id, call, caller | {"started_at": stored.started_at}))
        elif "id" in step:  # the last try is the one whose result the model gets
            self._steps.append(step | {"key": step["id"]})
        elif step["result_in"] is None:
            self._steps.append(step)
        said = [text_of(part) for result in _parts(turns, "response", ToolResult) for part in result.parts]
        step |= {
            "called_as": step.get("called_as", step["name"]),
            "name": fields["tool"],
            "started_at": stored.started_at,
            "duration_ms": self._duration(stored, fields),
            "failed": fields["state"] == "failed",
            "arguments": label(call.arguments, _MAX_TEXT_CHARS),
            "id": stored.id,
            "state": fields["state"],
            "status_code": fields.get("status_code"),
            "cause": stored.cause_id,
            "result": label("\n".join(text[: _MAX_TEXT_CHARS + 1] for text in said), _MAX_TEXT_CHARS),
            "error": _error_in(turns),
        }

    def steps(self) -> list[Json]:
        """In order of start."""
        self._roles.decide(self._answered_at)
        parents = {line.parent.key for line in self._roles.lines if line.parent}
        waiting = [one.step for waiting in self._open.values() for one in waiting]
        unanswered = [step for step in waiting if step["key"] in parents and "id" not in step]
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

    def _duration(self, stored: Stored, fields: Json) -> float:
        if fields["state"] == "in_flight":
            return _milliseconds(self._now - stored.started_at)
        return fields.get("duration_ms") or 0

    def _asked_for(self, made: Outline, caller: str | None) -> Json | None:
        """A record names its caller unless another process recorded that, or its reply had not ended yet."""
        if caller:
            calls = [one for one in self._asked.get(caller, ()) if not one.step["by_provider"]]
        else:
            calls = [
                one
                for waiting in islice(reversed(self._open.values()), _MAX_REPLIES_BACK)
                for one in waiting
                if "id" not in one.step
            ]
        best = max(calls, key=lambda one: (likeness(one.outline, made), "id" not in one.step), default=None)
        return best.step if best and likeness(best.outline, made) else None

    def _add_results(self, model: Json, step: Step, results: list[ToolResult]) -> None:
        """A call that was made before the run, or that its client made up, has no time of its own."""
        waiting = self._open.get(step.previous_id or "", [])
        for number, result in enumerate(results):
            is_new = (known := hash((result.id, plain_question(result)))) not in self._results
            self._results.add(known)
            if called := _take(waiting, result):
                self._answered_at[called["key"]] = model["started_at"]
                if "id" in called:
                    called |= {"failed": called["failed"] or result.is_error, "result_in": model["id"]}
                    continue
                called["duration_ms"] = _milliseconds(model["started_at"] - called["started_at"])
                called["started_at"] = min(called["started_at"], model["started_at"])
            elif is_new and (result.is_error or step.previous_id not in self._models):
                called = _tool(f"{model['id']}/result/{number}", ToolCall(result.id, result.name, ""), model)
                called |= {"started_at": model["started_at"], "called_by": step.previous_id}
            else:
                continue
            called |= {"failed": result.is_error, "result_in": model["id"]}
            self._steps.append(called)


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
    if step["kind"] == "tool" and "id" in step:
        return step["called_by"] or ""
    return str(step["id"] if step["kind"] == "model" else step["key"].rpartition("/")[0].removesuffix("/result"))


def _take(waiting: list[_Open], result: ToolResult) -> Json | None:
    """Some clients replace the ids of calls, and some APIs have none."""
    by_name = [one for one in waiting if one.name == label(result.name)]
    for found in (
        [one for one in by_name if one.id == result.id],
        [one for one in waiting if one.id == result.id],
        by_name if result.name else waiting[:1],
    ):
        if found:
            waiting.remove(found[0])
            return found[0].step
    return None


def _error_in(turns: list[Turn]) -> str | None:
    errors = [part for turn in turns for part in turn.parts if isinstance(part, Error)]
    return label(errors[0].message or " ".join(errors[0].codes), _MAX_TEXT_CHARS) if errors else None


def _parts(turns: list[Turn], source: str, kind: type[P]) -> list[P]:
    return [part for turn in turns if turn.source == source for part in turn.parts if isinstance(part, kind)]


def _milliseconds(seconds: float) -> float:
    return round(max(seconds, 0) * 1000, 3)
