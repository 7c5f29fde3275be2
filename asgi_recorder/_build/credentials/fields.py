"""Removes the fields of a body that hold credentials.

Outside its messages and schemas they are known by their names, at any depth. The dialects list the places where a name
does not tell, and those inside a conversation.
"""

import re
from typing import Any

from asgi_recorder._apis import DIALECTS
from asgi_recorder._apis.base import Dialect
from asgi_recorder._build.credentials import find, names
from asgi_recorder._build.credentials.names import Kind
from asgi_recorder._build.credentials.places import Tree, places, shape_of
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.rewrite import rewritten, with_shadowed

REMOVED = "[credential removed]"

_MAX_DEPTH = 8
_HARMLESS_KEYS = ("type", "name", "domain", "accept", "content-type", "user-agent")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null", "str", "int", "float", "bool")
_SCHEMA_KEYS = frozenset(("properties", "$defs", "definitions", "dependentRequired", "default", "examples", "const"))
_USER = re.compile(r"(?<=://)[^/?#@\s]{1,1024}+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&])([^=&#?]{1,64}+)=[^&#?]++")
_FORM = re.compile(rb"[\w.%-]++=[^\s]*+")
_OAUTH_CODE = re.compile(rb"(?:(?<=^code=)|(?<=&code=)|(?<=device_code=))[^&]++")
_MAX_FORM_BYTES = _MAX_INNER_JSON_CHARS = 64 * 1024
_TEXT_KEY = re.compile(rb'"([\w.-]{1,%d}+)"\s*+:\s*+' % names.MAX_NAME_CHARS)
_TEXT_VALUE = re.compile(rb'"((?:[^"\\]++|\\.)*+)"?|\{[^}]*+\}?|\[[^\]]*+\]?', re.DOTALL)
_STRING = re.compile(rb'"((?:[^"\\]++|\\.)*+)(?:"(?!\s*:)|$)|"(?:[^"\\]++|\\.)*+"')


def parse_and_remove(data: bytes, reply_of: Dialect | None = None) -> tuple[bytes, Any, list[str]]:
    """A body without them, its JSON value if it has one, and their values. All else keeps its bytes."""
    try:
        value = jsonlib.loads(data)
        shadowed = with_shadowed(data, value)
    except (ValueError, RecursionError):
        data, found = remove_from_text(data) if b"{" in data[:64] else _remove_from_form(data)
        return data, None, found
    value = jsonlib.with_digits(value, data) if shadowed else value
    found = remove(value, reply_of) + (remove(shadowed, reply_of) if shadowed else [])
    return rewritten(data, value) if found else data, value, found


def remove(body: Any, reply_of: Dialect | None = None) -> list[str]:
    """Puts `REMOVED` in their place, so that a reader sees that they were sent. Returns their values."""
    found: list[str] = []
    dialect = reply_of and shape_of(reply_of, body)
    spared = dialect.output_keys if dialect else () if reply_of else places().inputs
    _remove_below(body, places().credentials, found)
    envelopes = [body[key] for key in places().envelopes if key in body] if type(body) is dict else []
    tops = [body, *envelopes, *(body if type(body) is list else ())]
    top_ids, waiting = set(map(id, tops)), [body]
    while waiting:
        if type(holder := waiting.pop()) is list:
            if holder and type(holder[0]) not in (int, float):
                waiting += holder
        elif type(holder) is dict:
            left = spared if id(holder) in top_ids else _SCHEMA_KEYS if _is_schema(holder) else ()
            for name, value in holder.items():
                if value and name not in left:
                    holder[name] = _member(name, value, holder, waiting, found)
    return found


def remove_from_text(data: bytes) -> tuple[bytes, list[str]]:
    """For JSON that is cut off or malformed, where a field can be known only by its last key."""
    found: list[str] = []
    parts, copied, listed = list[bytes](), 0, places().last_keys
    for key in _TEXT_KEY.finditer(data):
        name = key[1].decode()
        kind = Kind.CREDENTIAL if name in listed else names.kind_of(name)
        if key.start() < copied or kind not in (Kind.CREDENTIAL, Kind.DOUBTFUL, Kind.ADDRESS):
            continue
        is_string = data.startswith(b'"', key.end())
        is_wanted = is_string or name in listed or (kind is Kind.CREDENTIAL and data.startswith(b"[", key.end()))
        if not (value := is_wanted and _TEXT_VALUE.match(data, key.end())):
            continue
        text, new = (value[1] or b"").decode("latin-1"), REMOVED
        if kind is Kind.ADDRESS:
            if (new := _url_without_keys(text, found)) == text:
                continue
        elif names.is_credential(kind, text):
            found += (secret for one in _STRING.findall(value[0]) for secret in find.in_header(one.decode("latin-1")))
        else:
            continue
        parts += (data[copied : value.start()], b'"%s"' % new.encode("latin-1"))
        copied = value.end()
    return b"".join((*parts, data[copied:])), found


