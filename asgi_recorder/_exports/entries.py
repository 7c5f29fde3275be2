"""The exchanges of one document, each with only what no earlier one has shown.

An exchange's JSON has only its new turns already. What conversations have in common is left out here: a system prompt,
a tool's definition, and what a gateway passes on. A text belongs to the first exchange that had it, so an entry comes
out the same when it is made again.
"""

import re
from collections.abc import Hashable
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from asgi_recorder._apis import caches
from asgi_recorder._apis.turns import ToolDefinition, Turn
from asgi_recorder._conversations.text_diff import ADDED
from asgi_recorder._exports import figures
from asgi_recorder._exports.changes import cache_in_words, difference_of, prompt_in_words
from asgi_recorder._exports.differences import Difference
from asgi_recorder._exports.figures import Facts, Json, known, listed
from asgi_recorder._exports.json_turns import turn_from_json
from asgi_recorder._exports.transcript import Section, sections, sections_for_reading
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._record.turns import turns_of

_NOT_LETTERS = re.compile(r"[\W\d]+")
_LONG_PROMPT_CHARS = 1000


class Problem(Enum):
    """What a reader looks for in a long conversation. The value is the title of their list."""

    ERROR = "Errors"
    FAILED_TOOL = "Failed tools"
    CACHE_MISS = "Cache misses"


class Heading(NamedTuple):
    title: str
    """Words of our own."""
    id: str
    facts: Facts


class Entry(NamedTuple):
    """One exchange, as a document or a terminal shows it."""

    title: str
    """Words of our own."""
    id: str
    problems: list[Problem]
    facts: Facts
    difference: Difference | None
    sections: list[Section]
    heading: Heading | None = None
    """Of the part of a run that it begins."""


class _SystemPrompt(NamedTuple):
    exact: int
    letters: int

    @classmethod
    def of(cls, text: str) -> "_SystemPrompt":
        return cls(hash(text), hash(_NOT_LETTERS.sub("", text)))


_NO_SYSTEM_PROMPT = _SystemPrompt.of("")


