"""OpenAI's Responses API."""

import dataclasses
import re
from itertools import groupby
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.chat.message import message_turns
from asgi_recorder._apis.content import (
    Content,
    as_list,
    first,
    first_key,
    joined_text,
    media,
    member,
    placed,
    placed_items,
    rest,
)
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import NamedSseWriter
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.responses.fold import ResponsesFold
from asgi_recorder._apis.responses.realtime.fold import RealtimeFold
from asgi_recorder._apis.responses.realtime.session import RealtimeSession
from asgi_recorder._apis.responses.session import ENDS, ResponsesSession
from asgi_recorder._apis.responses.unfold import unfold_responses
from asgi_recorder._apis.tokens import Usage
from asgi_recorder._apis.turns import Data, Media, Part, Reasoning, ToolCall, ToolResult, Turn, as_text, json_text
from asgi_recorder._common.jsonlib import loads_object

_MEDIA = re.compile(r"(?:input_|output_)?(image|audio|video|file|document)")
_SPEAKERS = {ToolCall: "assistant", Reasoning: "assistant", ToolResult: "tool"}
_INPUTS = ("arguments", "input", "action")
_OUTCOMES = ("error", "output", "outputs", "results", "result")
_IDS = ("type", "id", "call_id", "name")
_GENERATED = ("message", "reasoning", "function_call", "custom_tool_call", "local_shell_call", "apply_patch_call")
_TOOL_CREDENTIALS = (
    *("authorization", "headers", "server_url"),
    *(f"{place}.network_policy.domain_secrets" for place in ("container", "environment")),
)


class Responses(Dialect):
    name = "responses"
    paths = (
        *map(Path, ENDS),
        Path("/responses/compact"),
        *(Path(f"{end}/resp_*", "GET") for end in ENDS[:2]),
        Path("/responses", is_common=True),
        Path("/responses/resp_*", "GET", is_common=True),
        *ResponsesSession.paths,
        *RealtimeSession.paths,
    )
    query = (*Dialect.query, "stream", "starting_after")
    can_be_fetched = True
    operation = "chat"
    folds = (RealtimeFold, ResponsesFold)
    sse_writer = NamedSseWriter
    sessions = (ResponsesSession, RealtimeSession)
    input_keys = ("instructions", "input")
    system_keys = ("instructions",)
    output_keys = ("instructions", "output")
    credential_fields = tuple(
        f"{tools}.{field}" for tools in ("tools", "input.tools", "output.tools") for field in _TOOL_CREDENTIALS
    )

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        has_failed = reply is None or (type(reply) is dict and "error" in reply)
        is_response = as_label(member(reply, "object")).startswith("response")
        is_asked = "model" in request and "input" in request
        return is_response or (is_asked and (has_failed or super().has_shape(path, request, reply)))

    def run_id(self, request: Json) -> str:
        conversation = request.get("conversation")
        return as_label(member(conversation, "id") or conversation)

    def purpose(self, request: Json) -> str:
        """Codex describes each call in a JSON text among its metadata."""
        described = loads_object(as_label(member(request.get("client_metadata"), "x-codex-turn-metadata")))
        if described.get("request_kind") == "compaction":
            return "compaction"
        return "subagent" if described.get("thread_source") == "subagent" else ""

    def is_background(self, reply: Json) -> bool | None:
        return flag if type(flag := reply.get("background")) is bool else None

    def previous_reply_id(self, request: Json) -> str:
        return as_label(request.get("previous_response_id"))

    def finish_reasons(self, reply: Json) -> list[str]:
        if reply.get("object") != "response":
            return super().finish_reasons(reply)
        reason = as_label(member(reply.get("incomplete_details"), "reason")) or as_label(reply.get("status"))
        return [] if reason in ("", "queued", "in_progress") else [reason]

    def reported_error(self, reply: Json) -> Any:
        has_failed = reply.get("status") == "failed"
        return super().reported_error(reply) or (has_failed and {"message": 'The response has the status "failed".'})

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        items = objects(reply.get("output"))
        if any(item.get("type") not in _GENERATED for item in items):
            return None
        thoughts = [item for item in items if item["type"] == "reasoning"]
        if thoughts and all(item.get("content") for item in thoughts):
            return usage["output_tokens"]
        # A summary begins to come partway through the reasoning.
        is_seen = any(item.get("summary") or item.get("content") for item in thoughts)
        is_countable = not is_seen and items[: len(thoughts)] == thoughts and "reasoning_tokens" in usage
        return super().timed_tokens(reply, usage) if is_countable or not thoughts else None

    def settings(self, request: Json) -> Json:
        return super().settings(request) | {"previous_response.id": request.get("previous_response_id")}

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_responses(folded)

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        """One turn of the assistant is several items in a row, of which at most one is a message."""
        turns = content.turn("system", request.get("instructions"), "instructions")
        follows_message = True
        for item, place in placed_items(request, "input"):
            is_message = bool(member(item, "role"))
            for turn in placed(message_turns(item, content), place):
                if not is_message and turn.parts:
                    turn.role = _SPEAKERS.get(type(turn.parts[0]), turn.role)
                if turns and turn.role == turns[-1].role == "assistant" and not (is_message and follows_message):
                    turns[-1].parts += turn.parts
                    if since := turns[-1].place:
                        turns[-1].place = dataclasses.replace(since, count=since.count + 1)
                else:
                    turns.append(turn)
            follows_message = is_message
        return turns

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(reply.get("output"), list) or reply.get("object") == "response"

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        """One turn, but for the user's own messages, which a compaction returns."""
        found = [turn for item in as_list(reply.get("output")) for turn in message_turns(item, content)]
        groups = groupby(found, lambda turn: "user" if turn.role == "user" else "assistant")
        turns = [Turn(role, [part for turn in group for part in turn.parts]) for role, group in groups]
        return turns or [Turn("assistant", [])]

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        if kind == "reasoning":
            return [Reasoning(joined_text(block.get("summary"), block.get("content"), block.get("text")))]
        if kind == "agent_message":  # from another agent, which stands in the user's place
            return content.parts(block.get("content")) or None
        if kind == "encrypted_content" and block.keys() == {"type", kind}:
            return [Data(json_text(block[kind]), kind)]
        if kind in ("input_audio", "output_audio") and ("transcript" in block or "media_type" in block):
            heard = [media("audio", block, block | {"data": block["audio"]})] if block.get("audio") else []
            return [*content.parts(as_label(block.get("transcript"))), *heard] or [Media("audio", "")]
        if found := _MEDIA.fullmatch(kind):
            return [media(found[1], block, first(block, kind, "image_url") or block)]
        if kind.endswith("_output"):
            return [_result(block, content)]
        return _call(kind, block, content) if kind.endswith("_call") else None


