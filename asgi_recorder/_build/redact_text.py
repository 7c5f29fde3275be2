"""Gives `redact_text` each decoded string of a record. Only the strings that it changes are written again."""

import json
import re
from collections.abc import Callable
from typing import Any

from asgi_recorder._apis.folding.deltas import objects
from asgi_recorder._common import jsonlib
from asgi_recorder._record.record import MAX_CONFIG_BYTES, MAX_LABEL_CHARS, Stored, label, named_run
from asgi_recorder._wire.rewrite import Edit, quoted, rewritten, spliced
from asgi_recorder._wire.shorten import shorten

RedactText = Callable[[str], str]

_MAX_NESTING = 8
"""Of JSON inside a string of JSON."""
_TOKEN = re.compile(r'"((?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*+)(?:"(\s*+:)?)?|[{}]')
"""A brace, or a string, which may be cut off, and the colon that makes it a key."""
_JSON_START = re.compile(r'[\s\ufeff]*+[\[{"]')
_DECODER = json.JSONDecoder(strict=False)

_OUR_OWN = frozenset(
    (
        *("id", "api", "state", "direction", "instance", "method", "trace_id", "transport"),
        *("key_header", "cost_missing", "command_id", "called_by"),
    )
)
_SPELLED_OUT = ("logprobs", "prompt_logprobs", "logprobsResult", "completion_probabilities")
"""The members of a reply that repeat its text as tokens, in which no function could find anything."""
_API_WORDS = frozenset(
    re.findall(
        r"\w+",
        """model messages message role content contents parts text type system user assistant developer tool tools name
        id function function_call function_call_output call_id tool_calls tool_call_id tool_use tool_use_id tool_result
        arguments input input_text output output_text instructions prompt choices candidates index finish_reason usage
        object status error code thinking reasoning reasoning_content summary signature functionCall functionResponse
        args response systemInstruction toolUse toolUseId toolResult description parameters input_schema config""",
    )
)
"""As keys, roles and types these are no one's text, and a body cannot be read as a conversation without them."""


def with_text_redacted(stored: Stored, redact: RedactText, limit: int, digest: Callable[[bytes], bytes]) -> Stored:
    """Raises what `redact` does, or `TypeError` if it returns anything but a string."""
    texts, given = _Texts(redact), stored.fields()
    fields = {name: texts.field(name, value) for name, value in given.items()}
    if fields.get("run_id") != given.get("run_id"):  # it must still tell its run from others
        fields["run_id"] = digest(given["run_id"].encode()).decode() if named_run(given) else given["run_id"]
    bodies = [body and texts.body(body) for body in (stored.request, stored.response, stored.error, stored.annotations)]
    if bodies[1] and bodies[1] != stored.response:
        bodies[1] = _without_tokens(bodies[1])
    if any(len(body) > limit for body in bodies if body):
        fields["truncated"] = True
    request, response, error, annotations = (body and shorten(body, limit) for body in bodies)
    config = stored.config and shorten(texts.body(stored.config), MAX_CONFIG_BYTES)
    return Stored(fields, request or b"", response, error, annotations or b"{}", config)


class _Texts:
    """Of one record. The function is asked once for each string, however often that comes."""

    def __init__(self, redact: RedactText) -> None:
        self._redact = redact
        self._known = {"": ""}

    def field(self, name: str, value: Any) -> Any:
        if name in _OUR_OWN:
            return value
        if isinstance(value, dict):
            return {key: self.field(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.field(name, item) for item in value]
        if not isinstance(value, str) or (new := self._ask(value)) == value:
            return value
        return label(new, max(len(value), MAX_LABEL_CHARS))

    def body(self, data: bytes) -> bytes:
        text = data.decode(errors="replace")
        new = self._document(text, _MAX_NESTING, must_stay_json=True)
        return data if new == text else jsonlib.fix_surrogates(new).encode()

    def _ask(self, text: str) -> str:
        if (new := self._known.get(text)) is None:
            if not isinstance(new := self._redact(text), str):
                raise TypeError(f"redact_text returned {type(new).__name__}, not a string")
            self._known[text] = new
        return new

    def _document(self, text: str, nesting: int, must_stay_json: bool) -> str:
        """Text that may be JSON, or a part of it. Unless it must stay so, it is also given whole, for its numbers."""
        edits = self._edits(text, nesting - 1) if nesting and '"' in text else []
        new = spliced(text, edits)
        if must_stay_json and _is_json(text):
            return new
        # What has been replaced is given again only if there is more to replace.
        rest = spliced(text, [(start, end, "") for start, end, _ in edits])
        return new if self._ask(rest) == rest else self._ask(new)

    def _edits(self, text: str, nesting: int) -> list[Edit]:
        edits: list[Edit] = []
        renamed: dict[int, dict[str, int]] = {}  # by the depth of each open object, how often it got each new key
        key, depth = "", 0
        for token in _TOKEN.finditer(text):
            if (written := token[1]) is None:
                depth += 1 if token[0] == "{" else -1
                if token[0] == "{":
                    renamed.pop(depth, None)
                continue
            old = _DECODER.decode(f'"{written}"') if "\\" in written else written
            key = old if token[2] else key
            if old in _API_WORDS and (token[2] or key in ("role", "type")):
                continue
            if _JSON_START.match(old):
                new = self._document(old, nesting, must_stay_json=key == "arguments" and nesting > 0)
            else:
                new = self._ask(old)
            if new != old:
                if token[2]:  # of two equal keys, a parser would keep one
                    counts = renamed.setdefault(depth, {})
                    count = counts[new] = counts.get(new, 0) + 1
                    new = new if count == 1 else f"{new} ({count})"
                edits.append((*token.span(1), quoted(new, written)[1:-1]))
        return edits


def _is_json(text: str) -> bool:
    try:
        return isinstance(jsonlib.loads(text), dict | list | str)
    except ValueError:
        return False


def _without_tokens(reply: bytes) -> bytes:
    if not any(b'"%s"' % name.encode() in reply for name in _SPELLED_OUT):
        return reply
    value = jsonlib.loads_object(reply, keeps_digits=True)
    holders = [value, *(item for key in ("choices", "candidates") for item in objects(value.get(key)))]
    holders += [part for item in objects(value.get("output")) for part in objects(item.get("content"))]
    for holder in holders:
        holder.update({name: None for name in _SPELLED_OUT if holder.get(name)})
    return rewritten(reply, value) if value else reply
