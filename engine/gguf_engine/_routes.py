"""The HTTP routes, each of which hands a valid request to the engine."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.routing import BaseRoute, Route, WebSocketRoute

from gguf_engine._endpoint import Endpoint, Guard, Operation, refuse_websocket
from gguf_engine._engine import Engine
from gguf_engine._errors import RequestError, invalid, stage, unsupported
from gguf_engine._exchange import Exchange
from gguf_engine._pipeline import utility
from gguf_engine._pipeline.prepare import prepare_chat
from gguf_engine._pipeline.rerank import ranking
from gguf_engine._requests.base import Request, crunch
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._requests.messages import CountTokensRequest, MessagesRequest
from gguf_engine._requests.response_items import Item
from gguf_engine._requests.response_tools import Toolbox
from gguf_engine._requests.responses import InputTokensRequest, ResponsesRequest
from gguf_engine._requests.utility import DetokenizeRequest, EmbeddingRequest, RerankRequest, TokenizeRequest
from gguf_engine._runners.runner import Runner
from gguf_engine._stored import page
from gguf_engine._writers.errors import anthropic_error
from gguf_engine._writers.messages import MessagesWriter
from gguf_engine._writers.openai import ChatWriter, CompletionWriter
from gguf_engine._writers.responses import Keep, ResponsesWriter
from gguf_engine._writers.writer import new_id


async def completions(engine: Engine, request: CompletionRequest, exchange: Exchange) -> None:
    id, extra = _completion_id(exchange, "cmpl-"), bool(exchange.headers.get("extra-usage"))
    await engine.generate(request, exchange, lambda jobs: CompletionWriter(request, jobs, id, extra))


async def chat(engine: Engine, request: ChatRequest, exchange: Exchange) -> None:
    id, extra = _completion_id(exchange, "chatcmpl-"), bool(exchange.headers.get("extra-usage"))
    await engine.generate(request, exchange, lambda jobs: ChatWriter(request, jobs, id, extra))


async def responses(engine: Engine, request: ResponsesRequest, exchange: Exchange) -> None:
    as_chat, toolbox, keep = await _with_history(engine, request, exchange)
    await engine.generate(as_chat, exchange, lambda jobs: ResponsesWriter(request, jobs, toolbox, keep))


async def input_tokens(engine: Engine, request: ResponsesRequest, exchange: Exchange) -> None:
    as_chat, _, _ = await _with_history(engine, request, exchange)
    await _count(engine, as_chat, exchange, object="response.input_tokens")


async def stored_response(engine: Engine, parameters: dict[str, str], exchange: Exchange) -> None:
    if exchange.method == "DELETE":
        engine.stored.delete(parameters["id"])
        return await exchange.send_json({"id": parameters["id"], "object": "response.deleted", "deleted": True})
    response = engine.stored.get(parameters["id"])
    if parameters.get("stream", "").lower() == "true":
        raise unsupported("stream", "a response is stored once it has ended, and is fetched whole")
    return await exchange.send_json(response)


async def input_items(engine: Engine, parameters: dict[str, str], exchange: Exchange) -> None:
    history = engine.stored.history(parameters["id"])
    items = await crunch(history.total_size, lambda: history.items(with_output=False))
    after, limit, order = parameters.get("after"), parameters.get("limit", "20"), parameters.get("order", "desc")
    await exchange.send_json(page(items, after, limit, order))


async def messages(engine: Engine, request: MessagesRequest, exchange: Exchange) -> None:
    as_chat = await crunch(exchange.body_size, request.as_chat)
    await engine.generate(as_chat, exchange, lambda jobs: MessagesWriter(request, jobs))


async def count_tokens(engine: Engine, request: CountTokensRequest, exchange: Exchange) -> None:
    await _count(engine, await crunch(exchange.body_size, request.as_chat), exchange)


async def embeddings(engine: Engine, request: EmbeddingRequest, exchange: Exchange) -> None:
    await _answer(
        engine, request, exchange, lambda runner: utility.embed(request, runner, engine.traffic, exchange.body_size)
    )


async def rerank(engine: Engine, request: RerankRequest, exchange: Exchange) -> None:
    request.model = request.model or engine.choose("").spec.name
    await _answer(
        engine, request, exchange, lambda runner: ranking(request, runner, engine.traffic, exchange.body_size)
    )


async def tokenize(engine: Engine, request: TokenizeRequest, exchange: Exchange) -> None:
    await _answer(engine, request, exchange, lambda runner: utility.tokens_of(request, runner))


async def detokenize(engine: Engine, request: DetokenizeRequest, exchange: Exchange) -> None:
    await _answer(engine, request, exchange, lambda runner: utility.text_of(request, runner))


async def models(engine: Engine, _: object, exchange: Exchange) -> None:
    await exchange.send_json({"object": "list", "data": engine.describe()})


async def model(engine: Engine, parameters: dict[str, str], exchange: Exchange) -> None:
    if not parameters["name"]:
        return await models(engine, parameters, exchange)
    return await exchange.send_json(engine.describe(parameters["name"])[0])


async def health(engine: Engine, _: object, exchange: Exchange) -> None:
    report = await engine.health()
    await exchange.send_json(report, 200 if report["status"] == "ok" else 503)


async def not_found(_: Engine, __: object, exchange: Exchange) -> None:
    raise RequestError(404, "unknown_url", "There is no such route here. The base URL of the API ends in /v1.")


def _completion_id(exchange: Exchange, prefix: str) -> str:
    return exchange.reply_headers.setdefault("x-correlation-id", new_id(prefix))


async def _with_history(
    engine: Engine, request: ResponsesRequest, exchange: Exchange
) -> tuple[ChatRequest, Toolbox, Keep | None]:
    """The chat that a request amounts to after the stored items that it names, and how to store its response."""
    stored, previous = engine.stored, request.previous_response_id
    before = stored.history(previous, "previous_response_id") if previous else None
    sent, items = request.sent_items, list(request.input)
    # The work on a request grows with what it names, too.
    exchange.body_size += before.total_size if before else 0

    def convert() -> tuple[ChatRequest, Toolbox]:
        earlier = [Item.model_validate(item) for item in before.items()] if before else []
        return request.as_chat(earlier + items)

    def resolve() -> None:
        referred = 0
        for number, item in enumerate(items):
            if item.is_reference:
                sent[number], size = stored.item(item.id or "")
                if (referred := referred + size) > stored.max_bytes:
                    raise invalid("input", "The items that `input` refers to come to more than max_stored_bytes.")
                items[number] = Item.model_validate(sent[number])
        exchange.body_size += referred

    if any(item.is_reference for item in items):
        await asyncio.to_thread(resolve)
    as_chat, toolbox = await crunch(exchange.body_size, convert)
    storing = request.store and stored.max_bytes
    return as_chat, toolbox, (lambda response: stored.add(response, before, sent)) if storing else None


async def _count(engine: Engine, request: ChatRequest, exchange: Exchange, **fields: str) -> None:
    config = engine.choose(request.model).spec.config

    async def count(runner: Runner) -> dict[str, Any]:
        return {**fields, "input_tokens": (await prepare_chat(request, config, runner, exchange.body_size)).size}

    await _answer(engine, request, exchange, count)


async def _answer(
    engine: Engine, request: Request, exchange: Exchange, work: Callable[[Runner], Awaitable[Any]]
) -> None:
    async def answer(runner: Runner) -> None:
        with stage("prepare"):
            reply = await work(runner)
        with stage("respond"):
            await exchange.send_json(reply)

    model = engine.choose(request.model, embedding=isinstance(request, EmbeddingRequest))
    await engine.use(model, answer, lambda: False)


NOT_FOUND = Operation(not_found, methods=(), needs_key=False)

_ROUTES = {
    "/v1/chat/completions": Operation(chat, ChatRequest),
    "/v1/completions": Operation(completions, CompletionRequest),
    "/v1/responses": Operation(responses, ResponsesRequest),
    "/v1/responses/input_tokens": Operation(input_tokens, InputTokensRequest),
    "/v1/responses/{id}": Operation(stored_response, methods=("GET", "HEAD", "DELETE")),
    "/v1/responses/{id}/input_items": Operation(input_items),
    "/v1/messages": Operation(messages, MessagesRequest, error_shape=anthropic_error),
    "/v1/messages/count_tokens": Operation(count_tokens, CountTokensRequest, error_shape=anthropic_error),
    "/v1/embeddings": Operation(embeddings, EmbeddingRequest),
    "/v1/rerank": Operation(rerank, RerankRequest),
    "/v1/models": Operation(models),
    "/v1/models/{name:path}": Operation(model),
    "/tokenize": Operation(tokenize, TokenizeRequest),
    "/detokenize": Operation(detokenize, DetokenizeRequest),
    "/health": Operation(health, needs_key=False),
}


def routes(engine: Engine, guard: Guard) -> list[BaseRoute]:
    found: list[BaseRoute] = []
    for prefix in ("", "/engines"):
        # Otherwise it would be taken for a response's id.
        found.append(Route(f"{prefix}/v1/responses/compact", Endpoint(engine, guard, NOT_FOUND)))
        found += [
            Route(prefix + path, Endpoint(engine, guard, operation), name=operation.handler.__name__)
            for path, operation in _ROUTES.items()
            if not prefix or path.startswith("/v1")
        ]
        found.append(WebSocketRoute(f"{prefix}/v1/responses", refuse_websocket))
    return found
