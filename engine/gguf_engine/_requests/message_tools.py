"""The tools of a Messages request that run in the client, each as the function that the model is offered."""

import re
from typing import Any

import orjson
from pydantic import Field

from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import Name, Part, check_unique, object_schema, required

_TEXT = {"type": "string"}
_EDITS = {
    "view_range": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    "insert_line": {"type": "integer"},
    **dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), _TEXT),
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_HOW_TO_EDIT = "`create` takes file_text, `str_replace` old_str and new_str, and `insert` insert_line and insert_text."

# For a tool whose arguments the API defines, by its type without the date.
_BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "bash": (
        "Runs a command in a lasting bash session.",
        object_schema({}, command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        f"Views, creates and edits files. {_HOW_TO_EDIT}",
        object_schema({"command": {"enum": _EDIT_COMMANDS}, "path": _TEXT}, **_EDITS),
    ),
    "memory": (
        f"Keeps notes between conversations, as files in /memories. {_HOW_TO_EDIT} `rename` takes old_path and "
        "new_path, and the others path.",
        object_schema(
            {"command": {"enum": [*_EDIT_COMMANDS, "delete", "rename"]}},
            **dict.fromkeys(("path", "old_path", "new_path"), _TEXT) | _EDITS,
        ),
    ),
}


class Tool(Part):
    type: Name = "custom"
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def as_function(self, path: str) -> dict[str, Any]:
        description, parameters = _BUILT_IN.get(
            re.sub(r"_\d{8}$", "", self.type), (self.description, self.input_schema)
        )
        if self.type != "custom" and parameters is self.input_schema:
            reason = (
                f"the tool {self.type} runs on Anthropic's servers or needs its models, so turn it off in the client"
            )
            raise unsupported(f"{path}.type", reason)
        required(f"{path}.name", self.name)
        required(f"{path}.input_schema", parameters)
        examples = (f"Example: {orjson.dumps(example).decode()}" for example in self.input_examples)
        description = "\n".join(filter(None, (self.description or description, *examples)))
        return {"name": self.name, "description": description, "parameters": parameters, "strict": self.strict}


class ToolChange(Part):
    type: Name
    name: Name | None = None
    definition: Tool | None = None


class Toolbox:
    """A deferred tool is offered once the conversation has named it."""

    def __init__(self, tools: list[Tool]) -> None:
        self._functions = {tool.name: tool.as_function(f"tools[{number}]") for number, tool in enumerate(tools)}
        check_unique([tool.name for tool in tools], "tools")
        self._hidden = {tool.name for tool in tools if tool.defer_loading}
        if len(self._hidden) == len(self._functions):
            # Nothing would be left with which to search for them.
            self._hidden.clear()

    def offer(self, name: str | None) -> None:
        self._hidden.discard(name)

    def change(self, change: ToolChange, path: str, *, added: bool) -> str:
        """Returns what the model is told."""
        name = change.name
        if change.definition and added:
            name = change.definition.name
            self._functions[name] = change.definition.as_function(f"{path}.definition")
        elif change.type != "tool_reference":
            raise unsupported(f"{path}.type", f"{change.type} names tools on Anthropic's servers")
        elif added and name not in self._functions:
            raise invalid(f"{path}.name", f"`{path}.name` is {name!r}, which is not in `tools`.")
        if added:
            self._hidden.discard(name)
        else:
            self._hidden.add(name)
        return f"The tool {name} can {'now' if added else 'no longer'} be called."

    def offered(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": f} for name, f in self._functions.items() if name not in self._hidden]