def without_users(text: str) -> str:
    """Removes the `user:password` of each URL."""
    return _USER.sub(REMOVED, text)


def were_removed(request: str) -> bool:
    return REMOVED in request and any(REMOVED in value for value in remove(jsonlib.loads_object(request)))


def _member(name: str, value: Any, holder: dict[str, Any], waiting: list[Any], found: list[str]) -> Any:
    """Without its credentials, but for those of what it adds to `waiting`."""
    if name == "value" and type(label := holder.get("name") or holder.get("key")) is str:
        name = label  # as headers and variables are listed
    kind = names.kind_of(name)
    if type(value) is str:
        if value == REMOVED or names.is_credential(kind, value):
            return _removed("", value, found, 0)
        if kind is Kind.ADDRESS:
            return _url_without_keys(value, found)
        if value.startswith("{") and kind is not Kind.TEXT and len(value) <= _MAX_INNER_JSON_CHARS:
            data, _, inner = parse_and_remove(value.encode(errors="replace"))
            found += inner
            return data.decode(errors="replace") if inner else value
    elif type(value) is dict or type(value) is list:
        if kind is Kind.CREDENTIAL and not _has_json_type(value):
            return _removed(name, value, found, _MAX_DEPTH)
        if kind is Kind.HEADERS:
            _remove_headers(value, found)
        if kind is not Kind.TEXT:
            waiting.append(value)
    elif kind is Kind.CREDENTIAL:
        return _removed("", value, found, 0)
    return value


def _remove_headers(headers: Any, found: list[str]) -> None:
    """An object, or a list of pairs or of objects, whose `key` is a header's name."""
    for one in headers if type(headers) is list else (headers,):
        if type(one) is dict:
            for name in filter(find.is_credential, one if one is headers else one.keys() - {"key"}):
                one[name] = _removed(name, one[name], found, _MAX_DEPTH)
        elif type(one) is list and len(one) == 2 and type(one[0]) is str and find.is_credential(one[0]):
            one[1] = _removed(one[0], one[1], found, _MAX_DEPTH)


def _is_schema(value: dict[str, Any]) -> bool:
    """Of JSON, under any name. Some leave out their own `type`, and name only their properties'."""
    if _SCHEMA_KEYS.isdisjoint(value):
        return False
    if _has_json_type(value):
        return True
    inner = value.get("properties") or value.get("$defs") or value.get("definitions")
    return type(inner) is dict and any(map(_has_json_type, inner.values()))


def _has_json_type(value: Any) -> bool:
    if type(value) is not dict:
        return False
    kind = value.get("type")
    kind = kind[0] if type(kind) is list and kind else kind
    return kind.lower() in _JSON_TYPES if type(kind) is str else not value.keys().isdisjoint(("$ref", "anyOf", "oneOf"))


def _remove_from_form(data: bytes) -> tuple[bytes, list[str]]:
    found: list[str] = []
    if len(data) <= _MAX_FORM_BYTES and _FORM.fullmatch(data):
        data = _url_without_keys("?" + data.decode("latin-1"), found)[1:].encode("latin-1")
        if b"grant_type=" in data:
            found += (code.decode("latin-1") for code in _OAUTH_CODE.findall(data))
            data = _OAUTH_CODE.sub(REMOVED.encode(), data)
    return data, found


def _remove_below(value: Any, tree: Tree, found: list[str]) -> None:
    for item in value if type(value) is list else (value,):
        if type(item) is dict and not tree.keys().isdisjoint(item):
            for key in tree.keys() & item.keys():
                if tree[key]:
                    _remove_below(item[key], tree[key], found)
                else:
                    item[key] = _removed(key, item[key], found, _MAX_DEPTH)


def _removed(key: str, value: Any, found: list[str], depth: int) -> Any:
    if type(value) is dict and depth:
        return {name: _removed(name, inner, found, depth - 1) for name, inner in value.items()}
    if type(value) is list and depth:
        return [_removed(key, inner, found, depth - 1) for inner in value]
    if (
        not value
        or value is True
        or key.lower() in _HARMLESS_KEYS
        or any(key.lower() in one.headers for one in DIALECTS.values())
    ):
        return value
    if type(value) is str and key.endswith("url") and depth == _MAX_DEPTH:
        return _url_without_keys(value, found)
    found += find.in_header(value) if type(value) is str else [""]
    return REMOVED


def _url_without_keys(url: str, found: list[str]) -> str:
    def parameter(pair: re.Match[str]) -> str:
        return f"{pair[1]}={REMOVED}" if find.is_credential(pair[1]) and not names.is_other_token(pair[1]) else pair[0]

    if REMOVED in (kept := _PARAMETER.sub(parameter, without_users(url))):
        passwords = [user.partition(":")[2] or user for user in _USER.findall(url)]
        found += (REMOVED, *passwords, *find.in_query(url.partition("?")[2]))
    return kept
