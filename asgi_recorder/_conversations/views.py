"""Conversations, exchanges and changes as the JSON values that the routes, the commands and the exports share."""

import dataclasses
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations import cache
from asgi_recorder._conversations.differences import Change, Request, first_change
from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.index import Step
from asgi_recorder._conversations.layout import Group, Scanner, items_between, turns_of_items
from asgi_recorder._dialects import caches, dialect_named
from asgi_recorder._dialects.turns import Part, Text, ToolCall, ToolResult, Turn, to_plain
from asgi_recorder._records.record import Record, Stored
from asgi_recorder._records.stats import Sums
from asgi_recorder._records.turns import name_results, response_turns, turns_of

Json = dict[str, Any]

_QUICK_BYTES = 32 * 1024
_MAX_MODELS = 32


class Totals:
    """One conversation's entry in the list. Give it the exchanges oldest first."""

    def __init__(self) -> None:
        self._sums = Sums()
        self._json: Json = {}

    def is_heavy_for(self, step: Step, stored: Stored) -> bool:
        """The title is read from the first request."""
        return not self._json and stored.is_heavy

    def add(self, step: Step, stored: Stored) -> None:
        fields = stored.fields()
        self._json = totals = self._json or {
            "id": stored.id,
            "title": jsonlib.loads(stored.to_summary())["preview"],
            "count": 0,
            "models": [],
            "started_at": stored.started_at,
            "ended_at": stored.started_at,
            "errors": 0,
            "tool_errors": 0,
            "misses": 0,
            "run_id": None,
        }
        self._sums.add(fields)
        totals["count"] += 1
        if stored.model not in totals["models"] and len(totals["models"]) < _MAX_MODELS:
            totals["models"].append(stored.model)
        ended_at = round(stored.started_at + (fields.get("duration_ms") or 0) / 1000, 6)
        totals["ended_at"] = max(totals["ended_at"], ended_at)
        totals["errors"] += fields.get("state") == "failed"
        totals["tool_errors"] += step.count_new("failures") + step.digest.reply_failures
        if cache.expected_tokens(step.digest, step.previous):
            totals["misses"] += cache.verdict_of(step.digest, step.previous) in cache.MISSES
        totals["run_id"] = totals["run_id"] or fields.get("run_id")
        totals["last_id"] = stored.id

    def result(self) -> Json:
        """Empty if it was given none."""
        sums = self._sums
        return self._json and self._json | {"tokens": sums.tokens, "cost": sums.cost, "unpriced": sums.unpriced}


