"""The hook for httpx2 and classic httpx.

A client hands each try of a request to its transport in `_send_single_request`: below redirects and auth, and above
decompression. It is also above every transport, which is where OpenTelemetry and vcrpy patch, so they and we come
and go in any order.
"""

from collections.abc import Callable
from typing import Any

from .. import outbound
from ..call import Head, Player, claiming
from ..outbound import head_of
from .hook import Hook, Library
from .httpx_answer import AnsweredClient

Begin = Callable[[Any, Any, bool], outbound.Sending | None]
"""Given the method's object, the request, and whether it is async."""

# These call an app in this process, whose middleware records the request as inbound.
_IN_PROCESS = {"ASGITransport", "WSGITransport", "_TestClientTransport", "TestClientTransport"}


def _install(library: Any, hook: Hook) -> None:
    def begin(client: Any, request: Any, is_async: bool) -> outbound.Sending | None:
        try:
            if not is_wanted(hook, request) or _is_in_process(client, request):
                return None
        except Exception as error:
            hook.report(error)
            return None
        return outbound.Sending(hook.sinks, request, is_async)

    def player_for(client: Any, request: Any, head: Head) -> Player | None:
        player = hook.player_for(head)
        return None if player is None or _is_in_process(client, request) else player

    def wrap_client(original: Any) -> Any:
        def send(client: Any, request: Any) -> Any:
            if hook.player is None or (player := player_for(client, request, head := head_of(request))) is None:
                return record(client, request)
            answer = player.answer(head, request.read())
            with claiming([player], head):
                return record(client if answer is None else AnsweredClient(client, library, answer), request)

        record = wrap(begin, original)
        return send

    def wrap_async_client(original: Any) -> Any:
        async def send(client: Any, request: Any) -> Any:
            if hook.player is None or (player := player_for(client, request, head := head_of(request))) is None:
                return await record(client, request)
            answer = player.answer(head, await request.aread())
            with claiming([player], head):
                return await record(client if answer is None else AnsweredClient(client, library, answer), request)

        record = wrap_async(begin, original)
        return send

    hook.patch(library.Client, "_send_single_request", wrap_client)
    hook.patch(library.AsyncClient, "_send_single_request", wrap_async_client)


def is_wanted(hook: Hook, request: Any) -> bool:
    return hook.wants(request.method, request.url.path, request.url.host, request.headers.raw)


def _is_in_process(client: Any, request: Any) -> bool:
    return any(kind.__name__ in _IN_PROCESS for kind in type(client._transport_for_url(request.url)).__mro__)


def wrap(begin: Begin, send: Any) -> Any:
    """Of a method that takes a request and gives its response."""

    def send_and_record(self: Any, request: Any) -> Any:
        if (sending := begin(self, request, False)) is None:
            return send(self, request)
        with sending:
            return sending.receive(send(self, request))

    return send_and_record


def wrap_async(begin: Begin, send: Any) -> Any:
    async def send_and_record(self: Any, request: Any) -> Any:
        if (sending := begin(self, request, True)) is None:
            return await send(self, request)
        with sending:
            return sending.receive(await send(self, request))

    return send_and_record


HTTPX2 = Library("httpx2", (2, 0), (3, 0), _install)
HTTPX = Library("httpx", (0, 23), (1, 0), _install)
