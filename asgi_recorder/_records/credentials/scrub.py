"""Takes the values of secrets out of a record, but for the conversation's own text."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects import DIALECTS, OTHER, dialect_for_reply, dialect_named
from asgi_recorder._records.credentials import find
from asgi_recorder._records.credentials.fields import REMOVED
from asgi_recorder._records.record import MAX_CONFIG_BYTES, Stored
from asgi_recorder._wire.shorten import shorten

_OUR_OWN = ("id", "api", "state", "direction", "instance", "usage")


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = find.longest_first(form for secret in secrets for form in _forms(secret))

    def text(self, text: str) -> str:
        for form in self._forms if len(text) >= find.SHORTEST else ():
            if (start := form[: find.SHORTEST]) in text:
                text = text.replace(form, REMOVED)
                # A limit may have cut the text inside a secret.
                before, found, rest = text.rpartition(start)
                if found and form.startswith(found + rest.removesuffix("...")):
                    text = before + REMOVED
        return text

    def value(self, value: Any, depth: int = jsonlib.MAX_DEPTH) -> Any:
        if isinstance(value, dict | list) and not depth:
            value = jsonlib.dumps(value).decode()
        if isinstance(value, dict):
            return {self.text(key): self.value(item, depth - 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, depth - 1) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def json(self, data: bytes, spared: Iterable[str] = ()) -> bytes:
        """Leaves the members named in `spared`, but for their items' errors. The same bytes if it finds nothing."""
        try:
            value = jsonlib.loads(data)
            if self._members(value, set(spared)) == value:
                return data
            return jsonlib.dumps(self._members(jsonlib.loads_exact(data.decode(errors="replace")), set(spared)))
        except (ValueError, RecursionError):
            return data if spared else self.text(data.decode(errors="replace")).encode()

    def _members(self, value: Any, spared: set[str]) -> Any:
        if not spared or not isinstance(value, dict):
            return value if spared else self.value(value)
        return {key: self._errors(item) if key in spared else self.value(item) for key, item in value.items()}

    def _errors(self, items: Any) -> Any:
        if not isinstance(items, list):
            return items
        return [
            item | {"error": self.value(item["error"])} if isinstance(item, dict) and "error" in item else item
            for item in items
        ]


def without_secrets(stored: Stored, secrets: list[str], limit: int) -> Stored:
    """A body of no known API is left whole, since nothing tells which part of it is a conversation."""

    def scrubbed(data: bytes, limit: int, spared: Iterable[str] = ()) -> bytes:
        return shorten(scrubber.json(data, spared), limit) if find.may_occur(secrets, data) else data

    parts = (stored.head, stored.request, stored.response, stored.error, stored.annotations, stored.config)
    if not any(find.may_occur(secrets, part) for part in parts if part):
        return stored
    scrubber = Scrubber(secrets)
    fields = {name: value if name in _OUR_OWN else scrubber.value(value) for name, value in stored.fields().items()}
    request, response = stored.request, stored.response
    if dialect_named(fields["api"]) is not OTHER:
        asked = [key for dialect in DIALECTS.values() for key in (*dialect.input_keys, *dialect.tool_keys)]
        request = scrubbed(request, limit, asked)
    if response and (fields["api"] != OTHER.name or stored.error):
        generated = [key for dialect in DIALECTS.values() for key in (*dialect.output_keys, *dialect.tool_keys)]
        is_all_error = stored.error and _is_bare_error(response)
        response = scrubbed(response, limit, () if is_all_error else generated)
    error, config = stored.error and scrubbed(stored.error, limit), stored.config
    annotations = scrubbed(stored.annotations, limit)
    return Stored(fields, request, response, error, annotations, config and scrubbed(config, MAX_CONFIG_BYTES))


def _is_bare_error(response: bytes) -> bool:
    return (
        response.lstrip().startswith((b"{", b"[")) and dialect_for_reply(OTHER, jsonlib.loads_object(response)) is OTHER
    )


def _forms(secret: str) -> set[str]:
    """As it is, in a URL, inside Python's `repr` of bytes, and inside JSON that an error quotes."""
    data = secret.encode("latin-1", "replace")
    forms = {secret, quote(data, safe=""), repr(data)[2:-1], data.decode(errors="replace")}
    return forms | {jsonlib.dumps(secret)[1:-1].decode().replace("/", slash) for slash in ("/", "\\/")}
