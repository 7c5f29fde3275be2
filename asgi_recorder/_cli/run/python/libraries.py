"""Hooks the libraries that may not use the proxy, or whose calls it may only tunnel.

It also undoes what `run`'s variables would change for them.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from ...._capture import outbound
from ...._capture.call import Answer, Head, claiming
from ...._capture.hooks import aiohttp, httpx, unplayed_sockets, urllib3, websockets
from ...._capture.hooks.hook import Hook
from ...._capture.hooks.http_client import tee_response
from ...._capture.hooks.httpx_answer import AnsweredClient
from .. import handover
from .player import RemotePlayer
from .reporter import Reporter


def hook(name: str) -> None:
    module, reporter = sys.modules[name], _reporter()
    if module.__name__ != name:  # `httpx2.alias_httpx()` gives one module both names
        return
    player = _player() if reporter.plan["mode"] in ("play", "update") else None
    patches, added = Hook([reporter], player, reporter.open_socket), reporter.plan["added"]
    if name.endswith("requests"):
        if "REQUESTS_CA_BUNDLE" in added:
            _keep_own_verify(module, patches, added["REQUESTS_CA_BUNDLE"])
    elif name == "urllib.request":
        files = {added[one] for one in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE") if one in added}
        if files and "ssl" in sys.modules:
            _keep_own_roots(patches, files)
        if "http_proxy" in added:
            _play_urllib(module, patches, player) if player else _hook_urllib(module, patches)
            _keep_plain_http_direct(module, patches, added["http_proxy"])
    elif refusal := _LIBRARIES[name].hook(module, patches):
        reporter.log(refusal)


@functools.cache
def _reporter() -> Reporter:
    return Reporter(_FOLDER)


@functools.cache
def _player() -> RemotePlayer:
    return RemotePlayer(_reporter())


def _replacing(hook: Hook, owner: Any, name: str) -> Callable[[Any], None]:
    """A decorator for a function that is to be called in the place of another, and gets that as its first argument."""
    return lambda new: hook.patch(owner, name, lambda old: lambda *values, **named: new(old, *values, **named))


def _hook_httpx(library: Any, hook: Hook) -> None:
    """In the transport, which alone knows its proxy."""

    def begin(transport: Any, request: Any, is_async: bool) -> outbound.Sending | None:
        try:
            if httpx.is_wanted(hook, request):
                return outbound.Sending(hook.sinks, request, is_async, _proxy_of(transport))
        except Exception as error:
            hook.report(error)
        return None

    hook.patch(library.HTTPTransport, "handle_request", functools.partial(httpx.wrap, begin))
    hook.patch(library.AsyncHTTPTransport, "handle_async_request", functools.partial(httpx.wrap_async, begin))
    if hook.player:
        _play_httpx(library, hook, begin)


def _play_httpx(library: Any, hook: Hook, begin: httpx.Begin) -> None:
    @_replacing(hook, library.HTTPTransport, "handle_request")
    def send(original: Any, transport: Any, request: Any) -> Any:
        if not (player := hook.player_for(head := outbound.head_of(request, _proxy_of(transport)))):
            return original(transport, request)
        answer = player.answer(head, request.read())
        with claiming([player], head):
            return original(transport, request) if answer is None else give(transport, request, answer, False)

    @_replacing(hook, library.AsyncHTTPTransport, "handle_async_request")
    async def send_async(original: Any, transport: Any, request: Any) -> Any:
        if not (player := hook.player_for(head := outbound.head_of(request, _proxy_of(transport)))):
            return await original(transport, request)
        answer = player.answer(head, await request.aread())
        with claiming([player], head):
            return await original(transport, request) if answer is None else give(transport, request, answer, True)

    def give(transport: Any, request: Any, answer: Answer, is_async: bool) -> Any:
        stand_in = AnsweredClient(transport, library, answer)
        if (sending := begin(transport, request, is_async)) is None:
            return stand_in.handle_request(request)
        with sending:
            return sending.receive(stand_in.handle_request(request))


def _proxy_of(transport: Any) -> tuple[str, int | None] | None:
    url = getattr(getattr(transport, "_pool", None), "_proxy_url", None)
    return url and (url.host.decode(), url.port)


def _play_urllib(library: Any, hook: Hook, player: RemotePlayer) -> None:
    """Its plain HTTP goes to `run`, which then also records it."""

    @_replacing(hook, library.HTTPHandler, "http_open")
    def http_open(original: Any, handler: Any, request: Any) -> Any:
        url = urlsplit(request.full_url)
        head = Head(
            request.get_method(), "http", url.hostname or "", url.port, unquote(url.path), b"", _headers(request)
        )
        if not player.may_answer(head):
            return original(handler, request)

        class Rerouted(sys.modules["http.client"].HTTPConnection):  # type: ignore[misc]
            def connect(self) -> None:
                self.sock = player.reroute(head)

        return handler.do_open(Rerouted, request)


def _hook_urllib(library: Any, hook: Hook) -> None:
    """For plain HTTP alone. The rest goes through the proxy."""

    @_replacing(hook, library.HTTPHandler, "http_open")
    def http_open(original: Any, handler: Any, request: Any) -> Any:
        url = urlsplit(request.full_url)
        if not hook.wants(request.get_method(), path := unquote(url.path), url.hostname or "", request.header_items()):
            return original(handler, request)
        headers, via = _headers(request), urlsplit(f"//{request.host}")
        place = url.hostname or "", url.port, path, url.query.encode()
        call = hook.begin(Head(request.get_method(), "http", *place, headers, (via.hostname or "", via.port)))
        if call is None:
            return original(handler, request)
        is_whole = isinstance(request.data, bytes | bytearray | memoryview | None)
        call.request_data(request.data or b"", True) if is_whole else call.request_cut()
        try:
            response = original(handler, request)
        except BaseException as error:
            call.end(error)
            raise
        if not tee_response(call, response):
            call.discard()
        return response


def _headers(request: Any) -> list[tuple[bytes, bytes]]:
    """Of a request of urllib."""
    return [(name.lower().encode(), str(value).encode()) for name, value in request.header_items()]


def _keep_plain_http_direct(library: Any, hook: Hook, ours: str) -> None:
    """A proxy cannot refuse a connection on a server's behalf, and code that waits for a local server counts on that.

    Every library here asks this function for the proxies, and the hooks see what they then send.
    """

    @_replacing(hook, library, "getproxies")
    def getproxies(original: Any) -> dict[str, str]:
        proxies: dict[str, str] = original()
        if proxies.get("http", "").endswith(ours):
            del proxies["http"]
            if (own := os.environ.get("HTTP_PROXY")) and not own.endswith(ours):  # the program has set it
                proxies["http"] = own
        return proxies


def _keep_own_roots(hook: Hook, ours: set[str]) -> None:
    """Where we named a file of roots, a client would have read its own `certifi`, which may have a company's CA."""

    @_replacing(hook, sys.modules["ssl"].SSLContext, "load_verify_locations")
    def load(original: Any, context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        original(context, cafile, capath, cadata)
        if isinstance(cafile, str) and cafile in ours and (more := _own_roots(cafile)):
            original(context, cadata=more)


@functools.cache
def _own_roots(bundle: str) -> str:
    """Those that the bundle lacks, since loading a root takes long."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    try:
        with open(sys.modules["certifi"].where(), encoding="latin-1") as own, open(bundle, encoding="latin-1") as ours:
            bodies = [[part.partition(end)[0] for part in file.read().split(begin)[1:]] for file in (own, ours)]
    except (KeyError, OSError):
        return ""
    return "".join(f"{begin}{body}{end}\n" for body in set(bodies[0]) - set(bodies[1]))


def _keep_own_verify(library: Any, hook: Hook, ours: str) -> None:
    """requests lets `REQUESTS_CA_BUNDLE` win over a session's own `verify`."""

    @_replacing(hook, library.Session, "merge_environment_settings")
    def merge(original: Any, session: Any, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        merged = original(session, url, proxies, stream, verify, cert)
        if verify is None and merged["verify"] == ours and session.verify not in (True, None):
            merged["verify"] = session.verify
        return merged


_FOLDER = os.environ.get(handover.VARIABLE, "")
_LIBRARIES = {
    library.name: library
    for library in (
        *(one._replace(install=_hook_httpx) for one in (httpx.HTTPX2, httpx.HTTPX)),
        aiohttp.AIOHTTP,
        urllib3.URLLIB3,
        *websockets.CLIENTS,
        *unplayed_sockets.CLIENTS,
    )
}
