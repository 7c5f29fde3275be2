"""OpenAI's chat completions."""

from typing import Any

from asgi_recorder._dialects.base import Dialect, Json
from asgi_recorder._dialects.chat.fold import ChatFold
from asgi_recorder._dialects.chat.message import history_turns, message_parts
from asgi_recorder._dialects.content import Content, first, media, member
from asgi_recorder._dialects.turns import Part, Refusal, Turn, as_text
from asgi_recorder._folding.deltas import as_index, as_label, objects

_MEDIA = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video", "file": "file"}


class Chat(Dialect):
    name = "chat"
    paths = ("/chat/completions",)
    headers = ("openai-beta", "extra-usage")
    query = ("api-version",)
    operation = "chat"
    folds = (ChatFold,)
    input_keys = ("system", "messages")

    def finish_reasons(self, reply: Json) -> list[str]:
        reasons = [as_label(choice.get("finish_reason")) for choice in objects(reply.get("choices"))]
        return list(filter(None, reasons)) or super().finish_reasons(reply)

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return history_turns(request, content)

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(reply.get("choices"), list) or isinstance(reply.get("message"), dict)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        choices = reply["choices"] if isinstance(reply.get("choices"), list) else [{"message": reply["message"]}]
        turns = [Turn("assistant", _choice_parts(choice, reply, content)) for choice in choices]
        for position, (turn, choice) in enumerate(zip(turns, choices, strict=True) if len(turns) > 1 else ()):
            index = as_index(member(choice, "index"))
            turn.choice = position if index is None else index
            turn.finish_reason = as_label(member(choice, "finish_reason")) or None
        return turns

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        if kind == "refusal":
            return [Refusal(as_text(block.get("refusal")))]
        return [media(_MEDIA[kind], block, block.get(kind) or block)] if kind in _MEDIA else None


def _choice_parts(choice: Any, reply: Json, content: Content) -> list[Part]:
    if not isinstance(choice, dict):
        return content.parts([choice])
    message = first(choice, "message", "delta")
    if not isinstance(message, dict):
        message = choice | {"content": choice.get("text")}
    # Perplexity puts its citations beside the choices.
    return message_parts(message | {"annotations": message.get("annotations") or reply.get("citations")}, content)
