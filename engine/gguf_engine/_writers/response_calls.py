"""A model's call of a function, as the item of the tool that the client offered."""

import json
import re
from typing import Any

from asgi_recorder._common.jsonlib import fix_surrogates, loads_object
from gguf_engine._requests.response_tools import Identity

_INPUT_BEGINS = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters only: an escape, or a pair of them, can be cut between two tokens.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]\w\w(?=[^\\]|\\[^u]|\\u\w{4})|\\u(?![dD][89abAB])\w{4})*+'
)


def opened_call(identity: Identity, call_id: str) -> dict[str, Any]:
    if identity.type not in ("function", "custom"):
        return {"type": f"{identity.type}_call", "call_id": call_id}
    kind = "function_call" if identity.type == "function" else "custom_tool_call"
    namespace = {"namespace": identity.namespace} if identity.namespace else {}
    return {"type": kind, "call_id": call_id, "name": identity.name, **namespace}


def built_in_fields(kind: str, arguments: str) -> dict[str, Any]:
    """Every field that the SDKs require is there, even if the call was cut short."""
    given = loads_object(arguments)
    if kind == "tool_search_call":
        return {"execution": "client", "arguments": given}
    if kind == "local_shell_call":
        return {"action": {"command": [], "env": {}} | given | {"type": "exec"}}
    if kind == "shell_call":
        return {"action": {"commands": []} | given}
    operation = {"type": "update_file", "path": ""} | given
    return {"operation": operation if operation["type"] == "delete_file" else {"diff": ""} | operation}


class InputReader:
    """Reads a custom tool's text out of `{"input": "..."}` as it arrives."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def feed(self, text: str) -> str:
        self._unread += text
        if not self._inside:
            if not (beginning := _INPUT_BEGINS.match(self._unread)):
                return ""
            self._inside, self._unread = True, self._unread[beginning.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole
        try:
            decoded = json.loads(f'"{whole[0]}"', strict=False)
        except ValueError:
            return ""
        self._unread = self._unread[whole.end() :]
        return fix_surrogates(decoded)

    def rest(self) -> str:
        """All of the arguments, if they never took that form."""
        if self._inside:
            return ""
        text = loads_object(self._unread).get("input")
        return fix_surrogates(text) if isinstance(text, str) else self._unread
