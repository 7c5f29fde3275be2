"""The registry of APIs. All that is particular to one is in its `Dialect`, and no other layer names it. No I/O.

The path chooses the dialect. A body that has another API's shape, as gateways send, is read by that API's dialect.
A dialect with `marks` has no path. The start of the request chooses it, and it reads no other API's bodies.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from asgi_recorder._apis.base import Dialect, Facts, Json
from asgi_recorder._apis.bedrock import Bedrock
from asgi_recorder._apis.chat import Chat
from asgi_recorder._apis.completions import Completions
from asgi_recorder._apis.content import Content
from asgi_recorder._apis.embeddings import Embeddings, Rerank
from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._apis.folding.unfold import CannotUnfold as CannotUnfold
from asgi_recorder._apis.folding.unfold import Stream
from asgi_recorder._apis.gemini import Gemini
from asgi_recorder._apis.mcp import Mcp
from asgi_recorder._apis.messages import Messages
from asgi_recorder._apis.ollama import Ollama
from asgi_recorder._apis.paths import Path, matcher
from asgi_recorder._apis.providers import KEY_HEADERS, provider_at
from asgi_recorder._apis.responses import Responses
from asgi_recorder._apis.sorting import MAX_START_BYTES, Sort
from asgi_recorder._apis.unfolding import stream_of
from asgi_recorder._common.jsonlib import fix_surrogates

OTHER = Dialect()
DIALECTS: dict[str, Dialect] = {}
"""By name. Where two fit a path or a body, the earlier one is taken."""


def register(*dialects: Dialect) -> None:
    """A `Recorder` selects the paths, and keeps the headers, of those that were registered before it was made."""
    DIALECTS.update({dialect.name: dialect for dialect in dialects})


register(Chat(), Completions(), Responses(), Messages(), Embeddings(), Rerank(), Gemini(), Ollama(), Bedrock())
register(Mcp())


def api_names() -> list[str]:
    return [*DIALECTS, OTHER.name]


def dialect_named(api: str) -> Dialect:
    return DIALECTS.get(api, OTHER)


def dialect_for_path(path: str) -> Dialect:
    """The one that reads the bodies. On a path of several APIs, `dialect_for_exchange` may then name another."""
    path = path.rstrip("/")
    for dialect in DIALECTS.values():
        if _matchers(dialect)[0](path):
            return dialect
    return OTHER


def dialect_for_exchange(path: str, request: Json, reply: Any) -> Dialect:
    """`reply` is the JSON of a reply or an error; any text if it is not JSON; and `None` where there is none."""
    path = path.rstrip("/")
    for dialect in DIALECTS.values():
        is_listed, is_its_own = _matchers(dialect)
        if is_its_own(path) or (is_listed(path) and dialect.has_shape(path, request, reply)):
            return dialect
    return OTHER


def sort_by_start(start: bytes, is_whole: bool) -> tuple[Dialect, Sort]:
    """What a request is, among the APIs that have no path, and of which."""
    may_wait = False
    for dialect in DIALECTS.values():
        if dialect.marks and (sort := dialect.sort(start, is_whole)) is not Sort.OTHER:
            if sort is not Sort.UNDECIDED:
                return dialect, sort
            may_wait = len(start) < MAX_START_BYTES
    return OTHER, Sort.UNDECIDED if may_wait else Sort.OTHER


def dialect_of_call(start: bytes) -> Dialect | None:
    """Of a request that is a call of an API that has no path."""
    dialect, sort = sort_by_start(start, is_whole=True)
    return dialect if sort is Sort.CALL else None


def known_marks() -> list[tuple[str, str]]:
    return [mark for dialect in DIALECTS.values() for mark in dialect.marks]


def known_paths() -> list[Path]:
    return [path for dialect in DIALECTS.values() for path in dialect.paths]


def default_include() -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"*{path.end}" for path in known_paths() if not path.is_common))


def provider_of(api: str, url: str, upstream: str | None) -> str:
    """Its name in OpenTelemetry's conventions."""
    return provider_at(url, upstream) or dialect_named(api).provider


def key_header_of(api: str, url: str) -> tuple[str, str]:
    """The header that carries a key, and what stands before the key. A cloud has its own, whatever the API."""
    return KEY_HEADERS.get(provider_at(url, None), dialect_named(api).key_header)


def framings_for(dialect: Dialect, status: int) -> tuple[type[StreamFolder], ...]:
    """Only a reply that is not an error is folded. A status of 0 means that there is no reply."""
    return dialect.framings if 0 < status < 400 else ()


def new_folder(dialect: Dialect, framing: type[StreamFolder], limit: int) -> StreamFolder:
    return framing([fold for other in _from(dialect) if framing in other.framings for fold in other.folds], limit)


def content_reader(dialect: Dialect) -> Content:
    return Content([other.read_block for other in _from(dialect)])


def dialect_for_request(dialect: Dialect, request: Json) -> Dialect:
    """The one that reads the most of its members."""
    return max(_from(dialect), key=lambda one: sum(one.opened(request).get(key) is not None for key in one.input_keys))


def dialect_for_reply(dialect: Dialect, reply: Json) -> Dialect:
    if dialect.claims_reply(reply):
        return dialect
    return next((other for other in _from(dialect) if other.claims_reply(reply)), dialect)


def facts(dialect: Dialect, reply: Any) -> Facts:
    """Of a folded or a whole reply."""
    if type(reply) is not dict:
        return Facts()
    reader = dialect_for_reply(dialect, reply)
    reasons = reader.finish_reasons(reply)
    reason = fix_surrogates(reasons[0][:64]) if reasons else None
    usage = dialect.usage(reply)
    return Facts(dialect.served_model(reply) or None, usage, reader.tokens(reply, usage or {}), reason)


def reported_error(dialect: Dialect, reply: Any) -> Json | None:
    """The error in a folded or a whole reply. On a path of no known API, only a reply of a known shape has one."""
    if type(reply) is list and len(reply) == 1:  # as Google sends an error
        reply = reply[0]
    if type(reply) is not dict or (dialect := dialect_for_reply(dialect, reply)) is OTHER:
        return None
    error = dialect.reported_error(reply)
    return reply if error is reply else {"error": error} if error else None


def unfold(
    api: str, reply: bytes, request: Json, path: str, query: dict[str, str], error: bytes | None, is_whole: bool
) -> Stream:
    """A stream that folds into a record's `response` and `error`. Raises `CannotUnfold`.

    Unless it `is_whole` or the server ended it with an error, it stops after the last thing that the reply holds.
    """
    return stream_of(list(_from(dialect_named(api))), reply, request, path.rstrip("/"), query, error, is_whole)


@functools.cache
def _matchers(dialect: Dialect) -> tuple[Callable[[str], object], Callable[[str], object]]:
    """For all its paths, and for those that no other API has."""
    return matcher(dialect.paths), matcher(path for path in dialect.paths if not (path.is_mixed or path.is_common))


def _from(dialect: Dialect) -> Iterable[Dialect]:
    """Those that may read its bodies, itself first."""
    if dialect.marks:
        return (dialect,)
    return [one for one in ({dialect.name: dialect} | DIALECTS).values() if not one.marks]
