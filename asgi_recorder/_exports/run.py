"""The JSON of a run in words, for `show --run`, Markdown and HTML."""

from asgi_recorder._apis.turns import json_text
from asgi_recorder._exports import figures
from asgi_recorder._exports.context import Share, context_in_words, shares_of
from asgi_recorder._exports.entries import Entries, Entry, Heading, Problem
from asgi_recorder._exports.figures import Facts, Json, counted, known, listed, plural
from asgi_recorder._exports.findings import Finding
from asgi_recorder._exports.timeline import ROLES, Bar, bar_of, bars_of, notes_of, route_of
from asgi_recorder._record.record import Stored

CONTEXT_PARTS = 12

_PARTIAL = "some of this run is not stored, and every total leaves that out"
_OTHER_CALLS = Heading("Calls in no conversation", "", [])
_TOOL_CALLS = Heading("Calls to tool servers", "", [])
_OWN_TURNS = Heading("What the service itself was asked, and answered", "", [])


def reading_order(run: Json) -> list[str]:
    """Of its exchanges: each conversation, the calls in none, the tools', and the requests that are exchanges too."""
    places = {conversation["id"]: place for place, conversation in enumerate(run["conversations"])}
    calls = sorted(_calls(run), key=lambda step: places.get(step["conversation"], len(places))) + _tool_calls(run)
    return [one["id"] for one in calls] + [request["id"] for request in run["requests"] if request["is_exchange"]]


