"""The JSON of a conversation in words, for `show --conversation`, Markdown and HTML."""

from asgi_recorder._apis.tokens import Tokens
from asgi_recorder._exports import figures
from asgi_recorder._exports.entries import Entries, Problem, problems_of
from asgi_recorder._exports.figures import Facts, Json, counted, known, plural
from asgi_recorder._record.stats import counts_of


class Outline(Entries):
    """A conversation's totals, and a few numbers of each exchange. Add all exchanges before asking for anything."""

    def __init__(self, totals: Json) -> None:
        super().__init__(totals)
        self._shown = 0
        """How many pass the filters."""
        self.tokens: list[Tokens] = []
        self._problems: dict[Problem, list[int]] = {problem: [] for problem in Problem}

    def add(self, exchange: Json, is_shown: bool = True) -> None:
        """It needs no `turns`."""
        self.numbers[exchange["id"]] = number = len(self.numbers) + 1
        self.tokens.append(counts_of(exchange.get("tokens")))
        if is_shown:
            self._shown += 1
            for problem in problems_of(exchange):
                self._problems[problem].append(number)

    def _predecessor(self, exchange: Json) -> str | None:
        """A retry of the first exchange continues none."""
        is_first = self.numbers[exchange["id"]] == 1
        return super()._predecessor(exchange) or (None if is_first else next(iter(self.numbers)))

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
            ("Sampled", figures.sample_in_words(totals)),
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
