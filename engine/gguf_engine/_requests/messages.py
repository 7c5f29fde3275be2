"""Anthropic's Messages API, as the chat that it amounts to."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import Field

from gguf_engine._requests.base import INT32_MAX, MAX_MESSAGES, Name, Part, Positive, Request, required, text_as
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.generation import Effort, Sampling, Stop

MAX_STOP_SEQUENCES = 64

# Claude Code begins its system prompt with this and a value that changes, which would defeat the prompt cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class Source(Part):
    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class ResultBlock(Part):
    type: Literal["text", "image"]
    text: str | None = None
    source: Source | None = None


class Block(Part):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str | None = None
    source: Source | None = None
    thinking: str = ""
    id: str | None = None
    name: Name | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: Annotated[list[ResultBlock], text_as("text")] = Field(default_factory=list)
    is_error: bool = False


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], text_as("text")]


class SystemBlock(Part):
    type: Literal["text"]
    text: str


class Tool(Part):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: str
    budget_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)


class Format(Part):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: Format | None = None


class CountTokensRequest(Sampling, Request):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ChatRequest.refused,
        **dict.fromkeys(("container", "output_format", "stop", "logit_bias", "grammar", "response_format"), ()),
        "mcp_servers": ([],),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}
    )
    renamed: ClassVar[Mapping[str, str]] = {"response_format": "output_config.format"}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[list[SystemBlock], text_as("text")] = Field(default_factory=list)
    max_tokens: Positive | None = None
    stream: bool = False
    stop_sequences: list[Stop] = Field(default=[], max_length=MAX_STOP_SEQUENCES)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def as_chat(self) -> ChatRequest:
        system = [block.text for block in self.system if not block.text.startswith(_BILLING_LINE)]
        messages: list[dict[str, Any]] = [{"role": "system", "content": "\n\n".join(system)}] if any(system) else []
        for number, turn in enumerate(self.messages):
            messages += _as_messages(turn, f"messages[{number}]")
        choice, form, last = self.tool_choice, self.output_config.format, messages[-1]
        if choice.type == "tool":
            required("tool_choice.name", choice.name)
        functions = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in self.tools]
        chat = ChatRequest.parse(
            self.model_dump(include={"model", "stream", "max_tokens", *Sampling.model_fields})
            | {
                "messages": messages,
                "tools": [{"type": "function", "function": function} for function in functions],
                "tool_choice": {"any": "required", "none": "none", "tool": {"name": choice.name}}.get(choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "response_format": form and {"type": "json_object", "schema": form.definition},
                "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
                "chat_template_kwargs": self._template_variables(),
                "thinking_budget_tokens": self.thinking and self.thinking.budget_tokens,
            }
        )
        # Set after the checks, since this API allows more of them than a chat does.
        chat.stop = self.stop_sequences
        return chat

    def _template_variables(self) -> dict[str, Any]:
        """Thinking and effort are allowances, which a model that does not reason keeps within."""
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables | self.chat_template_kwargs


class MessagesRequest(CountTokensRequest):
    max_tokens: Positive


def _as_messages(turn: Turn, path: str) -> list[dict[str, Any]]:
    results, parts, calls, thinking = [], [], [], ""
    for number, block in enumerate(turn.content):
        place = f"{path}.content[{number}]"
        if block.type == "tool_result":
            required(f"{place}.tool_use_id", block.tool_use_id)
            content = [{"type": "text", "text": "The call failed:"}] if block.is_error else []
            content += [_as_part(inner, f"{place}.content[{n}]") for n, inner in enumerate(block.content)]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif block.type == "tool_use":
            required(f"{place}.name", block.name)
            function = {"name": block.name, "arguments": orjson.dumps(block.input).decode()}
            calls.append({"id": block.id, "function": function})
        elif block.type in ("text", "image"):
            parts.append(_as_part(block, place))
        else:
            thinking += block.thinking
    if results and not parts and not calls:
        return results
    message = {"role": turn.role, "content": parts or "", "tool_calls": calls, "reasoning_content": thinking or None}
    return [*results, message]


def _as_part(block: Block | ResultBlock, path: str) -> dict[str, Any]:
    if block.type == "text":
        required(f"{path}.text", block.text)
        return {"type": "text", "text": block.text}
    required(f"{path}.source", source := block.source)
    assert source
    url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}
