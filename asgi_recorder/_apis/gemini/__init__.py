"""Google's `generateContent`: the Gemini API, Vertex AI, and the API behind Gemini CLI's login."""

import dataclasses
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, by_speaker, member, placed, placed_items
from asgi_recorder._apis.folding.deltas import as_index, as_label, objects
from asgi_recorder._apis.folding.json_array import JsonArrayFolder
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import JsonArrayWriter, SseWriter, Writer
from asgi_recorder._apis.gemini.fold import GeminiFold, opened_reply
from asgi_recorder._apis.gemini.live.conversation import PREVIOUS_ID
from asgi_recorder._apis.gemini.live.fold import LiveFold
from asgi_recorder._apis.gemini.live.session import LiveSession
from asgi_recorder._apis.gemini.parts import citations_of, field, parts_of, spellings
from asgi_recorder._apis.gemini.unfold import unfold_gemini
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.tokens import Tokens, Usage, as_count, from_usage, total
from asgi_recorder._apis.turns import Refusal, Text, ToolDefinition, Turn, as_text, json_text

_ROLES = {"model": "assistant", "function": "user", "tool": "user", "": "user"}
_COMPACTS = ("generate the updated <state_snapshot>.", "repeat the exact same <state_snapshot> again.")
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION", 5: "OTHER"}
"""For `enum-encoding=int`. Higher numbers mean one thing at Vertex and another in the Gemini API."""
_BLOCK_REASONS = {1: "SAFETY", 2: "OTHER", 3: "BLOCKLIST", 4: "PROHIBITED_CONTENT"}
_GENERATED = frozenset({"text", "thought", "thoughtSignature", "functionCall"})
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "max_tokens": "maxOutputTokens",
    "stop_sequences": "stopSequences",
    "choice.count": "candidateCount",
}
_FAILURES = (
    *("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS"),
    *("MISSING_THOUGHT_SIGNATURE", "NO_IMAGE", "PUP_LIMITED_DISABLED"),
)
_TOOL_CREDENTIALS = spellings(
    *("retrieval.externalApi.apiAuth", "retrieval.externalApi.authConfig", "googleMaps.authConfig"),
    *("parallelAiSearch.apiKey", "exaAiSearch.apiKey"),
    *("mcpServers.streamableHttpTransport.headers", "mcpServers.streamableHttpTransport.url"),
)


