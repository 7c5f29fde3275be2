"""Takes the values of secrets out of a record, but for the conversation's own text."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from asgi_recorder._apis import OTHER, dialect_for_reply, dialect_named
from asgi_recorder._build.credentials import find
from asgi_recorder._build.credentials.fields import REMOVED, parse_and_remove
from asgi_recorder._build.credentials.fingerprints import recover
from asgi_recorder._build.credentials.places import places, shape_of
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured, Decoded
from asgi_recorder._record.record import MAX_CONFIG_BYTES, Stored
from asgi_recorder._wire.rewrite import rewritten, with_shadowed
from asgi_recorder._wire.shorten import shorten

_OUR_OWN = ("id", "api", "state", "direction", "instance", "usage", "tokens", "key_header")
_GAP = "\udfff"
"""Stands for `REMOVED` until the end, so that a secret that is a part of those words cannot make a text grow."""


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = find.longest_first(form for secret in secrets for form in (secret, *find.escaped_forms(secret)))

    def text(self, text: str) -> str:
        given = text
        for form in self._forms if len(text) >= find.SHORTEST else ():
            if (start := form[: find.SHORTEST]) in text:
                text = text.replace(form, _GAP)
                # A limit may have cut the text inside a secret.
                before, found, rest = text.rpartition(start)
                if found and form.startswith(found + rest.removesuffix("...")):
                    text = before + _GAP
        return text if text == given else text.replace(_GAP, REMOVED)

    def value(self, value: Any, depth: int = jsonlib.MAX_DEPTH) -> Any:
        if isinstance(value, dict | list) and not depth:
            value = jsonlib.dumps(value).decode()
        if isinstance(value, dict):
            return {self.text(key): self.value(item, depth - 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, depth - 1) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def json(self, data: bytes, limit: int, spared: Collection[str] = ()) -> bytes:
        """Leaves the members named in `spared`, but for their items' errors. The same bytes if it finds nothing."""
        try:
            value = jsonlib.loads_keeping_digits(data)
            scrubbed, shadowed = _outside(value, spared, self.value), with_shadowed(data, value)
            if scrubbed == value and self.value(shadowed) == shadowed:
                return data
            data = rewritten(data, scrubbed)
        except (ValueError, RecursionError):
            data = data if spared else self.text(data.decode(errors="replace")).encode()
        return shorten(data, limit)


def _outside(body: Any, spared: Collection[str], change: Callable[[Any], Any], is_top: bool = True) -> Any:
    """With all changed but the members named in `spared`, which hold the conversation. Their items' errors are."""
    if not spared or not isinstance(body, dict):
        return body if spared else change(body)

    def with_error_changed(item: Any) -> Any:
        return item | {"error": change(item["error"])} if isinstance(item, dict) and "error" in item else item

    def changed(key: str, item: Any) -> Any:
        if key in spared:
            return list(map(with_error_changed, item)) if isinstance(item, list) else item
        is_envelope = is_top and isinstance(item, dict) and key in places().envelopes
        return _outside(item, spared, change, is_top=False) if is_envelope else change(item)

    return {key: changed(key, item) for key, item in body.items()}


def without_secrets(
    stored: Stored,
    api: str,
    captured: Captured,
    request: Decoded,
    response: Decoded,
    limit: int,
    digest: Callable[[bytes], bytes],
) -> Stored:
    secrets = [*request.secrets, *response.secrets, *_out_of_place(captured)]
    if stored.error:  # a gateway's error may quote its own key for the provider
        secrets += find.by_shape(stored.error)
    if stored.config or stored.annotations != b"{}":
        stored = _without_annotated(stored, secrets, limit)
    if captured.fingerprints:
        searched = _all_but_conversation(stored, api, captured, request.value, response.value)
        # The bodies' own bytes also have the members that a later one of the same name shadows.
        secrets += recover(captured.fingerprints, searched, request.data, response.data)
    if not (secrets := find.long_enough(secrets)):
        return stored
    return _scrubbed(stored, Scrubber(secrets), _generated_keys(api, response.value), limit, digest)


def _out_of_place(captured: Captured) -> list[str]:
    """The keys that a client or a server has put in the path, or in a header that is kept."""
    headers = b"\n".join((*captured.request_headers.values(), *captured.response_headers.values())).decode("latin-1")
    cause_url, cause_run = (captured.cause.url, captured.cause.run_id) if captured.cause else ("", "")
    in_paths = find.in_text(f"{captured.root_path or ''}\n{captured.path}\n{cause_url or ''}")
    return [*find.in_text(f"{headers}\n{cause_run}"), *(key.partition("/")[0] for key in in_paths)]


def _without_annotated(stored: Stored, secrets: list[str], limit: int) -> Stored:
    """Hosts annotate with whole sets of settings or headers. Adds the credentials among them to `secrets`."""
    annotations, _, found = parse_and_remove(stored.annotations)
    config, _, in_config = parse_and_remove(stored.config or b"{}")
    if not (found or in_config):
        return stored
    secrets += (*found, *in_config)
    bodies = stored.request, stored.response, stored.error, shorten(annotations, limit)
    return Stored(stored.fields(), *bodies, stored.config and shorten(config, MAX_CONFIG_BYTES))


def _all_but_conversation(stored: Stored, api: str, captured: Captured, request: Any, reply: Any) -> bytes:
    """As it was before any label was cut, and without JSON's escapes."""
    values = [stored.error and jsonlib.loads(stored.error), captured.root_path, captured.path, captured.query]
    values += captured.cause or ()
    _outside(request, places().asked, values.append)
    _outside(reply, _generated_keys(api, reply), values.append)
    written = b"".join((jsonlib.dumps(values), stored.config or b"", stored.annotations))
    headers = (*captured.request_headers.values(), *captured.response_headers.values())
    return b"".join((*headers, written.replace(b"\\\\", b"\\").replace(b'\\"', b'"')))


def _scrubbed(
    stored: Stored, scrubber: Scrubber, generated: Collection[str], limit: int, digest: Callable[[bytes], bytes]
) -> Stored:
    """A body of no known API is left whole, since nothing tells which part of it is a conversation."""
    asked = places().asked
    given = stored.fields()
    fields = {name: value if name in _OUR_OWN else scrubber.value(value) for name, value in given.items()}
    if fields["run_id"] != given["run_id"]:  # it must still tell its run from others
        fields["run_id"] = digest(given["run_id"].encode()).decode()
    is_known, response = fields["api"] != OTHER.name, stored.response
    if response and (is_known or stored.error):
        response = scrubber.json(response, limit, () if stored.error and _is_bare_error(response) else generated)
    return Stored(
        fields,
        scrubber.json(stored.request, limit, asked) if is_known else stored.request,
        response,
        stored.error and scrubber.json(stored.error, limit),
        scrubber.json(stored.annotations, limit),
        stored.config and scrubber.json(stored.config, MAX_CONFIG_BYTES),
    )


def _is_bare_error(response: bytes) -> bool:
    is_json = response.lstrip().startswith((b"{", b"["))
    return is_json and dialect_for_reply(OTHER, jsonlib.loads_object(response)) is OTHER


def _generated_keys(api: str, reply: Any) -> tuple[str, ...]:
    return (*dialect.tool_keys, *dialect.output_keys) if (dialect := shape_of(dialect_named(api), reply)) else ()
