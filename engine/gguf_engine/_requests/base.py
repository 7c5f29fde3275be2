"""What all requests share: how JSON becomes a typed request, and how a fault in it is worded."""

import asyncio
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, NoReturn, Self, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from asgi_recorder._common import jsonlib
from gguf_engine._constraints.limits import Refused
from gguf_engine._constraints.schemas import Unenforceable
from gguf_engine._errors import RequestError, invalid, unsupported

MAX_DEPTH = 100
MAX_MESSAGES = 10_000
MAX_TOOLS = 1000
MAX_NAME = 512
INT32_MAX = 2**31 - 1
LARGE_BODY = 2**17
MAX_CONTAINERS = 1_000_000
"""Lists, objects and their fields in a body. Nothing else in the process runs while they are made."""

Result = TypeVar("Result")

Items = Annotated[list[Result], Field(fail_fast=True)]
"""A list that is checked only as far as its first fault. Millions of faults would hold up the whole process."""
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]

# An error in one of these names the very item; in any other field, the field.
_STRUCTURED = ("messages", "input", "system", "tools", "functions", "response_format", "text", "stream_options")
# Fields inside a request that hold no text for the model.
_BOOKKEEPING = frozenset({"cache_control", "signature", "id", "status", "type", "role", "index", "detail", "format"})
_BOOKKEEPING |= {"summary", "display", "annotations", "logprobs", "phase", "caller", "parsed", "parsed_arguments"}
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_LONG_INTEGER = re.compile(rb"[:,\[]\s*+-?\d{19,}+\s*+[,\]}]")


class Part(BaseModel):
    """Types are strict, `null` stands for the default, and unknown fields are kept."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Request(Part):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Parameters that would change the output and that we cannot honour, with the values that change nothing."""
    harmless: ClassVar[frozenset[str]] = frozenset()
    """Parameters of the API that have no bearing on the output."""

    model: str = Field(max_length=1024)
    _unread: list[str]

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        try:
            request = cls.model_validate(data)
        except ValidationError as error:
            # Nothing else in the process would run while so many were put into words.
            if (count := error.error_count()) > MAX_MESSAGES:
                raise invalid(None, f"The request has {count:,} values of the wrong kind.") from None
            raise _explain(error.errors()[0], data) from None
        request._unread = sorted(set(_unread_fields(request)))
        request.check()
        for name, value in (request.model_extra or {}).items():
            if name in cls.refused and value not in cls.refused[name]:
                raise unsupported(name, "this server does not support it")
        return request

    def check(self) -> None:
        """Normalises the request, and applies the rules that span fields."""

    @property
    def unknown(self) -> list[str]:
        extra = [name for name in self.model_extra or () if name not in self.refused and name not in self.harmless]
        return extra + self._unread


def _unread_fields(part: Part, path: str = "") -> Iterator[str]:
    """The unknown fields inside a request that have a value, such as `messages.audio`."""
    for name, value in part.__dict__.items():
        for inner in value if isinstance(value, list) else [value]:
            if not isinstance(inner, Part):
                break
            extra = (inner.model_extra or {}).items()
            yield from (f"{path}{name}.{key}" for key, given in extra if given and key not in _BOOKKEEPING)
            yield from _unread_fields(inner, f"{path}{name}.")


async def crunch(body_size: int, work: Callable[[], Result]) -> Result:
    """Does work that grows with a request's size, in a thread if that is large, so that the host's loop goes on."""
    return await asyncio.to_thread(work) if body_size > LARGE_BODY else work()


@contextmanager
def blaming(param: str, subject: str) -> Iterator[None]:
    """Turns a fault in a schema or a grammar into the caller's error."""
    try:
        yield
    except Refused as fault:
        raise invalid(param, f"{subject} in `{param}` {fault}.") from None
    except Unenforceable as part:
        raise unsupported(
            param, f"{subject.replace('The', 'the', 1)} is strict, and llama.cpp cannot enforce {part}"
        ) from None


def text_as(kind: str) -> BeforeValidator:
    """For content that is a list of parts, or text that stands for one part."""

    def listed(value: Any) -> Any:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list of content parts")
        return [{"type": kind, "text": value}] if isinstance(value, str) else value

    return BeforeValidator(listed)


