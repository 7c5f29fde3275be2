"""Turns as titled pieces of text, for `show`, Markdown and replay."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from asgi_recorder._apis import turns as parts
from asgi_recorder._apis.turns import JsonText, Part, Turn
from asgi_recorder._common import jsonlib
from asgi_recorder._exports.figures import counted
from asgi_recorder._record.record import Record
from asgi_recorder._record.turns import turns_of

# A JSON string, which may be cut off, with the colon that makes it a key.
_STRING = re.compile(r'"((?:[^"\\]++|\\[^u]|\\u[0-9a-fA-F]{4})*+)(?:"(\s*:)?|(?:\\u?\w{0,3})?\Z)')


class Section(NamedTuple):
    role: str
    """Who speaks (`user`, `assistant`, `tool`, ...), or what this is (`parameters`, `error`, ...)."""
    text: str
    detail: str = ""
    """Empty for plain speech. Otherwise `reasoning`, `calls get_weather` and the like."""
    is_json: bool = False
    is_of_tool: bool = False
    """Whether it is part of a call or a result."""
    has_failed: bool = False
    place: str = ""
    """Where the request has it, as a provider's error names that: `messages[60]`."""
    media: parts.Media | None = None

    @property
    def title(self) -> str:
        return f"{self.role}: {self.detail}" if self.detail else self.role


class _InnerText(NamedTuple):
    """A string in a tool's JSON."""

    key: str
    """The last one before it."""
    text: str
    start: int
    end: int


def transcript(record: Record, turns: list[Turn] | None = None) -> dict[str, list[Section]]:
    """By their headings: the request with what the host added to it, and the reply with its error."""
    turns = turns or turns_of(record, with_settings=True)
    asked, answered = (
        [section for turn in turns if turn.source == source for section in sections_for_reading(turn)]
        for source in ("request", "response")
    )
    if record.response and not any(turn.parts for turn in turns if turn.source == "response" and turn.role != "error"):
        answered.insert(0, _code("response", JsonText(record.response)))  # it may say why it has no content
    annotations = dict(record.annotations)
    if isinstance(annotations.get("prompt"), str):
        asked.append(Section("templated prompt", annotations.pop("prompt")))
    if annotations:
        asked.append(_code("annotations", parts.json_text(annotations)))
    return {heading: found for heading, found in (("Request", asked), ("Reply", answered)) if found}


def sections(turn: Turn) -> list[Section]:
    role = _speaker(turn)
    # These come in numbers, and share a section.
    settings = [f"{parts.json_text(part.name)}:{part.json}" for part in turn.parts if isinstance(part, parts.Setting)]
    vectors = [_vector(part) for part in turn.parts if isinstance(part, parts.Embedding)]
    found = [Section("parameters", f"{{{','.join(settings)}}}", is_json=True)] if settings else []
    found += [Section("embeddings", "\n".join(vectors))] if vectors else []
    return [*found, *(section for part in turn.parts for section in _sections(role, part))] or [Section(role, "")]


def text_of(part: Part) -> str:
    return "\n\n".join(section.text for section in _sections("", part))


def _speaker(turn: Turn) -> str:
    role = turn.role if turn.role == "system" else turn.label or turn.role
    role += "" if turn.choice is None else f" choice {turn.choice}"
    return role + (f" ({turn.name})" if turn.name else "")


def sections_for_reading(turn: Turn, is_once: bool = False) -> Iterator[Section]:
    """With what replay does not compare: the files and the like in a tool's JSON as text, and a choice's end.

    With `is_once`, such a text is taken out of the JSON.
    """
    place = _place_in_words(turn.place) if turn.place else ""
    for section in sections(turn):
        section = section._replace(place=place)
        is_tools_json = section.is_of_tool and section.text.lstrip().startswith(("{", "["))
        texts = list(_texts_with_lines(section.text)) if is_tools_json else []
        yield section._replace(text=_without(texts, section.text)) if is_once else section
        yield from (Section(section.role, one.text, f"{one.key} as text", is_of_tool=True) for one in texts)
    if turn.finish_reason:
        yield Section(_speaker(turn), turn.finish_reason, "finish reason")


