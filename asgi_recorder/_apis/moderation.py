"""OpenAI's moderations, and Mistral's."""

from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, full_length, member
from asgi_recorder._apis.folding.deltas import as_object
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Data, Part, Text, Turn, json_text


class Moderation(Dialect):
    name = operation = "moderation"
    paths = (Path("/moderations", needs_shape=True),)
    input_keys = ("input",)
    output_keys = ("results",)
    keeps_to_its_paths = True
    is_conversational = False

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        if reply is None:
            return "input" in request and ("model" in request or len(request) == 1)
        return super().has_shape(path, request, reply)

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        return {"moderations": full_length(as_list(reply.get("results"))) or None}

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        """A list of texts is a batch. A list of parts is one input."""
        inputs = request.get("input")
        is_one = any(member(item, "type") for item in as_list(inputs))
        return content.turn("user", inputs, "input") if is_one else content.batch("input", inputs)

    def claims_reply(self, reply: Json) -> bool:
        return any(map(_is_result, as_list(reply.get("results"))[:1]))

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        parts = [part for one in as_list(reply["results"]) for part in _verdict(one) or content.parts([one])]
        return [Turn("assistant", parts, label="moderation")]


def _is_result(result: Any) -> bool:
    return type(member(result, "categories")) is dict and ("flagged" in result or "category_scores" in result)


def _verdict(result: Any) -> list[Part]:
    if not _is_result(result):
        return []
    found = [name for name, is_found in result["categories"].items() if is_found is True]
    said = f"flagged: {', '.join(found)}" if found else "flagged" if result.get("flagged") is True else "not flagged"
    scores = {name: score for name, score in as_object(result.get("category_scores")).items() if name in found}
    return [Text(said), *[Data(json_text(scores), "scores")] * bool(scores)]