@dataclasses.dataclass
class Exchange:
    """An exchange beside the one that it continues. Only the bytes that are new or have changed are parsed."""

    step: Step
    stored: Stored
    previous: Stored | None
    """The record of `step.previous_id`; `None` also if it has gone."""
    scanner: Scanner

    def __post_init__(self) -> None:
        if self.previous is None:
            self.step = Step(self.step.id, self.step.digest, is_repeated=self.step.is_repeated)

    @property
    def is_heavy(self) -> bool:
        """Whether its views should be made off the event loop."""
        if self.previous is None or not self._stands() or (group := self.step.sent_back) is None:
            return self.stored.size > _QUICK_BYTES
        replies = sum(one.size - one.request_size for one in (self.stored, self.previous))
        return self.step.digest.last.end - group.end + replies > _QUICK_BYTES or self.stored.request_size > 2**22

    def changes(self) -> Json:
        step, digest, before = self.step, self.step.digest, self.step.previous
        change = None if self._stands() else self._change()
        reason = None
        if (verdict := cache.verdict_of(digest, before)) in cache.MISSES:
            stated = caches.stated_cause(jsonlib.loads_object(self.stored.response or b""))
            is_cut = any(one and one.fields().get("truncated") for one in (self.stored, self.previous))
            reason = cache.reason_for(digest, before, change, stated, is_cut)
        expected, size = cache.expected_tokens(digest, before), digest.input_tokens
        kind = "repeated" if step.is_repeated else "first" if before is None else "changed" if change else "extended"
        return {
            "previous_id": step.previous_id,
            "prompt": kind,
            "change": change and {name: getattr(change, name) for name in Change._fields if name != "cause"},
            "cache": {
                "verdict": verdict,
                "cached_tokens": digest.cached_tokens,
                "expected_tokens": expected,
                "reason": reason,
            },
            "added": {
                "turns": step.count_new("turns") + (0 if before else digest.system_turns),
                "tokens": size if before is None else None if size is None or expected is None else size - expected,
            },
        }

    def to_json(self, with_turns: bool = False) -> Json:
        """Its entry in a conversation's `exchanges`."""
        has_failures = self.step.count_new("failures") or self.step.digest.reply_failures
        turns = self.turns() if with_turns or has_failures else []
        failed = [part.name for turn in turns for part in turn.parts if isinstance(part, ToolResult) and part.is_error]
        found: Json = jsonlib.loads(self.stored.to_summary()) | self.changes() | {"tool_errors": failed}
        return found | {"turns": to_plain(turns)} if with_turns else found

    def turns(self) -> list[Turn]:
        """Those of its request that the conversation has not had, then its reply's and its error's."""
        if self.previous is None:
            return turns_of(self.stored.to_record())
        answered = _reply_of(self.previous)
        turns = [] if self.step.is_retry else self._request_turns(answered)
        turns += [] if self.step.is_retry and self.step.digest.is_fetch else _reply_of(self.stored)
        name_results([*answered, *turns])
        return turns

    def _stands(self) -> bool:
        """Whether the hashes show that all which the previous request sent is sent again."""
        digest, before = self.step.digest, self.step.previous
        if before is None or not (digest.prompt and before.prompt):
            return True
        is_kept = any(group.exact == before.last.exact for group in digest.recent)
        return digest.parts == before.parts and (is_kept or bool(digest.previous_reply_id))

    def _change(self) -> Change | None:
        assert self.previous and self.step.previous
        old, new = self._request(self.previous, self.step.previous), self._request(self.stored, self.step.digest)
        return old and new and first_change(old, new, self.step.digest.rules.drops_billing_block)

    def _request(self, stored: Stored, digest: Digest) -> Request | None:
        layout = self.scanner.scan(dialect_named(digest.dialect), data := stored.request)
        is_cut = bool(stored.fields().get("truncated"))
        return layout and Request(stored.model, data, layout, is_cut, bool(digest.previous_reply_id))

    def _request_turns(self, answered: list[Turn]) -> list[Turn]:
        digest, before, depth = self.step.digest, self.step.previous, self.step.depth
        assert before and self.previous
        if not digest.recent:
            return []
        data, dialect = self.stored.request, dialect_named(digest.dialect)

        def between(first: Group, last: Group) -> list[Turn]:
            items = items_between(data, digest.start + first.end, digest.start + last.end)
            return turns_of_items(dialect, digest.key, items, digest.is_list)

        if depth is None:
            return between(Group(), digest.last)
        groups, turns = [Group(), *digest.recent], []
        is_shorter = digest.groups - depth <= before.groups and not self.stored.fields().get("truncated")
        if is_shorter or depth + 2 > len(digest.recent) < digest.groups:
            old, new = self._request(self.previous, before), self._request(self.stored, digest)
            assert old and new
            groups, known = [Group(), *new.layout.groups], {group.gist for group in old.layout.groups}
            # What stands in place of a compacted history is new, though it comes before the reply.
            for first, group in zip(groups, groups[1 : -depth - 1] if is_shorter else (), strict=False):
                turns += [one for one in between(first, group) if one.role == "user"] * (group.gist not in known)
        if all(reply.continuation != groups[-depth - 1].context for reply in before.replies):
            turns += _additions(between(groups[-depth - 2], groups[-depth - 1]), answered)
        return turns + between(groups[-depth - 1], groups[-1])


def _reply_of(stored: Stored) -> list[Turn]:
    response, error = (body and body.decode(errors="replace") for body in (stored.response, stored.error))
    record = Record(id=stored.id, api=stored.fields().get("api", ""), response=response or None, error=error or None)
    return response_turns(record, {})


def _additions(sent_back: list[Turn], answered: list[Turn]) -> list[Turn]:
    """What a client put into a reply that it sent back: text after the reply's, such as an observation, and calls."""
    parts = [part for turn in answered for part in turn.parts]
    text = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    names = {part.name for part in parts if isinstance(part, ToolCall)}
    added: list[Part] = []
    for part in sent_back[-1].parts if sent_back else ():
        if isinstance(part, ToolCall) and part.name not in names:
            added.append(part)
        elif isinstance(part, Text) and text and (rest := part.text.partition(text)[2].strip()):
            added.append(Text(rest))
    return [Turn("assistant", added)] if added else []
