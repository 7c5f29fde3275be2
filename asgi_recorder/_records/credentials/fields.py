"""Removes the fields of a body that hold credentials. The dialects say which those are."""

import functools
import re
from typing import Any

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects import DIALECTS
from asgi_recorder._records.credentials import find

REMOVED = "[credential removed]"

Tree = dict[str, "Tree"]

_MAX_DEPTH = 8
_HARMLESS_KEYS = ("type", "name", "domain", "accept", "content-type", "user-agent")
_USER = re.compile(r"(?<=://)[^/?#@\s]{1,1024}+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&])([^=&#?]{1,64}+)=[^&#]++")
_TEXT_VALUE = rb'(?:"(?:[^"\\]++|\\.)*+"?|\{[^}]*+\}?|\[[^\]]*+\]?)'
_STRING = re.compile(rb'"((?:[^"\\]++|\\.)*+)(?:"(?!\s*:)|$)|"(?:[^"\\]++|\\.)*+"')


def parse_and_remove(data: bytes) -> tuple[bytes, Any, list[str]]:
    """A body without them, its JSON value if it has one, and their values. One that has none keeps its bytes."""
    try:
        value = jsonlib.loads(data)
        if found := remove(value):
            value = jsonlib.loads_exact(data.decode(errors="replace"))
            remove(value)
            data = jsonlib.dumps(value)
    except ValueError:
        value, (data, found) = None, remove_from_text(data) if b"{" in data[:64] else (data, [])
    return data, value, found


def remove(value: Any) -> list[str]:
    """Puts `REMOVED` in their place, so that a reader sees that they were sent. Returns their values."""
    found: list[str] = []
    _remove_below(value, _tree(tuple(DIALECTS.values())), found)
    return found


def remove_from_text(data: bytes) -> tuple[bytes, list[str]]:
    """For JSON that is cut off or malformed, where a field can be known only by its last key."""
    found: list[str] = []

    def replace(field: re.Match[bytes]) -> bytes:
        found.extend(secret for text in _STRING.findall(field[2]) for secret in find.in_header(text.decode("latin-1")))
        return b'%s"%s"' % (field[1], REMOVED.encode())

    return _pattern(tuple(DIALECTS.values())).sub(replace, data), found


def without_users(text: str) -> str:
    """Removes the `user:password` of each URL."""
    return _USER.sub(REMOVED, text)


def were_removed(request: str) -> bool:
    return REMOVED in request and any(REMOVED in value for value in remove(jsonlib.loads_object(request)))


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
    if not value or key.lower() in _HARMLESS_KEYS or any(key.lower() in one.headers for one in DIALECTS.values()):
        return value
    if type(value) is str and key.endswith("url") and depth == _MAX_DEPTH:
        return _url_without_keys(value, found)
    found += find.in_header(value) if type(value) is str else [""]
    return REMOVED


def _url_without_keys(url: str, found: list[str]) -> str:
    def parameter(pair: re.Match[str]) -> str:
        return f"{pair[1]}={REMOVED}" if find.is_credential(pair[1]) else pair[0]

    if REMOVED in (kept := _PARAMETER.sub(parameter, without_users(url))):
        passwords = [user.partition(":")[2] or user for user in _USER.findall(url)]
        found += (REMOVED, *passwords, *find.in_query(url.partition("?")[2]))
    return kept


@functools.cache
def _tree(dialects: tuple[Any, ...]) -> Tree:
    """Those of every dialect are removed on every path, since gateways mix APIs."""
    tree: Tree = {}
    for field in (field for dialect in dialects for field in dialect.credential_fields):
        functools.reduce(lambda node, key: node.setdefault(key, {}), field.split("."), tree)
    return tree


@functools.cache
def _pattern(dialects: tuple[Any, ...]) -> re.Pattern[bytes]:
    keys = {field.rpartition(".")[2] for dialect in dialects for field in dialect.credential_fields} - {"url"}
    return re.compile(rb'("(?:%s)"\s*:\s*)(%s)' % ("|".join(sorted(keys)).encode(), _TEXT_VALUE), re.DOTALL)
