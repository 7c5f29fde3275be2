"""Rewrites a conversation so that a template takes all of it. No I/O.

A message is only ever changed by its neighbours in the same turn, and never moved to an earlier one. So a longer
conversation begins with the same prompt as a shorter one, and the runner's cache stays valid.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import orjson

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]

NO_RESULT = "(no result)"


class Fix(Enum):
    TOOLS_IN_SYSTEM = auto()
    SYSTEM_IN_USER = auto()
    USER_FIRST = auto()
    JOIN_USERS = auto()
    JOIN_ASSISTANTS = auto()
    NOTES_AS_USER = auto()
    NOTES_IN_RESULT = auto()
    USER_IN_RESULT = auto()
    SHORT_IDS = auto()
    NAMED_RESULTS = auto()
    OBJECT_ARGUMENTS = auto()
    ONE_CALL_A_TURN = auto()
    TEXT_BEFORE_CALLS = auto()
    TEXT_IN_RESULT = auto()
    ANSWER_EVERY_CALL = auto()
    STRAY_RESULTS_AS_USER = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USER = auto()
    ONE_MESSAGE = auto()
    NAMES_IN_TEXT = auto()


@dataclass
class _Turn:
    message: Message
    results: dict[int, Message] = field(default_factory=dict)
    """By the position of their calls."""


def fit(messages: Messages, tools: Tools, fixes: Collection[Fix]) -> Messages:
    """Leaves its arguments as they are."""
    if Fix.NAMES_IN_TEXT in fixes:
        messages = list(map(_with_name_in_text, messages))
    if tools and Fix.TOOLS_IN_SYSTEM in fixes:
        messages = _with_tools(messages, tools)
    fitted: Messages = []
    for turn in _turns(messages):
        if turn.message.get("tool_calls"):
            if Fix.JOIN_ASSISTANTS in fixes and fitted and _only_speaks(fitted[-1]):
                turn.message = _joined(fitted.pop(), turn.message)
            for message in _calls_and_results(turn, fixes):
                _add(fitted, message, fixes)
        else:
            _add(fitted, _plain(turn.message, fitted, fixes), fixes)
    if Fix.SYSTEM_IN_USER in fixes and fitted[0]["role"] == "system":
        system = fitted.pop(0) | {"role": "user"}
        fitted[:1] = [_joined(system, fitted[0])] if fitted and fitted[0]["role"] == "user" else [system, *fitted[:1]]
    first = fitted[0]["role"] == "system"
    if Fix.USER_FIRST in fixes and (len(fitted) == first or fitted[first]["role"] != "user"):
        fitted.insert(first, {"role": "user", "content": "Begin."})
    if Fix.ONE_MESSAGE in fixes and len(fitted) > 1:
        labelled = (_labelled(message["role"].capitalize(), message["content"]) for message in fitted)
        return [{"role": "user", "content": _join(*labelled)}]
    return fitted


def with_instruction(messages: Messages, text: str) -> Messages:
    """At the end of the system prompt."""
    added = {"role": "system", "content": text}
    return [_joined(messages[0], added), *messages[1:]] if messages[0]["role"] == "system" else [added, *messages]


def _with_name_in_text(message: Message) -> Message:
    if message["role"] == "tool" or not message.get("name"):
        return message
    rest = {key: value for key, value in message.items() if key != "name"}
    return rest | {"content": _join(f"{message['name']}:", message["content"], separator=" ")}


def _as_object(arguments: str) -> str:
    """Arguments that were cut short, or are no JSON object, as the one value of an object."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return arguments
    return orjson.dumps({"arguments": arguments}).decode()


def _with_tools(messages: Messages, tools: Tools) -> Messages:
    listed = "\n".join(orjson.dumps(tool["function"]).decode() for tool in tools)
    return with_instruction(messages, f"You can call these tools:\n{listed}")


