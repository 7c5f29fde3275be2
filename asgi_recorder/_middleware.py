"""One decision for each scope: serve the feed, capture, or pass."""

import contextlib
from time import perf_counter
from typing import Unpack

import anyio.to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asgi_recorder._capture.annotated import blocks
from asgi_recorder._capture.asgi import Tap, is_read_once
from asgi_recorder._capture.asgi_socket import ServedSocket, open_served_tap
from asgi_recorder._capture.inbound import Inbound, Watch, current, own_blocks
from asgi_recorder._capture.late_tap import LateTap
from asgi_recorder._capture.selection import is_below, route_path
from asgi_recorder._recorder import Recorder
from asgi_recorder._runtime.backlogs import flush_where_atexit_is_skipped
from asgi_recorder._runtime.log import logger
from asgi_recorder._settings import Options


class RecorderMiddleware:
    """Records the traffic of `app` and serves the feed. Takes a `Recorder`, or the keywords to make one."""

    def __init__(self, app: ASGIApp, *, recorder: Recorder | None = None, **options: Unpack[Options]) -> None:
        self.app = app
        self._problem: str | None = None
        try:
            if recorder is not None and options:
                raise TypeError(f"asgi-recorder: give {', '.join(options)} to Recorder(...), not to the middleware")
            recorder = Recorder(**options) if recorder is None else recorder
            self._recorder, self._capture, self._path = recorder, recorder._parts.capture, recorder._parts.settings.path
            self._feed = recorder._parts.feed if self._path else None
        except Exception as error:
            # Starlette builds its middleware inside the lifespan call, where uvicorn would swallow this.
            self._problem = str(error)
            self._is_problem_logged = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not ((is_http := scope["type"] == "http") or scope["type"] == "websocket") or self._problem is not None:
            return await self._pass(scope, receive, send)

        route = tap = captured = is_marked = socket = None
        own = own_blocks(scope) if (found := blocks.get()) else ()
        try:
            if is_http and self._path and self._path in scope["path"]:
                route = self._feed_route(scope, self._path)
            if is_http and route is None and self._capture.selects(scope):
                if is_read_once(headers := scope.get("headers")):
                    scope["headers"] = list(headers)
                captured = self._capture.captured_from(scope)
                captured.is_needed = captured.needs_known_api = not self._capture.is_named(scope)
                tap = Tap(self._capture, captured, scope, [block.values for block in own] if own else (), receive, send)
                receive, send = tap.receive, tap.send
            elif is_http and scope["method"] == "POST":
                is_marked = self._capture.is_marked(scope)
        except Exception as error:
            self._capture.faults.report("internal", error)
        if route is not None and self._feed:
            return await self._feed.serve(route, scope, receive, send)

        path, root_path = scope.get("path", ""), scope.get("root_path")
        inbound = Inbound(scope, path, root_path, self._capture, tap, captured, own, perf_counter())
        if captured and captured.needs_known_api:
            inbound.candidate = captured
        socket_tap = None if is_http else open_served_tap(inbound, scope)
        if not (tap or is_marked or socket_tap) and (outer := current.get()) and outer.is_serving(scope):
            return await self.app(scope, receive, send)
        if not is_http and (socket_tap or Inbound.are_calls_recorded):
            socket = ServedSocket(inbound, socket_tap, receive, send)
            receive, send = socket.receive, socket.send
        elif tap is None and Inbound.are_calls_recorded:
            watch = Watch(inbound, receive, send)
            receive, send = watch.receive, watch.send
        if is_marked:
            late = LateTap(inbound, scope, receive, send)
            receive, send = late.receive, late.send
        for block in own:
            inbound.annotate(block.values)
        if found:
            blocks.set(own)
        token = current.set(inbound)
        try:
            await self.app(scope, receive, send)
        except BaseException as error:
            (socket or inbound).end(error)
            raise
        else:
            (socket or inbound).end(None)
        finally:
            current.reset(token)
            if found:
                blocks.set(found)

    def _feed_route(self, scope: Scope, base: str) -> str | None:
        path = route_path(scope)
        # FastAPI(root_path=...) sets it further in, where a wrapper around the app does not see it.
        path = path.removeprefix(str(getattr(self.app, "root_path", "") or "")) if not path.startswith(base) else path
        return path[len(base) :] if is_below(path, base) else None

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_lifespan = scope["type"] == "lifespan"
        if self._problem is not None and is_lifespan:
            await receive()
            return await send({"type": "lifespan.startup.failed", "message": self._problem})
        if self._problem is not None and not self._is_problem_logged:
            self._is_problem_logged = True
            logger.error("%s. Traffic passes unrecorded.", self._problem)
        if is_lifespan:
            # anyio imports its back end on first use, which would stall the loop at the feed's first request.
            with contextlib.suppress(Exception):
                anyio.current_time()
            if self._feed:
                self._feed.link.log()
        if not is_lifespan or not self._recorder._parts.queues:
            return await self.app(scope, receive, send)

        flush_where_atexit_is_skipped()  # the host's own shutdown code may make the first call

        async def receive_and_flush() -> Message:
            message = await receive()
            # Before the host shuts down, while the pools that `on_record` uses are still open.
            if message["type"] == "lifespan.shutdown":
                await anyio.to_thread.run_sync(self._recorder._parts.flush)
            return message

        await self.app(scope, receive_and_flush, send)
