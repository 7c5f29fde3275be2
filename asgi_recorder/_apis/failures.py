"""Whether a tool's result shows that the tool failed, where its API does not say.

A false mark is worse than a missing one, and many results only mention errors: a file, a log, a search. So only three
places are read: the top of a JSON object, the start of a text, and the end of one, where some agents append a fixed
line. The work is bounded whatever the size of the result.
"""

import re
from collections.abc import Sequence
from typing import Any

import orjson

from asgi_recorder._apis.turns import Data, Part, Text

_MAX_JSON_CHARS = 256 * 1024
_END_CHARS = 1024
_MAX_WRAPPERS = 2

_WRAPPERS = ("output", "result", "content", "response", "return_value", "logs")
"""Gemini takes only an object as a result, so clients wrap theirs in one. Some tools do so too."""
_EXIT_CODES = ("exit_code", "exitCode", "return_code", "returncode")

_NOT_ZERO = r"-?[1-9]\d*"
_MESSAGE = r"(?!\s*(?i:none|null|nil|false|no|n/a|[-+±]?[\d.e-]+%?)?\s*(?:[\n,]|\Z))"
"""After "Error:", anything but nothing or a figure."""
_DOING = "executing|invoking|calling|running|fetching|getting|reading|writing|loading|parsing|searching|connecting"
_STARTS = (
    # In a log, one such line follows another.
    rf"Error:{_MESSAGE}(?!(?s:.*)\nError:)",
    rf"(?:ERROR|error|(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)): {_MESSAGE}.*(?:\s*\Z|\n\s+at )",
    rf"Error (?:{_DOING})\b.{{0,120}}:\s",
    r"(?:-{20,}\n\w+ +)?Traceback \(most recent call last\)",
    # A dictionary, as Python prints it
    r"""\{'(?:error': (?:'[^']|"|\{'|True)|success': False|status': 'error')""",
    # LangChain, LangGraph, CrewAI, LlamaIndex, MCP's servers
    r"Error (?:executing|invoking) tool\b",
    r"Tool (?:execution|input validation) error\Z",
    r"Tool '[^'\n]+' failed after \d+ attempt",
    r"(?:I encountered an error while trying to use the tool\.|Encountered error: |MCP error -?\d+: )",
    r"Tool \S+ not found\.(?:\Z| Please select a tool)",
    # OpenAI's Agents SDK
    r"An error occurred while (?:running the tool|parsing tool arguments)\.",
    r"Tool '[^'\n]+' timed out after ",
    # Vercel's AI SDK, opencode
    r"(?:Model tried to call unavailable tool '|Invalid input for tool \S+: )",
    r"(?:The arguments provided to the tool are invalid: |Tool execution aborted\Z)",
    r'<task id="[^"]*" state="error">',
    # Claude Code, behind a gateway that drops `is_error`
    rf"(?:<tool_use_error>|Exit code {_NOT_ZERO}(?:\n|\Z))",
    # Codex
    rf"Exit code: {_NOT_ZERO}\nWall time",
    rf"(?:Chunk ID: \S+\n)?Wall time: .*\nProcess exited with code {_NOT_ZERO}\n",
    r"Script failed\nWall time",
    r"(?:apply_patch verification failed|exec_command failed|failed to parse function arguments|unsupported call): ",
)
_START = re.compile("|".join(_STARTS))
_ENDS = (
    # pydantic-ai
    r"\nFix the errors and try again\.",
    # Gemini CLI
    rf"Exit Code: {_NOT_ZERO}\n(?:(?:Signal|Background PIDs): .*\n)*Process Group PGID: \d+(?:\n</untrusted_context>)?",
    # opencode
    r"<shell_metadata>\nshell tool terminated command after .*\n</shell_metadata>",
)
_END = re.compile(rf"\n(?:{'|'.join(_ENDS)})\Z")
_SCRIPT, _COMMAND = "Script completed\nWall time", '{"chunk_id":'
"""Codex runs commands from a script, which completes even if they fail. What it prints of each is one more part."""


def has_failed(flag: Any, parts: Sequence[Part]) -> bool:
    """`flag` is what the API says. If that is true or false, it decides."""
    if isinstance(flag, bool):
        return flag
    texts = (part.text for part in parts if isinstance(part, Text | Data))
    if (text := next(texts, "")).startswith(_SCRIPT):
        return any(_shows_failure(printed) for printed in texts if printed.startswith(_COMMAND))
    return _shows_failure(text)


def _shows_failure(value: Any, depth: int = 0) -> bool:
    if depth > _MAX_WRAPPERS:
        return False
    if isinstance(value, dict):
        return _object_shows_failure(value, depth)
    if not isinstance(value, str):
        return False
    start = value[:_END_CHARS].lstrip()
    if start.startswith("{") and len(value) <= _MAX_JSON_CHARS:
        try:
            return _object_shows_failure(orjson.loads(str(value)), depth)
        except orjson.JSONDecodeError:
            pass
    return bool(_START.match(start) or _END.search(value[-_END_CHARS:]))


def _object_shows_failure(result: dict[str, Any], depth: int) -> bool:
    """The first member that says either way decides."""
    for key, means_failure in (("isError", True), ("is_error", True), ("success", False)):
        if isinstance(result.get(key), bool):
            return result[key] is means_failure
    metadata = result.get("metadata")
    for code in (*map(result.get, _EXIT_CODES), metadata.get("exit_code") if isinstance(metadata, dict) else None):
        if type(code) is int:
            return code != 0
    # "failed" is left out: it is as often the state of an order or a job that the tool looked up.
    if isinstance(status := result.get("status"), str) and status.lower() in ("error", "success", "ok"):
        return status.lower() == "error"
    if _is_error(result.get("error")):
        return True
    keys = [key for key in result if key not in ("name", "type")] if len(result) <= 3 else []
    return len(keys) == 1 and keys[0] in _WRAPPERS and _shows_failure(result[keys[0]], depth + 1)


def _is_error(error: Any) -> bool:
    """A number may be a margin of error, and some services always send an object, with the code 0 for none."""
    if isinstance(error, dict):
        return any(error.values()) and error.get("code") != 0
    if isinstance(error, str):
        return error.lower() not in ("", "none", "null", "false", "0")
    return error is True or (isinstance(error, list) and bool(error))
