"""A record as a conversation: one flat list of parts, whichever API it came from.

Bodies are whatever a client or a server sent, so every value may have any type. What is not understood is shown
as JSON or as text, never left out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from asgi_recorder import _json
from asgi_recorder._record import Record

_MAX_DEPTH = 8
_INPUT_KEYS = ("system", "instructions", "tools", "functions", "messages", "prompt", "query", "input", "documents")
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")


class Part(NamedTuple):
    role: str
    """Who speaks (`user`, `assistant`, `tool`, ...), or what this is (`parameters`, `error`, ...)."""
    text: str
    detail: str = ""
    """Empty for plain speech. Otherwise `reasoning`, `calls get_weather` and the like."""
    is_json: bool = False

    @property
    def title(self) -> str:
        return f"{self.role}: {self.detail}" if self.detail else self.role


def asked(record: Record) -> list[Part]:
    """The request, then what the host added to it."""
    request = _json.loads_object(record.request)
    parts = list(_request(request)) if any(key in request for key in _INPUT_KEYS) else _raw("request", record.request)
    others = dict(record.annotations)
    if isinstance(others.get("prompt"), str):
        parts.append(Part("templated prompt", others.pop("prompt")))
    return [*parts, _value("annotations", others)] if others else parts


def answered(record: Record) -> list[Part]:
    """The reply, then its error."""
    parts = list(_reply(_json.loads_object(record.response or ""))) or _raw("response", record.response or "")
    return parts + _raw("error", record.error or "")


def error_message(error: str) -> str:
    """The sentence inside an error body, or else all of it."""
    value: Any = _json.loads_object(error)
    for key in ("response", "error", "detail", "message"):
        value = value.get(key) or value if isinstance(value, dict) else value
    return value if isinstance(value, str) else error


def _request(request: dict[str, Any]) -> Iterator[Part]:
    if settings := {key: value for key, value in request.items() if key not in (*_INPUT_KEYS, "model")}:
        yield Part("parameters", _json.dumps(settings).decode(), is_json=True)
    for key in ("system", "instructions"):
        yield from _content("system", request.get(key))
    for tool in _items(request.get("tools")) + _items(request.get("functions")):
        spec = _object(tool, "function") or tool
        name = _word(spec, "name") or _word(spec, "type")
        yield _value("tool definition", spec, name)
    for message in _items(request.get("messages")):
        yield from _message(message, "user")
    for key in ("prompt", "query", "input", "documents"):
        items = _items(request.get(key))
        if items and all(type(item) is int for item in items):
            yield Part(key, _json.dumps(items).decode(), "token ids", is_json=True)
            continue
        for item in items:
            yield from _message(item, key.removesuffix("s"))


def _reply(reply: dict[str, Any]) -> Iterator[Part]:
    choices = _items(reply.get("choices"))
    for number, choice in enumerate(choices, 1):
        if message := _object(choice, "message"):
            parts = _message(message, "assistant")
        else:
            parts = _content("assistant", choice.get("text", choice) if isinstance(choice, dict) else choice)
        yield from (part._replace(role=f"{part.role} {number}") if len(choices) > 1 else part for part in parts)
    for item in _items(reply.get("output")):
        yield from _message(item, "assistant")
    yield from _content("assistant", reply.get("content"))
    if message := _object(reply, "message"):
        yield from _message(message, "assistant")
    vectors = [item["embedding"] for item in _items(reply.get("data")) if _has(item, "embedding")]
    if vectors:
        yield Part("embeddings", "\n".join(map(_vector, vectors)))


def _message(message: Any, role: str) -> Iterator[Part]:
    if not _has(message, "role") and not (_has(message, "content") and not _has(message, "type")):
        yield from _content(role, message)
        return
    role = _word(message, "role") or role
    parts = []
    if thought := _word(message, "reasoning_content") or _word(message, "reasoning"):
        parts.append(Part(role, thought, "reasoning"))
    if role in ("tool", "function"):
        parts += _result(_word(message, "tool_call_id") or _word(message, "name"), message.get("content"))
    else:
        parts += _content(role, message.get("content"))
    if refusal := _word(message, "refusal"):
        parts.append(Part(role, refusal, "refusal"))
    if audio := _object(message, "audio"):
        parts.append(Part(role, _word(audio, "transcript"), "audio"))
    parts += [_call(call) for call in _items(message.get("tool_calls")) + _items(message.get("function_call"))]
    yield from parts or [Part(role, "")]


def _content(role: str, content: Any, depth: int = 0) -> Iterator[Part]:
    for block in _items(content):
        kind = _word(block, "type")
        if isinstance(block, str):
            yield Part(role, block)
        elif not isinstance(block, dict) or depth > _MAX_DEPTH:
            yield _value(role, block)
        elif kind in ("thinking", "reasoning", "redacted_thinking"):
            inner = [block.get(key) for key in ("thinking", "summary", "content", "text")]
            texts = [part.text for item in inner for part in _content(role, item, depth + 1)]
            yield Part("assistant", "\n\n".join(texts) or "[encrypted]", "reasoning")
        elif isinstance(block.get("text"), str):
            yield Part(role, block["text"])
        elif kind == "refusal":
            yield Part(role, _word(block, "refusal"), "refusal")
        elif kind.endswith("tool_use") or kind in ("function_call", "custom_tool_call"):
            yield _call(block)
        elif kind.endswith(("tool_result", "call_output")):
            call = _word(block, "tool_use_id") or _word(block, "call_id")
            yield from _result(call, block.get("content", block.get("output")), depth + 1)
        elif any(word in kind for word in _MEDIA_WORDS):
            yield Part(role, _json.dumps(block).decode(), kind, is_json=True)
        else:
            yield _value(role, block, kind)


def _call(call: Any) -> Part:
    spec = _object(call, "function") or _object(call, "custom") or call
    if not _word(spec, "name"):
        return _value("assistant", call, "calls a tool")
    call_id = _word(call, "call_id") or _word(call, "id")
    detail = f"calls {spec['name']}" + (f" ({call_id})" if call_id else "")
    arguments = spec.get("arguments", spec.get("input", ""))
    if isinstance(arguments, str):
        return Part("assistant", arguments, detail, bool(_json.loads_object(arguments)))
    return _value("assistant", arguments, detail)


def _result(call_id: str, content: Any, depth: int = 0) -> list[Part]:
    detail = f"result ({call_id})" if call_id else "result"
    return [part._replace(detail=detail) for part in list(_content("tool", content, depth)) or [Part("tool", "")]]


def _vector(vector: Any) -> str:
    if not isinstance(vector, list):
        return f"{str(vector)[:40]}... ({len(str(vector))} characters)"
    return f"{_json.dumps(vector[:4]).decode()[:-1]}{',...' * (len(vector) > 4)}] ({len(vector)} values)"


def _raw(role: str, body: str) -> list[Part]:
    try:
        return [_value(role, _json.loads(body))]
    except ValueError:
        return [Part(role, body)] if body else []


def _value(role: str, value: Any, detail: str = "") -> Part:
    try:
        text = orjson.dumps(value, option=orjson.OPT_INDENT_2)
    except TypeError:
        text = _json.dumps(value)
    return Part(role, text.decode(), detail, is_json=True)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


def _word(value: Any, key: str) -> str:
    return str(value[key]) if _has(value, key) and isinstance(value[key], str) else ""


def _object(value: Any, key: str) -> dict[str, Any]:
    return dict(value[key]) if _has(value, key) and isinstance(value[key], dict) else {}
