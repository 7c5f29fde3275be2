"""One table of settings. A keyword wins over its `ASGI_RECORDER_*` variable, which wins over the default."""

import importlib
import inspect
import math
import operator
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypedDict

from starlette.requests import Request
from starlette.types import Scope

from asgi_recorder._apis import default_include
from asgi_recorder._build.asked_calls import AskedCalls
from asgi_recorder._build.build import BuildContext
from asgi_recorder._build.redact_text import RedactText
from asgi_recorder._build.run_ids import RunIds
from asgi_recorder._common import jsonlib
from asgi_recorder._common.postgres_url import PostgresUrl, is_postgres_url
from asgi_recorder._common.spelling import suggestion
from asgi_recorder._cost.billing import Billing
from asgi_recorder._cost.prices import Prices
from asgi_recorder._record.record import Record
from asgi_recorder._runtime.log import logger

_PREFIX = "ASGI_RECORDER_"
_COMMAND_LINE_ONLY = ("url",)
_NOT_QUOTED = ("token", "read_token", "metrics_token", "redis_url", "prices")
"""In an error: secrets, and a table whose error names its own part."""
_LEAST_DATABASE_BYTES = 128 * 1024
_MAX_LABELS = 16
_DOTTED_NAME = re.compile(r"[\w.]+:[\w.]+")
_URL = re.compile(r"""^[\s"']*(?:\w[\w+.-]+:/|(?:file|sqlite3?|jdbc):|[^/]*:[^/]*@)|://""", re.IGNORECASE)
"""`pathlib` leaves one slash of a URL's two. One letter before a colon is a Windows drive."""
_CONNECTION_STRING = re.compile(r"(?:^|[\s;])(?:host|server|dbname|password|pwd) ?=", re.IGNORECASE)
_SCHEME = re.compile(r"[\w+.-]+:(?=/)")
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

Rule = tuple[str, ...] | Callable[[Scope], bool]
Redact = Callable[[Record], Record | None]
Verdict = bool | Mapping[str, Any] | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]
OnRecord = Callable[[Record], object]


class Options(TypedDict, total=False):
    """The keywords of `Recorder` and `RecorderMiddleware`."""

    path: str | None
    include: str | Iterable[str] | Callable[[Scope], bool]
    exclude: str | Iterable[str] | Callable[[Scope], bool] | None
    outbound: bool
    max_records: int
    max_records_per_model: int | None
    max_bytes: int
    max_age: float | None
    max_body_bytes: int
    max_subscribers: int
    keepalive: float
    max_stream_seconds: float | None
    token: str | None
    read_token: str | None
    allow_local: bool
    authorize: Authorize | None
    redact: Redact | None
    redact_text: RedactText | None
    record_bodies: bool
    keep_media: bool
    labels: str | Iterable[str]
    sample_rate: float
    on_record: OnRecord | Iterable[OnRecord] | None
    save_to: str | os.PathLike[str] | None
    save_max_bytes: int
    save_backups: int
    metrics: bool
    metrics_token: str | None
    otel: bool
    otel_content: bool
    redis_url: str | None
    redis_prefix: str
    database: str | os.PathLike[str] | None
    database_max_bytes: int
    cost: bool
    prices: Mapping[str, Mapping[str, float]] | None


def unchanged(record: Record) -> Record:
    return record


# Each kind takes a keyword's value or a variable's text, and raises ValueError with what it must be.


def _count(value: Any) -> int:
    number = _number(value)
    if not (number >= 1 and number.is_integer()):
        raise ValueError("a whole number above 0")
    return int(number)


def _size(value: Any) -> int:
    try:
        return _count(value)
    except ValueError:
        raise ValueError("a whole number of bytes above 0") from None


def _database_size(value: Any) -> int:
    if not _number(value) >= _LEAST_DATABASE_BYTES:
        raise ValueError(f"a whole number of at least {_LEAST_DATABASE_BYTES} bytes")
    return _count(value)


