"""Cohere's chat. Version 2 has OpenAI's messages, and version 1 has a `message` beside its `chat_history`."""

import dataclasses
import re
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.chat.message import message_parts, message_turns
from asgi_recorder._apis.cohere.fold import CohereFold, CohereV1Fold
from asgi_recorder._apis.cohere.unfold import unfold_v1, unfold_v2
from asgi_recorder._apis.content import Content, as_list, first, member, placed, placed_items
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import NamedSseWriter, NdjsonWriter, Writer
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.tokens import Usage
from asgi_recorder._apis.turns import Citation, Data, Part, Text, ToolCall, ToolDefinition, Turn, as_text

_V1_ROLES = {"USER": "user", "CHATBOT": "assistant", "SYSTEM": "system"}
_MODEL = re.compile(r"command|c4ai")
_FAILURES = ("ERROR", "TIMEOUT")


class _V1Writer(NdjsonWriter):
    content_type = "application/stream+json"


class Cohere(Dialect):
    name = provider = "cohere"
    paths = (Path("/v2/chat", needs_shape=True), Path("/v1/chat", needs_shape=True))
    operation = "chat"
    folds = (CohereFold, CohereV1Fold)
    system_keys = ("preamble", "documents")
    input_keys = (*system_keys, "messages", "chat_history", "message", "tool_results")
    tool_keys = ("tools",)
    output_keys = ("message", "text", "chat_history", "tool_calls", "citations", "documents")
    keeps_to_its_paths = True
    credential_fields = ("connectors.user_access_token",)

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        """Many an app takes a `message` at `/v1/chat`, so until the reply tells, only Cohere's models count there."""
        if reply is not None:
            return super().has_shape(path, request, reply)
        if path.endswith("/v2/chat"):
            return "model" in request and type(request.get("messages")) is list
        return "message" in request and bool(_MODEL.match(as_label(request.get("model"))))

    def run_id(self, request: Json) -> str:
        return as_label(request.get("conversation_id"))

    def preview(self, request: Json) -> str:
        return super().preview({"prompt": request["message"]} if request.get("message") else request)

    def reply_id(self, reply: Json) -> str:
        return as_label(first(reply, "id", "generation_id"))

    def reported_error(self, reply: Json) -> Any:
        reason = reply.get("finish_reason")
        failure = reason in _FAILURES and {"type": reason, "message": f"The model ended with {reason}."}
        return super().reported_error(reply) or failure

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        """Its thoughts are streamed in full."""
        return usage["output_tokens"]

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_v2(folded) if _is_v2(folded.reply) else unfold_v1(folded) if _is_v1(folded.reply) else None

    def writer(self, path: str, query: dict[str, str]) -> Writer:
        return _V1Writer() if path.endswith("/v1/chat") else NamedSseWriter()

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        turns = content.turn("system", request.get("preamble") or None)
        if documents := as_list(request.get("documents")):
            turns.append(Turn("system", [_document(one) for one in documents], label="documents"))
        for message, place in placed_items(request, "messages"):
            turns += placed(message_turns(_as_chat(message), content), place)
        for message, place in placed_items(request, "chat_history"):
            turns += placed(_v1_turns(message, content), place)
        if results := request.get("tool_results"):
            turns += _v1_turns({"tool_results": results}, content)
        return turns + content.turn("user", request.get("message") or None)

    def claims_reply(self, reply: Json) -> bool:
        return _is_v2(reply) or _is_v1(reply)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        if _is_v2(reply):
            return [Turn("assistant", message_parts(_as_chat(reply["message"]), content))]
        cited = tuple(
            dict.fromkeys(Citation(text=as_label(one.get("text"))) for one in objects(reply.get("citations")))
        )
        return [Turn("assistant", [Text(reply["text"], cited)] * bool(reply["text"]) + _v1_calls(reply))]

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        """A tool's result may be a list of documents, each with a text or an object."""
        if kind != "document" or (data := member(block.get("document"), "data")) is None:
            return None
        return [_document(data)]

    def tool_definition(self, tool: Any) -> ToolDefinition:
        definition, schema = super().tool_definition(tool), member(tool, "parameter_definitions")
        return definition if schema is None else dataclasses.replace(definition, schema=as_text(schema))

    def settings(self, request: Json) -> Json:
        return super().settings(request) | {"top_p": request.get("p"), "top_k": request.get("k")}


def _is_v2(reply: Json) -> bool:
    """Its finish reasons are in capitals."""
    reason = reply.get("finish_reason", "")
    return member(reply.get("message"), "role") == "assistant" and (reason is None or as_label(reason).isupper())


def _is_v1(reply: Json) -> bool:
    return type(reply.get("text")) is str and ("generation_id" in reply or member(reply.get("meta"), "billed_units"))


def _document(value: Any) -> Part:
    return Text(value) if isinstance(value, str) else Data(as_text(value))


def _as_chat(message: Any) -> Any:
    """Its plan for its tools is reasoning, and its citations name their sources."""
    if not isinstance(message, dict):
        return message
    cited = [
        as_object(first(source, "document", "tool_output"))
        | {"title": member(source.get("document"), "title") or source.get("id"), "cited_text": citation.get("text")}
        for citation in objects(message.get("citations"))
        for source in objects(citation.get("sources")) or [{}]
    ]
    return message | {"reasoning": message.get("tool_plan"), "annotations": cited}


def _v1_turns(message: Any, content: Content) -> list[Turn]:
    """A call has no id, so its name stands for one."""
    if results := objects(member(message, "tool_results")):
        names = [as_text(member(one.get("call"), "name")) for one in results]
        outputs = [own[0] if len(own := as_list(one.get("outputs"))) == 1 else own for one in results]
        return [Turn("tool", [content.result(name, output, None) for name, output in zip(names, outputs, strict=True)])]
    if role := _V1_ROLES.get(as_label(member(message, "role")).upper()):
        return [Turn(role, content.parts(message.get("message")) + _v1_calls(message))]
    return [Turn("other", content.parts([message]))]


def _v1_calls(message: Json) -> list[Part]:
    calls = objects(message.get("tool_calls"))
    return [ToolCall(name := as_text(one.get("name")), name, as_text(one.get("parameters"))) for one in calls]
