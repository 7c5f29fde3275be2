"""The engine once more, in the part of a provider that is somewhere else and has a rate limit."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

PATH = "/provider"
REFUSE_ONCE = {"X-Refuse-Once": "true"}
"""A call with this header gets 429 on its first try."""
_TOO_MANY = {"error": {"type": "rate_limit_error", "message": "Too many requests at once. Try again in a second."}}


def provider_route(engine: ASGIApp) -> Mount:
    async def provider(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_refused = "x-refuse-once" in headers and headers.get("x-stainless-retry-count") == "0"
        await (JSONResponse(_TOO_MANY, 429, {"Retry-After": "1"}) if is_refused else engine)(scope, receive, send)

    return Mount(PATH, provider)


def is_providers_side(scope: Scope) -> bool:
    """A service records the calls that it sends, and not their arrival at the provider, which alone has a client."""
    return scope["path"].startswith(f"{PATH}/") and bool(scope.get("client"))