def _seconds(value: Any) -> float:
    if not 0 < (number := _number(value)) < math.inf:
        raise ValueError("a number of seconds above 0")
    return number


def _share(value: Any) -> float:
    if not 0 <= (number := _number(value)) <= 1:
        raise ValueError("a number from 0 to 1")
    return number


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _flag(value: Any) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError("true or false")
    return flag


def _url_path(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"/[^\s?#]*[^\s?#/]/?", value)):
        raise ValueError("a URL path such as /engines/requests")
    return value.rstrip("/")


def _file_path(value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)) or "\0" in str(value):
        raise ValueError("a file's path")
    if _URL.search(path := os.fsdecode(value)):
        raise ValueError("a file's path rather than a URL")
    if _CONNECTION_STRING.search(path) or path == ":memory:":
        raise ValueError("a file's path rather than a connection string")
    return os.path.abspath(os.path.expanduser(value))


def _database(value: Any) -> str:
    if is_postgres_url(value):
        return PostgresUrl(value)
    try:
        return _file_path(value)
    except ValueError:
        raise ValueError("a file's path or a postgresql:// URL") from None


def _text(value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.strip().isprintable()):
        raise ValueError("printable text, and not empty")
    return value.strip()


def _function(value: Any) -> Any:
    if isinstance(value, str) and _DOTTED_NAME.fullmatch(value.strip()):
        module, _, name = value.strip().partition(":")
        try:
            value = operator.attrgetter(name)(importlib.import_module(module))
        except Exception as error:
            raise ValueError(f"a module:name that can be imported ({type(error).__name__}: {error})") from error
    if not callable(value):
        raise ValueError("a callable, or its module:name")
    return value


def _sync_function(value: Any) -> Any:
    if inspect.iscoroutinefunction(function := _function(value)):
        raise ValueError("a plain function rather than an async one")
    return function


def _functions(value: Any) -> tuple[Any, ...]:
    return tuple(_function(item) for item in _items(value))


def _rule(value: Any) -> Rule:
    if callable(value) or (isinstance(value, str) and _DOTTED_NAME.fullmatch(value.strip())):
        predicate: Rule = _sync_function(value)
        return predicate
    globs = _items(value)
    if not all(isinstance(glob, str) and glob.startswith(("/", "*")) for glob in globs):
        raise ValueError("path globs that start with / or *, or a predicate on the scope")
    return globs


def _labels(value: Any) -> tuple[str, ...]:
    names = _items(value)
    if len(names) > _MAX_LABELS or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"the names of at most {_MAX_LABELS} annotations")
    return tuple(dict.fromkeys(names))


def _prices(value: Any) -> Prices:
    try:
        table = jsonlib.loads(value) if isinstance(value, str) else value
    except ValueError:
        table = None
    return Prices(table)


