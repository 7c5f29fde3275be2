"""The HTTP routes. Each reads and validates a request, hands it to the engine, and reports whatever goes wrong."""

import contextlib
import hmac
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from gguf_engine._engine import Engine
from gguf_engine._errors import RequestError, stage
from gguf_engine._exchange import ClientGone, Exchange
from gguf_engine._log import log
from gguf_engine._pipeline import utility
from gguf_engine._pipeline.prepare import prepare_chat
from gguf_engine._requests.base import Request, crunch, read_json
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._requests.messages import CountTokensRequest, MessagesRequest
from gguf_engine._requests.responses import ResponsesRequest
from gguf_engine._requests.utility import DetokenizeRequest, EmbeddingRequest, TokenizeRequest
from gguf_engine._runners.runner import Runner
from gguf_engine._writers.errors import anthropic_error, openai_error
from gguf_engine._writers.messages import MessagesWriter
from gguf_engine._writers.openai import ChatWriter, CompletionWriter
from gguf_engine._writers.responses import ResponsesWriter
from gguf_engine._writers.writer import new_id

Handler = Callable[[Engine, Any, Exchange], Awaitable[None]]


async def completions(engine: Engine, request: CompletionRequest, exchange: Exchange) -> None:
    id, extra = _completion_id(exchange, "cmpl-"), bool(exchange.headers.get("extra-usage"))
    await engine.generate(request, exchange, lambda jobs: CompletionWriter(request, jobs, id, extra))


async def chat(engine: Engine, request: ChatRequest, exchange: Exchange) -> None:
    id, extra = _completion_id(exchange, "chatcmpl-"), bool(exchange.headers.get("extra-usage"))
    await engine.generate(request, exchange, lambda jobs: ChatWriter(request, jobs, id, extra))


async def responses(engine: Engine, request: ResponsesRequest, exchange: Exchange) -> None:
    as_chat = await crunch(exchange.body_size, request.as_chat)
    await engine.generate(as_chat, exchange, lambda jobs: ResponsesWriter(request, jobs))


async def messages(engine: Engine, request: MessagesRequest, exchange: Exchange) -> None:
    as_chat = await crunch(exchange.body_size, request.as_chat)
    await engine.generate(as_chat, exchange, lambda jobs: MessagesWriter(request, jobs))


async def count_tokens(engine: Engine, request: CountTokensRequest, exchange: Exchange) -> None:
    as_chat = await crunch(exchange.body_size, request.as_chat)
    config = engine.choose(request.model).spec.config

    async def count(runner: Runner) -> dict[str, int]:
        return {"input_tokens": (await prepare_chat(as_chat, config, runner, exchange.body_size)).size}

    await _answer(engine, request, exchange, count)


async def embeddings(engine: Engine, request: EmbeddingRequest, exchange: Exchange) -> None:
    await _answer(
        engine, request, exchange, lambda runner: utility.embed(request, runner, engine.traffic, exchange.body_size)
    )


async def tokenize(engine: Engine, request: TokenizeRequest, exchange: Exchange) -> None:
    await _answer(engine, request, exchange, lambda runner: utility.tokens_of(request, runner))


async def detokenize(engine: Engine, request: DetokenizeRequest, exchange: Exchange) -> None:
    await _answer(engine, request, exchange, lambda runner: utility.text_of(request, runner))


async def models(engine: Engine, parameters: dict[str, str], exchange: Exchange) -> None:
    listed = engine.describe(parameters.get("name") or None)
    await exchange.send_json(listed[0] if parameters.get("name") else {"object": "list", "data": listed})


async def health(engine: Engine, _: object, exchange: Exchange) -> None:
    report = await engine.health()
    await exchange.send_json(report, 200 if report["status"] == "ok" else 503)


async def not_found(_: Engine, __: object, exchange: Exchange) -> None:
    raise RequestError(404, "unknown_url", "There is no such route here. The base URL of the API ends in /v1.")


def _completion_id(exchange: Exchange, prefix: str) -> str:
    return exchange.reply_headers.setdefault("x-correlation-id", new_id(prefix))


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


