"""Where bodies hold credentials, and where a conversation. Every dialect's places count, since gateways mix APIs."""

import functools
from typing import Any, NamedTuple

from asgi_recorder._apis import DIALECTS, dialect_for_reply
from asgi_recorder._apis.base import Dialect

Tree = dict[str, "Tree"]


class Places(NamedTuple):
    credentials: Tree
    last_keys: frozenset[str]
    """Of those, but for URLs."""
    inputs: frozenset[str]
    asked: frozenset[str]
    """The inputs and the tools."""
    envelopes: frozenset[str]


def places() -> Places:
    return _places(*DIALECTS.values())


def shape_of(dialect: Dialect, reply: Any) -> Dialect | None:
    """In a reply that has no API's shape, a `message` may be a server's complaint about a key."""
    if type(reply) is dict and (dialect := dialect_for_reply(dialect, reply)).claims_reply(reply):
        return dialect
    return None


@functools.cache
def _places(*dialects: Dialect) -> Places:
    fields, tree = [field.split(".") for dialect in dialects for field in dialect.credential_fields], Tree()
    for keys in fields:
        functools.reduce(lambda node, key: node.setdefault(key, {}), keys, tree)
    last_keys = frozenset(keys[-1] for keys in fields if not keys[-1].endswith("url"))
    inputs = frozenset(key for dialect in dialects if not dialect.keeps_to_its_paths for key in dialect.input_keys)
    asked = inputs.union(*(dialect.tool_keys for dialect in dialects))
    return Places(tree, last_keys, inputs, asked, frozenset(one.envelope_key for one in dialects if one.envelope_key))
