"""The secrets in headers, in a query, and in the short texts that a record keeps."""

import base64
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote, unquote

from asgi_recorder._apis import DIALECTS
from asgi_recorder._common import jsonlib

SHORTEST = 12
"""A shorter value is taken for a dummy key, such as `ollama` or `not-needed`, and may well be an ordinary word."""
MAX_QUERY_BYTES = 8192
MAX_SECRETS = 64

_MAX_TEXT_CHARS = 16 * 1024
_NAME = re.compile(
    r"(?:auth|authorization|key|token|secret|password|cookie|signature|\bsig|credentials?|jwt|assertion|verifier)$"
)
_HARMLESS_NAME = re.compile(r"(?:idempotency|cache|websocket|routing)[-_]?key$")
_SCHEME = re.compile(r"[A-Za-z][\w-]{2,19} +")
_SIGNATURE = re.compile(r"^Credential=(([^/,]*+)[^,]*+),.*Signature=(\w*+)")
_SEPARATORS = re.compile(r"[\s,;]+")
_PAIRS = re.compile(r"[&?;,\s]")
_KEY = (
    r"(?:sk-[\w-]{24,}+|AIza[\w-]{30,}+|A[KS]IA[A-Z0-9]{16}\b|(?:gh[opsu]|hf|gsk)_[A-Za-z0-9]{30,}+|xai-[A-Za-z0-9]{40,}+"
    r"|ek_[A-Za-z0-9]{24,}+|ya29\.[\w.-]{24,}+|eyJ[\w-]{12,}+\.[\w-]{12,}+\.[\w-]++)"
)
"""The keys of well-known providers, and JSON web tokens."""
_WHOLE_KEY = re.compile(rf"{_KEY}|Bearer [\w.~+/=-]{{20,}}", re.ASCII)
_ANY_KEY = re.compile(rf"(?:(?<![\w-])|(?<=\\[nt])){_KEY}", re.ASCII)
_KEY_IN_TEXT = re.compile(
    rf"(?<![\w-])(?:({_KEY})|(?:([\w-]++)(?:=|: )(?:(?:Bearer|Basic) )?|Bearer )(?=([\w.~+/%=-]{{{SHORTEST},}}+)))"
    r"|://[^/:@\s]*+:([^/@\s]++)@",
    re.ASCII,
)
_PLAIN = re.compile(r"[\w.-]*", re.ASCII)


def is_credential(name: str) -> bool:
    """By the name of a header or a query parameter."""
    if _NAME.search(name := name.lower()):
        return not _HARMLESS_NAME.search(name)
    return any(name in dialect.credential_headers for dialect in DIALECTS.values())


def is_signature(header: bytes) -> bool:
    return header.startswith(b"AWS4-")


def is_signed_query(query: bytes) -> bool:
    return b"X-Amz-Signature=" in query


def in_header(value: str) -> list[str]:
    value = value.strip()
    if scheme := _SCHEME.match(value):
        value = value[scheme.end() :]
    if scheme and scheme[0].lower().startswith("basic "):
        with contextlib.suppress(ValueError):
            pair = base64.b64decode(value).decode(errors="replace")
            return [value, pair, pair.partition(":")[2]]
    if "=" not in value and " " not in value and value.isprintable():
        return [value]
    if signature := _SIGNATURE.search(value):  # the names of the signed headers are no secrets
        return [value, *signature.groups()]
    # Cookies are lists of name=value.
    words = _SEPARATORS.split(value, MAX_SECRETS)
    return [value, *(word.partition("=")[2].strip('"') if "=" in word.rstrip("=") else word for word in words)]


def in_query(query: str, is_wanted: Callable[[str], bool] = is_credential) -> Iterator[str]:
    for pair in query[:MAX_QUERY_BYTES].split("&"):
        # A client that adds to a URL carelessly leaves a parameter inside the value of another, perhaps escaped.
        inner = _PAIRS.split(unquote(pair), MAX_SECRETS)[1:] if pair.count("=") > 1 or "%" in pair else ()
        for one in (pair, *inner):
            name, _, value = one.partition("=")
            if len(value) >= SHORTEST and is_wanted(unquote(name)):
                yield from (value, unquote(value), unquote(value.replace("+", " ")), _PAIRS.split(value, 1)[0])


def in_subprotocols(offered: str) -> list[str]:
    """A browser cannot set a WebSocket's headers, so its key is a subprotocol: `openai-insecure-api-key.KEY`."""
    pairs = (one.strip().partition(".") for one in offered[:_MAX_TEXT_CHARS].split(",", MAX_SECRETS))
    return [value for name, _, value in pairs if value and is_credential(name)]


def has_key_shape(value: str) -> bool:
    return bool(_WHOLE_KEY.fullmatch(value))


def by_shape(data: bytes) -> list[str]:
    """In prose, where a name before a word does not make it a key."""
    return _ANY_KEY.findall(data[:_MAX_TEXT_CHARS].decode("latin-1"))


def in_text(text: str) -> list[str]:
    """In a path or a header that should hold none: keys by their shape, by a name before them, or in a URL's user."""
    found = [one.groups() for one in itertools.islice(_KEY_IN_TEXT.finditer(text, 0, _MAX_TEXT_CHARS), MAX_SECRETS)]
    return [key or value or password for key, name, value, password in found if not name or is_credential(name)]


def long_enough(values: Iterable[str]) -> list[str]:
    return list({value: None for value in values if len(value) >= SHORTEST})[:MAX_SECRETS]


def escaped_forms(secret: str) -> list[str]:
    """In a URL, in JSON that an error quotes, and in Python's `repr` of bytes."""
    if _PLAIN.fullmatch(secret):
        return []
    data, in_json = secret.encode("latin-1", "replace"), jsonlib.dumps(secret)[1:-1].decode()
    in_url = quote(data, safe=""), quote(data)
    return [*in_url, in_json, in_json.replace("/", "\\/"), repr(data)[2:-1], data.decode(errors="replace")]


def longest_first(secrets: Iterable[str]) -> list[str]:
    """The order in which to replace them, as one may hold another."""
    return sorted(set(secrets), key=lambda secret: (-len(secret), secret))
