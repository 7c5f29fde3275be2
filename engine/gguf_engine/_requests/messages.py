"""Anthropic's Messages API, as the chat that it amounts to."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gguf_engine._requests.base import (
    INT32_MAX,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Items,
    Part,
    Request,
    required,
    text_as,
)
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.generation import MAX_STOPS, Sampling, Stop
from gguf_engine._requests.message_blocks import OutputConfig, Turn
from gguf_engine._requests.message_tools import Tool, Toolbox

# Claude Code begins its system prompt with this and a value that changes, which would defeat the prompt cache.
# A gateway may have joined the next block to it, on the same line.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?:(?:[ \t]*+[\w-]++=[^;\s]*+;?)++ *|[^\r\n]*)[\r\n]*")


class SystemBlock(Part):
    type: Literal["text"]
    text: str


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: str
    budget_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)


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

    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Items[SystemBlock], text_as("text")] = Field(default_factory=list)
    max_tokens: Count | None = None
    stream: bool = False
    stop_sequences: list[Stop] = Field(default=[], max_length=MAX_STOPS)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def as_chat(self) -> ChatRequest:
        system = [text for block in self.system if (text := _BILLING_LINE.sub("", block.text))]
        messages: list[dict[str, Any]] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        toolbox = Toolbox(self.tools)
        for number, turn in enumerate(self.messages):
            messages += turn.as_messages(f"messages[{number}]", toolbox)
        choice, form = self.tool_choice, self.output_config.format
        if choice.type == "tool":
            required("tool_choice.name", choice.name)
            toolbox.offer(choice.name)
        efforts = [turn.output_config.effort for turn in self.messages if turn.output_config.effort]
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        prefilled = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        chat = ChatRequest.parse(
            self.model_dump(include={"model", "stream", *Sampling.model_fields})
            | {
                "messages": messages,
                "stop": self.stop_sequences,
                "tools": toolbox.offered(),
                "tool_choice": {"any": "required", "none": "none", "tool": {"name": choice.name}}.get(choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "response_format": form and {"type": "json_object", "schema": form.definition},
                "continue_final_message": prefilled,
                "chat_template_kwargs": thinks | self.chat_template_kwargs,
                "reasoning_effort": efforts[-1] if efforts else self.output_config.effort,
                "thinking_budget_tokens": self.thinking and self.thinking.budget_tokens,
            }
        )
        # Set after the checks, since a chat does not allow the 0 that only warms the cache.
        chat.max_tokens = self.max_tokens
        return chat


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
