"""The proxy as an ASGI app: the feed on its own path, and everything else relayed through the middleware."""

import contextlib
import ipaddress
from urllib.parse import quote, unquote, urlsplit

from starlette.types import Receive, Scope, Send

from asgi_recorder._capture.selection import is_below
from asgi_recorder._middleware import RecorderMiddleware
from asgi_recorder._recorder import Recorder
from asgi_recorder._serving.lifespan import answer_lifespan
from asgi_recorder._serving.relay import CLIENT_TRANSPORT, Relay, UpstreamFailed
from asgi_recorder._serving.upstream import Upstream
from asgi_recorder._web.replies import Refusal

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")


class Proxy:
    def __init__(self, upstream: Upstream, recorder: Recorder, is_private: bool) -> None:
        """`is_private` says that it listens on loopback alone."""
        self._upstream = upstream
        self._is_private = is_private
        self._feed_path = recorder._settings.path
        self._prefix = unquote(upstream.prefix)
        self._recorded = RecorderMiddleware(self._relay, recorder=recorder)
        self._recorded._selects = recorder._capture.selects_outbound
        recorder._settings.build_context.upstream = f"{upstream.host}:{upstream.port}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            if refusal := admit(scope, receive):
                return await refusal.response(scope, receive, send)
            is_feed = self._feed_path and is_below(path, self._feed_path)
            if self._prefix and not is_feed and not is_below(path, self._prefix):
                # Before the recorder sees it, so that `/responses` below `/v1` is known for what it is.
                scope = {
                    **scope,
                    "path": self._prefix + path,
                    "raw_path": quote(self._prefix).encode() + scope["raw_path"],
                }
        # Returning with the reply unfinished makes the server drop the client, as the upstream dropped us.
        with contextlib.suppress(UpstreamFailed):
            await self._recorded(scope, receive, send)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await answer_lifespan(receive, send, self._upstream.close)
        elif self._is_private and (refusal := refuse_rebound(scope)):
            await refusal.response(scope, receive, send)
        else:
            await Relay(self._upstream, scope, receive, send).run()


def admit(scope: Scope, receive: Receive) -> Refusal | None:
    """Makes a request ready for a `Relay`, unless none could carry it. `receive` must be uvicorn's own."""
    scope[CLIENT_TRANSPORT] = receive.__self__.transport  # type: ignore[attr-defined]
    if not scope["path"].startswith("/"):
        return Refusal(400, "This is a reverse proxy: ask it for a path.")
    if scope["method"] == "GET" and dict(scope["headers"]).get(b"upgrade", b"").lower() == b"websocket":
        # On this status Codex goes to HTTP at once. On any other it first tries again for seconds.
        return Refusal(426, "This proxy carries no WebSockets: send the request over HTTP.")
    return None


def refuse_rebound(scope: Scope) -> Refusal | None:
    if _is_rebound(dict(scope["headers"])):
        return Refusal(403, "A browser must reach this proxy by a local name, such as localhost.")
    return None


def _is_rebound(headers: dict[bytes, bytes]) -> bool:
    """Whether a web page may have pointed its own name at loopback. Ollama would refuse it, but sees only our Host."""
    if b"origin" not in headers and not headers.get(b"user-agent", b"").startswith(b"Mozilla/"):
        return False
    name = "."
    try:
        name = urlsplit("//" + headers.get(b"host", b"").decode("latin-1")).hostname or ""
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(_LOCAL_SUFFIXES)
    return False
