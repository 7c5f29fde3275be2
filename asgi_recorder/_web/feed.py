"""The feed's routes."""

from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._capture import current
from asgi_recorder._core import Core
from asgi_recorder._filters import BadParameter, Filter, is_filter
from asgi_recorder._log import logger
from asgi_recorder._query import Query
from asgi_recorder._record import Stored
from asgi_recorder._selection import route_path
from asgi_recorder._web.access import Access, has_token
from asgi_recorder._web.dashboard import dashboard_reply, to_dashboard
from asgi_recorder._web.events import Subscription
from asgi_recorder._web.export import export_reply
from asgi_recorder._web.frames import FrameCache
from asgi_recorder._web.listing import list_reply, stats_reply
from asgi_recorder._web.replies import HEADERS, Refusal, json_reply
from asgi_recorder._web.shutdown import is_stopping
from asgi_recorder._web.streaming import Streamed

_STREAM_HEADERS = {"cache-control": "no-store, no-cache, no-transform", "x-accel-buffering": "no"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Feed:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._access = Access(core.settings, core.faults)
        self._frames = FrameCache(core.settings.max_bytes // 16)
        self._subscribers = 0
        self._routes = {"stream": self._stream, "stats": self._stats, "export": export_reply, "metrics": self._metrics}
        token = self._access.generated_token
        # A warning, since that is the lowest level that shows where logging was never set up.
        logger.warning(
            "asgi-recorder: the dashboard is at %s/ui%s",
            core.settings.path or "<where recorder.app is mounted>",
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
        # Mounted in a host that records every path, the feed would otherwise fill with itself.
        if (tap := current.get()) and tap.exchange:
            tap.exchange.discard()
        try:
            reply = await self._reply(route, Request(scope, receive))
        except BadParameter as error:
            reply = Refusal(400, f"{error}.", error.name).response
        except Refusal as refusal:
            reply = refusal.response
        await reply(scope, receive, send)

    async def _reply(self, route: str, request: Request) -> ASGIApp:
        name = route.strip("/")
        accept = request.headers.get("accept", "").lower()
        is_read = request.method in ("GET", "HEAD")
        if is_read and name.partition("/")[0] == "ui":
            return dashboard_reply(route)
        if is_read and not name and "text/html" in accept and "text/event-stream" not in accept:
            return to_dashboard(request)
        if not (name == "metrics" and has_token(request, self._core.settings.metrics_token)):
            await self._access.check(request)
        if not is_read and (name or request.method != "DELETE"):
            allowed = "GET, HEAD" if name else "GET, HEAD, DELETE"
            raise Refusal(405, f"This route takes {allowed}.", headers={"allow": allowed})

        parameters = request.query_params.multi_items()
        if request.method == "DELETE":
            return await self._delete(parameters)
        query = Query(self._core, Filter.parse((key, value) for key, value in parameters if value and is_filter(key)))
        if not name and "text/event-stream" in accept:
            name = "stream"
        if name in self._routes:
            return await self._routes[name](query, request)
        render = Stored.to_summary if _flag(request, "summary") else Stored.to_json
        if not name:
            return await list_reply(query, render)
        await self._core.catch_up()
        if record := await query.view(name, render):
            return json_reply(record)
        raise Refusal(404, "No record has this id. It may have been evicted.")

    async def _delete(self, parameters: list[tuple[str, str]]) -> Response:
        """Strict, where reading is lenient: a misspelt or empty filter must not remove everything."""
        for name, value in parameters:
            if not value:
                raise BadParameter(name, "is empty")
        if not await Query(self._core, Filter.parse(parameters)).delete():
            raise Refusal(503, "Redis is away, so its records cannot be removed now.", headers={"retry-after": "5"})
        self._frames.clear()
        return Response(status_code=204, headers=HEADERS)

    async def _stream(self, query: Query, request: Request) -> ASGIApp:
        settings = self._core.settings
        view = "summary" if _flag(request, "summary") else "full" if _flag(request, "full") else "abridged"
        flags = _flag(request, "include_existing"), _flag(request, "live")
        subscription = Subscription(query, self._frames, view, *flags, request.headers.get("last-event-id", ""))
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
        return await stats_reply(query, self._subscribers)

    async def _metrics(self, query: Query, request: Request) -> ASGIApp:
        if not self._core.metrics_text:
            raise Refusal(404, "Metrics are off. Turn them on with metrics=True.")
        text = await self._core.offload(self._core.metrics_text)
        return Response(text, headers=HEADERS, media_type="text/plain; version=0.0.4")


def _flag(request: Request, name: str) -> bool:
    flag = _FLAGS.get(request.query_params.get(name, "").lower() or "false")
    if flag is None:
        raise BadParameter(name, "must be true or false")
    return flag