def _items(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    return () if value is None else tuple(value) if isinstance(value, Iterable) else (value,)


def _setting(default: Any, kind: Callable[[Any], Any], optional: bool = False) -> Any:
    return field(default=default, metadata={"kind": kind, "optional": optional or default is None})


@dataclass(frozen=True, repr=False)
class Settings:
    path: str | None = _setting("/engines/requests", _url_path, optional=True)
    include: Rule = field(default_factory=default_include, metadata={"kind": _rule, "optional": False})
    exclude: Rule = _setting((), _rule)
    outbound: bool = _setting(False, _flag)
    max_records: int = _setting(1000, _count)
    max_records_per_model: int | None = _setting(None, _count)
    max_bytes: int = _setting(64 * 2**20, _size)
    max_age: float | None = _setting(None, _seconds)
    max_body_bytes: int = _setting(2 * 2**20, _size)
    max_subscribers: int = _setting(100, _count)
    keepalive: float = _setting(15.0, _seconds)
    max_stream_seconds: float | None = _setting(None, _seconds)
    token: str | None = _setting(None, _text)
    read_token: str | None = _setting(None, _text)
    allow_local: bool = _setting(False, _flag)
    authorize: Authorize | None = _setting(None, _function)
    redact: Redact | None = _setting(None, _sync_function)
    """Set whenever records are redacted, so `unchanged` where only `redact_text` was given."""
    redact_text: RedactText | None = _setting(None, _sync_function)
    record_bodies: bool = _setting(True, _flag)
    keep_media: bool = _setting(False, _flag)
    labels: tuple[str, ...] = _setting((), _labels)
    sample_rate: float = _setting(1.0, _share)
    on_record: tuple[OnRecord, ...] = _setting((), _functions)
    save_to: str | None = _setting(None, _file_path)
    save_max_bytes: int = _setting(256 * 2**20, _size)
    save_backups: int = _setting(4, _count)
    metrics: bool = _setting(False, _flag)
    metrics_token: str | None = _setting(None, _text)
    otel: bool = _setting(False, _flag)
    otel_content: bool = _setting(False, _flag)
    redis_url: str | None = _setting(None, _text)
    redis_prefix: str = _setting("asgi-recorder", _text)
    database: str | None = _setting(None, _database)
    database_max_bytes: int = _setting(2**30, _database_size)
    cost: bool = _setting(False, _flag)
    prices: Prices | None = _setting(None, _prices)

    def __post_init__(self) -> None:
        if self.redact_text and not self.redact:
            object.__setattr__(self, "redact", unchanged)

    @cached_property
    def build_context(self) -> BuildContext:
        """One for all parts of a recorder, since it remembers which replies have been counted."""
        return BuildContext(Billing(self.prices, self.cost), RunIds(self.token), self.sample_rate, AskedCalls())

    @property
    def body_limit(self) -> int:
        """`max_body_bytes`, lowered where a request and its reply would otherwise not fit the store together."""
        return min(self.max_body_bytes, self.max_bytes * 9 // 20)

    @property
    def media_limit(self) -> int:
        """The bytes of media that one record may have. A database keeps a third of its size for its log."""
        room = min(self.max_bytes, self.database_max_bytes // 2) if self.database else self.max_bytes
        return room // 2 if self.keep_media and self.record_bodies else 0


def read_settings(keywords: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    table = {item.name: item.metadata for item in fields(Settings)}
    for name in keywords.keys() - table.keys():
        advice = suggestion(name, table) or f" Its keywords are {', '.join(table)}."
        raise TypeError(f"asgi-recorder has no keyword {name!r}.{advice}")
    variables = {_PREFIX + name.upper(): name for name in (*table, *_COMMAND_LINE_ONLY)}
    for name in environ:
        if name.startswith(_PREFIX) and name not in variables:
            advice = suggestion(name, variables) or " It is ignored, so unset it."
            logger.warning("asgi-recorder has no setting %s.%s", name, advice)

    values: dict[str, Any] = {}
    for variable, name in variables.items():
        if name in keywords:
            value, source = keywords[name], name
        elif variable in environ and name in table:
            value, source = environ[variable], f"{name} (from {variable})"
            value = None if value.strip().lower() == "none" else value
        else:
            continue
        try:
            values[name] = None if value is None and table[name]["optional"] else table[name]["kind"](value)
        except ValueError as error:
            given = "" if name in _NOT_QUOTED else _not_this(value)
            raise ValueError(f"asgi-recorder: {source} must be {error}{given}") from error.__cause__
    if values.get("database") and values.get("redis_url"):
        raise ValueError(
            "asgi-recorder: database and redis_url cannot both be set. Records have one store, so remove one of the "
            f"two keywords, or {_PREFIX}DATABASE or {_PREFIX}REDIS_URL"
        )
    if values.get("read_token") and values["read_token"] == values.get("token"):
        raise ValueError("asgi-recorder: read_token must differ from token, which may delete")
    return Settings(**values)


def _not_this(value: Any) -> str:
    """A URL may hold a password anywhere after its scheme."""
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else repr(value)
    if not (_URL.search(text) or _CONNECTION_STRING.search(text)):
        return f", not {value!r}"
    return f", not '{scheme[0]}//...'" if (scheme := _SCHEME.match(text)) else ""