class Entries:
    def __init__(self, totals: Json) -> None:
        self.id: str = totals["id"]
        self.numbers: dict[str, int] = {}
        """By id, each exchange's place, from 1."""
        self._totals = totals
        self._first_with: dict[Hashable, str] = {}
        self._system_prompts: dict[str, _SystemPrompt] = {}

    def entry(self, exchange: Json, stored: Stored | None = None, cause: Stored | None = None) -> Entry:
        """It needs its `turns`. With its record it also has its tools, and a system prompt that changed."""
        record = Record.from_dict(exchange)
        facts, turns = self._facts(exchange, record), list(map(turn_from_json, exchange["turns"]))
        system = [] if exchange["previous_id"] else _leading_system_turns(turns)
        turns, tools = turns[len(system) :], []
        if stored and _may_have_other_setup(exchange):
            whole = turns_of(stored.to_record(), with_settings=True)
            tools = [part for turn in whole[:1] for part in turn.parts if isinstance(part, ToolDefinition)]
            system = _leading_system_turns([turn for turn in whole if turn.role != "settings"])
        if tools and not self._predecessor(exchange):
            facts.append(("Tools", ", ".join(tool.name or "(unnamed)" for tool in tools)))
        if cause and self._is_first(record.id, ("cause", cause.id)):
            facts += figures.cause_of(record, cause)

        new_tools = [
            tool for tool in tools if self._is_first(record.id, hash((tool.name, tool.description, tool.schema)))
        ]
        shown = sections(Turn("settings", list(new_tools))) if new_tools else []
        prompt, difference = self._system_prompt(exchange, _sections_of(system))
        for turn in turns:
            may_repeat = self._may_repeat(exchange, turn.source)
            prompt += [
                one for one in _sections_of([turn]) if self._is_first(record.id, hash(one.text)) or not may_repeat
            ]
        title = f"Exchange {self.numbers[record.id]}"
        return Entry(title, record.id, problems_of(exchange), known(facts), difference, shown + prompt)

    def _predecessor(self, exchange: Json) -> str | None:
        """The exchange whose tools and system prompt it has, unless they changed."""
        id: str | None = exchange["previous_id"]
        return id

    def _may_repeat(self, exchange: Json, source: str) -> bool:
        """Whether a text on this side of it that the document has had is a copy, and not said a second time."""
        return False

    def _is_first(self, id: str, key: Hashable) -> bool:
        return self._first_with.setdefault(key, id) == id

    def _facts(self, exchange: Json, record: Record) -> Facts:
        previous = self.numbers.get(exchange["previous_id"])
        is_completed = record.state == "completed"
        facts = [("Time", listed(figures.utc_time(figures.start_of(record)), figures.duration(record.duration_ms)))]
        if previous and previous != self.numbers[record.id] - 1:
            facts.append(("Continues", f"exchange {previous}"))
        if record.tool:
            facts.append(("Tool", record.tool))
        elif len(self._totals["models"]) > 1:
            facts.append(("Model", record.model))
        if not is_completed or record.truncated:
            facts.append(("Outcome", figures.outcome_in_words(record)))
        elif record.finish_reason:
            facts.append(("Finish", record.finish_reason))
        facts += [("Tokens", figures.tokens_in_words(record.tokens)), ("Cost", figures.cost_of(record))]
        if previous and exchange["cache"]["verdict"] != "unknown":
            facts += [("Cache", cache_in_words(exchange)), ("Reason", exchange["cache"]["reason"])]
        facts.append((Problem.FAILED_TOOL.value, ", ".join(name or "(unnamed)" for name in exchange["tool_errors"])))
        if not is_completed:
            facts += figures.reply_headers(record)
        if exchange["prompt"] in ("changed", "repeated"):
            facts.append(("Prompt", prompt_in_words(exchange)))
        return facts

    def _system_prompt(self, exchange: Json, found: list[Section]) -> tuple[list[Section], Difference | None]:
        """What to show of its system prompt, and of the difference. `found` is empty where the prompt was not read."""
        id, difference, text = exchange["id"], difference_of(exchange), "".join(one.text for one in found)
        before = self._system_prompts.get(self._predecessor(exchange) or "", _NO_SYSTEM_PROMPT)
        is_the_change = _changed_part(exchange) == caches.SYSTEM
        self._system_prompts[id] = now = _SystemPrompt.of(text) if found or is_the_change else before
        if now == before:
            return [], difference
        if difference and is_the_change and now.letters == before.letters:
            # A clock must not have a long prompt written out again on every turn.
            found = [] if difference.is_complete and len(text) > _LONG_PROMPT_CHARS else found
        elif difference and is_the_change and found and _added_chars(difference) > len(text) / 2:
            difference = None  # it would only say the same again
        if self._may_repeat(exchange, "request"):
            found = [one for one in found if self._once(id, one) is one]
        return [self._once(id, one) for one in found], difference

    def _once(self, id: str, section: Section) -> Section:
        first = self._first_with.setdefault((section.role, hash(section.text)), id)
        if first == id:
            return section
        return Section(section.role, f"[as in exchange {self.numbers[first]}]", place=section.place)


def problems_of(exchange: Json) -> list[Problem]:
    found = {
        Problem.ERROR: exchange["state"] == "failed",
        Problem.FAILED_TOOL: exchange["tool_errors"],
        Problem.CACHE_MISS: exchange["missed"],
    }
    return [problem for problem, is_found in found.items() if is_found]


def _changed_part(exchange: Json) -> str | None:
    return exchange["change"]["part"] if exchange["change"] else None


def _may_have_other_setup(exchange: Json) -> bool:
    """Only the first difference is named, and the model is compared before the tools and the system prompt."""
    return not exchange["previous_id"] or _changed_part(exchange) in (caches.MODEL, caches.TOOLS, caches.SYSTEM)


def _leading_system_turns(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn.role == "system" and turn.source == "request", turns))


def _sections_of(turns: list[Turn]) -> list[Section]:
    return [section for turn in turns for section in sections_for_reading(turn, is_once=True)]


def _added_chars(difference: Difference) -> int:
    return sum(
        len(text) for line in difference.lines if line.kind == ADDED for text, is_marked in line.text if is_marked
    )
