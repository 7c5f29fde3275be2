"""OpenAI's Responses API, as the chat that it amounts to."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import MAX_MESSAGES, MAX_TOOLS, Items, Name, Part, Positive, Request, required
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.generation import Sampling
from gguf_engine._requests.response_items import Item, Reasoning, as_messages
from gguf_engine._requests.response_tools import Tool, Toolbox


class Format(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class Text(Part):
    format: Format = Format()
    verbosity: str = "medium"


def _text_as_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(Sampling, Request):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ChatRequest.refused,
        **dict.fromkeys(("conversation", "prompt", "image", "moderation"), ()),
        **dict.fromkeys(("max_tokens", "stop", "logit_bias", "grammar", "response_format"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (False,)),
        "context_management": ([],),
    }
    harmless: ClassVar[frozenset[str]] = ChatRequest.harmless | {"stream_options", "max_tool_calls", "client_metadata"}
    renamed: ClassVar[Mapping[str, str]] = {"messages": "input", "response_format": "text.format"}

    input: Annotated[Items[Item], BeforeValidator(_text_as_message)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Positive | None = None
    stream: bool = False
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    _sent: dict[str, Any]

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        request = super().parse(data)
        request._sent = data
        return request

    def check(self) -> None:
        if not self.previous_response_id:
            required("input", self.input or None)
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "log probabilities are given by chat completions only")
        if self.text.format.type == "json_schema":
            required("text.format.name", self.text.format.name)
            required("text.format.schema", self.text.format.definition)
        for number, tool in enumerate(self.tools):
            tool.check(f"tools[{number}]")
        for number, item in enumerate(self.input):
            item.check(f"input[{number}]")

    @property
    def sent_items(self) -> list[dict[str, Any]]:
        return list(_text_as_message(self._sent.get("input") or []))

    @property
    def sent_tools(self) -> list[dict[str, Any]]:
        return list(self._sent.get("tools") or [])

    def as_chat(self, items: list[Item]) -> tuple[ChatRequest, Toolbox]:
        """`items` are those of earlier responses too, with no references among them."""
        if len(items) > MAX_MESSAGES:
            raise invalid("input", f"The conversation has {len(items):,} items, and the limit is {MAX_MESSAGES:,}.")
        shared = {"model", "stream", "parallel_tool_calls", "metadata", "chat_template_kwargs", *Sampling.model_fields}
        toolbox = Toolbox(self.tools)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + as_messages(items, toolbox)
        choice = None if self.tool_choice == "auto" else toolbox.choice(self.tool_choice)
        form = self.text.format
        schema = form.model_dump(by_alias=True) if form.type == "json_schema" else None
        efforts = [self.reasoning.effort, *(item.reasoning.effort for item in items if item.reasoning.effort)]
        chat = ChatRequest.parse(
            self.model_dump(include=shared)
            | {
                "messages": messages,
                "max_tokens": self.max_output_tokens,
                "tools": toolbox.offered(),
                "tool_choice": choice,
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": efforts[-1],
            }
        )
        if self.truncation == "auto":
            chat.allow_truncation()
        return chat, toolbox


class InputTokensRequest(ResponsesRequest):
    model: str = Field(default="", max_length=1024)
