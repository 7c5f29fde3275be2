"""Conversations, exchanges and changes as the JSON values that the routes, the commands and the exports share."""

from typing import Any, NamedTuple

from asgi_recorder._apis import caches
from asgi_recorder._apis.turns import ToolResult, Turn, to_plain
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations import cache
from asgi_recorder._conversations.differences import Change, first_change
from asgi_recorder._conversations.new_turns import new_turns
from asgi_recorder._conversations.request import Request
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import Step
from asgi_recorder._record.media import with_inline
from asgi_recorder._record.record import Stored, ended_at
from asgi_recorder._record.stats import RecordSums, as_sampled, sample_rate_of
from asgi_recorder._record.tool_calls import is_tool_call

Json = dict[str, Any]

_QUICK_BYTES, _QUICK_ITEMS = 32 * 1024, 16
"""More than this is parsed off the event loop."""
_MAX_MODELS = 32


class Counted(NamedTuple):
    """What an exchange adds to its conversation's totals, beside its record's fields."""

    seq: int
    tool_errors: int
    is_missed: bool


class Totals:
    """One conversation's entry in the list. Give it the exchanges oldest first."""

    def __init__(self) -> None:
        self._sums, self._models, self._sample_rate = RecordSums(), dict[str, None](), 1.0
        self._json: Json = {"title": "", "count": 0, "errors": 0, "tool_errors": 0, "misses": 0, "run_id": None}

    def add(self, stored: Stored, counted: Counted, fields: Json) -> None:
        totals, self._sample_rate = self._json, min(self._sample_rate, sample_rate_of(fields))
        if not totals["count"]:
            totals |= {"id": stored.id, "started_at": stored.started_at, "ended_at": stored.started_at}
        if totals["count"] < 2 and not totals["title"]:  # the first may only warm up, as Codex's does
            totals["title"] = jsonlib.loads(stored.preview)
        self._sums.add(fields)
        if not is_tool_call(fields):
            self._models[stored.model] = None
            totals["errors"] += fields["state"] == "failed"
        totals["count"] += 1
        totals["ended_at"] = max(totals["ended_at"], ended_at(fields))
        totals["tool_errors"] += counted.tool_errors
        totals["misses"] += counted.is_missed
        totals["run_id"] = totals["run_id"] or fields.get("run_id")
        totals["last_id"] = stored.id

    def result(self) -> Json:
        """Empty if it was given none."""
        if not self._json["count"]:
            return {}
        sums = {name: getattr(self._sums, name) for name in ("tokens", "cost", "unpriced", "uncounted")}
        sums |= as_sampled(self._sample_rate)
        return {"id": self._json["id"], **self._json, "models": list(self._models)[:_MAX_MODELS], **sums}


class Exchange:
    """An exchange beside the one that it continues."""

    def __init__(self, step: Step, stored: Stored, previous: Stored | None, scanner: Scanner) -> None:
        """`previous` is the record of `step.previous_id`. If that has gone, the exchange is shown as a first one."""
        self.step = step if previous or step.tried_id else Step(step.seq, step.id, step.digest, step.is_repeated)
        self.stored, self._previous, self._scanner = stored, previous, scanner

    @property
    def is_heavy(self) -> bool:
        """Whether its views should be made off the event loop."""
        size = self.stored.size + (self._previous.size if self._previous else 0)
        prompts = [digest.prompt for digest in (self.step.digest, self.step.previous) if digest]
        return size > _QUICK_BYTES or sum(prompt.last.items for prompt in prompts) > _QUICK_ITEMS

    def changes(self) -> Json:
        step = self.step
        change = None if _is_known_to_extend(step) else self._change()
        verdict, expected, size = cache.verdict_of(step), cache.expected_tokens(step), step.digest.input_tokens
        if step.previous is None:
            kind, added_tokens = "first", size
        else:
            is_comparable = step.digest.prompt.previous_reply_id or (
                step.digest.prompt.whole and step.previous.prompt.whole
            )
            kind = "extended" if is_comparable and not change else "changed"
            added_tokens = None if size is None or expected is None else size - expected
        return {
            "previous_id": step.previous_id,
            "prompt": "repeated" if step.is_repeated else kind,
            "change": change and {name: value for name, value in change._asdict().items() if name != "cause"},
            "cache": {
                "verdict": verdict,
                "cached_tokens": step.digest.cached_tokens,
                "expected_tokens": expected,
                "reason": self._reason(change) if verdict in cache.MISSES else None,
            },
            "added": {"turns": step.count_new()[0], "tokens": added_tokens},
        }

    def request(self) -> Request:
        return Request(self.stored, self.step.digest.prompt, self._scanner)

    def turns(self) -> list[Turn]:
        return new_turns(self.step, self.stored, self._previous, self._scanner)

    def to_json(self, with_turns: bool = False) -> Json:
        """Its entry in a conversation's `exchanges`."""
        turns = self.turns() if with_turns or self.step.count_failed_tools() else []
        results = [part for turn in turns for part in turn.parts if isinstance(part, ToolResult)]
        found: Json = jsonlib.loads(self.stored.to_summary()) | self.changes()
        found |= {"missed": cache.is_missed(self.step), "tool_errors": [one.name for one in results if one.is_error]}
        if not with_turns:
            return found
        is_whole = self._previous is None and not self.step.tried_id
        return found | {"turns": to_plain(with_inline(turns, self.stored, has_whole_request=is_whole))}

    def _change(self) -> Change | None:
        assert self._previous and self.step.previous
        old = Request(self._previous, self.step.previous.prompt, self._scanner)
        return first_change(old, self.request(), self.step.digest.rules)

    def _reason(self, change: Change | None) -> str:
        reply = jsonlib.loads_object(self.stored.response or b"") if self.step.digest.states_cause else {}
        is_cut = any(stored.fields().get("truncated") for stored in (self.stored, self._previous) if stored)
        return cache.reason_for(self.step, change, caches.stated_cause(reply), is_cut)


def needs_bodies(step: Step) -> bool:
    """Whether its `Exchange` reads them even when it is not asked for turns."""
    return needs_previous_bodies(step) or step.count_failed_tools() > 0 or step.digest.states_cause


def needs_previous_bodies(step: Step) -> bool:
    return not _is_known_to_extend(step) or (step.depth is None and step.count_failed_tools() > 0)


def _is_known_to_extend(step: Step) -> bool:
    """Whether the hashes alone show that no change is to be found."""
    if step.previous is None:
        return True
    now, before = step.digest.prompt, step.previous.prompt
    return not (now.whole and before.whole) or (now.setup == before.setup and now.keeps_history_of(before))
