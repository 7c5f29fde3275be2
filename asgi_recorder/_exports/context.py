"""The JSON of what fills a context, in words."""

from collections import Counter
from typing import NamedTuple

from asgi_recorder._exports.figures import Json, counted
from asgi_recorder._exports.printable import one_line

KINDS = {
    "system": "System prompt",
    "tool_definitions": "Tool definitions",
    "user": "User",
    "assistant": "Assistant",
    "reasoning": "Reasoning",
    "tool_results": "Tool results",
    "media": "Media",
}
_BAR_COLUMNS = 20


class Share(NamedTuple):
    kind: str
    name: str
    is_tool: bool
    """A tool stands under its kind, and its name is recorded text."""
    tokens: int
    share: float

    @property
    def percent(self) -> str:
        return "<1%" if self.share < 0.005 else f"{self.share:.0%}"


def shares_of(context: Json, max_parts: int | None = None) -> list[Share]:
    """Each kind, largest first. Of the tools, those that are among the `max_parts` largest parts, and then the rest."""
    kinds, parts = Counter[str](), context["parts"]
    for part in parts:
        kinds[part["kind"]] += part["tokens"]
    whole, shares = kinds.total() or 1, []
    for kind, tokens in kinds.most_common():
        shares.append(Share(kind, KINDS.get(kind, kind), False, tokens, tokens / whole))
        tools = [part for part in parts[:max_parts] if part["kind"] == kind and part["name"] is not None]
        shares += [
            Share(kind, part["name"] or "(unnamed)", True, part["tokens"], part["tokens"] / whole) for part in tools
        ]
        if tools and (rest := tokens - sum(part["tokens"] for part in tools)):
            shares.append(Share(kind, "(the rest)", True, rest, rest / whole))
    return shares


def context_in_words(context: Json, is_of_run: bool) -> str:
    whole = counted(context["tokens"] or 0, "input token") + (" over all calls" if is_of_run else "")
    if not context["parts"]:
        words = f"{whole}, by the server's count." if context["counted"] else ""
    elif context["counted"]:
        words = f"{whole}, by the server's count. The parts are estimates."
    else:
        words = f"About {whole}. That and the parts are estimates."
    return " ".join(filter(None, (words, context["note"]))) or "Nothing is known of it."


def as_lines(shares: list[Share]) -> list[str]:
    """The names come last, so that one of any length or script leaves the bars in line."""
    width = max(len("TOKENS"), *(len(f"{share.tokens:,}") for share in shares))
    lines = [f"{'TOKENS':>{width}}  SHARE  {'':{_BAR_COLUMNS}}  PART"]
    for share in shares:
        bar = ("▒" if share.is_tool else "█") * round(share.share * _BAR_COLUMNS)
        name = "  " * share.is_tool + one_line(share.name)
        lines.append(f"{share.tokens:>{width},}  {share.percent:>5}  {bar:{_BAR_COLUMNS}}  {name}")
    return lines