def _place_in_words(place: parts.Place) -> str:
    last = f"-{place.index + place.count - 1}" if place.count > 1 else ""
    return f"{place.key}[{place.index}{last}]"


def _texts_with_lines(json: str) -> Iterator[_InnerText]:
    """The strings of several lines, as far as the text is JSON."""
    key, position = "string", 0
    while (position := json.find('"', position)) >= 0 and (found := _STRING.match(json, position)):
        position = found.end()
        if found[2]:
            key = found[1]
        elif "\\n" in found[1]:
            with suppress(ValueError):
                if "\n" in (text := jsonlib.loads(f'"{found[1]}"')).strip():
                    yield _InnerText(key, text, *found.span(1))


def _without(texts: list[_InnerText], json: str) -> str:
    kept, position = [], 0
    for text in texts:
        kept.append(json[position : text.start])
        position = text.end
    return "[as text below]".join([*kept, json[position:]])


def _sections(role: str, part: Part) -> Iterator[Section]:
    match part:
        case parts.Text(text, citations):
            if text:
                yield Section(role, text)
            if citations:
                lines = [" · ".join(filter(None, (one.title, one.url, one.text))) for one in citations]
                yield Section(role, "\n".join(lines), "citations")
        case parts.Reasoning(text):
            yield Section(role, text or "[encrypted or empty]", "reasoning")
        case parts.Refusal(text):
            yield Section(role, text, "refusal")
        case parts.ToolCall() | parts.ToolResult():
            found = _call(role, part) if isinstance(part, parts.ToolCall) else _result(role, part)
            yield from (section._replace(is_of_tool=True) for section in found)
        case parts.Media(kind, description, details):
            yield Section(role, details or description, kind, bool(details), media=part)
        case parts.Ranking(index, score, text):
            yield Section(role, text, f"document {index}, score {score}")
        case parts.Omitted(count):
            yield Section(role, f"{counted(count, 'item')} left out by the recorder")
        case parts.Data(text, name):
            yield Section(role, text, name, True) if name.endswith("token ids") else _code(role, text, name)
        case parts.Raw(text):
            yield Section(role, text)
        case parts.Error(body=body):
            yield from _sections(role, body)
        case parts.ToolDefinition(name=name, json=json):
            yield _code("tool definition", json, name)


def _call(role: str, call: parts.ToolCall) -> Iterator[Section]:
    yield _code(role, call.arguments, _with_id(f"calls {call.name or 'a tool'}", call.id))
    if call.details:
        yield _code(role, call.details, "details of the call")


def _with_id(title: str, id: str) -> str:
    return f"{title} ({id})" if id else title


def _result(role: str, result: parts.ToolResult) -> Iterator[Section]:
    title = "failed result" if result.is_error else "result"
    title = _with_id(f"{title} of {result.name}" if result.name else title, result.id)
    role = role if role.startswith("tool") else "tool"
    for section in [section for part in result.parts for section in _sections(role, part)] or [Section(role, "")]:
        is_named = section.detail and section.detail not in section.text
        yield section._replace(
            detail=f"{section.detail} in the {title}" if is_named else title, has_failed=result.is_error
        )
    if result.details:
        yield _code(role, result.details, "details of the result")


def _code(role: str, text: str, detail: str = "") -> Section:
    """A string stays as it was sent, and a JSON value is indented."""
    if isinstance(text, JsonText):
        return Section(role, jsonlib.dumps(jsonlib.loads_exact(text), indent=True).decode(), detail, True)
    return Section(role, text, detail, bool(jsonlib.loads_object(text)))


def _vector(part: parts.Embedding) -> str:
    ellipsis = ["..."] if part.length > len(part.start) else []
    if isinstance(part.start, str):
        start = "".join([part.start, *ellipsis])
    else:
        start = f"[{','.join([*part.start, *ellipsis])}]"
    size = f"{part.length} characters" if part.dimensions is None else f"{part.dimensions} values"
    return f"{start} ({size})" if part.index is None else f"{part.index}: {start} ({size})"
