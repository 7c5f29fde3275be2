"""The tools of a Responses request that run in the client, each as the function that the model is offered."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from gguf_engine._errors import unsupported
from gguf_engine._requests.base import MAX_TOOLS, Items, Name, Part, check_unique, object_schema, required

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_INTEGER = {"type": "integer"}

# For a tool whose arguments the API defines, and the request therefore does not.
_BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "tool_search": ("Finds further tools, which can then be called.", object_schema({"query": _TEXT})),
    "local_shell": (
        "Runs a program, given as its name and arguments, and returns its output.",
        object_schema({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "shell": (
        "Runs shell commands in order, and returns their output.",
        object_schema({"commands": _TEXTS}, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "apply_patch": (
        "Creates, updates or deletes one file. Each line of `diff` begins with + if it is added, - if it is removed, "
        "or a space if it is context. A line that begins with @@ opens each hunk of an update.",
        object_schema({"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT}, diff=_TEXT),
    ),
}
_DEFAULT_NAMESPACE = "functions"
_HOSTED = "runs on OpenAI's servers or needs its models"


class InputFormat(Part):
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    type: Name
    name: Name | None = None
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    format: InputFormat = InputFormat()
    tools: Items["Tool"] = Field(default_factory=list, max_length=MAX_TOOLS)
    execution: str = "server"
    environment: dict[str, Any] = Field(default={"type": "local"})

    def check(self, path: str, *, nested: bool = False) -> None:
        if self.type in ("function", "custom") or (self.type == "namespace" and not nested):
            required(f"{path}.name", self.name)
        elif nested:
            raise unsupported(f"{path}.type", f"a namespace holds functions and custom tools, not {self.type}")
        elif self.type == "tool_search" and self.execution != "client":
            raise unsupported(f"{path}.execution", f"tool_search {_HOSTED}, unless this is `client`")
        elif self.type == "shell" and self.environment.get("type") != "local":
            raise unsupported(f"{path}.environment", f"shell {_HOSTED}, unless this is `local`")
        elif self.type not in _BUILT_IN:
            advice = ' (in Codex, set web_search = "disabled")' if self.type == "web_search" else ""
            raise unsupported(f"{path}.type", f"the tool {self.type} {_HOSTED}, so turn it off in the client{advice}")
        for number, tool in enumerate(self.tools):
            tool.check(f"{path}.tools[{number}]", nested=True)

    def as_function(self) -> dict[str, Any]:
        description, parameters = _BUILT_IN.get(self.type, ("", None))
        description = self.description or description
        if self.type == "custom":
            parameters = object_schema({"input": _TEXT})
            description += "\nGive the tool's whole input, as plain text, in `input`."
            if self.format.definition:
                description += f" It must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"description": description.strip(), "parameters": self.parameters or parameters, "strict": self.strict}


@dataclass(frozen=True)
class Identity:
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None

    def __str__(self) -> str:
        return self.name


class Toolbox:
    """A function keeps its own name unless an earlier one has it, so that adding tools renames none."""

    def __init__(self, tools: list[Tool]) -> None:
        self._functions: dict[str, dict[str, Any]] = {}
        self._identities: dict[str, Identity] = {}
        self._names: dict[Identity, str] = {}
        self._deferred: set[str] = set()
        self._searchable = any(tool.type == "tool_search" for tool in tools)
        check_unique([identity for identity, _, _ in _flatten(tools)], "tools")
        self.add(tools, found=False)

    def add(self, tools: list[Tool], *, found: bool) -> list[str]:
        """Returns their names. A deferred tool is offered once a search has `found` it."""
        names = []
        for identity, tool, about in sorted(_flatten(tools), key=lambda entry: entry[0].namespace is not None):
            name = self._names.get(identity) or self._register(identity)
            function = tool.as_function()
            if name not in self._functions and tool.defer_loading and self._searchable:
                self._deferred.add(name)
            if found or not tool.defer_loading:
                self._deferred.discard(name)
            self._functions[name] = function | {"name": name, "description": about + function["description"]}
            names.append(name)
        return names

    def name_of(self, identity: Identity) -> str:
        """For a tool that is called or chosen, and so must be offered."""
        name = self._names.get(identity, identity.name)
        self._deferred.discard(name)
        return name

    def identity_of(self, name: str) -> Identity:
        return self._identities.get(name) or Identity("function", name)

    def offered(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": f} for name, f in self._functions.items() if name not in self._deferred
        ]

    def choice(self, given: Any) -> Any:
        """`tool_choice` with functions in place of the other kinds. A malformed one is left for the chat to refuse."""
        match given:
            case {"type": "allowed_tools", "tools": list(tools)}:
                return given | {"tools": [self.choice(tool) for tool in tools]}
            case {"type": str(kind)} if kind in ("function", "custom", *_BUILT_IN):
                name, namespace = given.get("name", kind if kind in _BUILT_IN else None), given.get("namespace")
                if isinstance(name, str) and isinstance(namespace, str | None):
                    return {"name": self.name_of(Identity(kind, name, namespace))}
        return given

    def _register(self, identity: Identity) -> str:
        name = identity.name
        if name in self._identities:
            name = f"{identity.namespace or identity.type}__{name}"
        while name in self._identities:
            name += "_"
        self._names[identity], self._identities[name] = name, identity
        return name


def _flatten(tools: Iterable[Tool]) -> Iterator[tuple[Identity, Tool, str]]:
    """Each tool, with what its description says first of its namespace."""
    for tool in tools:
        if tool.type != "namespace":
            yield Identity(tool.type, tool.type if tool.type in _BUILT_IN else tool.name or ""), tool, ""
        # The namespace is described once, with a tool that is offered whenever any is.
        first = next((inner for inner in tool.tools if not inner.defer_loading), None)
        for inner in tool.tools if tool.type == "namespace" else ():
            described = f": {tool.description}" if tool.description and (first is None or inner is first) else ""
            about = "" if tool.name == _DEFAULT_NAMESPACE and not described else f"[In {tool.name}{described}]\n"
            yield Identity(inner.type, inner.name or "", tool.name), inner, about
