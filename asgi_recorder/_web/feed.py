"""The feed's routes."""

from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._capture.asgi import current
from asgi_recorder._capture.selection import route_path
from asgi_recorder._common import jsonlib
from asgi_recorder._dialects.turns import to_plain
from asgi_recorder._live.hub import Hub
from asgi_recorder._query import Query
from asgi_recorder._records.filters import BadParameter, Filter, is_filter
from asgi_recorder._records.record import Stored
from asgi_recorder._records.stats import Stats
from asgi_recorder._records.turns import turns_of
from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._runtime.process import process
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._web.access import Access, has_token
from asgi_recorder._web.dashboard import dashboard_reply, to_dashboard
from asgi_recorder._web.events import Subscription
from asgi_recorder._web.export import export_reply
from asgi_recorder._web.frames import FrameCache
from asgi_recorder._web.listing import list_reply
from asgi_recorder._web.replies import HEADERS, Refusal, json_reply
from asgi_recorder._web.shutdown import is_stopping
from asgi_recorder._web.streaming import Streamed

T = TypeVar("T")

_STREAM_HEADERS = {"cache-control": "no-store, no-cache, no-transform", "x-accel-buffering": "no"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NO_RECORD = "No record has this id. It may have been evicted."


class Feed:
    def __init__(
        self,
        settings: Settings,
        query: Callable[[Filter], Query],
        hub: Hub,
        worker: Worker,
        faults: Faults,
        in_flight_levels: Callable[[], tuple[int, int]],
        metrics_text: Callable[[], bytes] | None,
    ) -> None:
        self._settings, self._query, self._hub, self._worker, self._faults = settings, query, hub, worker, faults
        self._in_flight_levels, self._metrics_text = in_flight_levels, metrics_text
        self._access = Access(settings, faults)
        self._frames = FrameCache(settings.max_bytes // 16)
        self._subscribers = 0
        self._routes: dict[str, Callable[[Query, Request], Awaitable[ASGIApp]]] = {
            "": self._list,
            "stream": self._stream,
            "stats": self._stats,
            "export": export_reply,
            "metrics": self._metrics,
            "{id}": self._record,
            "{id}/turns": self._turns,
        }
        token = self._access.generated_token
        # A warning, since that is the lowest level that shows where logging was never set up.
        logger.warning(
            "asgi-recorder: the dashboard is at %s/ui%s",
            settings.path or "<where recorder.app is mounted>",
            f"#token={quote(token)}" if token else "",
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self.serve(route_path(scope), scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})

    async def serve(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        """`route` is the path below the feed's own."""
        # Mounted in a host that records every path, the feed would otherwise fill with its own replies.
        if exchange := current.get():
            exchange.discard()
        try:
            reply = await self._reply(route, Request(dict(scope), receive))
        except BadParameter as error:
            reply = Refusal(400, f"{error}.", error.name).response
        except Refusal as refusal:
            reply = refusal.response
        await reply(scope, receive, send)

    async def _reply(self, route: str, request: Request) -> ASGIApp:
        name = route.strip("/")
        first, slash, rest = name.partition("/")
        accept = request.headers.get("accept", "").lower()
        is_read = request.method in ("GET", "HEAD")
        if is_read and first == "ui":
            return dashboard_reply(route)
        if is_read and not name and "text/html" in accept and "text/event-stream" not in accept:
            return to_dashboard(request)
        if not (name == "metrics" and has_token(request, self._settings.metrics_token)):
            await self._access.check(request)
        if not is_read and (name or request.method != "DELETE"):
            allowed = "GET, HEAD" if name else "GET, HEAD, DELETE"
            raise Refusal(405, f"This route takes {allowed}.", headers={"allow": allowed})

        parameters = request.query_params.multi_items()
        if request.method == "DELETE":
            return await self._delete(parameters)
        filter = Filter.parse((key, value) for key, value in parameters if value and is_filter(key))
        if not name and "text/event-stream" in accept:
            name = "stream"
        if (handler := self._routes.get(name) or self._routes.get("{id}" + slash + rest)) is None:
            raise Refusal(404, _NO_RECORD)
        request.scope["path_params"] = {"id": first}
        return await handler(self._query(filter), request)

    async def _list(self, query: Query, request: Request) -> ASGIApp:
        return await list_reply(query, _renderer(request))

    async def _record(self, query: Query, request: Request) -> ASGIApp:
        return json_reply(await _one(query, request, _renderer(request)))

    async def _turns(self, query: Query, request: Request) -> ASGIApp:
        with_settings = _flag(request, "settings")

        def render(stored: Stored) -> bytes:
            return jsonlib.dumps(to_plain(turns_of(stored.to_record(), with_settings)))

        # Turns cost far more for each byte than a record's JSON does.
        return json_reply(await self._worker.run(render, await _one(query, request, lambda stored: stored)))

    async def _delete(self, parameters: list[tuple[str, str]]) -> Response:
        """Strict, where reading is lenient: a misspelt or empty filter must not remove everything."""
        for name, value in parameters:
            if not value:
                raise BadParameter(name, "is empty")
        if not await self._query(Filter.parse(parameters)).delete():
            raise Refusal(503, "Redis is away, so its records cannot be removed now.", headers={"retry-after": "5"})
        self._frames.clear()
        return Response(status_code=204, headers=HEADERS)

    async def _stream(self, query: Query, request: Request) -> ASGIApp:
        settings = self._settings
        view = "summary" if _flag(request, "summary") else "full" if _flag(request, "full") else "abridged"
        asked = view, _flag(request, "include_existing"), _flag(request, "live"), request.headers.get("last-event-id")
        subscription = Subscription(query, self._hub, self._faults, self._frames, settings.keepalive, *asked)
        if is_stopping():
            raise Refusal(503, "The server is shutting down.", headers={"retry-after": "1"})
        if self._subscribers >= settings.max_subscribers:
            message = f"The feed has its {settings.max_subscribers} subscribers already (max_subscribers)."
            raise Refusal(503, message, headers={"retry-after": "5"})
        streamed = Streamed(subscription.run, "text/event-stream", _STREAM_HEADERS, True, settings.max_stream_seconds)

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            self._subscribers += 1
            try:
                await streamed(scope, receive, send)
            finally:
                self._subscribers -= 1
                if not self._subscribers:
                    self._frames.clear()

        return counted

    async def _stats(self, query: Query, request: Request) -> ASGIApp:
        stats = Stats()
        async for fields in query.each(Stored.fields):
            stats.add(fields)
        recorder = {
            "instance": process.name,
            "max_records": self._settings.max_records,
            "max_bytes": self._settings.max_bytes,
            **dict(zip(("in_flight", "in_flight_bytes"), self._in_flight_levels(), strict=True)),
            "subscribers": self._subscribers,
            "dropped": self._faults.counts,
            **query.store.figures(),
        }
        return json_reply({**await self._worker.run(stats.result), "recorder": recorder})

    async def _metrics(self, query: Query, request: Request) -> ASGIApp:
        if not self._metrics_text:
            raise Refusal(404, "Metrics are off. Turn them on with metrics=True.")
        text = await self._worker.run(self._metrics_text)
        return Response(text, headers=HEADERS, media_type="text/plain; version=0.0.4")


async def _one(query: Query, request: Request, render: Callable[[Stored], T]) -> T:
    await query.catch_up()
    if (found := await query.view(request.path_params["id"], render)) is None:
        raise Refusal(404, _NO_RECORD)
    return found


def _renderer(request: Request) -> Callable[[Stored], bytes]:
    return Stored.to_summary if _flag(request, "summary") else Stored.to_json


def _flag(request: Request, name: str) -> bool:
    flag = _FLAGS.get(request.query_params.get(name, "").lower() or "false")
    if flag is None:
        raise BadParameter(name, "must be true or false")
    return flag
