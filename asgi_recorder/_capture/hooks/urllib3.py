"""The hook for urllib3, and so for requests and botocore.

A pool makes each try in `_make_request`, below redirects and retries. OpenTelemetry patches `urlopen` above it, and
vcrpy the connections below it, so they and we come and go in any order.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from ..call import Call, Head
from . import urllib3_answer, urllib3_future
from .hook import Hook, Library
from .http_client import tee_response


class _Try:
    def __init__(self, call: Call, url: str) -> None:
        self.call, self.url = call, url
        self._has_response = False

    def tee_body(self, body: Any) -> Any:
        """Returns what to send in its place."""
        if hasattr(body, "read"):
            return (_TextUpload if isinstance(body, io.TextIOBase) else _Upload)(body, self)
        try:
            whole = _as_bytes(b"" if body is None else body)
        except TypeError:
            return self.tee_chunks(body) if isinstance(body, Iterable) else body
        self.sent(whole, is_last=True)
        return body

    def tee_chunks(self, chunks: Iterable[Any]) -> Iterator[Any]:
        for chunk in chunks:
            self.sent(chunk)
            yield chunk
        self.sent(b"", is_last=True)

    def sent(self, chunk: Any, is_last: bool = False) -> None:
        try:
            self.call.request_data(_as_bytes(chunk) if chunk else b"", is_last)
        except TypeError:
            pass  # urllib3 refuses the chunk, and its error ends the record
        except Exception as error:
            self.call.abandon(error)

    def receive(self, response: Any, owner: object = None) -> None:
        if self._has_response:
            return
        self._has_response = True
        self.call.request_cut()
        # A cassette or a mock has answered, if it is neither.
        if not (urllib3_future.tee_response(self.call, response) or tee_response(self.call, response, owner)):
            self.call.discard()


class _Upload:
    def __init__(self, file: Any, attempt: _Try) -> None:
        self._file, self._try = file, attempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __iter__(self) -> Iterator[Any]:
        return self._try.tee_chunks(self._file)

    def read(self, *size: Any) -> Any:
        chunk = self._file.read(*size)
        self._try.sent(chunk, is_last=not (chunk and size))
        return chunk


@io.TextIOBase.register
class _TextUpload(_Upload):
    """urllib3 encodes what it reads from a file of this class."""


def _as_bytes(data: Any) -> bytes:
    if isinstance(data, str):
        return data.encode(errors="replace")
    return data if isinstance(data, bytes) else memoryview(data).tobytes()


def _header_bytes(text: Any) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode("latin-1", "replace")


def _head(pool: Any, method: str, url: str, headers: Any, wants: Callable[..., bool] | None) -> Head | None:
    if url.startswith("/"):
        parts, (path, _, query) = None, url.partition("?")
    else:  # as it is sent to a proxy, whose pool this is
        parts = urlsplit(url)
        path, query = parts.path, parts.query
    path = unquote(path)
    scheme, host, port = (parts.scheme, parts.hostname, parts.port) if parts else (pool.scheme, pool.host, pool.port)
    if wants and not wants(method, path, host or "", (headers or {}).items()):
        return None
    # The last test is for the value by which a caller has urllib3 leave a header out.
    pairs = [
        (_header_bytes(name).lower(), data)
        for name, value in (headers or {}).items()
        if (data := _header_bytes(value)) != b"@@@SKIP_HEADER@@@"
    ]
    proxy = pool.proxy and (pool.proxy.host, pool.proxy.port)
    return Head(method, scheme, host or "", port, path, query.encode(errors="replace"), pairs, proxy)


def _read_body(options: dict[str, Any]) -> bytes:
    """A body that can be read only once is replaced by a copy of the same kind, which gets the same framing."""
    body: Any = options.get("body")
    if hasattr(body, "read"):
        whole = b"".join(map(_as_bytes, iter(lambda: body.read(65536) or None, None)))
        options["body"] = io.StringIO(whole.decode()) if isinstance(body, io.TextIOBase) else io.BytesIO(whole)
        return whole
    try:
        return _as_bytes(b"" if body is None else body)
    except TypeError:
        options["body"] = [_as_bytes(chunk) for chunk in body if chunk]
        return b"".join(options["body"])


_current: ContextVar[_Try | None] = ContextVar("asgi_recorder_urllib3_try", default=None)


def _install(library: Any, hook: Hook) -> None:
    def ask(pool: Any, method: str, url: str, options: dict[str, Any]) -> Any:
        """What to call in the place of `_make_request`, if a player answers."""
        head = _head(pool, method, url, options.get("headers"), None)
        if head is None or (player := hook.player_for(head)) is None:
            return None
        if (answer := player.answer(head, body := _read_body(options))) is None:
            return None
        options["body"] = body  # for the record, since nothing will read a file or an iterable
        return partial(urllib3_answer.make_request, library, answer)

    def wrap_request(original: Any) -> Any:
        def make_request(self: Any, conn: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
            send, call = (hook.player is not None and ask(self, method, url, options)) or original, None
            try:
                head = _head(self, method, url, options.get("headers"), hook.wants)
                if call := head and hook.begin(head):
                    attempt = _Try(call, url)
                    if (body := attempt.tee_body(options.get("body"))) is not None:
                        options["body"] = body
            except Exception as error:
                call.abandon(error) if call else hook.report(error)
                call = None
            if call is None:
                return send(self, conn, method, url, *args, **options)
            token = _current.set(attempt)
            try:
                response = send(self, conn, method, url, *args, **options)
            except BaseException as error:
                call.request_cut()
                call.end(error)
                raise
            finally:
                _current.reset(token)
            call.guard(attempt.receive, response)  # version 1 returns the response of `http.client`, unread
            return response

        return make_request

    def wrap_response(original: Any) -> Any:
        """Version 2 makes its response inside `_make_request`, and may read the whole body as it does so."""

        def init(self: Any, *args: Any, **options: Any) -> None:
            # An upload may itself make requests.
            attempt = _current.get()
            # urllib3.future also makes one for an interim reply, such as a 103.
            if attempt and options.get("request_url") == attempt.url and options.get("status") not in (100, 102, 103):
                attempt.call.guard(attempt.receive, options.get("original_response"), self)
            original(self, *args, **options)

        return init

    def wrap_tunnel(original: Any) -> Any:
        """A pool opens its tunnel before `_make_request`. With a player, that waits until the connection is needed."""

        def prepare_proxy(self: Any, conn: Any) -> None:
            def connect() -> None:
                del vars(conn)["connect"]
                original(self, conn)

            if hook.player is None:
                original(self, conn)
            else:
                vars(conn)["connect"] = connect  # vcrpy's connections pass `setattr` on to another

        return prepare_proxy

    hook.patch(library.connectionpool.HTTPSConnectionPool, "_prepare_proxy", wrap_tunnel)
    hook.patch(library.connectionpool.HTTPConnectionPool, "_make_request", wrap_request)
    hook.patch(library.response.HTTPResponse, "__init__", wrap_response)


URLLIB3 = Library("urllib3", (1, 26), (3, 0), _install)
