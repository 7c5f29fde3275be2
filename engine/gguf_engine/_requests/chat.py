import copy
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from gguf_engine._constraints.schemas import Schemas
from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import (
    INT32_MAX,
    MAX_MESSAGES,
    MAX_TOOLS,
    Items,
    Name,
    Part,
    Positive,
    blaming,
    required,
    text_as,
)
from gguf_engine._requests.generation import Generation


class Link(Part):
    url: str


class Audio(Part):
    data: str


class ContentPart(Part):
    type: Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: Link | None = None
    input_audio: Audio | None = None
    audio_url: Link | None = None
    video_url: Link | None = None


def left_out(what: str) -> str:
    """What stands in a tool's result for something that the model cannot read."""
    return f"[The {what} is left out here: this model cannot read it.]"


class Call(Part):
    name: Name
    arguments: str = "{}"


class ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Items[ContentPart], text_as("text")] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """vLLM's and OpenRouter's name for `reasoning_content`."""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    function_call: Call | None = None
    tool_call_id: str | None = None

    def check(self, path: str) -> None:
        if self.role not in ("assistant", "function"):
            required(f"{path}.content", self.content)
        if self.role == "user" and not self.content:
            raise invalid(f"{path}.content", f"`{path}.content` must not be an empty list.")
        if self.role == "tool":
            required(f"{path}.tool_call_id", self.tool_call_id)
        if self.role == "function":
            required(f"{path}.name", self.name)
        for number, part in enumerate(self.content or ()):
            required(f"{path}.content[{number}].{part.type}", getattr(part, part.type))
        if self.function_call and self.function_call not in (call.function for call in self.tool_calls):
            self.tool_calls = [*self.tool_calls, ToolCall(function=self.function_call)]
        if self.refusal:
            self.content = [*(self.content or ()), ContentPart(type="text", text=self.refusal)]
        if isinstance(self.reasoning, str) and not self.reasoning_content:
            self.reasoning_content = self.reasoning
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise invalid(
                path, f"Only the assistant's messages can hold calls or reasoning, and not the {self.role}'s."
            )


class Function(Part):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}})
    """What a call is held to, once `Schemas` has adjusted it."""
    strict: bool = False
    _sent: dict[str, Any] | None = None

    @property
    def shown(self) -> dict[str, Any]:
        """The schema as it was sent, which is what the model reads."""
        return self.parameters if self._sent is None else self._sent

    def check(self, schemas: Schemas) -> None:
        self._sent, self.parameters = self.parameters, copy.deepcopy(self.parameters)
        schemas.check(self.parameters, strict=self.strict)


class Tool(Part):
    type: Literal["function"]
    function: Function


class ToolChoice(Part):
    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None
    """The tools that may be called, if not all."""
    single: bool = False


def read_tool_choice(value: Any) -> ToolChoice:
    """Takes Chat's forms and those of Responses, which have one level less."""
    match value:
        case "none" | "auto" | "required":
            return ToolChoice(mode=value)
        case {"type": "allowed_tools"}:
            match value.get("allowed_tools", value):
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
                    return ToolChoice(mode=mode, names=list(map(_function_name, tools)))
            raise ValueError("of type allowed_tools needs a `mode` of auto or required, and a list of `tools`")
    return ToolChoice(mode="required", names=[_function_name(value)], single=True)


def _function_name(value: Any) -> str:
    match value:
        case {"function": {"name": str(name)}} | {"name": str(name)} if value.get("type", "function") == "function":
            return name
    raise ValueError('must be none, auto or required, or name functions as {"type": "function", "function": {"name"}}')


Choice = Annotated[ToolChoice, PlainValidator(read_tool_choice)]


class ChatRequest(Generation):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Generation.refused,
        **dict.fromkeys(("audio", "web_search_options", "moderation", "suffix", "prompt", "reasoning"), ()),
        **dict.fromkeys(("separate_reasoning", "stream_reasoning", "best_of"), (1,)),
        "modalities": (["text"],),
        "reasoning_format": ("auto", "deepseek"),
        "echo": (False,),
    }
    harmless: ClassVar[frozenset[str]] = Generation.harmless | {"verbosity"}

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None
    functions: Items[Function] = Field(default_factory=list, max_length=MAX_TOOLS)
    function_call: Choice | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thinking_budget_tokens: int | None = Field(default=None, ge=-1, le=INT32_MAX)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    _truncates: bool = False
    _with_strict_pattern: str | None = None

    def check(self) -> None:
        for number, message in enumerate(self.messages):
            message.check(f"messages[{number}]")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.tools:
            offered = [tool.function for tool in self.tools]
            self.tools += [Tool(type="function", function=one) for one in self.functions if one not in offered]
            self.functions = []
        elif self.functions:
            self.tools = [Tool(type="function", function=function) for function in self.functions]
            self.parallel_tool_calls = False
        if self.top_logprobs is not None and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` is allowed only when `logprobs` is true.")
        super().check()
        self._check_tools()
        last = self.messages[-1]
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            raise invalid("continue_final_message", "Only a last message of the assistant's text can be continued.")

    @property
    def unknown(self) -> list[str]:
        replaced = self.chat_template_kwargs.keys() & {"messages", "tools"}
        return super().unknown + [f"chat_template_kwargs.{name}" for name in sorted(replaced)]

    @property
    def truncates(self) -> bool:
        """Whether the oldest turns may be left out to make room, which only Responses can ask for."""
        return self._truncates

    @property
    def with_strict_pattern(self) -> str | None:
        """The name of a strict tool that has a `pattern`."""
        return self._with_strict_pattern

    def allow_truncation(self) -> None:
        self._truncates = True

    @property
    def needs_chat_route(self) -> bool:
        """Whether the runner must render the prompt itself, and so holds a reply to a schema with a GBNF grammar."""
        has_media = any(part.type not in ("text", "refusal") for m in self.messages for part in m.content or ())
        return has_media or self.continue_final_message or not self.add_generation_prompt

    @property
    def must_call(self) -> bool:
        return self.tool_choice is not None and self.tool_choice.mode == "required"

    @property
    def may_call(self) -> bool:
        return self.tool_choice is not None and self.tool_choice.mode != "none"

    def _check_tools(self) -> None:
        param = "function_call" if self.function_call and not self.tool_choice else "tool_choice"
        choice = self.tool_choice or self.function_call or ToolChoice(mode="auto" if self.tools else "none")
        self.tool_choice = choice
        if choice.mode != "none" and not self.tools:
            raise invalid(param, f"`{param}` is allowed only when `tools` are given.")
        known = {tool.function.name for tool in self.tools}
        if missing := [name for name in choice.names or () if name not in known]:
            raise invalid(param, f"`{param}` names the function {missing[0][:100]!r}, which is not in `tools`.")
        if choice.single:
            self.parallel_tool_calls = False
        if self.may_call and self.constraint and self.output_schema is None:
            raise unsupported(self.constraint, "llama.cpp cannot hold a reply that may be a tool call to a grammar")
        schemas = Schemas()
        for function in (tool.function for tool in self.tools):
            with blaming("functions" if self.functions else "tools", f"The schema of {function.name[:100]!r}"):
                patterns = schemas.patterns
                function.check(schemas)
            if function.strict and schemas.patterns > patterns:
                self._with_strict_pattern = function.name
        self._subschemas += schemas.subschemas
        if self.may_call and self.logprobs:
            raise unsupported("logprobs", "llama.cpp gives none for a reply that may be a tool call")
