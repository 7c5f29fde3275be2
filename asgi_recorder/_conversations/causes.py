"""What kind of change a difference is, in one sentence."""

import re

from asgi_recorder._apis.turns import Part, Reasoning, Text, ToolResult
from asgi_recorder._conversations.fingerprints import END_OF_REASONING
from asgi_recorder._conversations.request import Request

_CLOCK = re.compile(
    r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?"
    r"|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4}"
    r"|\b(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    r"|\b(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* \d\d?,? \d{4}"
    r"|\b1[6-9]\d{8}(\d{3})?(\.\d+)?\b"  # Unix time
)


def of_tools(old: Request, new: Request) -> str:
    before, after = _tool_names(old), _tool_names(new)
    if sorted(before) != sorted(after):
        return "The tools changed: some were added or removed."
    if before != after:
        return "The tools were reordered."
    return "The tools changed: one has another definition or setting."


def of_system(before: str, after: str, offset: int) -> str:
    """Takes two excerpts, and where they first differ."""
    if all(any(found.start() <= offset < found.end() for found in _CLOCK.finditer(text)) for text in (before, after)):
        return "The system prompt changed: it has a clock or a date in it."
    return "The system prompt changed."


def of_history(old: Request, new: Request, at: int) -> str:
    """`at` is the first group that differs."""
    if _has_lost_turns(old, new, at):
        return "Earlier turns were removed: the history was trimmed or compacted."
    before, after = old.parts(at), new.parts(at)
    if _count_reasoning(after) < _count_reasoning(before):
        return "The reasoning of an earlier turn was dropped."
    if before and all(isinstance(part, ToolResult) for part in before):
        return "An earlier turn, a tool result, was edited."
    return "An earlier turn was edited."


def _tool_names(request: Request) -> list[str]:
    dialect = request.dialect
    return [dialect.tool_definition(tool).name for tool in dialect.tools(request.tools())]


def _has_lost_turns(old: Request, new: Request, at: int) -> bool:
    before, after = old.groups[at : at + 2], new.groups[at : at + 2]
    growth = len(new.groups) - len(old.groups)
    if not after or before[0].is_said != after[0].is_said:
        return True
    if before[0].gist == after[0].gist:
        return False
    # A history that goes on grows by a reply and a question, and an edit leaves the next group in its place.
    is_next_kept = all(one.gist == other.gist for one, other in zip(before[1:], after[1:], strict=False))
    return growth < 0 or (growth < 2 and not is_next_kept)


def _count_reasoning(parts: list[Part]) -> int:
    return sum(
        isinstance(part, Reasoning) or (isinstance(part, Text) and END_OF_REASONING in part.text) for part in parts
    )
