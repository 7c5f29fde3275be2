"""The dashboard's files. They hold no data, so they need no token."""

from functools import cache
from html import escape
from importlib.resources import files
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asgi_recorder._apis import api_names
from asgi_recorder._capture.selection import route_path
from asgi_recorder._web.replies import HEADERS, Refusal

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def to_dashboard(request: Request) -> Response:
    """Relative, so that it holds under any mount, root path or proxy."""
    last = request.scope["path"].rpartition("/")[2]
    query = f"?{request.url.query}" if request.url.query else ""
    return RedirectResponse(f"./{last}/ui{query}" if last else f"ui{query}", headers=HEADERS)


def dashboard_reply(route: str, request: Request) -> Response:
    """`route` is `/ui` or below it."""
    if route in ("/ui/", "/ui/index.html"):
        # The page finds its files and the feed relative to its own address, so it has only one.
        return RedirectResponse("../ui", headers=HEADERS)
    name = route.removeprefix("/ui").removeprefix("/") or "index.html"
    if name not in _files():
        raise Refusal(404, "The dashboard has no such file. Open it at the address that ends in /ui.")
    headers = HEADERS | {"content-security-policy": _POLICY, "referrer-policy": "no-referrer"}
    data = _files()[name]
    if name == "index.html":
        apis = "".join(f"<option>{escape(api)}</option>" for api in api_names())
        # As a record's path would be. What the browser's address has before it is a prefix that a proxy took off.
        path = request.scope.get("root_path", "").rstrip("/") + route_path(request.scope)
        data = data.replace(b"<!-- APIs -->", apis.encode()).replace(b"{served path}", quote(path).encode())
    return Response(data, headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _files() -> dict[str, bytes]:
    root = files("asgi_recorder._web") / "static"
    found = {file.name: file for file in root.iterdir()}
    found |= {
        f"{name}/{file.name}": file for name, folder in found.items() if folder.is_dir() for file in folder.iterdir()
    }
    return {name: file.read_bytes() for name, file in found.items() if name.rpartition(".")[2] in _TYPES}
