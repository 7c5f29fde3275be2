"""OpenAI's chat completions."""

from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.chat.fold import ChatFold
from asgi_recorder._apis.chat.message import history_turns, message_parts
from asgi_recorder._apis.chat.unfold import unfold_chat
from asgi_recorder._apis.choices import error_beside_choices, error_of_choice
from asgi_recorder._apis.content import Content, first, media, member
from asgi_recorder._apis.defaults import malformed_output
from asgi_recorder._apis.folding.aws import AwsFolder
from asgi_recorder._apis.folding.deltas import TEXT_KINDS, as_index, as_label, objects
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.paths import INVOKE_PATHS, RAW_PREDICT_PATHS, Path
from asgi_recorder._apis.tokens import Usage, counts_reasoning_apart
from asgi_recorder._apis.turns import Part, Refusal, Turn, as_text

_WRITERS_PATH = Path("/v1/chat", needs_shape=True)
_MEDIA = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video", "file": "file"}
_REASONING_KEYS = [key for key, kind in TEXT_KINDS.items() if kind == "reasoning"]


class Chat(Dialect):
    name = "chat"
    paths = (Path("/chat/completions"), _WRITERS_PATH, *INVOKE_PATHS, *RAW_PREDICT_PATHS)
    headers = ("openai-beta", "extra-usage")
    operation = "chat"
    framings = (SseFolder, AwsFolder)
    folds = (ChatFold,)
    input_keys = ("system", "messages")
    output_keys = ("choices", "message")
    credential_fields = (
        # LiteLLM's, for the provider behind it.
        *("api_key", "extra_headers", "azure_ad_token", "vertex_credentials"),
        *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
        # Azure's, for a search index.
        *("data_sources.parameters.authentication", "data_sources.parameters.embedding_dependency.authentication"),
    )

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        if not path.endswith(_WRITERS_PATH.end):
            return super().has_shape(path, request, reply)
        if reply is None:
            return "model" in request and type(request.get("messages")) is list
        is_named = as_label(member(reply, "object")).startswith("chat.completion")
        return is_named or any(type(choice.get("message")) is dict for choice in objects(member(reply, "choices")))

    def finish_reasons(self, reply: Json) -> list[str]:
        reasons = [as_label(choice.get("finish_reason")) for choice in objects(reply.get("choices"))]
        return list(filter(None, reasons)) or super().finish_reasons(reply)

    def reported_error(self, reply: Json) -> Any:
        errors = (error_beside_choices(reply), *map(error_of_choice, objects(reply.get("choices"))))
        malformed = [malformed_output(choice.get("finish_reason")) for choice in objects(reply.get("choices"))]
        errors += tuple(malformed) if all(malformed) else ()
        return super().reported_error(reply) or next(filter(None, errors), None)

    def is_finished(self, reply: Json) -> bool:
        return len(self.finish_reasons(reply)) >= max(1, len(objects(reply.get("choices"))))

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        choices = objects(reply.get("choices"))
        if len(choices) != 1:
            return None
        message = next(iter(objects(choices[0].get("message"))), choices[0])
        details = {as_label(detail.get("type")) for detail in objects(message.get("reasoning_details"))}
        if "reasoning.summary" in details or message.get("executed_tools"):
            return None
        text = message.get("content")
        is_inline = type(text) is list or as_label(text).lstrip().startswith("<think>")
        if is_inline or any(map(message.get, _REASONING_KEYS)):
            return None if counts_reasoning_apart(usage) else usage["output_tokens"]
        return None if details and "reasoning_tokens" not in usage else super().timed_tokens(reply, usage)

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_chat(folded)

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
