"""What the recorder needs to know of one API."""

from typing import Any, ClassVar, NamedTuple

from asgi_recorder._apis import defaults
from asgi_recorder._apis.content import Content, as_list, first, member
from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.folding.stream import StreamFolder
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.folding.writers import InvokeWriter, SseWriter, Writer
from asgi_recorder._apis.paths import Path, model_in
from asgi_recorder._apis.session import Session
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._apis.stand_in import StandIn
from asgi_recorder._apis.tokens import Tokens, Usage, counts_reasoning_apart
from asgi_recorder._apis.turns import Part, ToolCall, ToolDefinition, Turn, as_text, json_text
from asgi_recorder._common.jsonlib import fix_surrogates

Json = dict[str, Any]

_PREVIEW_CHARS = 200


class Facts(NamedTuple):
    model: str | None = None
    usage: Usage | None = None
    tokens: Tokens | None = None
    finish_reason: str | None = None


class Dialect:
    """One API. A subclass says where its API differs from these defaults, which also serve for `other` traffic.

    Its methods are given JSON objects as they were sent, in which any member may have any type.
    """

    name: ClassVar[str] = "other"
    """A record's `api`."""
    paths: ClassVar[tuple[Path, ...]] = ()
    """These are recorded by default."""
    marks: ClassVar[tuple[tuple[str, str], ...]] = ()
    """For an API that may be at any path: headers, each with a text in its value. A POST with one goes to `sort`."""
    own_headers: ClassVar[tuple[str, ...]] = ()
    """Only its clients send these. A request with one is recorded only if it is a call, whatever `include` names."""
    headers: ClassVar[tuple[str, ...]] = ()
    query: ClassVar[tuple[str, ...]] = ("api-version", "beta")
    """The request headers and query parameters that a replay needs. Never list one that may hold a credential."""
    key_header: ClassVar[tuple[str, str]] = ("authorization", "Bearer ")
    """The header that carries an API key, and what stands before the key."""
    operation: ClassVar[str] = "other"
    provider: ClassVar[str] = "openai"
    """Its names in OpenTelemetry's conventions."""
    framings: ClassVar[tuple[type[StreamFolder], ...]] = (SseFolder,)
    folds: ClassVar[tuple[type[Fold], ...]] = ()
    sse_writer: ClassVar[type[SseWriter]] = SseWriter
    sessions: ClassVar[tuple[type[Session], ...]] = ()
    """What finds its calls in a WebSocket. Their paths are among its own."""
    stand_in: ClassVar[StandIn | None] = None
    """What plays the server of an API that has `marks`."""
    input_keys: ClassVar[tuple[str, ...]] = ()
    """The members of a request that `request_turns` reads. The others are its settings."""
    tool_keys: ClassVar[tuple[str, ...]] = ("tools", "functions")
    system_keys: ClassVar[tuple[str, ...]] = ("system",)
    """Those of `input_keys` that hold the system prompt, where that is not one of the messages."""
    envelope_key: ClassVar[str] = ""
    """The member in which some clients wrap the whole request. `opened` takes it out."""
    output_keys: ClassVar[tuple[str, ...]] = ()
    """The members of a reply that hold what was generated."""
    binary_key: ClassVar[str] = ""
    """If set, a body may be a multipart form, or else a file, which then stands under this key."""
    has_text_replies: ClassVar[bool] = False
    """Whether a reply may be plain text, which is then what the model said."""
    keeps_to_its_paths: ClassVar[bool] = False
    """Whether its bodies' keys are so ordinary that they are not looked for on other APIs' paths."""
    credential_fields: ClassVar[tuple[str, ...]] = ()
    """Where its bodies hold credentials, as keys joined by dots. A list on the way stands for each of its items."""
    credential_headers: ClassVar[tuple[str, ...]] = ()
    """Those that hold one, though their names do not say so."""
    calls_tools: ClassVar[bool] = False
    """Whether its calls are to a tool server. Their records have a `tool`, and no model."""

    is_cache_apart: ClassVar[bool] = False
    """Whether its count of input tokens leaves out those that were read from the cache or written to it."""
    is_billed: ClassVar[bool] = True
    """If not, its records have no tokens and no cost, and no total lacks them."""
    usual_unit: ClassVar[str] = ""
    """The kind of token that it takes or makes as a rule, such as audio. The user's plain rates are meant for it."""
    is_conversational: ClassVar[bool] = True
    """Whether its exchanges are linked into conversations."""
    can_be_fetched: ClassVar[bool] = False
    """Whether a GET gives a reply again, with its usage."""
    resumes_streams: ClassVar[bool] = False
    """Whether a server may close a stream early once it has sent an event id, for the client to resume it."""
    has_closing_event: ClassVar[bool] = True
    """Without one, a stream is whole at its finish reason, and a client may leave there."""

    # A record's fields.

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        """Whether an exchange on one of its mixed or common paths is of this API. See `dialect_for_exchange`."""
        return type(reply) is dict and self.claims_reply(reply)

    def sort(self, start: bytes, is_whole: bool) -> Sort:
        """What a request is, by the start of its body. Only a dialect with `marks` is asked."""
        return Sort.OTHER

    def opens_session(self, request: Json) -> bool:
        """Whether a request is the housekeeping that comes before a client has any of `own_headers` to send."""
        return False

    def tool_call(self, request: Json) -> ToolCall:
        """Of a dialect that `calls_tools`."""
        return ToolCall("", "", "")

    def operation_of(self, url: str) -> str:
        return self.operation

    def run_id(self, request: Json) -> str:
        """An id of the run that the client sends in the body."""
        return ""

    def session_id(self, request: Json) -> Any:
        """The same, where the name may as well be that of a login's credential."""
        return request.get("session_id") or request.get("litellm_session_id")

    def purpose(self, request: Json) -> str:
        """`subagent`, `compaction` or `side`, where the body says that the call is one."""
        return ""

    def requested_model(self, path: str, request: Json) -> str:
        return as_label(request.get("model")) or model_in(path)

    def preview(self, request: Json) -> str:
        """The beginning of the last thing that the user asked, on one line."""
        for key in ("messages", "query", "input", "prompt", "contents", "inputs", "texts", "content", "inputText"):
            for text in defaults.user_texts(request.get(key)):
                if words := text.lstrip()[: 4 * _PREVIEW_CHARS].split():
                    return fix_surrogates(" ".join(words)[:_PREVIEW_CHARS])
        return ""

    def served_model(self, reply: Json) -> str:
        return fix_surrogates(as_label(reply.get("model")) or as_label(reply.get("modelVersion")))

    def usage(self, reply: Json) -> Usage | None:
        """A count that the server did not report is never made up."""
        others = map(reply.get, ("meta", "usageMetadata", INVOCATION_METRICS))
        places = reply.get("usage"), member(reply.get("x_groq"), "usage"), *others, reply
        return next(filter(None, map(defaults.counts_in, places)), None)

    def tokens(self, reply: Json, usage: Usage) -> Tokens | None:
        return defaults.tokens(reply, usage)

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        """What a call that succeeded used besides tokens, by the names in `billed.MEASURES`. `None` if unknown."""
        return {}

    def is_fetch(self, method: str, path: str) -> bool:
        """Whether a call asks for a reply that an earlier one began."""
        return method == "GET"

    def is_background(self, reply: Json) -> bool | None:
        """Whether a reply that can be fetched was made after its call had returned. `None` if it does not say."""
        return None

    def reply_id(self, reply: Json) -> str:
        return as_label(reply.get("id"))

    def previous_reply_id(self, request: Json) -> str:
        """The `reply_id` of the exchange that a request continues, where the server keeps the history."""
        return ""

    def finish_reasons(self, reply: Json) -> list[str]:
        """One for each choice that has ended."""
        keys = ("stop_reason", "finish_reason", "done_reason", "stop_type")
        return [reason for key in keys if (reason := as_label(reply.get(key)))][:1]

    def reported_error(self, reply: Json) -> Any:
        """What a reply says has gone wrong, whatever its status. Something false if nothing has."""
        return reply.get("error") or ("error" in (reply.get("type"), reply.get("object")) and reply)

    def is_finished(self, reply: Json) -> bool:
        """Whether a folded reply is whole, though its stream had no closing event."""
        return bool(self.finish_reasons(reply))

    def timed_tokens(self, reply: Json, usage: Usage) -> int | None:
        """How many tokens a stream generated from its first on, for one choice and with no pause for a tool.

        `None` where that cannot be told.
        """
        output = usage.get("output_tokens")
        return output and output - (0 if counts_reasoning_apart(usage) else usage.get("reasoning_tokens") or 0)

    def reported_speed(self, reply: Json) -> Any:
        """Tokens a second, where the server measures them, as llama.cpp does in every API."""
        timings = reply.get("timings")
        return None if member(timings, "predicted_n") in (0, 1) else member(timings, "predicted_per_second")

    # Playback.

    def unfold(self, folded: Folded) -> Events | None:
        """The events that one of `folds` makes this reply of. `None` if it has not the shape that they give."""
        return None

    def writer(self, path: str, query: dict[str, str]) -> Writer:
        """The framing in which a call gets its stream."""
        return InvokeWriter() if path.endswith("/invoke-with-response-stream") else self.sse_writer()

    # Turns.

    def opened(self, request: Json) -> Json:
        """The request that `input_keys`, `tool_keys` and the methods below are about."""
        inner = request.get(self.envelope_key) if self.envelope_key else None
        return inner if isinstance(inner, dict) else request

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return []

    def claims_reply(self, reply: Json) -> bool:
        """Whether a reply has this API's shape."""
        return False

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        """Of a reply that it claims."""
        return []

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        """The parts of a content block with this `type`, or `None` if this API has no such block."""
        return None

    def tools(self, request: Json) -> list[Any]:
        return [tool for key in self.tool_keys for tool in as_list(request.get(key))]

    def tool_definition(self, tool: Any) -> ToolDefinition:
        spec = next((inner for key in ("function", "custom") if isinstance(inner := member(tool, key), dict)), tool)
        if not isinstance(spec, dict):
            return ToolDefinition(as_text(spec), "", "", json_text(spec))
        if spec is not tool:
            spec = spec | {
                key: value for key, value in tool.items() if key not in (*spec, "type", "function", "custom")
            }
        others = {key: value for key, value in spec.items() if key not in ("name", "description", "type")}
        schema = as_text(first(spec, "parameters", "input_schema") or others or None)
        return ToolDefinition(
            as_text(first(spec, "name", "type")), as_text(spec.get("description")), schema, json_text(spec)
        )

    def settings(self, request: Json) -> Json:
        """A request's settings, by their names under `gen_ai.request` in OpenTelemetry's conventions."""
        same = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
        return {name: request.get(name) for name in same} | {
            "max_tokens": first(request, "max_output_tokens", "max_completion_tokens", "max_tokens"),
            "stop_sequences": request.get("stop") or request.get("stop_sequences"),
            "choice.count": request.get("n"),
            "reasoning.level": member(request.get("reasoning"), "effort") or request.get("reasoning_effort"),
        }