def _turns(messages: Messages) -> Iterator[_Turn]:
    """Results go with their calls, ahead of whatever was said between them."""
    starts = [n for n, message in enumerate(messages) if not n or message["role"] == "assistant"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        turn, rest = _Turn(messages[start]), dict(enumerate(messages[start + 1 : end]))
        calls = turn.message.get("tool_calls", ())
        by_id: dict[str | None, list[int]] = {}
        for place, message in reversed(rest.items()):
            if message["role"] == "tool":
                by_id.setdefault(message.get("tool_call_id"), []).append(place)
        for number, call in enumerate(calls):
            if places := by_id.get(call["id"]):
                turn.results[number] = rest.pop(places.pop())
        unanswered = [number for number in range(len(calls)) if number not in turn.results]
        for number, place in zip(unanswered, sorted(itertools.chain(*by_id.values())), strict=False):
            turn.results[number] = rest.pop(place) | {"tool_call_id": calls[number]["id"]}
        yield turn
        yield from map(_Turn, rest.values())


def _plain(message: Message, before: Messages, fixes: Collection[Fix]) -> Message:
    """A message with no calls, or a result with none. One that is to join the last result has the role `attached`."""
    role, content = message["role"], message["content"]
    after_result = bool(before) and before[-1]["role"] == "tool"
    if role == "system" and before and (Fix.NOTES_AS_USER in fixes or (after_result and Fix.NOTES_IN_RESULT in fixes)):
        attached = after_result and (Fix.NOTES_IN_RESULT in fixes or Fix.USER_IN_RESULT in fixes)
        return {"role": "attached" if attached else "user", "content": _labelled("System message", content)}
    if role == "tool" and (Fix.STRAY_RESULTS_AS_USER in fixes or Fix.RESULTS_AS_USER in fixes):
        attached = after_result and Fix.USER_IN_RESULT in fixes
        label = f"Result of {message['name']}" if message.get("name") else "Tool result"
        return {"role": "attached" if attached else "user", "content": _labelled(label, content)}
    if role == "user" and after_result and Fix.USER_IN_RESULT in fixes:
        return {"role": "attached", "content": _labelled("User message", content)}
    if role == "tool" and Fix.SHORT_IDS in fixes:
        return message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    return message


def _calls_and_results(turn: _Turn, fixes: Collection[Fix]) -> Iterator[Message]:
    message = dict(turn.message)
    pairs = [_pair(call, turn.results.get(n), fixes) for n, call in enumerate(message.pop("tool_calls"))]
    if Fix.CALLS_AS_TEXT in fixes:
        yield message | {"content": _join(message["content"], "\n".join(_as_text(call) for call, _ in pairs))}
        yield from (result for _, result in pairs if result)
        return
    if message["content"] and Fix.TEXT_BEFORE_CALLS in fixes:
        yield message
        message = {"role": "assistant", "content": ""}
    elif message["content"] and Fix.TEXT_IN_RESULT in fixes:
        call, result = pairs[0]
        result = result or _pair(call, None, {*fixes, Fix.ANSWER_EVERY_CALL} - {Fix.SHORT_IDS})[1]
        assert result
        said = _labelled("What you said with this call", message["content"])
        pairs[0] = call, result | {"content": _join(result["content"], said)}
        message["content"] = ""
    for group in [[pair] for pair in pairs] if Fix.ONE_CALL_A_TURN in fixes else [pairs]:
        yield message | {"tool_calls": [call for call, _ in group]}
        yield from (result for _, result in group if result)
        message = {"role": "assistant", "content": ""}


def _pair(call: Message, result: Message | None, fixes: Collection[Fix]) -> tuple[Message, Message | None]:
    function = call["function"]
    if Fix.OBJECT_ARGUMENTS in fixes:
        call = call | {"function": function | {"arguments": _as_object(function["arguments"])}}
    if Fix.SHORT_IDS in fixes:
        call = call | {"id": _short_id(call["id"])}
    if result is None and Fix.ANSWER_EVERY_CALL not in fixes:
        return call, None
    result = (result or {"role": "tool", "content": NO_RESULT}) | {"tool_call_id": call["id"]}
    if Fix.RESULTS_AS_USER in fixes:
        return call, {"role": "user", "content": _labelled(f"Result of {function['name']}", result["content"])}
    return call, result | {"name": function["name"]} if Fix.NAMED_RESULTS in fixes else result


def _only_speaks(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _add(fitted: Messages, message: Message, fixes: Collection[Fix]) -> None:
    last, role = fitted[-1] if fitted else None, message["role"]
    users = Fix.JOIN_USERS in fixes and last and last["role"] == role == "user"
    assistants = Fix.JOIN_ASSISTANTS in fixes and last and _only_speaks(last) and _only_speaks(message)
    if last and (role == "attached" or users or assistants):
        fitted[-1] = _joined(last, message)
    else:
        fitted.append(message)


def _joined(first: Message, second: Message) -> Message:
    if second["role"] != "tool" and second.get("name") != first.get("name"):
        second = _with_name_in_text(second)
    joined = second | first | {"content": _join(first["content"], second["content"])}
    if reasoning := _join(first.get("reasoning_content", ""), second.get("reasoning_content", "")):
        joined["reasoning_content"] = reasoning
    return joined


def _join(*contents: Any, separator: str = "\n\n") -> Any:
    """Each is text, or a list of parts with media among them."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(filter(None, contents))
    listed = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents if c)
    return list(itertools.chain(*listed))


def _labelled(label: str, content: Any) -> Any:
    return _join(f"{label}:", content, separator="\n")


def _as_text(call: Message) -> str:
    name, arguments = orjson.dumps(call["function"]["name"]).decode(), call["function"]["arguments"]
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _short_id(given: str) -> str:
    is_short = len(given) == 9 and given.isascii() and given.isalnum()
    return given if is_short else hashlib.sha256(given.encode()).hexdigest()[:9]
