"""Turns as titled pieces of text, for `show`, Markdown and replay."""

from collections.abc import Iterator
from typing import NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._dialects import turns as parts
from asgi_recorder._dialects.turns import JsonText, Part, Turn
from asgi_recorder._records.record import Record
from asgi_recorder._records.turns import turns_of


class Section(NamedTuple):
    role: str
    """Who speaks (`user`, `assistant`, `tool`, ...), or what this is (`parameters`, `error`, ...)."""
    text: str
    detail: str = ""
    """Empty for plain speech. Otherwise `reasoning`, `calls get_weather` and the like."""
    is_json: bool = False

    @property
    def title(self) -> str:
        return f"{self.role}: {self.detail}" if self.detail else self.role


def transcript(record: Record) -> tuple[list[Section], list[Section]]:
    """The request with what the host added to it, and the reply with its error."""
    turns = turns_of(record, with_settings=True)
    asked, answered = (
        [section for turn in turns if turn.source == source for section in sections(turn)]
        for source in ("request", "response")
    )
    if record.response and not any(turn.parts for turn in turns if turn.source == "response" and turn.role != "error"):
        answered.insert(0, _code("response", JsonText(record.response)))  # it may say why it has no content
    annotations = dict(record.annotations)
    if isinstance(annotations.get("prompt"), str):
        asked.append(Section("templated prompt", annotations.pop("prompt")))
    if annotations:
        asked.append(_code("annotations", parts.json_text(annotations)))
    return asked, answered


def sections(turn: Turn) -> list[Section]:
    role = turn.role if turn.role == "system" else turn.label or turn.role
    role += "" if turn.choice is None else f" {turn.choice + 1}"
    role += f" ({turn.name})" if turn.name else ""
    # These come in numbers, and share a section.
    settings = [f"{parts.json_text(part.name)}:{part.json}" for part in turn.parts if isinstance(part, parts.Setting)]
    vectors = [_vector(part) for part in turn.parts if isinstance(part, parts.Embedding)]
    found = [Section("parameters", f"{{{','.join(settings)}}}", is_json=True)] if settings else []
    found += [Section("embeddings", "\n".join(vectors))] if vectors else []
    return [*found, *(section for part in turn.parts for section in _sections(role, part))] or [Section(role, "")]


def text_of(part: Part) -> str:
    return "\n\n".join(section.text for section in _sections("", part))


def _sections(role: str, part: Part) -> Iterator[Section]:
    match part:
        case parts.Text(text, citations):
            if text:
                yield Section(role, text)
            if citations:
                lines = [" · ".join(filter(None, (one.title, one.url, one.text))) for one in citations]
                yield Section(role, "\n".join(lines), "citations")
        case parts.Reasoning(text):
            yield Section(role, text or "[encrypted]", "reasoning")
        case parts.Refusal(text):
            yield Section(role, text, "refusal")
        case parts.ToolCall(id, name, arguments, details):
            yield _code(role, arguments, f"calls {name or 'a tool'}" + (f" ({id})" if id else ""))
            if details:
                yield _code(role, details, "details of the call")
        case parts.ToolResult(id, inner, is_error, name):
            detail = "failed " * is_error + "result" + (f" ({id or name})" if id or name else "")
            role = role if role.startswith("tool") else "tool"
            found = [section for one in inner for section in _sections(role, one)] or [Section(role, "")]
            yield from (section._replace(detail=detail) for section in found)
        case parts.Media(kind, description, details):
            yield Section(role, details or description, kind, bool(details))
        case parts.Ranking(index, score, text):
            yield Section(role, text, f"document {index}, score {score}")
        case parts.Omitted(count):
            yield Section(role, f"{count:,} item{'s' * (count != 1)} left out by the recorder")
        case parts.Data(text, name):
            yield Section(role, text, name, True) if name.endswith("token ids") else _code(role, text, name)
        case parts.Raw(text):
            yield Section(role, text)
        case parts.Error(body=body):
            yield from _sections(role, body)
        case parts.ToolDefinition(name=name, json=json):
            yield _code("tool definition", json, name)


def _code(role: str, text: str, detail: str = "") -> Section:
    """A string stays as it was sent, and a JSON value is indented."""
    if isinstance(text, JsonText):
        return Section(role, jsonlib.dumps(jsonlib.loads_exact(text), indent=True).decode(), detail, True)
    return Section(role, text, detail, bool(jsonlib.loads_object(text)))


def _vector(part: parts.Embedding) -> str:
    if isinstance(part.start, str):
        return f"{part.start[:40]}... ({part.length} characters)"
    return f"[{','.join(part.start[:4])}{',...' * (part.length > 4)}] ({part.length} values)"
