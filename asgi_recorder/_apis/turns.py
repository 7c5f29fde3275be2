"""A request and its reply as turns, in one shape for every API. These classes are the JSON of the `turns` route.

A JSON value of the exchange, such as a call's arguments, is held as text, so that no reader rounds its numbers.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

from asgi_recorder._common import jsonlib


class JsonText(str):
    """Text that was written from a JSON value, and was not itself a string of the body."""

    __slots__ = ()


def json_text(value: Any) -> JsonText:
    return JsonText(jsonlib.dumps(value).decode())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json_text(value)


class Part:
    type: ClassVar[str]


@dataclass(frozen=True)
class Citation:
    title: str = ""
    url: str = ""
    text: str = ""


@dataclass(frozen=True)
class Text(Part):
    type = "text"
    text: str
    citations: tuple[Citation, ...] = ()


@dataclass(frozen=True)
class Reasoning(Part):
    type = "reasoning"
    text: str
    """Empty where it is encrypted."""


@dataclass(frozen=True)
class Refusal(Part):
    type = "refusal"
    text: str


@dataclass(frozen=True)
class ToolCall(Part):
    type = "tool_call"
    id: str
    name: str
    arguments: str
    """As they were sent, also when they were cut off and are not valid JSON."""
    details: str = ""
    """What else a provider says of a call that it ran itself."""


@dataclass(frozen=True)
class ToolResult(Part):
    type = "tool_result"
    id: str
    parts: list[Part]
    is_error: bool = False
    name: str = ""
    details: str | None = None
    """What else is said of it, such as an error beside its output."""


@dataclass(frozen=True)
class Inline:
    """Media that was cut out of a body. If it was kept, it is at `{id}/media/{n}`."""

    id: str
    n: int
    kind: str
    type: str
    bytes: int
    in_flight: bool | None = None


@dataclass(frozen=True)
class Media(Part):
    type = "media"
    kind: str
    description: str
    details: str = ""
    inline: Inline | None = None
    """Set by `with_inline`, and not by a dialect."""


@dataclass(frozen=True)
class Embedding(Part):
    type = "embedding"
    index: int | None
    length: int
    """In values; of one that is encoded, in characters."""
    start: list[str] | str
    """The first values; of one that is encoded, the first characters."""
    dimensions: int | None
    """Unknown for one that is encoded in an unknown way, or was cut."""
    vector: Any = field(repr=False)


@dataclass(frozen=True)
class Ranking(Part):
    type = "ranking"
    index: int | None
    score: str
    text: str


@dataclass(frozen=True)
class Omitted(Part):
    """Items that the recorder left out of a list to fit a limit."""

    type = "omitted"
    count: int


@dataclass(frozen=True)
class Data(Part):
    """A value of no known shape."""

    type = "data"
    text: str
    name: str = ""


@dataclass(frozen=True)
class Raw(Part):
    """A body that cannot be read as JSON."""

    type = "raw"
    text: str


@dataclass(frozen=True)
class Error(Part):
    type = "error"
    message: str
    codes: list[str]
    details: str
    body: Data | Raw = field(repr=False)


@dataclass(frozen=True)
class Setting(Part):
    type = "setting"
    name: str
    json: str


@dataclass(frozen=True)
class ToolDefinition(Part):
    type = "tool_definition"
    name: str
    description: str
    schema: str
    json: str


@dataclass(frozen=True)
class Place:
    """Items of a list in the request, such as `messages`, counted from 0 as they were sent."""

    key: str
    index: int
    count: int = 1


@dataclass
class Turn:
    role: str
    parts: list[Part]
    source: str = "request"
    name: str | None = None
    label: str | None = None
    """What the API calls it, where that is not a message: `instructions`, `prompt`, `document 2`."""
    choice: int | None = None
    finish_reason: str | None = None
    place: Place | None = None


def to_plain(value: Any) -> Any:
    """Turns and parts as JSON values. Fields with `repr=False` are for views in Python alone."""
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    members = {item.name: getattr(value, item.name) for item in dataclasses.fields(value) if item.repr}
    plain = {name: to_plain(member) for name, member in members.items() if member is not None}
    return {"type": value.type, **plain} if isinstance(value, Part) else plain