def _result(block: Json, content: Content) -> ToolResult:
    key = first_key(block, "output", "content", "tools", "result", "error")
    result = content.result(first(block, "call_id", "id"), block.get(key), _has_failed(block), _details(block, key))
    return dataclasses.replace(result, name=as_label(block.get("name")))


def _call(kind: str, block: Json, content: Content) -> list[Part]:
    """A tool that the provider runs, such as web search, has its call and its outcome in one item."""
    id, name = as_text(first(block, "call_id", "id")), as_text(block.get("name"))
    input_key, outcome_key = first_key(block, *_INPUTS), first_key(block, *_OUTCOMES)
    arguments, details = as_text(block.get(input_key)), _details(block, input_key, outcome_key)
    if not (name or arguments):
        arguments, details = details, ""
    call = ToolCall(id, name or kind.removesuffix("_call"), arguments, details)
    outcome, has_failed = block.get(outcome_key), _has_failed(block)
    if outcome is None and not has_failed:
        return [call]
    if kind == "image_generation_call" and not has_failed:
        return [call, Media("image", as_text(outcome))]
    return [call, content.result(id, outcome, has_failed)]


def _details(block: Json, *shown: str) -> str:
    return rest(block, *_IDS, *shown, *["status"] * (block.get("status") == "completed"))


def _has_failed(block: Json) -> bool | None:
    """`None` if the item does not say. Of all but a patch, `completed` means only that the item is whole."""
    commands = as_list(block.get("output")) if block.get("type") == "shell_call_output" else []
    outcomes = [member(command, "outcome") for command in commands]
    if block.get("error") or block.get("status") in ("failed", "error"):
        return True
    if any(outcomes):
        return any(member(outcome, "exit_code") or member(outcome, "type") == "timeout" for outcome in outcomes)
    return False if (block.get("type"), block.get("status")) == ("apply_patch_call_output", "completed") else None
