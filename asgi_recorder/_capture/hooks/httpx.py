"""The hook for httpx2 and classic httpx.

A client hands each try of a request to its transport in `_send_single_request`: below redirects and auth, and above
decompression. It is also above every transport, which is where OpenTelemetry and vcrpy patch, so they and we come
and go in any order.
"""

from typing import Any

from asgi_recorder._capture import outbound
from asgi_recorder._capture.hooks.hook import Hook, Library

# These call an app in this process, whose middleware records the request as inbound.
_IN_PROCESS = {"ASGITransport", "WSGITransport", "_TestClientTransport", "TestClientTransport"}


def _install(library: Any, hook: Hook) -> None:
    def begin(client: Any, request: Any, is_async: bool) -> outbound.Sending | None:
        try:
            if not hook.wants(request.method, request.url.path):
                return None
            if any(kind.__name__ in _IN_PROCESS for kind in type(client._transport_for_url(request.url)).__mro__):
                return None
        except Exception as error:
            hook.report(error)
            return None
        return outbound.Sending(hook.captures, request, is_async)

    def wrap(send: Any) -> Any:
        def send_single_request(self: Any, request: Any) -> Any:
            if (sending := begin(self, request, is_async=False)) is None:
                return send(self, request)
            with sending:
                return sending.receive(send(self, request))

        return send_single_request

    def wrap_async(send: Any) -> Any:
        async def send_single_request(self: Any, request: Any) -> Any:
            if (sending := begin(self, request, is_async=True)) is None:
                return await send(self, request)
            with sending:
                return sending.receive(await send(self, request))

        return send_single_request

    hook.patch(library.Client, "_send_single_request", wrap)
    hook.patch(library.AsyncClient, "_send_single_request", wrap_async)


HTTPX2 = Library("httpx2", (2, 0), (3, 0), _install)
HTTPX = Library("httpx", (0, 23), (1, 0), _install)
