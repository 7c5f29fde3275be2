"""What fills the prompt of each call, in whole tokens that add up to the server's count.

Every part has a range. All parts are put at the same place in their ranges, the one at which they add up to the count,
and are scaled only where no place does. So the count tells how finely the tokenizer splits text, and how much an image
took.

A request is mostly the one before it. So the contents of recent histories and lists of tools are remembered by their
hashes, and only the items that follow are read.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import reduce
from typing import NamedTuple

from asgi_recorder._apis import dialect_for_request, dialect_named, prompts
from asgi_recorder._apis.tokens import from_usage
from asgi_recorder._apis.turns import ToolCall, ToolResult, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations import contents
from asgi_recorder._conversations.contents import UNKNOWN, Contents, Key, Result, Sizer
from asgi_recorder._conversations.estimate import Size
from asgi_recorder._conversations.layout import Group
from asgi_recorder._conversations.request import Request
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._record.record import label
from asgi_recorder._record.stats import counts_of
from asgi_recorder._record.tool_calls import is_tool_call

_NOT_STORED = "A request is not stored, so its parts are unknown."
_UNREADABLE = "A request is not in a known form. It is counted as user."
_NO_PROMPT = "A call to a tool server has no prompt."
_MAX_REMEMBERED = 256
_CLAUDES_TOOL_PROMPT = Size(0, 0, 700)
"""Anthropic adds a system prompt of its own to a request that has tools."""
_MOST_EXCESS = 2
"""A count that is more than this many times the most that was expected is the work of media, if there is any."""


class Context(NamedTuple):
    tokens: int
    is_counted: bool
    parts: dict[Key, int]
    """Empty if the request is not stored."""
    notes: set[str]
    largest: dict[Result, int]
    """The tokens of its largest results."""
    built_in: set[str]

    def by_kind(self) -> dict[str, int]:
        kinds = Counter[str]()
        for key, tokens in self.parts.items():
            kinds[key.kind] += tokens
        return dict(kinds.most_common())

    def to_json(self) -> Json:
        total = ContextSum()
        total.add(self)
        return total.result()


class ContextSum:
    def __init__(self) -> None:
        self.tokens, self.parts = 0, Counter[Key]()
        self._is_counted, self._notes, self._left_out = True, set[str](), 0

    def add(self, context: Context) -> None:
        self.tokens += context.tokens
        self.parts.update(context.parts)
        self._is_counted &= context.is_counted
        self._notes |= context.notes
        self._left_out += 0 if context.parts else context.tokens

    def result(self) -> Json:
        notes = sorted(self._notes)
        if self.parts and self._left_out:
            notes.append(f"The parts leave out {self._left_out:,} tokens.")
        ordered = sorted(self.parts.items(), key=lambda part: (-part[1], part[0].kind, part[0].name or ""))
        parts = [{"kind": key.kind, "name": key.name, "tokens": tokens} for key, tokens in ordered]
        return {"tokens": self.tokens, "counted": self._is_counted, "parts": parts, "note": " ".join(notes) or None}


def prompt_tokens(fields: Json) -> dict[str, int | None]:
    """The server's counts, also where they are counted on another record of the same call."""
    tokens = counts_of(fields.get("tokens"))
    if tokens["input"] == 0 and isinstance(usage := fields.get("usage"), dict):
        return from_usage(usage, dialect_named(fields.get("api", "")).is_cache_apart) or tokens
    return tokens