class RunOutline(Entries):
    """Ask for its entries in `reading_order`."""

    def __init__(self, run: Json) -> None:
        super().__init__(run)
        self._calls = {step["id"]: step for step in _calls(run)}
        self._tool_calls = {step["id"]: step for step in _tool_calls(run)}
        self._steps = {step["key"]: step for step in run["steps"]}
        self._requests = {request["id"]: request for request in run["requests"]}
        self._request_numbers = {id: number for number, id in enumerate(self._requests, 1)}
        self.numbers = {id: number for number, id in enumerate(self._calls | self._tool_calls | self._requests, 1)}
        self._headings = {one["id"]: self._heading(number, one) for number, one in enumerate(run["conversations"], 1)}

    def facts(self) -> Facts:
        run, time = self._totals, self._totals["time"]
        parts = {"model": time["model_ms"], "tools": time["tool_ms"], "other": time["other_ms"]}
        failed = [str(self.numbers[id]) for id, step in self._calls.items() if step["failed"]]
        facts = [
            ("State", figures.status_in_words(None, run["state"])),
            ("Partial", _PARTIAL if run["partial"] else ""),
            ("Sampled", figures.sample_in_words(run)),
            ("Labels", "; ".join(figures.pairs(run["labels"]))),
            ("Models", ", ".join(run["models"])),
            ("Started", figures.utc_time(run["started_at"])),
            ("Length", f"{counted(run['count'], 'exchange')} in {figures.long_duration(time['total_ms'] / 1000)}"),
            ("Time", ", ".join(f"{name} {figures.long_duration(value / 1000)}" for name, value in parts.items())),
            *self._sums(run),
            ("Leaves out", figures.unread_in_words(run)),
            (Problem.ERROR.value, f"in {plural('exchange', len(failed))} {', '.join(failed)}" if failed else ""),
            (Problem.FAILED_TOOL.value, f"{run['tool_errors']:,}" if run["tool_errors"] else ""),
            (Problem.CACHE_MISS.value, f"{run['misses']:,}" if run["misses"] else ""),
        ]
        return known(facts)

    def requests(self) -> list[Heading]:
        return [
            Heading(f"Request {self._request_numbers[id]}", id, _request_facts(request))
            for id, request in self._requests.items()
        ]

    def findings(self) -> list[Finding]:
        return [Finding.of(one, self.numbers.get(one["id"])) for one in self._totals["findings"]]

    def context_in_words(self) -> str:
        return context_in_words(self._totals["context"], is_of_run=True)

    def context_shares(self) -> list[Share]:
        return shares_of(self._totals["context"], CONTEXT_PARTS)

    def context_of_calls(self) -> list[dict[str, int]]:
        """The tokens of each one's prompt by their kind, in order of start."""
        return [step["context"] for step in self._calls.values()]

    def timeline(self, ranked_steps: list[Json] | None = None) -> list[Bar]:
        if ranked_steps:
            return [bar_of(self._totals, step | {"depth": 0}, self.numbers) for step in ranked_steps]
        return bars_of(self._totals, self.numbers)

    def entry(self, exchange: Json, stored: Stored | None = None, cause: Stored | None = None) -> Entry:
        entry = super().entry(exchange, stored, cause)
        if step := self._calls.get(entry.id):
            heading = self._headings.get(step["conversation"], _OTHER_CALLS)
            entry = entry._replace(facts=known([*self._call_facts(step, exchange), *entry.facts]))
        elif step := self._tool_calls.get(entry.id):
            heading, caller = _TOOL_CALLS, self.numbers.get(step["called_by"])
            entry = entry._replace(facts=known([*entry.facts, ("Called by", f"exchange {caller}" if caller else "")]))
        else:
            heading = _OWN_TURNS
            note = "only those that differ from its calls'" if entry.sections else "all as in its calls"
            title = f"Request {self._request_numbers[entry.id]}"
            facts = known([("Model", exchange["model"]), ("Tool", exchange.get("tool", "")), ("Turns", note)])
            entry = Entry(title, entry.id, [], facts, None, entry.sections)
        return entry._replace(heading=heading if self._is_first(entry.id, heading.title) else None)

    def _predecessor(self, exchange: Json) -> str | None:
        return super()._predecessor(exchange) or self._calls.get(exchange["id"], {}).get("retry_of")

    def _may_repeat(self, exchange: Json, source: str) -> bool:
        step = self._calls.get(exchange["id"])
        if exchange["id"] in self._tool_calls:
            return False
        return step is None or bool(step["retry_of"] and source == "request")

    def _sums(self, totals: Json) -> Facts:
        """Of the run, or of one of its conversations."""
        limits = self._totals["state"] == "in_flight" and "so far", self._totals["partial"] and "for the stored part"
        sums = [
            ("Tokens", figures.total_tokens(totals["tokens"], totals["uncounted"], "exchange")),
            ("Cache", figures.cache_in_words(totals["tokens"])),
            ("Cost", figures.total_cost(totals["cost"], totals["unpriced"], "exchange")),
        ]
        return [(name, listed(words, *limits)) for name, words in known(sums)]

    def _heading(self, number: int, conversation: Json) -> Heading:
        tool = self._steps.get(conversation["parent"])
        caller = self.numbers.get(tool["called_by"]) if tool else None
        facts = [
            ("Started by", listed(f"the tool {tool['name']}", caller and f"in exchange {caller}") if tool else ""),
            ("Length", counted(conversation["count"], "exchange")),
            *self._sums(conversation),
        ]
        role = f": {ROLES[conversation['role']]}" if conversation["role"] in ROLES else ""
        return Heading(f"Conversation {number}{role}", conversation["id"], known(facts))

    def _call_facts(self, step: Json, exchange: Json) -> Facts:
        request = self._requests.get(step["cause"], {})
        shared = request.get("annotations") or {}
        own = {key: value for key, value in exchange["annotations"].items() if (key, value) not in shared.items()}
        is_one_of_many = request and len(self._requests) > 1
        return [
            ("Kind", ", ".join(notes_of(step, self.numbers))),
            ("During", f"request {self._request_numbers[step['cause']]}" if is_one_of_many else ""),
            ("Annotations", _annotations_in_words(own, is_served=exchange["direction"] == "inbound")),
        ]


def _calls(run: Json) -> list[Json]:
    return [step for step in run["steps"] if step["kind"] == "model"]


def _tool_calls(run: Json) -> list[Json]:
    """The tools that have a record of their own."""
    return [step for step in run["steps"] if step["kind"] == "tool" and "id" in step]


def _request_facts(request: Json) -> Facts:
    started_at = request["started_at"]
    facts = [
        ("Route", route_of(request)),
        ("Outcome", figures.status_in_words(request["status_code"], request["state"]) or "not stored"),
        # An exchange's error is one of its turns.
        ("Exception", "" if request["is_exchange"] else figures.exception_in_words(request["error"])),
        ("Time", listed(started_at and figures.utc_time(started_at), figures.duration(request["duration_ms"]))),
        ("Correlation", request["correlation_id"] or ""),
        ("Annotations", _annotations_in_words(request["annotations"], is_served=request["is_exchange"])),
    ]
    return known(facts)


def _annotations_in_words(annotations: Json, is_served: bool) -> str:
    """The `prompt` of an exchange that was served is the templated one, which has every turn again."""
    shown = {key: value for key, value in annotations.items() if not (is_served and key == "prompt")}
    return json_text(shown) if shown else ""
