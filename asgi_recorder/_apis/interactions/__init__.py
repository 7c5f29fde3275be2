"""Gemini's Interactions API, at Vertex too."""

import dataclasses
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, first, joined_text, member, placed_items, rest
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import NamedSseWriter
from asgi_recorder._apis.interactions.fold import MEDIA, InteractionsFold
from asgi_recorder._apis.interactions.unfold import unfold_interaction
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.tokens import Tokens, Usage, as_count, from_usage, total
from asgi_recorder._apis.turns import Media, Part, Reasoning, ToolCall, Turn, as_text, json_text

_UNFINISHED = ("", "queued", "in_progress")
_ROLES = {"user_input": "user", "system_input": "system", "model_output": "assistant", "model": "assistant"}
_GENERATED = ("model_output", "thought", "function_call")


class _Writer(NamedSseWriter):
    def event(self, event: Json, name: str = "") -> bytes:
        return super().event(event, name or as_label(event.get("event_type")))


class Interactions(Dialect):
    name = "interactions"
    paths = (
        Path("/interactions", needs_shape=True),
        Path("/interactions/*/cancel", needs_shape=True),
        Path("/interactions/*", "GET", needs_shape=True),
    )
    headers = ("api-revision",)
    query = (*Dialect.query, "stream", "last_event_id")
    key_header = ("x-goog-api-key", "")
    can_be_fetched = True
    operation = "generate_content"
    provider = "gcp.gemini"
    folds = (InteractionsFold,)
    sse_writer = _Writer
    system_keys = ("system_instruction",)
    input_keys = (*system_keys, "input")
    tool_keys = ("tools",)
    output_keys = ("steps", "input", "system_instruction")
    keeps_to_its_paths = True
    credential_fields = (
        *("tools.headers", "tools.url", "input.added_tools.headers", "steps.added_tools.headers"),
        *("environment.env", "environment.network.allowlist.transform"),
    )

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        is_asked = first(request, "model", "agent") and first(request, "input", "continuation_token")
        if reply is None:
            return bool(is_asked)
        # The oldest and the newest replies do not say what they are.
        is_bare = is_asked and member(reply, "id") and member(reply, "status") in ("in_progress", "completed")
        return bool(is_bare) or super().has_shape(path, request, reply)

    def is_fetch(self, method: str, path: str) -> bool:
        return method == "GET" or path.rstrip("/").endswith("/cancel")

    def requested_model(self, path: str, request: Json) -> str:
        return _model_in(request)

    def served_model(self, reply: Json) -> str:
        return super().served_model({"model": _model_in(reply)})

    def tokens(self, reply: Json, usage: Usage) -> Tokens | None:
        """Until it is finished its counts are only a part, and the reply that finishes it has them all."""
        for_tools = as_count(member(reply.get("usage"), "total_tool_use_tokens"))
        whole = {"input_tokens": total(usage.get("input_tokens"), for_tools), "total_tokens": None}
        return from_usage(usage | whole, is_reasoning_apart=True) if self.is_finished(reply) else None

    def previous_reply_id(self, request: Json) -> str:
        return as_label(request.get("previous_interaction_id"))

    def finish_reasons(self, reply: Json) -> list[str]:
        return [] if (status := as_label(reply.get("status"))) in _UNFINISHED else [status]

    def reported_error(self, reply: Json) -> Any:
        if (error := super().reported_error(reply)) or reply.get("status") != "failed":
            return error
        errors = [*objects(reply.get("errors")), *(step.get("error") for step in objects(reply.get("steps")))]
        return next(filter(None, errors), {"message": 'The interaction has the status "failed".'})

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        """Thoughts are only ever summarised."""
        is_timed = all(
            step.get("type") in _GENERATED and not step.get("summary") for step in objects(reply.get("steps"))
        )
        return usage["output_tokens"] if is_timed else None

    def settings(self, request: Json) -> Json:
        config = as_object(request.get("generation_config"))
        own = {"reasoning.level": config.get("thinking_level"), "previous_response.id": self.previous_reply_id(request)}
        return super().settings(config) | {name: value or None for name, value in own.items()}

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_interaction(folded, self.is_finished(folded.reply)) if self.claims_reply(folded.reply) else None

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        """The input is a text, content, or steps. Bare content in a row is one turn, and so are the model's steps."""
        turns, last_role = content.turn("system", request.get("system_instruction")), ""
        for item, place in placed_items(request, "input"):
            role, parts = _step(item, content)
            if role == last_role and not (role == "user" and member(item, "content")):
                turns[-1].parts += parts
                if since := turns[-1].place:
                    turns[-1].place = dataclasses.replace(since, count=since.count + (place.count if place else 1))
            else:
                turns.append(Turn(role, parts, place=place))
            last_role = role
        return turns

    def claims_reply(self, reply: Json) -> bool:
        """A host's own interactions may have a status and steps too."""
        if not as_label(reply.get("status")):
            return False
        kinds = (step.get("type") for step in objects(reply.get("steps")))
        is_named = reply.get("object") == "interaction" and ("steps" in reply or _model_in(reply))
        has_usage = member(reply.get("usage"), "total_input_tokens") is not None
        return bool(is_named) or has_usage or any(kind in _GENERATED for kind in kinds)

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        """One that is fetched may begin with its input."""
        turns: list[Turn] = []
        for role, parts in (_step(step, content) for step in as_list(reply.get("steps"))):
            role = role if role in ("user", "system") else "assistant"
            if turns and turns[-1].role == role:
                turns[-1].parts += parts
            else:
                turns.append(Turn(role, parts))
        return turns or [Turn("assistant", [])]

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        if kind not in MEDIA or (place := first(block, "uri", "data")) is None:
            return None
        facts = filter(None, (block.get("mime_type"), place))
        return [Media(kind, " · ".join(map(as_text, facts)), json_text(block))]


def _model_in(body: Json) -> str:
    return as_label(body.get("model") or body.get("agent")).rpartition("models/")[2]


def _step(item: Any, content: Content) -> tuple[str, list[Part]]:
    """Who speaks, and what. Google runs all tools but functions itself, so their results are the model's."""
    kind = as_label(member(item, "type") or member(item, "role"))
    if kind == "thought":
        return "assistant", [Reasoning(joined_text(item.get("summary")))]
    if kind.endswith("_call"):
        name, arguments = (
            as_text(item.get("name")) or kind.removesuffix("_call"),
            first(item, "partial_json", "arguments"),
        )
        details = rest(item, "type", "id", "name", "arguments", "partial_json", "signature")
        return "assistant", [ToolCall(as_text(item.get("id")), name, as_text(arguments), details)]
    if kind.endswith("_result"):
        result = content.result(item.get("call_id"), item.get("result"), item.get("is_error"))
        named = dataclasses.replace(result, name=as_label(item.get("name")))
        return "tool" if kind == "function_result" else "assistant", [named]
    if kind in _ROLES or kind == "user":
        return _ROLES.get(kind, kind), content.parts(item.get("content"))
    return "user", content.parts([item])
