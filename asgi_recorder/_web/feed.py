"""The feed's routes."""

from functools import partial
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._core import Core
from asgi_recorder._filters import BadParameter, Filter, is_filter
from asgi_recorder._log import logger
from asgi_recorder._process import process
from asgi_recorder._query import Query, Row
from asgi_recorder._record import Stored
from asgi_recorder._selection import route_path
from asgi_recorder._stats import Stats
from asgi_recorder._web.access import Access, has_token
from asgi_recorder._web.dashboard import dashboard_reply, to_dashboard
from asgi_recorder._web.events import Subscription
from asgi_recorder._web.export import export_reply
from asgi_recorder._web.frames import FrameCache, group_head
from asgi_recorder._web.replies import HEADERS, Refusal, json_reply
from asgi_recorder._web.shutdown import is_stopping
from asgi_recorder._web.streaming import Streamed, Writer

_STREAM_HEADERS = {"cache-control": "no-store, no-cache, no-transform", "x-accel-buffering": "no"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Feed:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._access = Access(core.settings, core.faults)
        self._frames = FrameCache(core.settings.max_bytes // 16)
        self._subscribers = 0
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
        if name == "metrics":
            return await self._metrics()
        query = Query(self._core, Filter.parse((key, value) for key, value in parameters if value and is_filter(key)))
        if name == "stream" or (not name and "text/event-stream" in accept):
            return self._stream(query, request)
        if name == "stats":
            return await self._stats(query)
        if name == "export":
            return export_reply(query, request.query_params.get("format") or "jsonl")
        is_summary = _flag(request, "summary")
        if not name:
            listing = partial(_list, query, await query.rows(), is_summary)
            return Streamed(listing, "application/json", {"x-recorder-degraded": "true"} if self._core.degraded else {})
        await self._core.catch_up()
        if record := await query.view(name, Stored.to_summary if is_summary else Stored.to_json):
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

    def _stream(self, query: Query, request: Request) -> ASGIApp:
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

    async def _metrics(self) -> Response:
        if not self._core.metrics_text:
            raise Refusal(404, "Metrics are off. Turn them on with metrics=True.")
        text = await self._core.offload(self._core.metrics_text)
        return Response(text, headers=HEADERS, media_type="text/plain; version=0.0.4")

    async def _stats(self, query: Query) -> Response:
        stats = Stats()
        async for fields in query.each(Stored.fields):
            stats.add(fields)
        store, settings = self._core.store, self._core.settings
        recorder = {
            "scope": "process",
            "degraded": self._core.degraded,
            "instance": process.name,
            "records": len(store),
            "max_records": settings.max_records,
            "bytes": store.bytes,
            "max_bytes": settings.max_bytes,
            "in_flight": len(store.in_flight),
            "in_flight_bytes": store.in_flight_bytes,
            "subscribers": self._subscribers,
            "evicted": store.evicted,
            "dropped": self._core.faults.counts,
            **(self._core.shared.figures() if self._core.shared else {}),
        }
        return json_reply({**await self._core.offload(stats.result), "recorder": recorder})


async def _list(query: Query, rows: list[Row], is_summary: bool, out: Writer) -> None:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.model, []).append(row)
    opener = b"["
    for model, members in groups.items():
        config = next((row.config for row in reversed(members) if row.config), None)
        count = 0
        for row in members:
            if record := await query.view(row.key, Stored.to_summary if is_summary else Stored.to_json):
                await out.write(b"," if count else opener + group_head(model, config))
                await out.write(record)
                count, opener = count + 1, b","
        if count:
            await out.write(b'],"count":%d}' % count)
    await out.write(b"[]" if opener == b"[" else b"]")


def _flag(request: Request, name: str) -> bool:
    flag = _FLAGS.get(request.query_params.get(name, "").lower() or "false")
    if flag is None:
        raise BadParameter(name, "must be true or false")
    return flag
