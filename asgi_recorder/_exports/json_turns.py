"""Turns from their JSON, so that a conversation reads the same from a service as from a file."""

import dataclasses
from typing import Any

from asgi_recorder._apis import turns as parts
from asgi_recorder._apis.turns import JsonText, Part, Turn
from asgi_recorder._common import jsonlib

_PART_CLASSES: dict[str, Any] = {kind.type: kind for kind in Part.__subclasses__()}


def turn_from_json(turn: dict[str, Any]) -> Turn:
    arguments = _arguments(Turn, turn)
    arguments["parts"] = [_part(part) for part in turn["parts"]]
    arguments["place"] = parts.Place(**_arguments(parts.Place, turn["place"])) if "place" in turn else None
    return Turn(**arguments)


def _part(part: dict[str, Any]) -> Part:
    if (kind := _PART_CLASSES.get(part["type"])) is None:  # from a service of a later release
        return parts.Data(parts.json_text(part))
    arguments = _arguments(kind, part)
    match kind:
        case parts.Text:
            arguments["citations"] = tuple(
                parts.Citation(**_arguments(parts.Citation, one)) for one in part["citations"]
            )
        case parts.ToolResult:
            arguments["parts"] = [_part(inner) for inner in part["parts"]]
        case parts.ToolCall:
            arguments["arguments"] = _marked_if_json(part["arguments"])
        case parts.Media if "inline" in part:
            arguments["inline"] = parts.Inline(**_arguments(parts.Inline, part["inline"]))
        case parts.Data:
            arguments["text"] = _marked_if_json(part["text"])
        case parts.Error:
            lines = part["message"], ", ".join(part["codes"]), part["details"]
            arguments["body"] = parts.Raw("\n".join(filter(None, lines)))
    found: Part = kind(**arguments)
    return found


def _arguments(kind: Any, value: dict[str, Any]) -> dict[str, Any]:
    """The JSON leaves out members that are `None`."""
    return {field.name: value.get(field.name) for field in dataclasses.fields(kind)}


def _marked_if_json(text: str) -> str:
    return JsonText(text) if jsonlib.loads_object(text) else text
