"""The JSON of a conversation in words, for `show --conversation`, `diff`, Markdown and HTML."""

from enum import Enum
from typing import Any, NamedTuple

from asgi_recorder._apis.tokens import Tokens
from asgi_recorder._exports import figures
from asgi_recorder._exports.differences import Difference, difference_from_json, tools_in_words
from asgi_recorder._exports.figures import Facts, counted, known, listed, plural
from asgi_recorder._exports.json_turns import turn_from_json
from asgi_recorder._exports.transcript import Section, sections_for_reading
from asgi_recorder._record.record import Record
from asgi_recorder._record.stats import counts_of

Json = dict[str, Any]

_PROMPTS = {
    "first": "first, so there is none to compare it with",
    "extended": "extended: all that was sent before still stands",
    "repeated": "repeated: an earlier exchange sent the same",
}


class Problem(Enum):
    """What a reader looks for in a long conversation. The value is the title of their list."""

    ERROR = "Errors"
    FAILED_TOOL = "Failed tools"
    CACHE_MISS = "Cache misses"


class Entry(NamedTuple):
    """One exchange, as a document or a terminal shows it."""

    number: int
    id: str
    problems: list[Problem]
    facts: Facts
    difference: Difference | None
    sections: list[Section]


class Outline:
    """A conversation's totals, and a few numbers of each exchange. Add all exchanges before asking for anything."""

    def __init__(self, totals: Json) -> None:
        self.id: str = totals["id"]
        self.numbers: dict[str, int] = {}
        """By id, each exchange's place, from 1."""
        self._shown = 0
        """How many pass the filters."""
        self.tokens: list[Tokens] = []
        self._totals = totals
        self._problems: dict[Problem, list[int]] = {problem: [] for problem in Problem}

    def add(self, exchange: Json, is_shown: bool = True) -> None:
        """It needs no `turns`."""
        self.numbers[exchange["id"]] = number = len(self.numbers) + 1
        self.tokens.append(counts_of(exchange.get("tokens")))
        if is_shown:
            self._shown += 1
            for problem in _problems_of(exchange):
                self._problems[problem].append(number)

    def facts(self) -> Facts:
        totals = self._totals
        seconds = max(totals["ended_at"] - totals["started_at"], 0)
        is_partial = self._shown < len(self.numbers)
        facts = [
            ("Run", totals["run_id"]),
            ("Models", ", ".join(totals["models"])),
            ("Started", figures.utc_time(totals["started_at"])),
            ("Length", f"{counted(totals['count'], 'exchange')} in {figures.long_duration(seconds)}"),
            ("Tokens", figures.total_tokens(totals["tokens"], totals["uncounted"], "exchange")),
            ("Cache", figures.cache_in_words(totals["tokens"])),
            ("Cost", figures.total_cost(totals["cost"], totals["unpriced"], "exchange")),
            ("Shown", f"only the {counted(self._shown, 'exchange')} that the filters keep" if is_partial else ""),
        ]
        return known(facts)

    def problems(self) -> dict[Problem, list[int]]:
        """For each that occurs, the numbers of the exchanges that have it."""
        return {problem: numbers for problem, numbers in self._problems.items() if numbers}

    def problems_in_words(self) -> Facts:
        return [
            (problem.value, f"in {plural('exchange', len(numbers))} {', '.join(map(str, numbers))}")
            for problem, numbers in self.problems().items()
        ]

    def entry(self, exchange: Json) -> Entry:
        """It needs its `turns`."""
        record, number = Record.from_dict(exchange), self.numbers[exchange["id"]]
        previous = self.numbers.get(exchange["previous_id"])
        is_completed = record.state == "completed"
        facts = [("Time", listed(figures.utc_time(figures.start_of(record)), figures.duration(record.duration_ms)))]
        if previous and previous != number - 1:
            facts.append(("Continues", f"exchange {previous}"))
        if len(self._totals["models"]) > 1:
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
        turns = map(turn_from_json, exchange["turns"])
        sections = [section for turn in turns for section in sections_for_reading(turn, is_once=True)]
        return Entry(number, record.id, _problems_of(exchange), known(facts), difference_of(exchange), sections)


def _problems_of(exchange: Json) -> list[Problem]:
    found = {
        Problem.ERROR: exchange["state"] == "failed",
        Problem.FAILED_TOOL: exchange["tool_errors"],
        Problem.CACHE_MISS: exchange["missed"],
    }
    return [problem for problem, is_found in found.items() if is_found]


def cache_in_words(changes: Json) -> str:
    cache = changes["cache"]
    if cache["cached_tokens"] is None:
        return f"{cache['verdict']}, as the server gave no count"
    words = f"{cache['verdict']}, {counted(cache['cached_tokens'], 'token')} read"
    return f"{words} of {cache['expected_tokens']:,} expected" if cache["expected_tokens"] else words


def prompt_in_words(changes: Json) -> str:
    kind: str = changes["prompt"]
    if not (change := changes["change"]):
        return _PROMPTS.get(kind, kind)
    part = "system prompt" if change["part"] == "system" else change["part"]
    words = [f"changed in the {part}"]
    if change["pointer"]:
        words.append(f"at {change['pointer']}")
    if change["offset"] is not None:
        words.append(f"offset {change['offset']:,}")
    if kind == "repeated":
        words.append("as in an earlier exchange")
    tools = tools_in_words(change.get("tools"))
    return ", ".join(words) + (f": {tools}" if tools else "")


def difference_of(changes: Json) -> Difference | None:
    diff = (changes["change"] or {}).get("diff")
    return difference_from_json(diff) if diff else None
