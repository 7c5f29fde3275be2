"""The context of one call, and the context and findings of a run. Bodies are read in the worker, one at a time."""

from asgi_recorder._apis.turns import Error, Turn
from asgi_recorder._conversations.context import Context, Contexts, ContextSum, leans_on_previous, prompt_tokens
from asgi_recorder._conversations.findings import Findings, Seen
from asgi_recorder._conversations.steps import Step
from asgi_recorder._conversations.views import Exchange, Json
from asgi_recorder._cost.rates import RateFinder
from asgi_recorder._reader.query import Query
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import as_cost, counts_of

_MAX_CHAIN = 1000
"""Of exchanges whose history the server keeps. What came before that many is unknown."""


async def context_of(query: Query, stored: Stored) -> Json:
    contexts = Contexts()
    exchange = await query.linked.exchange(await query.linked.step_of(stored), stored)
    await _add_chain(query, query.filter, contexts, exchange)
    return (await query.worker.run(_add, contexts, exchange)).to_json()


class RunAnalysis:
    """Give it a run's records oldest first."""

    def __init__(self, query: Query, scope: Filter) -> None:
        """Outside the run, it reads only records that match the `scope`."""
        self._query, self._scope, self._contexts, self._sum = query, scope, Contexts(), ContextSum()
        self._findings, self._rates = Findings(), RateFinder()
        self._by_kind: dict[str, dict[str, int]] = {}

    async def add(self, exchange: Exchange, step: Step, fields: Json, is_step: bool, twin: Json | None) -> list[Turn]:
        """Returns its new turns. `twin` has the fields of another record of the same call, which has its cost."""
        tokens = prompt_tokens(fields)
        paid = twin if twin and counts_of(fields.get("tokens"))["input"] == 0 else fields

        def read() -> list[Turn]:
            turns, priced = exchange.turns(), self._rates.priced(exchange.stored, paid, tokens)
            self._add(Seen(exchange, step, fields, turns, tokens, as_cost(paid.get("cost")), priced), is_step)
            return turns

        await _add_chain(self._query, self._scope, self._contexts, exchange)
        return await self._query.worker.run(read, is_heavy=exchange.is_heavy or self._rates.may_block(paid, tokens))

    def result(self, steps: list[Json], step_of: dict[str, str], is_partial: bool) -> Json:
        """It gives each model's step its `context` too."""
        for step in steps:
            if step["kind"] == "model":
                step["context"] = self._by_kind.get(step["id"], {})
        return {"context": self._sum.result(), "findings": self._findings.result(steps, step_of, is_partial)}

    def _add(self, seen: Seen, is_step: bool) -> None:
        self._findings.add_counts(seen)
        context = self._contexts.add(seen.exchange, seen.fields, seen.turns)
        if not is_step:
            return
        if was_read := _was_read(seen):
            self._sum.add(context)
            self._by_kind[seen.id] = context.by_kind()
        self._findings.add_step(seen, context if was_read else None)


def _was_read(seen: Seen) -> bool:
    """Whether a model read its prompt. One that was refused, only queued or fetched again adds nothing to a run."""
    if seen.exchange.step.digest.is_fetch:
        return bool(counts_of(seen.fields.get("tokens"))["input"])
    reply = [part for turn in seen.turns if turn.source == "response" for part in turn.parts]
    has_answered = seen.fields.get("finish_reason") or any(not isinstance(part, Error) for part in reply)
    state = seen.fields["state"]
    return bool(seen.tokens["input"] or state == "in_flight" or (has_answered and state != "failed"))


def _add(contexts: Contexts, exchange: Exchange) -> Context:
    return contexts.add(exchange, exchange.stored.fields(), exchange.turns())


async def _add_chain(query: Query, scope: Filter, contexts: Contexts, exchange: Exchange) -> None:
    """The earlier exchanges whose history the server adds to its prompt, back to one that the scope hides."""
    if not contexts.lacks_history_of(exchange):
        return
    id, chain = exchange.step.previous_id, list[Step]()
    steps = {step.id: step for step in await query.linked.conversation(id or "")}
    while id in steps and len(chain) < _MAX_CHAIN and await query.view(id, scope.matches):
        chain.append(step := steps.pop(id))
        id = step.previous_id if leans_on_previous(step) else None
    for step in reversed(chain):
        await query.pace.yield_if_due()
        await query.linked.view(step, lambda earlier: _add(contexts, earlier))
