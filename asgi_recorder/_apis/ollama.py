"""Ollama's own `/api/chat` and `/api/generate`."""

import re
from typing import Any, ClassVar

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.chat.message import message_parts, message_turns
from asgi_recorder._apis.content import Content, as_list, first, member, placed, placed_items
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.ndjson import NdjsonFolder
from asgi_recorder._apis.folding.objects import ObjectFold
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.unfold import Events, Folded, only, pieces, pieces_with, without
from asgi_recorder._apis.folding.values import Fields, Items
from asgi_recorder._apis.folding.writers import NdjsonWriter, Writer
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.tokens import Usage, as_count
from asgi_recorder._apis.turns import Turn
from asgi_recorder._common.jsonlib import dumps

_OWN_SETTINGS = ("options", "keep_alive", "think")


class OllamaFold(ObjectFold):
    """Each line has the shape of a whole reply, and the last has the counts."""

    texts: ClassVar = {"content": "text", "response": "text", "thinking": "reasoning"}
    forced = ("model", "role", "done", "done_reason", "prompt_eval_count", "prompt_eval_cached_count", "eval_count")
    per_token = ("logprobs", "context")
    closing_key = "done"
    counters = re.compile(rb'"created_at": ?"([^"\\]*+)"')
    _calls = 0

    @staticmethod
    def claims(event: Json) -> bool:
        has_content = type(event.get("message")) is dict or type(event.get("response")) is str
        return type(event.get("done")) is bool and type(event.get("model")) is str and (has_content or event["done"])

    def add_member(self, fields: Fields, key: str, value: Any) -> None:
        if key == "message" and type(value) is dict and fields is self.head:
            self.add(fields.node(key, Fields, force=True), value)
        elif key in ("tool_calls", "images") and type(value) is list and value:
            fields.node(key, Items).add(value)
            for call in objects(value) if key == "tool_calls" else ():
                arguments, name = (member(call.get("function"), one) for one in ("arguments", "name"))
                self.signals.token("tool", dumps(arguments or {}).decode(), 0, self._calls, as_label(name) or None)
                self._calls += 1
        else:
            super().add_member(fields, key, value)


class Ollama(Dialect):
    name = provider = "ollama"
    paths = (Path("/api/chat", is_common=True), Path("/api/generate", is_common=True))
    operation = "chat"
    framings = (NdjsonFolder, SseFolder)
    folds = (OllamaFold,)
    input_keys = ("system", "messages", "prompt", "suffix", "images")
    tool_keys = ("tools",)
    output_keys = ("message", "response", "thinking")

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        if type(reply) is dict:
            return self.claims_reply(reply) or (bool(request.get("model")) and type(reply.get("error")) is str)
        return reply is None and bool(request.get("model")) and any(key in request for key in _OWN_SETTINGS)

    def operation_of(self, url: str) -> str:
        return "text_completion" if url.rstrip("/").endswith("/generate") else self.operation

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        """A tool call comes whole, so the tokens of one that comes first precede the first chunk."""
        return None if member(reply.get("message"), "tool_calls") else usage["output_tokens"]

    def reported_speed(self, reply: Json) -> Any:
        count, nanoseconds = as_count(reply.get("eval_count")), as_count(reply.get("eval_duration"))
        return count / nanoseconds * 1e9 if count and count > 1 and nanoseconds else None

    def unfold(self, folded: Folded) -> Events | None:
        return _unfold(folded.reply) if self.claims_reply(folded.reply) else None

    def writer(self, path: str, query: dict[str, str]) -> Writer:
        return NdjsonWriter()

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        turns = content.turn("system", request.get("system") or None)
        for message, place in placed_items(request, "messages"):
            turns += placed(message_turns(_as_chat(message), content), place)
        if request.get("prompt") or request.get("images"):
            asked = _as_chat({"content": request.get("prompt"), "images": request.get("images")})
            turns.append(Turn("user", message_parts(asked, content), label="prompt"))
        return turns + content.turn("user", request.get("suffix") or None, "suffix")

    def claims_reply(self, reply: Json) -> bool:
        return OllamaFold.claims(reply)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        message = reply.get("message")
        if not isinstance(message, dict):
            message = {
                "content": reply.get("response"),
                "thinking": reply.get("thinking"),
                "images": reply.get("image"),
            }
        return [Turn("assistant", message_parts(_as_chat(message), content))]

    def settings(self, request: Json) -> Json:
        options = as_object(request.get("options"))
        own = {"max_tokens": options.get("num_predict"), "reasoning.level": request.get("think")}
        return super().settings(options) | own


def _unfold(reply: Json) -> Events:
    is_chat = type(reply.get("message")) is dict
    said, key = (reply["message"], "content") if is_chat else (only(reply, "response", "thinking"), "response")
    blank = only(said, "role") | dict.fromkeys(only(said, key), "")

    def line(delta: Json, **beside: Any) -> Json:
        content = {"message": blank | delta} if is_chat else blank | delta
        return only(reply, "model", "created_at") | content | {"done": False} | beside

    lines = [line({"thinking": piece}) for piece in pieces(said.get("thinking"))]
    texts = pieces_with(said.get(key), reply.get("logprobs"))
    lines += [line({key: text.text}, **({"logprobs": text.logprobs} if text.logprobs else {})) for text in texts]
    if whole := without(said, "role", key, *["thinking"] * bool(said.get("thinking"))):
        lines.append(line(whole))
    last = line({}) | without(reply, "message", "response", "thinking", *["logprobs"] * bool(texts))
    return Events(lines, [last]) if reply["done"] else Events([*lines, last])


def _as_chat(message: Any) -> Any:
    """Its images are bare base64, and a result names its tool."""
    if not isinstance(message, dict):
        return message
    images = [
        {"type": "image_url", "image_url": image} if isinstance(image, str) else image
        for image in as_list(message.get("images"))
    ]
    return message | {"images": images, "name": first(message, "name", "tool_name")}