def object_schema(needed: dict[str, Any], /, **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": needed | optional, "required": list(needed), "additionalProperties": False}


def texts_or_tokens(value: Any) -> list[str | list[int]]:
    """A prompt or an input, in any of OpenAI's four forms, as a list."""
    items = [value] if isinstance(value, str) or _are_tokens(value) else value
    if isinstance(items, list) and items and (all(type(i) is str for i in items) or all(map(_are_tokens, items))):
        return items
    raise ValueError("must be a string, or a non-empty list of strings, of token ids or of lists of token ids")


def check_unique(tools: Sequence[Hashable], param: str) -> None:
    for tool, count in Counter(tools).most_common(1):
        if count > 1:
            raise invalid(
                param, f"`{param}` has {count} tools named {str(tool)[:100]!r}, and only one could be offered."
            )


def required(param: str, value: Any) -> None:
    if value is None:
        raise RequestError(400, "missing_required_parameter", f"`{param}` is required.", param)


def read_json(body: bytes | str, param: str | None = None) -> dict[str, Any]:
    what = f"`{param}`" if param else "The request body"
    body = body.encode() if isinstance(body, str) else body
    _check_containers(body, what, param)
    try:
        try:
            data = orjson.loads(body)
        except orjson.JSONDecodeError:
            # A client that cuts text in the middle of an emoji sends half a surrogate pair, which orjson refuses.
            data = json.loads(body, parse_constant=_no_constant)
            _check_depth(data, what, param)
            data = orjson.loads(jsonlib.dumps(data))
    except RecursionError:
        raise _too_deep(what, param) from None
    except ValueError as error:
        raise RequestError(400, "json_parse_error", f"{what} is not valid JSON: {error}.", param) from None
    if not isinstance(data, dict):
        raise RequestError(400, "json_parse_error", f"{what} must be a JSON object.", param)
    _check_depth(data, what, param)
    if b'"tool_use"' in body and _LONG_INTEGER.search(body):
        _restore_inputs(data, jsonlib.loads_as_python(body))
    return data


def _check_containers(body: bytes, what: str, param: str | None) -> None:
    if sum(map(body.count, b"[{:")) <= MAX_CONTAINERS:
        return
    count, start = 0, 0
    for string in itertools.chain(_STRING.finditer(body), [None]):
        end = string.start() if string else len(body)
        if (count := count + sum(body.count(mark, start, end) for mark in b"[{:")) > MAX_CONTAINERS:
            raise RequestError(
                400, "json_parse_error", f"{what} has over {MAX_CONTAINERS:,} lists, objects and fields.", param
            )
        start = string.end() if string else end


def _restore_inputs(value: Any, exact: Any) -> None:
    """orjson reads a whole number of over 64 bits as a float, which would change a call's arguments."""
    if isinstance(value, list):
        for pair in zip(value, exact, strict=True):
            _restore_inputs(*pair)
    elif isinstance(value, dict) and value.get("type") == "tool_use" and "input" in value:
        value["input"] = exact["input"]
    elif isinstance(value, dict):
        for key in value.keys() & {"messages", "content"}:
            _restore_inputs(value[key], exact[key])


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _check_depth(data: Any, what: str, param: str | None) -> None:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return
    raise _too_deep(what, param)


def _too_deep(what: str, param: str | None) -> RequestError:
    return RequestError(400, "json_parse_error", f"{what} is nested more than {MAX_DEPTH} levels deep.", param)


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int and item >= 0 for item in value)


def _explain(error: ErrorDetails, data: dict[str, Any]) -> RequestError:
    # Normalising may have added levels that the caller never wrote, so the path is followed in what was sent.
    path, node = "", data
    for part in error["loc"]:
        if not isinstance(node, list if isinstance(part, int) else dict) or part == "[key]":
            break
        path += f"[{part}]" if isinstance(part, int) else f".{part[:100]}"
        node = node[part] if isinstance(part, int) else node.get(part)  # type: ignore[index, assignment]
    path = path.lstrip(".")
    param = path if error["loc"][0] in _STRUCTURED else str(error["loc"][0])
    if error["type"] == "missing":
        return RequestError(400, "missing_required_parameter", f"`{path}` is required.", param)
    if error["type"] == "value_error":
        return invalid(param, f"`{path}` {error['ctx']['error']}.")
    if error["type"] in ("model_type", "dict_type"):
        return invalid(param, f"`{path}` must be an object.")
    rule = re.sub(r"^\w+ should", "must", error["msg"]).replace(" after validation", "")
    given = error["input"]
    shown = f", not {json.dumps(given)[:60]}" if isinstance(given, str | int | float) else ""
    return invalid(param, f"`{path}` {rule}{shown}.")
