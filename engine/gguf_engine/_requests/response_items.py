"""The items of a Responses conversation, as a chat's messages."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import MAX_TOOLS, Items, Name, Part, required, text_as
from gguf_engine._requests.chat import left_out
from gguf_engine._requests.generation import Effort
from gguf_engine._requests.response_tools import Identity, Tool, Toolbox

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_NEEDED = {
    "message": ("role", "content"),
    "agent_message": ("content",),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "tool_search_call": ("arguments",),
    "local_shell_call": ("action",),
    "shell_call": ("call_id", "action"),
    "apply_patch_call": ("call_id", "operation"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), ("output",)),
    **dict.fromkeys(("local_shell_call_output", "shell_call_output"), ("output",)),
    **dict.fromkeys(("apply_patch_call_output", "tool_search_output"), ()),
    **dict.fromkeys(("reasoning", "additional_tools", "configuration_update"), ()),
}


class Reasoning(Part):
    effort: Effort | None = None


class InputPart(Part):
    type: Name
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    audio_url: str | None = None

    def as_chat(self, path: str, *, in_result: bool) -> dict[str, Any]:
        if self.type in _TEXT_PARTS:
            field = "refusal" if self.type == "refusal" else "text"
            required(f"{path}.{field}", getattr(self, field))
            return {"type": "text", "text": getattr(self, field)}
        if self.type in ("input_image", "input_audio"):
            field = f"{self.type.removeprefix('input_')}_url"
            required(f"{path}.{field}", getattr(self, field))
            return {"type": field, field: {"url": getattr(self, field)}}
        if in_result:
            return {"type": "text", "text": left_out(self.type)}
        raise unsupported(f"{path}.type", f"the model cannot read {self.type}, so send its text")


def _shell_output_as_text(value: Any) -> Any:
    match value:
        case [{"outcome": _}, *_]:
            return orjson.dumps(value).decode()
    return value


class Item(Part):
    type: Name = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    author: str = "another agent"
    content: Annotated[Items[InputPart], text_as("input_text")] | None = None
    summary: Items[InputPart] = Field(default_factory=list)
    call_id: str | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: Any = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    output: Annotated[Items[InputPart], text_as("input_text"), BeforeValidator(_shell_output_as_text)] | None = None
    status: str = "completed"
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    reasoning: Reasoning = Reasoning()

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def check(self, path: str) -> None:
        if self.is_reference:
            return required(f"{path}.id", self.id)
        if self.type not in _NEEDED:
            raise unsupported(f"{path}.type", f"a {self.type} item is read by OpenAI's own servers only")
        for name in _NEEDED[self.type]:
            required(f"{path}.{name}", getattr(self, name))
        if self.type == "function_call" and not isinstance(self.arguments, str):
            raise invalid(f"{path}.arguments", f"`{path}.arguments` must be a string of JSON.")
        for number, tool in enumerate(self.tools):
            tool.check(f"{path}.tools[{number}]")
        self.parts(path)
        return None

    def parts(self, path: str = "input") -> list[dict[str, Any]]:
        in_result = self.type.endswith("_output")
        field, parts = ("output", self.output) if in_result else ("content", self.content or self.summary)
        return [part.as_chat(f"{path}.{field}[{n}]", in_result=in_result) for n, part in enumerate(parts or ())]


def as_messages(items: list[Item], toolbox: Toolbox) -> list[dict[str, Any]]:
    """Tools that the items bring are added to the toolbox."""
    messages: list[dict[str, Any]] = []
    for item in items:
        parts, names = item.parts(), toolbox.add(item.tools, found=item.type == "tool_search_output")
        if item.type.endswith("_output"):
            if item.type == "tool_search_output":
                parts = [_text(f"These tools can now be called: {', '.join(names)}" if names else "Nothing was found.")]
            elif item.type == "apply_patch_call_output":
                parts = [_text(item.status), *parts]
            messages.append({"role": "tool", "tool_call_id": item.call_id or item.id or "", "content": parts})
        elif item.type == "agent_message":
            messages.append({"role": "user", "content": [_text(f"Message from {item.author}:"), *parts]})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": parts or ""})
        elif item.type not in ("additional_tools", "configuration_update"):
            _add_to_turn(messages, item, parts, toolbox)
    return messages


def _add_to_turn(messages: list[dict[str, Any]], item: Item, parts: list[dict[str, Any]], toolbox: Toolbox) -> None:
    """Reasoning, text and calls are items of their own here, and one assistant's message in a chat."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    turn = messages[-1]
    if item.type == "message":
        turn["content"] += parts
    elif item.type == "reasoning":
        turn["reasoning_content"] = "\n\n".join(
            filter(None, (turn.get("reasoning_content"), *(p.get("text") for p in parts)))
        )
    else:
        kind = item.type.removesuffix("_call").removesuffix("_tool")
        name = toolbox.name_of(Identity(kind, item.name or kind, item.namespace))
        function = {"name": name, "arguments": _arguments(item)}
        turn["tool_calls"].append({"id": item.call_id or item.id or "", "function": function})


def _arguments(item: Item) -> str:
    if isinstance(item.arguments, str):
        return item.arguments
    if item.action is not None:
        given = {key: value for key, value in item.action.items() if value not in (None, {}, []) and key != "type"}
        return orjson.dumps(given).decode()
    arguments = {"input": item.input} if item.type == "custom_tool_call" else item.operation or item.arguments
    return orjson.dumps(arguments or {}).decode()


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
