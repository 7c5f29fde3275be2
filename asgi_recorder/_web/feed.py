"""The feed: which route a request is for, who may ask it, and the routes that are about the recorder itself."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._capture.inbound import current
from asgi_recorder._capture.selection import route_path
from asgi_recorder._common import jsonlib
from asgi_recorder._common.spelling import suggestion
from asgi_recorder._reader.deletion import Deleter
from asgi_recorder._reader.query import Query
from asgi_recorder._reader.reader import NotFound, Reader
from asgi_recorder._record import unreached
from asgi_recorder._record.confinement import Confinement
from asgi_recorder._record.filters import BadParameter, Filter, is_filter
from asgi_recorder._record.stats import as_sampled
from asgi_recorder._record.strict_filters import filter_to_delete
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.process import process
from asgi_recorder._runtime.worker import Worker
from asgi_recorder._settings import Settings
from asgi_recorder._store.hub import Hub
from asgi_recorder._store.removal import CannotDelete
from asgi_recorder._web.access import Access, Caller, has_token
from asgi_recorder._web.budget import Budget
from asgi_recorder._web.confined_events import ConfinedSubscription
from asgi_recorder._web.dashboard import dashboard_reply, to_dashboard
from asgi_recorder._web.events import Asked, Subscription
from asgi_recorder._web.frames import FrameCache
from asgi_recorder._web.link import Link
from asgi_recorder._web.replies import HEADERS, Refusal, count_headers, flag
from asgi_recorder._web.routes import QUESTIONS
from asgi_recorder._web.shutdown import is_stopping
from asgi_recorder._web.streaming import Reply, Streamed

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-store, no-cache, no-transform",
    "x-accel-buffering": "no",
}


class Feed:
    def __init__(
        self,
        settings: Settings,
        query: Callable[[Filter, Confinement | None], Query],
        deleter: Deleter,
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
        self._deleter = deleter
        deleter.caches.append(self._frames.clear)
        self._budget = Budget(settings)
        self._routes = {*QUESTIONS, "stream", "stats"}
        self._names = sorted(self._routes - {""} | {"metrics", "ui"})
        self.file_name = os.path.basename(settings.database or "")
        """What the dashboard calls a database that is open read-only."""
        self.link = Link(settings.path, self._access.generated_token)
        self.link.log()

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
        if (inbound := current.get()) and inbound.tap:
            inbound.tap.discard()
        with ExitStack() as until_sent:
            try:
                reply = await self._reply(route, Request(dict(scope), receive), until_sent)
            except BadParameter as error:
                reply = Refusal(400, f"{error}.", error.name).response
            except NotFound as error:
                reply = Refusal(404, f"{error}{self._meant(route.strip('/'))}", error.parameter).response
            except Refusal as refusal:
                reply = refusal.response
            await reply(scope, receive, send)

    async def _reply(self, route: str, request: Request, until_sent: ExitStack) -> ASGIApp:
        is_run = route.startswith("/runs/") and route != "/runs/"
        name = route[1:] if is_run else route.strip("/")  # a run's id may end in a slash
        first, slash, rest = name.partition("/")
        accept = request.headers.get("accept", "").lower()
        is_read = request.method in ("GET", "HEAD")
        if is_read and first == "ui":
            return dashboard_reply(route, request)
        if is_read and not name and "text/html" in accept and "text/event-stream" not in accept:
            return to_dashboard(request)
        is_scraper = name == "metrics" and has_token(request, self._settings.metrics_token)
        caller = Caller(may_delete=False) if is_scraper else await self._access.check(request)
        if not is_read and (name or request.method != "DELETE"):
            allowed = "GET, HEAD" if name else "GET, HEAD, DELETE"
            advice = " To remove a record, use the feed's own path with ?id=ID." if request.method == "DELETE" else ""
            raise Refusal(405, f"This route takes {allowed}.{advice}", headers={"allow": allowed})
        if not (is_read or caller.may_delete):
            raise Refusal(
                403,
                "This caller may read records, and may not delete them. "
                "To delete, use the service's token and not its read_token, or ask its operator.",
            )

        parameters = request.query_params.multi_items()
        if request.method == "DELETE":
            filter = filter_to_delete([pair for pair in parameters if pair[0] != "dry_run" or not pair[1]])
        else:
            # An empty tenant must not mean every tenant.
            parameters = [(key, value) for key, value in parameters if is_filter(key) and (value or "." in key)]
            filter = Filter.parse(parameters)
        if self._settings.authorize and name != "metrics":
            for narrower in _with_each_value(request, parameters):
                if (await self._access.check(narrower)).confinement and not caller.confinement:
                    raise Refusal(403, "authorize limits one value of a repeated filter. Ask for each value alone.")
        # All that a route can reach is in this query, so no route has to apply the caller's confinement itself.
        query = self._query(filter, caller.confinement)
        if request.method == "DELETE":
            return await self._delete(query, flag(request, "dry_run"))
        if name == "metrics":  # no reader of records, so that stalled ones never cost a scrape
            if caller.confinement:
                raise Refusal(403, "Metrics count all traffic, and this caller may see only a part. Use stats.")
            if parameters:
                raise BadParameter(parameters[0][0], "cannot be applied to metrics, which count all traffic. Use stats")
            return await self._metrics()
        if not name and "text/event-stream" in accept:
            name = "stream"
        if number := first != "runs" and re.fullmatch(r"media/([0-9]{1,9})", rest):
            rest = "media/{n}"
        pattern, id = (
            (f"{first}/{{id}}", rest) if f"{first}/{{id}}" in self._routes else (f"{{id}}{slash}{rest}", first)
        )
        route = name if name in self._routes else pattern
        if route not in self._routes or (route.endswith("{n}") and not number):
            routes = ", ".join(self._names)
            raise Refusal(404, f"No record or route has this path. Below the feed's own path, the routes are {routes}.")
        request.scope["path_params"] = {"id": id, "n": number and int(number[1])}
        until_sent.callback(self._clear_unwanted_frames)
        slot = until_sent.enter_context(self._budget.admit(is_stream=route == "stream"))
        reader = Reader(query, slot.fetch, is_confined=bool(self._settings.authorize))
        if route == "stream":
            return Streamed(slot, await self._stream(query, request, caller))
        if route == "stats":
            stats = await reader.stats([key for key in request.query_params.getlist("by") if key])
            if flag(request, "keys"):
                stats |= {"labels": list(self._settings.labels), "annotation_keys": await reader.annotation_keys()}
            reply = self._stats(query, stats, caller)
        else:
            reply = await QUESTIONS[route](reader, request)
        if query.store.degraded:
            reply.headers["x-recorder-degraded"] = "true"
        if reader.is_indexing and (route.startswith(("conversations", "runs")) or filter.conversations):
            reply.headers["x-recorder-indexing"] = "true"
        return Streamed(slot, reply)

    def _meant(self, name: str) -> str:
        """A misspelt route is taken for a record's id."""
        return "" if "/" in name or name in self._names else suggestion(name[:40], self._names)

    def _clear_unwanted_frames(self) -> None:
        if not self._budget.count(is_stream=True):
            self._frames.clear()

    async def _delete(self, query: Query, is_dry_run: bool) -> Response:
        if query.store.is_read_only:
            raise Refusal(
                405,
                "These records are open read-only. Remove them from a database with asgi-recorder delete.",
                headers={"allow": "GET, HEAD"},
            )
        try:
            count, places = await self._deleter.delete(query.filter, is_dry_run)
        except CannotDelete as error:
            raise Refusal(503, str(error), headers={"retry-after": "5"}) from None
        return Response(status_code=204, headers=HEADERS | count_headers(count) | {unreached.HEADER: ", ".join(places)})

    async def _stream(self, query: Query, request: Request, caller: Caller) -> Reply:
        view = "summary" if flag(request, "summary") else "full" if flag(request, "full") else "abridged"
        query.is_for_summaries = view == "summary"
        flags = {name: flag(request, name) for name in ("include_existing", "live", "updates")}
        asked = Asked(request.scope["query_string"], view, request.headers.get("last-event-id"), **flags)
        kind, keepalive = ConfinedSubscription if caller.confinement else Subscription, self._settings.keepalive
        subscription = kind(query, self._hub, self._faults, self._frames, keepalive, asked, caller.rights)
        if is_stopping():
            raise Refusal(503, "The server is shutting down.", headers={"retry-after": "1"})
        if query.filter.before:
            await query.prepare()
        return Reply(subscription.run, _STREAM_HEADERS, self._settings.max_stream_seconds)

    def _stats(self, query: Query, stats: dict[str, Any], caller: Caller) -> Reply:
        recorder: dict[str, Any] = {
            "instance": process.name,
            "max_records": self._settings.max_records,
            "max_bytes": self._settings.max_bytes,
        }
        if not caller.confinement:
            recorder |= dict(zip(("in_flight", "in_flight_bytes"), self._in_flight_levels(), strict=True))
            recorder |= {"subscribers": self._budget.count(is_stream=True), "dropped": self._faults.counts}
        recorder |= query.store.figures() | caller.rights
        if query.store.is_read_only:
            recorder["database"] |= {} if caller.confinement else {"name": self.file_name}
        else:
            recorder["sample_rate"] = self._settings.sample_rate
            stats["total"] = as_sampled(self._settings.sample_rate) | stats["total"]  # also where none was kept
        return Reply.of_json(jsonlib.dumps({**stats, "recorder": recorder}))

    async def _metrics(self) -> ASGIApp:
        if not self._metrics_text:
            raise Refusal(404, "Metrics are off. Turn them on with metrics=True.")
        text = await self._worker.run(self._metrics_text)
        return Response(text, headers=HEADERS, media_type="text/plain; version=0.0.4")


def _with_each_value(request: Request, filters: list[tuple[str, str]]) -> Iterator[Request]:
    """The request with each value alone of a repeated filter.

    Such a filter holds for any of its values, while a rule that reads `query_params[name]` sees only the last.
    """
    given = request.query_params
    for name, value in dict.fromkeys(filters):
        if name not in ("q", "limit", "without") and len(set(given.getlist(name))) > 1:
            others = [pair for pair in given.multi_items() if pair[0] != name]
            yield Request({**request.scope, "query_string": urlencode([*others, (name, value)]).encode()})
