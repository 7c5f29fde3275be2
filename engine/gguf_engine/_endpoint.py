"""The way of every HTTP request: it is read and validated, given to its route's handler, and its errors reported."""

import contextlib
import hmac
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import QueryParams
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from gguf_engine._engine import Engine
from gguf_engine._errors import RequestError, stage
from gguf_engine._exchange import ClientGone, Exchange
from gguf_engine._log import log
from gguf_engine._requests.base import Request, crunch, read_json
from gguf_engine._writers.errors import openai_error

Handler = Callable[[Engine, Any, Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Operation:
    handler: Handler
    request_type: type[Request] | None = None
    """For a POST route. The handler of any other is given the parameters of the path and the query."""
    methods: tuple[str, ...] = ("GET", "HEAD")
    """Of a route that takes no body. With none, any is handled."""
    needs_key: bool = True
    error_shape: Callable[[RequestError], dict[str, Any]] = openai_error


@dataclass(frozen=True)
class Guard:
    api_key: str | None
    max_request_bytes: int


@dataclass(frozen=True)
class Endpoint:
    engine: Engine
    guard: Guard
    operation: Operation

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
        operation, request_type = self.operation, self.operation.request_type
        allowed = ("POST",) if request_type else operation.methods
        if allowed and exchange.method not in allowed:
            if exchange.headers.get("upgrade", "").lower() == "websocket":
                raise _no_websockets()
            exchange.reply_headers["allow"] = ", ".join(allowed)
            raise RequestError(405, "method_not_allowed", f"This route takes {allowed[0]}.")
        if operation.needs_key:
            self._check_key(exchange)
        if request_type is None:
            parameters = dict(QueryParams(scope["query_string"])) | scope.get("path_params", {})
            return await operation.handler(self.engine, parameters, exchange)
        body = await exchange.read_body(self.guard.max_request_bytes)
        request = await crunch(len(body), lambda: request_type.parse(read_json(body)))
        exchange.report_unknown(request.unknown)
        await exchange.while_connected(self._run(request, exchange))

    async def _run(self, request: Request, exchange: Exchange) -> None:
        await self.operation.handler(self.engine, request, exchange)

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
        renamed: Mapping[str, str] = getattr(self.operation.request_type, "renamed", {})
        if name := renamed.get(field := re.split(r"[.\[]", error.param or "")[0]):
            error.message, error.param = error.message.replace(f"`{field}`", f"`{name}`"), name
        if exchange.answered:
            return
        if exchange.streaming and exchange.last_words:
            return await exchange.send_chunk(exchange.last_words(error), last=True)
        if error.retry_after:
            exchange.reply_headers["retry-after"] = str(error.retry_after)
        await exchange.send_json(self.operation.error_shape(error), error.status)


async def refuse_websocket(websocket: WebSocket) -> None:
    """For a server that speaks WebSockets, and so never shows us such a request as HTTP."""
    if "websocket.http.response" in websocket.scope.get("extensions", {}):
        await websocket.send_denial_response(JSONResponse(openai_error(_no_websockets()), 426))
    else:
        await websocket.close()


def _no_websockets() -> RequestError:
    """On this status Codex goes to HTTP at once. On any other it first tries again for seconds."""
    return RequestError(426, "websocket_not_supported", "This server has no WebSockets: POST the request.")