@dataclass(frozen=True)
class Guard:
    api_key: str | None
    max_request_bytes: int


@dataclass(frozen=True)
class Endpoint:
    engine: Engine
    guard: Guard
    handler: Handler
    request_type: type[Request] | None = None
    """For a POST route."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            try:
                with stage("validate"):
                    await self._handle(scope, exchange)
            except RequestError as error:
                await self._fail(error, exchange)
        except ClientGone:
            # Nobody hears it, but Starlette's BaseHTTPMiddleware raises when an app returns without a reply.
            if not (exchange.streaming or exchange.answered):
                with contextlib.suppress(ClientGone):
                    await exchange.send_json({}, 499)

    async def _handle(self, scope: Scope, exchange: Exchange) -> None:
        exchange.read_correlation_id()
        if self.handler is not_found:
            return await not_found(self.engine, None, exchange)
        allowed = ("POST",) if self.request_type else ("GET", "HEAD")
        if scope["method"] not in allowed:
            exchange.reply_headers["allow"] = ", ".join(allowed)
            raise RequestError(405, "method_not_allowed", f"This route takes {allowed[0]}.")
        if self.handler is not health:
            self._check_key(exchange)
        if self.request_type is None:
            return await self.handler(self.engine, scope["path_params"], exchange)
        body = await exchange.read_body(self.guard.max_request_bytes)
        request = await crunch(len(body), lambda: self._parse(body))
        exchange.report_unknown(request.unknown)
        await exchange.while_connected(self._run(request, exchange))

    async def _run(self, request: Request, exchange: Exchange) -> None:
        await self.handler(self.engine, request, exchange)

    def _parse(self, body: bytes) -> Request:
        assert self.request_type
        return self.request_type.parse(read_json(body))

    def _check_key(self, exchange: Exchange) -> None:
        if self.guard.api_key is None:
            return
        scheme, _, bearer = exchange.headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", exchange.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), self.guard.api_key.encode()) for key in offered):
            exchange.reply_headers["www-authenticate"] = "Bearer"
            raise RequestError(401, "invalid_api_key", "Send the API key as `Authorization: Bearer` or `x-api-key`.")

    async def _fail(self, error: RequestError, exchange: Exchange) -> None:
        """The one way out for an error of any stage."""
        self.engine.traffic.count(error)
        if error.code == "internal_error":
            log().error("A request failed in the %s stage.", error.stage, exc_info=error.__cause__)
        # Responses and Messages are checked as chats, whose parameters have other names.
        renamed: Mapping[str, str] = getattr(self.request_type, "renamed", {})
        if name := renamed.get(field := re.split(r"[.\[]", error.param or "")[0]):
            error.message, error.param = error.message.replace(f"`{field}`", f"`{name}`"), name
        if exchange.answered:
            return
        if exchange.streaming and exchange.last_words:
            return await exchange.send_chunk(exchange.last_words(error), last=True)
        if error.retry_after:
            exchange.reply_headers["retry-after"] = str(error.retry_after)
        shape = anthropic_error if self.handler in (messages, count_tokens) else openai_error
        await exchange.send_json(shape(error), error.status)


_ROUTES: dict[str, tuple[Handler, type[Request] | None]] = {
    "/v1/chat/completions": (chat, ChatRequest),
    "/v1/completions": (completions, CompletionRequest),
    "/v1/responses": (responses, ResponsesRequest),
    "/v1/messages": (messages, MessagesRequest),
    "/v1/messages/count_tokens": (count_tokens, CountTokensRequest),
    "/v1/embeddings": (embeddings, EmbeddingRequest),
    "/v1/models": (models, None),
    "/v1/models/{name:path}": (models, None),
    "/tokenize": (tokenize, TokenizeRequest),
    "/detokenize": (detokenize, DetokenizeRequest),
    "/health": (health, None),
}


def routes(engine: Engine, guard: Guard) -> list[BaseRoute]:
    return [
        Route(prefix + path, Endpoint(engine, guard, handler, request_type), name=handler.__name__)
        for prefix in ("", "/engines")
        for path, (handler, request_type) in _ROUTES.items()
        if not prefix or path.startswith("/v1")
    ]
