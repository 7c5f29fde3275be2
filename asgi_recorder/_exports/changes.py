"""The JSON of what changed in a prompt, in words."""

from asgi_recorder._exports.differences import Difference, difference_from_json, tools_in_words
from asgi_recorder._exports.figures import Json, counted

_PROMPTS = {
    "first": "first, so there is none to compare it with",
    "extended": "extended: all that was sent before still stands",
    "repeated": "repeated: an earlier exchange sent the same",
}


def cache_in_words(changes: Json) -> str:
    cache = changes["cache"]
    if cache["cached_tokens"] is None:
        return f"{cache['verdict']}, as the server gave no count"
    words = f"{cache['verdict']}, {counted(cache['cached_tokens'], 'token')} read"
    return f"{words} of {cache['expected_tokens']:,} expected" if cache["expected_tokens"] else words


def prompt_in_words(changes: Json) -> str:
    kind: str = changes["prompt"]
    if not (change := changes["change"]):
        return _PROMPTS.get(kind, kind)
    part = "system prompt" if change["part"] == "system" else change["part"]
    words = [f"changed in the {part}"]
    if change["pointer"]:
        words.append(f"at {change['pointer']}")
    if change["offset"] is not None:
        words.append(f"offset {change['offset']:,}")
    if kind == "repeated":
        words.append("as in an earlier exchange")
    tools = tools_in_words(change.get("tools"))
    return ", ".join(words) + (f": {tools}" if tools else "")


def difference_of(changes: Json) -> Difference | None:
    diff = (changes["change"] or {}).get("diff")
    return difference_from_json(diff) if diff else None
