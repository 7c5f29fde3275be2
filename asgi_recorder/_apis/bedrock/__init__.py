"""Amazon Bedrock's Converse. Nova takes the same bodies through `invoke`."""

from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.bedrock.fold import ConverseFold, InvokeFold
from asgi_recorder._apis.bedrock.unfold import unfold_converse, unfold_invoke
from asgi_recorder._apis.chat.message import history_turns
from asgi_recorder._apis.content import Content, as_list, first, joined_text, member, rest
from asgi_recorder._apis.defaults import malformed_output
from asgi_recorder._apis.failures import has_failed
from asgi_recorder._apis.folding.aws import AwsFolder
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import ConverseWriter, InvokeWriter, Writer
from asgi_recorder._apis.paths import INVOKE_PATHS, Path
from asgi_recorder._apis.tokens import Tokens, Usage, from_usage
from asgi_recorder._apis.turns import (
    Citation,
    Data,
    Media,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Turn,
    as_text,
    json_text,
)

_MEDIA = ("image", "document", "video", "audio")
_IS_ERROR = {"error": True, "success": False}
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "topP",
    "max_tokens": "maxTokens",
    "stop_sequences": "stopSequences",
}


class Bedrock(Dialect):
    name = "bedrock"
    paths = (Path("/model/*/converse"), Path("/model/*/converse-stream"), *INVOKE_PATHS)
    operation = "chat"
    provider = "aws.bedrock"
    framings = (AwsFolder,)
    folds = (ConverseFold, InvokeFold)
    is_cache_apart = True
    input_keys = ("system", "messages")
    tool_keys = ("toolConfig",)
    output_keys = ("output",)

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        return super().has_shape(path, request, reply) or "inferenceConfig" in request

    def tokens(self, reply: Json, usage: Usage) -> Tokens | None:
        return from_usage(usage, self.is_cache_apart)

    def finish_reasons(self, reply: Json) -> list[str]:
        return [reason] if (reason := as_label(reply.get("stopReason"))) else []

    def reported_error(self, reply: Json) -> Any:
        return super().reported_error(reply) or malformed_output(reply.get("stopReason"))

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        blocks = objects(member(_message(reply), "content"))
        is_hidden = any(member(block.get("reasoningContent"), "redactedContent") for block in blocks)
        return None if is_hidden or any("toolResult" in block for block in blocks) else usage["output_tokens"]

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_converse(folded) if self.claims_reply(folded.reply) else unfold_invoke(folded.reply)

    def writer(self, path: str, query: dict[str, str]) -> Writer:
        return ConverseWriter() if path.endswith("/converse-stream") else InvokeWriter()

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return history_turns(request | {"system": request.get("system") or None}, content)

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(member(_message(reply), "content"), list)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        return content.turn("assistant", _message(reply)["content"])

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        """A block has no `type`, and one member that names its kind."""
        if kind or len(block) != 1:
            return None
        ((kind, value),) = block.items()
        if kind == "json":
            return [Data(json_text(value))]
        return _parts(kind, value, content) if isinstance(value, dict) else None

    def tools(self, request: Json) -> list[Any]:
        return [tool for tool in as_list(member(request.get("toolConfig"), "tools")) if not member(tool, "cachePoint")]

    def tool_definition(self, tool: Any) -> ToolDefinition:
        if not isinstance(spec := first(tool, "toolSpec", "systemTool"), dict):
            return super().tool_definition(tool)
        schema = as_text(member(spec.get("inputSchema"), "json"))
        return ToolDefinition(as_text(spec.get("name")), as_text(spec.get("description")), schema, json_text(spec))

    def settings(self, request: Json) -> Json:
        top_k = {"top_k": member(request.get("additionalModelRequestFields"), "top_k")}
        return {name: member(request.get("inferenceConfig"), key) for name, key in _SETTINGS.items()} | top_k


def _message(reply: Json) -> Any:
    return member(reply.get("output"), "message")


def _parts(kind: str, value: Json, content: Content) -> list[Part] | None:
    id = as_text(value.get("toolUseId"))
    if kind == "toolUse":
        arguments = as_text(first(value, "partial_json", "input"))
        details = rest(
            value, "toolUseId", "name", "input", "partial_json", *["type"] * (value.get("type") == "tool_use")
        )
        return [ToolCall(id, as_text(value.get("name")), arguments, details)]
    if kind == "toolResult":
        parts = content.parts(value.get("content"))
        return [ToolResult(id, parts, has_failed(_IS_ERROR.get(as_label(value.get("status"))), parts))]
    if kind == "reasoningContent":
        return [Reasoning(joined_text(value.get("reasoningText")))]
    if kind == "citationsContent":
        text = "".join(as_text(member(block, "text")) for block in as_list(value.get("content")))
        return [Text(text, tuple(dict.fromkeys(map(_citation, objects(value.get("citations"))))))]
    if kind == "guardContent":
        return content.parts([value["text"] if isinstance(value.get("text"), dict) else value])
    if kind in _MEDIA and isinstance(source := value.get("source"), dict):
        facts = value.get("name"), value.get("format"), source.get("bytes") or member(source.get("s3Location"), "uri")
        inline = content.parts(first(source, "text", "content"))
        details = rest(value, "source") if inline else json_text(value)
        return [Media(kind, " · ".join(map(as_text, filter(None, facts))), details), *inline]
    return [] if kind == "cachePoint" else None


def _citation(cited: Json) -> Citation:
    url = member(member(cited.get("location"), "web"), "url") or cited.get("source")
    return Citation(as_text(cited.get("title")), as_text(url), joined_text(cited.get("sourceContent")))