class Gemini(Dialect):
    name = "gemini"
    paths = (Path(":generateContent"), Path(":streamGenerateContent"), *LiveSession.paths)
    query = (*Dialect.query, "alt", "$alt")
    operation = "generate_content"
    provider = "gcp.gemini"
    framings = (SseFolder, JsonArrayFolder)
    folds = (LiveFold, GeminiFold)
    sessions = (LiveSession,)
    system_keys = spellings("systemInstruction")
    input_keys = (*system_keys, "contents")
    tool_keys = ("tools",)
    envelope_key = "request"
    has_closing_event = False
    output_keys = ("candidates", "response")
    credential_fields = (
        *(f"{tools}.{name}" for tools in ("tools", "request.tools") for name in _TOOL_CREDENTIALS),
        *spellings("sessionResumption.handle"),
    )

    def requested_model(self, path: str, request: Json) -> str:
        return super().requested_model(path, request).rpartition("models/")[2]

    def preview(self, request: Json) -> str:
        return super().preview(self.opened(request))

    def run_id(self, request: Json) -> str:
        return as_label(member(request.get("request"), "session_id"))

    def purpose(self, request: Json) -> str:
        """Gemini CLI compacts in two calls with fixed words: one writes the summary, and one checks it."""
        last = [
            part
            for content in as_list(self.opened(request).get("contents"))[-1:]
            for part in as_list(member(content, "parts"))
        ]
        text = as_label(member(last[-1], "text")) if last else ""
        return "compaction" if text.endswith(_COMPACTS) else ""

    def served_model(self, reply: Json) -> str:
        return super().served_model(opened_reply(reply)).removeprefix("models/")

    def usage(self, reply: Json) -> Usage | None:
        return super().usage(opened_reply(reply))

    def tokens(self, reply: Json, usage: Usage) -> Tokens | None:
        for_tools = as_count(member(opened_reply(reply).get("usageMetadata"), "toolUsePromptTokenCount"))
        whole = {"input_tokens": total(usage.get("input_tokens"), for_tools), "total_tokens": None}
        return from_usage(usage | whole, is_reasoning_apart=True)

    def reply_id(self, reply: Json) -> str:
        return as_label(opened_reply(reply).get("responseId"))

    def previous_reply_id(self, request: Json) -> str:
        return as_label(request.get(PREVIOUS_ID))

    def finish_reasons(self, reply: Json) -> list[str]:
        reasons = [_name(candidate.get("finishReason"), _FINISH_REASONS) for candidate in _candidates(reply)]
        return list(filter(None, reasons or [_name(member(_feedback(reply), "blockReason"), _BLOCK_REASONS)]))

    def reported_error(self, reply: Json) -> Any:
        failures = [_failure(candidate) for candidate in _candidates(reply)]
        return super().reported_error(reply) or (failures and all(failures) and failures[0])

    def is_finished(self, reply: Json) -> bool:
        return len(self.finish_reasons(reply)) >= max(1, len(_candidates(reply)))

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        """Thoughts are only ever summarised."""
        if len(candidates := _candidates(reply)) != 1 or candidates[0].get("groundingMetadata"):
            return None
        parts = objects(member(candidates[0].get("content"), "parts"))
        is_timed = all(_GENERATED.issuperset(part) and not part.get("thought") for part in parts)
        return usage["output_tokens"] if is_timed else None

    def unfold(self, folded: Folded) -> Events | None:
        return unfold_gemini(folded)

    def writer(self, path: str, query: dict[str, str]) -> Writer:
        is_sse = query.get("alt", query.get("$alt", "")).startswith("sse") or "BidiGenerateContent" in path
        return SseWriter() if is_sse else JsonArrayWriter()

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        request = self.opened(request)
        system = field(request, "systemInstruction")
        turns = [] if system is None else [Turn("system", parts_of(system, content))]
        for message, place in placed_items(request, "contents"):
            role = as_label(member(message, "role"))
            turns += placed(by_speaker(_ROLES.get(role.lower(), role.lower()), parts_of(message, content)), place)
        return turns

    def claims_reply(self, reply: Json) -> bool:
        """Another service's `candidates` may be anything."""
        is_generated = any("finishReason" in one or member(one.get("content"), "parts") for one in _candidates(reply))
        return is_generated or bool(_feedback(reply)) or type(opened_reply(reply).get("usageMetadata")) is dict

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        candidates = _candidates(reply)
        if not candidates and (reasons := self.finish_reasons(reply)):
            return [Turn("assistant", [Refusal(as_label(_feedback(reply).get("blockReasonMessage")) or reasons[0])])]
        turns = [Turn("assistant", parts_of(candidate.get("content"), content)) for candidate in candidates]
        for position, (turn, candidate) in enumerate(zip(turns, candidates, strict=True)):
            if cited := citations_of(candidate):
                last = turn.parts.pop() if turn.parts and isinstance(turn.parts[-1], Text) else None
                turn.parts.append(Text(last.text if isinstance(last, Text) else "", cited))
            if not turn.parts and not _failure(candidate) and (said := as_label(candidate.get("finishMessage"))):
                turn.parts.append(Refusal(said))
            if len(turns) > 1:
                turn.choice = as_index(candidate.get("index")) or position
                turn.finish_reason = _name(candidate.get("finishReason"), _FINISH_REASONS) or None
        return turns or [Turn("assistant", [])]

    def tools(self, request: Json) -> list[Any]:
        """One entry holds many functions, and may name tools of Google's own beside them."""
        found: list[Any] = []
        for tool in super().tools(self.opened(request)):
            for key, value in tool.items() if isinstance(tool, dict) else ():
                if value is not None:
                    found += as_list(value) if key in spellings("functionDeclarations") else [{key: value}]
        return found

    def tool_definition(self, tool: Any) -> ToolDefinition:
        if isinstance(tool, dict) and len(tool) == 1 and "name" not in tool:
            ((name, spec),) = tool.items()
            return ToolDefinition(name, "", as_text(spec or None), json_text(tool))
        definition, schema = super().tool_definition(tool), field(tool, "parametersJsonSchema")
        return definition if schema is None else dataclasses.replace(definition, schema=as_text(schema))

    def settings(self, request: Json) -> Json:
        config = field(self.opened(request), "generationConfig")
        level = field(field(config, "thinkingConfig"), "thinkingLevel")
        return {name: field(config, key) for name, key in _SETTINGS.items()} | {"reasoning.level": level}


def _candidates(reply: Json) -> list[Json]:
    return objects(opened_reply(reply).get("candidates"))


def _failure(candidate: Json) -> Json | None:
    """Where the reason is a number, only its message tells."""
    reason, message = _name(candidate.get("finishReason"), _FINISH_REASONS), as_label(candidate.get("finishMessage"))
    if reason.isdecimal() and message.startswith("Malformed function call"):
        reason = _FAILURES[0]
    return {"type": reason, "message": message or f"The model ended with {reason}."} if reason in _FAILURES else None


def _feedback(reply: Json) -> Json:
    return next(iter(objects(opened_reply(reply).get("promptFeedback"))), {})


def _name(value: Any, names: dict[int, str]) -> str:
    """Of a value of an enum. Empty for the one that means "unspecified"."""
    name = names.get(value, str(value or "")) if type(value) is int else as_label(value)
    return "" if name.endswith("_UNSPECIFIED") else name
