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
from asgi_recorder._apis.cohere import Cohere
from asgi_recorder._apis.completions import Completions
from asgi_recorder._apis.content import Content
from asgi_recorder._apis.embeddings import Embeddings, Rerank
from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._apis.folding.unfold import CannotUnfold as CannotUnfold
from asgi_recorder._apis.folding.unfold import Stream
from asgi_recorder._apis.gemini import Gemini
from asgi_recorder._apis.images import Images
from asgi_recorder._apis.interactions import Interactions
from asgi_recorder._apis.mcp import Mcp
from asgi_recorder._apis.messages import Messages
from asgi_recorder._apis.moderation import Moderation
from asgi_recorder._apis.ollama import Ollama
from asgi_recorder._apis.paths import Path, matcher
from asgi_recorder._apis.providers import KEY_HEADERS, provider_at
from asgi_recorder._apis.responses import Responses
from asgi_recorder._apis.session import Session
from asgi_recorder._apis.sorting import MAX_START_BYTES, Sort
from asgi_recorder._apis.speech import Speech
from asgi_recorder._apis.transcription import Transcription
from asgi_recorder._apis.unfolding import stream_of
from asgi_recorder._common.jsonlib import fix_surrogates

OTHER = Dialect()
DIALECTS: dict[str, Dialect] = {}
"""By name. Where two fit a path or a body, the earlier one is taken."""


def register(*dialects: Dialect) -> None:
    """A `Recorder` selects the paths, and keeps the headers, of those that were registered before it was made."""
    DIALECTS.update({dialect.name: dialect for dialect in dialects})


register(Chat(), Completions(), Responses(), Messages(), Embeddings(), Rerank(), Gemini(), Ollama(), Bedrock())
register(Interactions(), Cohere(), Images(), Speech(), Transcription(), Moderation(), Mcp())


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


def opens_session(request: Json) -> bool:
    return any(dialect.opens_session(request) for dialect in DIALECTS.values())


def own_headers() -> list[str]:
    return [name for dialect in DIALECTS.values() for name in dialect.own_headers]


def known_marks() -> list[tuple[str, str]]:
    return [mark for dialect in DIALECTS.values() for mark in dialect.marks]


def needs_shape(path: str) -> bool:
    """Whether any app may have this path, so that only the bodies can tell."""
    return bool(_shaped_matcher(*DIALECTS.values())(path.rstrip("/")))


def dialect_by_shape(path: str, upstream: str | None, request: Json, reply: Any, is_reply_telling: bool) -> Dialect:
    """On a path that `needs_shape`. An error, or a reply that has not all come, leaves the request to tell."""
    dialect = dialect_for_exchange(path, request, reply)
    if dialect is OTHER and not is_reply_telling:
        dialect = dialect_for_exchange(path, request, None)
    if dialect is OTHER and (provider := provider_at("", upstream)):
        on_path = [one for one in DIALECTS.values() if _matchers(one)[0](path.rstrip("/"))]
        return next((one for one in on_path if one.provider == provider), on_path[0])
    return dialect


def session_for(path: str, query: dict[str, str] | None) -> type[Session] | None:
    """Of a WebSocket. With no `query`, the path alone decides."""
    for session in (session for dialect in DIALECTS.values() for session in dialect.sessions):
        is_listed, is_its_own = _socket_matchers(session)
        if is_listed(path := path.rstrip("/")) and (query is None or is_its_own(path) or session.fits(query)):
            return session
    return None


def known_paths() -> list[Path]:
    return [path for dialect in DIALECTS.values() for path in dialect.paths]


def default_include() -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"*{path.end}" for path in known_paths() if path.is_sure))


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
    return matcher(dialect.paths), matcher(path for path in dialect.paths if path.is_sure and not path.is_mixed)


@functools.cache
def _shaped_matcher(*dialects: Dialect) -> Callable[[str], object]:
    return matcher(path for dialect in dialects for path in dialect.paths if path.needs_shape)


@functools.cache
def _socket_matchers(session: type[Session]) -> tuple[Callable[[str], object], Callable[[str], object]]:
    return matcher(session.paths), matcher(path for path in session.paths if not path.is_common)


def _from(dialect: Dialect) -> Iterable[Dialect]:
    """Those that may read its bodies, itself first."""
    return (dialect,) if dialect.marks else _readers(dialect, *DIALECTS.values())


@functools.cache
def _readers(own: Dialect, *dialects: Dialect) -> tuple[Dialect, ...]:
    others = (one for one in dialects if not one.keeps_to_its_paths or set(one.paths) & set(own.paths))
    return own, *(one for one in others if one.name != own.name and not one.marks)
