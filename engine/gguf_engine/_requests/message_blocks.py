"""The turns of a Messages conversation, as a chat's messages."""

from typing import Annotated, Any, Literal

from pydantic import Field

from asgi_recorder._common import jsonlib
from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import Items, Name, Part, required, text_as
from gguf_engine._requests.chat import left_out
from gguf_engine._requests.generation import Effort
from gguf_engine._requests.message_tools import Toolbox, ToolChange

Blocks = Annotated[Items["Block"], text_as("text")]
ChatPart = dict[str, Any]


class Source(Part):
    type: Name
    media_type: str = "image/png"
    data: str = ""
    url: str = ""
    content: Blocks = Field(default_factory=list)


class Block(Part):
    type: Name
    text: str | None = None
    source: Source | str | None = None
    title: str = ""
    context: str = ""
    thinking: str = ""
    id: str | None = None
    name: Name | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str | None = None
    tool_name: Name | None = None
    tool: ToolChange | None = None
    content: Blocks | dict[str, Any] = Field(default_factory=list)
    is_error: bool = False


class Format(Part):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: Format | None = None


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Blocks | None = None
    output_config: OutputConfig = OutputConfig()

    def as_messages(self, path: str, toolbox: Toolbox) -> list[dict[str, Any]]:
        if self.role == "system" and not self.content:
            return []
        required(f"{path}.content", self.content)
        blocks = self.content or []
        # Claude Code sends a file that a tool has read beside the tool's result.
        reader = _Reader(toolbox, from_tool=any(block.type == "tool_result" for block in blocks))
        results, parts, calls, thinking = [], list[ChatPart](), [], ""
        for number, block in enumerate(blocks):
            place = f"{path}.content[{number}]"
            if block.type == "tool_result":
                required(f"{place}.tool_use_id", block.tool_use_id)
                content = _texts("The call failed:" * block.is_error) + reader.all(block.content, f"{place}.content")
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            elif block.type == "tool_use":
                required(f"{place}.name", block.name)
                toolbox.offer(block.name)
                function = {"name": block.name, "arguments": jsonlib.dumps(block.input).decode()}
                calls.append({"id": block.id, "function": function})
            elif block.type in ("thinking", "redacted_thinking"):
                thinking = "\n\n".join(filter(None, (thinking, block.thinking)))
            else:
                parts += reader.one(block, place)
        if results and not parts and not calls:
            return results
        message = {
            "role": self.role,
            "content": parts or "",
            "tool_calls": calls,
            "reasoning_content": thinking or None,
        }
        return [*results, message]


class _Reader:
    def __init__(self, toolbox: Toolbox, *, from_tool: bool) -> None:
        self._toolbox = toolbox
        self._from_tool = from_tool

    def all(self, blocks: list[Block] | dict[str, Any], path: str) -> list[ChatPart]:
        if isinstance(blocks, dict):
            raise invalid(path, f"`{path}` must be a string or a list of content parts.")
        return [part for number, block in enumerate(blocks) for part in self.one(block, f"{path}[{number}]")]

    def one(self, block: Block, path: str) -> list[ChatPart]:
        match block.type, block.source:
            case "text", _:
                required(f"{path}.text", block.text)
                return [{"type": "text", "text": block.text}]
            case "image" | "document", None | str():
                raise invalid(f"{path}.source", f"`{path}.source` must be an object.")
            case "image", Source(type="base64" | "url") as source:
                url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
                return [{"type": "image_url", "image_url": {"url": url}}]
            case "document", Source(type="text" | "content") as source:
                inner = self.all(source.content, f"{path}.source.content")
                return _texts(block.title, block.context, source.data) + inner
            case "search_result", str(origin):
                return _texts(block.title, origin) + self.all(block.content, f"{path}.content")
            case "compaction", _ if block.content:
                return self.all(block.content, f"{path}.content")
            case "tool_reference", _:
                required(f"{path}.tool_name", block.tool_name)
                self._toolbox.offer(block.tool_name)
                return _texts(f"The tool {block.tool_name} can now be called.")
            case "tool_addition" | "tool_removal", _ if block.tool:
                return _texts(self._toolbox.change(block.tool, f"{path}.tool", added=block.type == "tool_addition"))
        if self._from_tool:
            return _texts(left_out(block.type))
        if isinstance(block.source, Source):
            reason = f"the model cannot read a {block.type} whose source is {block.source.type}"
            raise unsupported(f"{path}.source", reason)
        raise unsupported(f"{path}.type", f"a {block.type} block is read by Anthropic's own servers only")


def _texts(*texts: str) -> list[ChatPart]:
    return [{"type": "text", "text": text} for text in texts if text]
