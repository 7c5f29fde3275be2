"""OpenAI's Responses API, as the chat that it amounts to. Nothing is stored, so a request holds its whole history."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gguf_engine._errors import unsupported
from gguf_engine._requests.base import MAX_MESSAGES, Name, Part, Positive, Request, required, text_as
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.generation import Effort, Sampling


class InputPart(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def as_chat(self, path: str) -> dict[str, Any]:
        if self.type == "input_image":
            required(f"{path}.image_url", self.image_url)
            return {"type": "image_url", "image_url": {"url": self.image_url}}
        text = self.refusal if self.type == "refusal" else self.text
        required(f"{path}.{'refusal' if self.type == 'refusal' else 'text'}", text)
        return {"type": "text", "text": text}


Parts = Annotated[list[InputPart], text_as("input_text")]


class Item(Part):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: Name | None = None
    arguments: str | None = None
    output: Parts | None = None


class FlatTool(Part):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Format(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class Text(Part):
    format: Format = Format()
    verbosity: str = "medium"


class Reasoning(Part):
    effort: Effort | None = None


def _text_as_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class ResponsesRequest(Sampling, Request):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ChatRequest.refused,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "image", "moderation"), ()),
        **dict.fromkeys(("max_tokens", "stop", "logit_bias", "grammar", "response_format"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (False,)),
        "context_management": ([],),
        "truncation": ("disabled",),
    }
    harmless: ClassVar[frozenset[str]] = ChatRequest.harmless | {"stream_options", "max_tool_calls"}
    renamed: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[list[Item], BeforeValidator(_text_as_message)] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    stream: bool = False
    tools: list[FlatTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def check(self) -> None:
        if self.text.verbosity != "medium":
            raise unsupported("text.verbosity", "ask for the length in the instructions")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "log probabilities are given by chat completions only")
        if self.text.format.type == "json_schema":
            required("text.format.name", self.text.format.name)
            required("text.format.schema", self.text.format.definition)

    def as_chat(self) -> ChatRequest:
        shared = {"model", "stream", "parallel_tool_calls", "metadata", "chat_template_kwargs", *Sampling.model_fields}
        form = self.text.format
        schema = {"name": form.name, "schema": form.definition} if form.type == "json_schema" else None
        return ChatRequest.parse(
            self.model_dump(include=shared)
            | {
                "messages": self._messages(),
                "max_tokens": self.max_output_tokens,
                "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in self.tools],
                "tool_choice": None if self.tool_choice == "auto" else self.tool_choice,
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": self.reasoning.effort,
            }
        )

    def _messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for number, item in enumerate(self.input):
            path = f"input[{number}]"
            for name in _NEEDED[item.type]:
                required(f"{path}.{name}", getattr(item, name))
            field = "output" if item.type == "function_call_output" else "content"
            parts = [part.as_chat(f"{path}.{field}[{n}]") for n, part in enumerate(getattr(item, field) or ())]
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": parts or ""})
            else:
                _add_to_turn(messages, item, parts)
        return messages


def _add_to_turn(messages: list[dict[str, Any]], item: Item, parts: list[dict[str, Any]]) -> None:
    """Reasoning, text and calls are items of their own here, and one assistant's message in a chat."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    turn = messages[-1]
    if item.type == "function_call":
        turn["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
    elif item.type == "reasoning":
        turn["reasoning_content"] = turn.get("reasoning_content", "") + "".join(p.get("text", "") for p in parts)
    else:
        turn["content"] += parts