class Contexts:
    """Give it an exchange after the one that it continues, where the server keeps their history."""

    def __init__(self) -> None:
        self._sizer = Sizer()
        self._known: dict[Hashable, Contents] = {}
        """The one that was used last is last."""

    def lacks_history_of(self, exchange: Exchange) -> bool:
        step = exchange.step
        return bool(leans_on_previous(step) and step.previous_id and step.previous_id not in self._known)

    def add(self, exchange: Exchange, fields: Json, turns: list[Turn]) -> Context:
        """`turns` are those that are new in it."""
        if is_tool_call(fields):
            return Context(0, True, {}, {_NO_PROMPT}, {}, set())
        tokens, reply = prompt_tokens(fields), [turn for turn in turns if turn.source == "response"]
        found = self._of_prompt(exchange, fields, reply, tokens["reasoning"] or 0)
        if not any(size.most for size in found.all_sizes().values()):
            if not exchange.stored.request_size:
                return Context(tokens["input"] or 0, tokens["input"] is not None, {}, {_NOT_STORED}, {}, set())
            # To an empty history, as in a call that warms up, the server can only have added a prompt of its own.
            is_empty = bool(exchange.step.digest.prompt.history.key)
            found.add(Key(contents.SYSTEM if is_empty else contents.USER), UNKNOWN, "" if is_empty else _UNREADABLE)
        if exchange.step.digest.rules.needs_mark and exchange.step.digest.prompt.has_tools:
            found.add(Key(contents.SYSTEM), _CLAUDES_TOOL_PROMPT)
        for name in _run_by_provider(reply, found.built_in):
            found.add(Key(contents.RESULTS, label(name) or None), UNKNOWN, contents.RAN_BY_PROVIDER)
        return _fitted(found, tokens["input"])

    def _of_prompt(self, exchange: Exchange, fields: Json, reply: list[Turn], reasoning_tokens: int) -> Contents:
        step, request = exchange.step, exchange.request()
        dialect, prompt = dialect_named(fields.get("api", "")), request.prompt
        if prompt.history.key or prompt.whole:
            setup = Contents(
                self._of_members(request, ("tools", prompt.setup.tools), request.tools),
                self._of_members(request, ("settings", prompt.setup), request.settings),
            )
            leading = self._of_members(
                request, ("leading", prompt.setup.system), lambda: {prompt.history.key: request.system_messages()}
            )
            history = Contents(leading, self._of_history(request))
        else:
            body = jsonlib.loads_object(exchange.stored.request)
            setup, history = Contents(), self._sizer.of_request(dialect_for_request(dialect, body), body)
        if leans_on_previous(step):
            if not (kept := self._known.get(step.previous_id)):
                (kept := Contents()).add(Key(contents.USER), UNKNOWN, contents.ON_SERVER)
            history = Contents(kept, history)
        if dialect.can_be_fetched:
            said = self._sizer.of_reply([turn for turn in reply if turn.role != "error"], reasoning_tokens)
            is_compaction = contents.COMPACTED in said.notes
            self._keep(step.id, said if is_compaction else Contents(history, said))
        return Contents(setup, history)

    def _of_members(self, request: Request, key: Hashable, read: Callable[[], Json]) -> Contents:
        return self._remembered((request.dialect, key), lambda: self._sizer.of_request(request.dialect, read()))

    def _of_history(self, request: Request) -> Contents:
        prompt, history = request.prompt, request.prompt.history
        known = next((group for group in reversed(prompt.recent) if group.exact in self._known), Group())

        def read() -> Contents:
            items = request.items_between(known, prompt.last)
            new = self._sizer.of_request(request.dialect, {history.key: items if history.is_list else items[0]})
            return Contents(self._known[known.exact], new) if known.items else new

        return self._remembered(prompt.last.exact, read) if prompt.recent else Contents()

    def _remembered(self, key: Hashable, read: Callable[[], Contents]) -> Contents:
        return self._keep(key, self._known.pop(key) if key in self._known else read())

    def _keep(self, key: Hashable, found: Contents) -> Contents:
        self._known[key] = found
        if len(self._known) > _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return found


def leans_on_previous(step: Step) -> bool:
    return bool(step.digest.prompt.previous_reply_id or step.digest.is_fetch)


def _run_by_provider(reply: list[Turn], built_in: set[str]) -> set[str]:
    parts = [part for turn in reply for part in turn.parts]
    searches = {name for name in prompts.SEARCHES if any(one.startswith(name) for one in built_in)}
    called = {part.name for part in parts if isinstance(part, ToolCall)}
    names = {part.name for part in parts if isinstance(part, ToolResult)} | (called & searches)
    return names - {""} or names


def _fitted(found: Contents, count: int | None) -> Context:
    sizes = found.all_sizes()
    whole = reduce(Size.plus, sizes.values())
    tokens = round(whole.likely) if count is None else count
    if (media := sizes.get(Key(contents.MEDIA))) and media.most and tokens > _MOST_EXCESS * whole.most:
        sizes[Key(contents.MEDIA)], whole = media.plus(UNKNOWN), whole.plus(UNKNOWN)
    position = whole.position_of(tokens)
    if whole.at(position) < 1:
        position = 1
    scale = tokens / whole.at(position)
    parts = _rounded({key: size.at(position) * scale for key, size in sizes.items()}, tokens)
    largest = {result: round(result.size.at(position) * scale) for result in found.largest}
    return Context(tokens, count is not None, parts, found.notes, largest, found.built_in)


def _rounded(exact: dict[Key, float], total: int) -> dict[Key, int]:
    """The largest fractions are rounded up, and as many as it takes. A part of no tokens is left out."""
    whole = {key: int(tokens) for key, tokens in exact.items()}
    by_fraction = sorted(exact, key=lambda key: whole[key] - exact[key])
    for key in by_fraction[: max(0, total - sum(whole.values()))]:
        whole[key] += 1
    whole[max(whole, key=whole.__getitem__)] += total - sum(whole.values())  # what floats lose of a huge count
    return {key: tokens for key, tokens in whole.items() if tokens}
