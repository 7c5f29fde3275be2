"""`run`'s ASGI app. Each upstream has a port of its own, so no request can name another. One more has the feed."""

import contextlib

from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send

from asgi_recorder._capture.asgi import Tap
from asgi_recorder._capture.selection import is_below
from asgi_recorder._recorder import Recorder
from asgi_recorder._serving.lifespan import answer_lifespan
from asgi_recorder._serving.proxy import admit, refuse_rebound
from asgi_recorder._serving.relay import Relay, UpstreamFailed
from asgi_recorder._serving.upstream import Upstream
from asgi_recorder._web.replies import Refusal


class Gateway:
    def __init__(self, upstreams: dict[int, Upstream], recorder: Recorder) -> None:
        """`upstreams` are by the port that stands for each."""
        self._upstreams, self._capture = upstreams, recorder._capture
        self._path = recorder._settings.path
        self._feed = recorder._feed if self._path else None
        self.unrecorded = 0
        """How many requests were relayed but not selected."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await answer_lifespan(receive, send, self._close)
        elif (upstream := self._upstreams.get(scope["server"][1])) is None:
            await self._serve_feed(scope, receive, send)
        elif refusal := admit(scope, receive) or refuse_rebound(scope):
            await refusal.response(scope, receive, send)
        else:
            # Returning with the reply unfinished makes the server drop the client, as the upstream dropped us.
            with contextlib.suppress(UpstreamFailed):
                await self._relay(upstream, scope, receive, send)

    def _close(self) -> None:
        for upstream in self._upstreams.values():
            upstream.close()

    async def _relay(self, upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
        if (tap := self._begin(upstream, scope)) is None:
            self.unrecorded += 1
            return await Relay(upstream, scope, receive, send).run()
        tap.server_receive, tap.server_send = receive, send
        try:
            return await Relay(upstream, scope, tap.receive, tap.send).run()
        except Exception as error:
            tap.end(error=error)
            raise
        finally:
            tap.end()

    def _begin(self, upstream: Upstream, scope: Scope) -> Tap | None:
        """The call is recorded as a hook in its program would record it."""
        call = {**scope, "scheme": upstream.origin.partition(":")[0], "server": (upstream.host, upstream.port)}
        try:
            return Tap().begin(self._capture, call, upstream.address) if self._capture.selects_outbound(call) else None
        except Exception as error:
            self._capture.faults.report("internal", error)
            return None

    async def _serve_feed(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._feed and self._path and is_below(scope["path"], self._path):
            await self._feed.serve(scope["path"][len(self._path) :], scope, receive, send)
        elif self._path and scope["path"] == "/":
            await RedirectResponse(f"{self._path}/ui")(scope, receive, send)
        else:
            refusal = Refusal(404, "This port only shows records. The proxy's are in the program's base-URL variables.")
            await refusal.response(scope, receive, send)
