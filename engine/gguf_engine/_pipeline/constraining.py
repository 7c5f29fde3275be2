"""Keeps a request's grammar, or the one that llama.cpp makes of its schemas, from holding up other clients."""

import asyncio
from dataclasses import dataclass

from gguf_engine._constraints.ambiguity import cost_of_schema, loosened
from gguf_engine._constraints.costs import MAX_SECONDS, SLOW_SECONDS, Cost, cost_of, cost_of_stacks
from gguf_engine._constraints.grammars import can_end, parse
from gguf_engine._constraints.machine import Budget, TooIntricate
from gguf_engine._constraints.rewriting import rewrite
from gguf_engine._constraints.schemas import Schema
from gguf_engine._errors import RequestError, invalid
from gguf_engine._pipeline.conversation import allowed_functions
from gguf_engine._pipeline.forced_calls import calls_schema
from gguf_engine._requests.chat import ChatRequest, Function
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._runners.runner import Runner

SECONDS_A_SUBSCHEMA = 1e-4
SECONDS_AN_ELEMENT = 4e-6
"""To compile them, which llama.cpp does for each completion."""


@dataclass(frozen=True)
class _Grammar:
    cost: Cost
    elements: int
    rewritten: str | None = None


async def limit_cost(request: CompletionRequest | ChatRequest, runner: Runner) -> Cost:
    """Refuses the request, or changes what its reply is held to, until one token can take `MAX_SECONDS` at most."""
    if runner.abilities.parameters is not None:
        return Cost()
    cost = Cost(min(MAX_SECONDS, request.subschemas * SECONDS_A_SUBSCHEMA))
    if request.grammar or request.ebnf:
        return await _limit_grammar(request, runner)
    if isinstance(request, ChatRequest) and request.must_call:
        schema = await asyncio.to_thread(calls_schema, allowed_functions(request), several=False)
        return cost | await _limit_answer(schema, "tools", request, runner)
    if isinstance(request, ChatRequest) and request.may_call:
        cost |= await _limit_tools(allowed_functions(request), runner)
    if request.constraint and request.output_schema is not None:
        cost |= await _limit_answer(request.output_schema, request.constraint, request, runner)
    return cost


async def _limit_grammar(request: CompletionRequest | ChatRequest, runner: Runner) -> Cost:
    text, vocabulary = request.grammar or request.ebnf, runner.abilities.vocabulary_size
    cheapest = await asyncio.to_thread(_cheapest, text, vocabulary)
    if cheapest.cost.is_too_high:
        raise _too_costly(request.constraint or "grammar", "The grammar")
    setattr(request, request.constraint or "grammar", cheapest.rewritten or text)
    return cheapest.cost | Cost(min(MAX_SECONDS, cheapest.elements * SECONDS_AN_ELEMENT))


def _cheapest(text: str, vocabulary: int) -> _Grammar:
    rules = parse(text)
    elements = sum(element.copies for rule in rules.values() for sequence in rule.alternatives for element in sequence)
    given = _Grammar(cost_of(rules, vocabulary, Budget()), elements)
    if given.cost.seconds <= SLOW_SECONDS or not can_end(rules):
        return given
    try:
        rewritten = rewrite(rules)
    except TooIntricate:
        return given
    cost = cost_of(parse(rewritten), vocabulary, Budget())
    return (
        _Grammar(cost, max(elements, rewritten.count("[")), rewritten) if cost.seconds < given.cost.seconds else given
    )


async def _limit_tools(functions: list[Function], runner: Runner) -> Cost:
    """An agent cannot change its tools, so one that is not strict is held to less rather than refused."""
    cost = Cost(min(MAX_SECONDS, cost_of_stacks(len(functions), runner.abilities.vocabulary_size).seconds))
    for function, own in zip(functions, await _costs([f.parameters for f in functions], runner), strict=True):
        if own.is_too_high and function.strict:
            raise _too_costly("tools", f"The strict schema of {function.name[:100]!r}")
        if own.is_too_high:
            function.parameters = loosened(function.parameters)
        cost |= Cost(certain=False) if own.is_too_high else own
    return cost


async def _limit_answer(schema: Schema, param: str, request: CompletionRequest | ChatRequest, runner: Runner) -> Cost:
    [cost] = await _costs([schema], runner)
    if not cost.needs_watching:
        return cost
    if not (isinstance(request, ChatRequest) and request.needs_chat_route) and await _has_llguidance(runner):
        # Ambiguity costs llguidance little, and it has limits of its own.
        return Cost(certain=False)
    if cost.is_too_high:
        raise _too_costly(param, "The schema")
    return cost


async def _costs(schemas: list[Schema], runner: Runner) -> list[Cost]:
    def estimate() -> list[Cost]:
        budget = Budget()
        return [cost_of_schema(schema, runner.abilities.vocabulary_size, budget) for schema in schemas]

    return await runner.check_once(["costs", schemas], lambda: asyncio.to_thread(estimate))


async def _has_llguidance(runner: Runner) -> bool:
    async def ask() -> bool:
        body = {"prompt": "#", "n_predict": 1, "json_schema": {"type": "object"}}
        reply = await runner.client.call("/completion", body)
        return str(reply["generation_settings"]["grammar"]).startswith("%llguidance")

    return await runner.check_once("llguidance", ask)


def _too_costly(param: str, subject: str) -> RequestError:
    return invalid(
        param,
        f"{subject} in `{param}` is too ambiguous, or has too many alternatives at one point: llama.cpp could take "
        f"over {MAX_SECONDS} s for one token, while all other requests wait. Let the next character decide between "
        "its alternatives and its repetitions.",
    )
