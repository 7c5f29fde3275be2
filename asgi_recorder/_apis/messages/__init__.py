"""Anthropic's Messages API."""

import re
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.chat.message import history_turns
from asgi_recorder._apis.content import Content, as_list, citations, first, joined_text, media, member, rest
from asgi_recorder._apis.folding.aws import AwsFolder
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import NamedSseWriter
from asgi_recorder._apis.messages.fold import MessagesFold
from asgi_recorder._apis.messages.unfold import unfold_messages
from asgi_recorder._apis.paths import INVOKE_PATHS, RAW_PREDICT_PATHS, Path, model_in
from asgi_recorder._apis.tokens import Usage
from asgi_recorder._apis.turns import Media, Part, Reasoning, Text, ToolCall, ToolResult, Turn, as_text

_SESSION = re.compile(r'(?:"session_id": ?"|_session_)([\w-]{8,64})(?:"|$)')
_GENERATED = ("text", "tool_use", "thinking", "redacted_thinking")


class Messages(Dialect):
    name = "messages"
    paths = (Path("/v1/messages"), *INVOKE_PATHS, *RAW_PREDICT_PATHS)
    headers = ("anthropic-version", "anthropic-beta")
    key_header = ("x-api-key", "")
    operation = "chat"
    provider = "anthropic"
    framings = (SseFolder, AwsFolder)
    folds = (MessagesFold,)
    sse_writer = NamedSseWriter
    is_cache_apart = True
    input_keys = ("system", "messages")
    output_keys = ("content", "incomplete_content")
    credential_fields = ("mcp_servers.authorization_token", "mcp_servers.url")

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        """Claude's older text completions, at Bedrock, have a `prompt`."""
        is_claudes = "anthropic_version" in request or "claude" in model_in(path)
        return super().has_shape(path, request, reply) or (is_claudes and "prompt" not in request)

    def run_id(self, request: Json) -> str:
        """Claude Code puts its session in the field that is meant for a person, beside ids of the person."""
        found = _SESSION.search(as_label(member(request.get("metadata"), "user_id"))[:1024])
        return found[1] if found else ""

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        blocks = objects(reply.get("content"))
        if any(block.get("type") not in _GENERATED for block in blocks):
            return None
        thoughts = [bool(block.get("thinking")) for block in blocks if block["type"].endswith("thinking")]
        if thoughts and all(thoughts):
            return usage["output_tokens"]
        is_countable = len(thoughts) == 1 and blocks[0]["type"].endswith("thinking") and "reasoning_tokens" in usage
        return super().timed_tokens(reply, usage) if is_countable or not thoughts else None

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_messages(folded)

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return history_turns(request, content)

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(reply.get("content"), list)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        return content.turn("assistant", reply["content"] + as_list(reply.get("incomplete_content")))

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        if kind in ("thinking", "redacted_thinking"):
            return [Reasoning(joined_text(block.get("thinking"), block.get("text")))]
        if kind.endswith("tool_use"):
            id, arguments = first(block, "id", "tool_use_id"), first(block, "partial_json", "input")
            details = rest(
                block, "type", "id", "tool_use_id", "name", "partial_json", "input", "cache_control", "caller"
            )
            return [ToolCall(as_text(id), as_text(block.get("name")) or kind, as_text(arguments), details)]
        if kind.endswith("tool_result"):
            return [_result(block, content)]
        if kind not in ("image", "document"):
            return None
        source = block.get("source")
        if member(source, "type") in ("text", "content"):
            described = Media(kind, as_text(block.get("title")), rest(block, "source"))
            return [described, *content.parts(first(source, "data", "content"))]
        return [media(kind, block, source or block)]


def _result(block: Json, content: Content) -> ToolResult:
    id, found = block.get("tool_use_id"), as_list(block.get("content"))
    if found and all(member(item, "type") == "web_search_result" for item in found):
        return ToolResult(as_text(id), [Text("", citations(found))])
    outcome = block.get("content")
    kind = as_label(member(outcome, "type"))
    exit_code = member(outcome, "return_code") if kind.endswith("code_execution_result") else None
    return content.result(id, outcome, kind.endswith("_error") or bool(exit_code) or block.get("is_error"))
