"""Finds what a template can take by rendering made-up conversations, in which each text is a marker."""

import itertools
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from gguf_engine._fitting.fixes import Fix, Message, Messages, Tools, fit

Render = Callable[[Messages, Tools], Awaitable[str | None]]
"""Gives `None` if the template refuses."""

_MARKER = re.compile(r"Mark\d+Q")
_TOOL_MARKER = "Mark0Q"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOL = {"type": "function", "function": {"name": "look_up", "description": _TOOL_MARKER, "parameters": _PARAMETERS}}

_ROLES = {"S": "system", "U": "user", "A": "assistant", "R": "tool"}


@dataclass(frozen=True)
class _Probe:
    """Conversations are written as `_conversation` reads them."""

    conversations: tuple[str, ...]
    remedies: tuple[tuple[Fix, ...], ...]
    """The smallest change first."""
    keeps_cache: bool = False
    """Whether a template that renders earlier turns anew needs a remedy too, though it loses nothing."""


_AS_TEXT = (Fix.CALLS_AS_TEXT, Fix.RESULTS_AS_USER)
# Each is tried with the fixes that those before it chose.
_PROBES = (
    _Probe(("U", "S U"), ((Fix.TOOLS_IN_SYSTEM,), (Fix.SYSTEM_IN_USER,), (Fix.TOOLS_IN_SYSTEM, Fix.SYSTEM_IN_USER))),
    _Probe(("U A U",), ((Fix.ONE_MESSAGE, *_AS_TEXT),)),
    _Probe(("U U", "U A U U"), ((Fix.JOIN_USERS,),)),
    _Probe(("U A A U",), ((Fix.JOIN_ASSISTANTS,),)),
    _Probe(
        ("U C R", "U C R C R A U"),
        (
            (Fix.SHORT_IDS,),
            (Fix.NAMED_RESULTS,),
            (Fix.SHORT_IDS, Fix.NAMED_RESULTS),
            (Fix.CALLS_AS_TEXT,),
            (Fix.RESULTS_AS_USER,),
            _AS_TEXT,
        ),
    ),
    _Probe(("S U A U", "S U C R C R"), ((Fix.SYSTEM_IN_USER,),)),
    _Probe(("U Cx R", "U Cn R"), ((Fix.OBJECT_ARGUMENTS,),)),
    _Probe(("U C2 R R", "U C2 R R A U"), ((Fix.ONE_CALL_A_TURN,), _AS_TEXT)),
    _Probe(
        ("U Ct R Ct R", "U Ctr R Ctr R", "U Cr R Ct R", "U Ct R A U", "U Ctr R A U"),
        ((Fix.TEXT_BEFORE_CALLS,), (Fix.TEXT_IN_RESULT,), _AS_TEXT),
    ),
    _Probe(("U C R U", "U C R U C R U", "U C R U A U"), ((Fix.USER_IN_RESULT,), (Fix.RESULTS_AS_USER,))),
    _Probe(("U C U", "U C2 R A U", "U C A U"), ((Fix.ANSWER_EVERY_CALL,),)),
    _Probe(("U R", "U A R", "U C R R"), ((Fix.STRAY_RESULTS_AS_USER,),)),
    _Probe(("S", "A U", "S A U", "S C R"), ((Fix.USER_FIRST,), (Fix.SYSTEM_IN_USER, Fix.USER_FIRST))),
    _Probe(("S U S", "S U A S U", "U A S U", "S U A U S"), ((Fix.NOTES_AS_USER,),), keeps_cache=True),
    _Probe(("S U Cr R Cr R S", "S U C R S C R"), ((Fix.NOTES_IN_RESULT,),), keeps_cache=True),
    _Probe(("S+ U+ A+ U+",), ((Fix.NAMES_IN_TEXT,),)),
)


async def find_fixes(render: Render, *, with_tools: bool, with_calls: bool) -> frozenset[Fix]:
    tools: Tools = [TOOL] if with_tools else []
    fixes = frozenset[Fix]()
    for probe in _PROBES:
        conversations = [_conversation(text) for text in probe.conversations if with_calls or "C" not in text]
        perfect = (len(conversations),) * 2
        best = await _score(conversations, tools, fixes, render)
        if best == perfect or (best[0] == perfect[0] and not probe.keeps_cache):
            continue
        chosen = fixes
        for remedy in probe.remedies:
            # Calls and results as text leave the model's own format, which is worse than a cold cache.
            if best == perfect or (best[0] == perfect[0] and set(remedy) & set(_AS_TEXT)):
                break
            if (score := await _score(conversations, tools, fixes.union(remedy), render)) > best:
                best, chosen = score, fixes.union(remedy)
        fixes = chosen
    return fixes


async def writes_json_arguments(render: Render, fixes: Collection[Fix]) -> bool:
    """Where it writes them in tags instead, llama.cpp lets a string argument be any text."""
    prompt = await render(fit(_conversation("U C R"), [TOOL], fixes), [TOOL])
    return bool(re.search(rf'"key": ?"{_MARKER.pattern}"', prompt or ""))


def outline(messages: Messages) -> Messages:
    """The same roles and calls, with the marker of a message's position in place of each of its texts."""
    numbers = itertools.count(len(messages) + 1)
    outlined: Messages = []
    for position, message in enumerate(messages, 1):
        copy = message | {"content": f"Mark{position}Q" if message["content"] else ""}
        if "reasoning_content" in message:
            copy["reasoning_content"] = message["reasoning_content"] and "Thought"
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [_call(call["id"], f'{{"key": "Mark{next(numbers)}Q"}}') for call in calls]
        outlined.append(copy)
    return outlined


def first_lost(outlined: Messages, tools: Tools, prompt: str) -> int | None:
    """The position of the first message of which the prompt lacks something. The tools are at -1."""
    present = set(_MARKER.findall(prompt))
    if tools and _TOOL_MARKER not in present:
        return -1
    return next((n for n, message in enumerate(outlined) if not present >= set(_MARKER.findall(str(message)))), None)


async def _score(
    conversations: list[Messages], tools: Tools, fixes: Collection[Fix], render: Render
) -> tuple[int, int]:
    """How many are rendered whole, and how many of those begin with the prompt of their previous turn."""
    whole = cached = 0
    for messages in conversations:
        prompt = await render(fit(messages, tools, fixes), tools)
        if prompt is None or first_lost(messages, tools, prompt) is not None:
            continue
        whole += 1
        last_reply = max((n for n, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        earlier = await render(fit(messages[:last_reply], tools, fixes), tools) if last_reply else None
        # What follows the last text asks for a reply, and may well differ once there is one.
        end = max((marker.end() for marker in _MARKER.finditer(earlier or "")), default=0)
        cached += prompt.startswith((earlier or "")[:end])
    return whole, cached


def _conversation(text: str) -> Messages:
    """`S`, `U`, `A` and `R` are the system, the user, the assistant and a result. `C` is the assistant with a call,
    and after it `2` adds a second call, `t` text and `r` reasoning; with `x` its arguments are cut, with `n` a list.
    A `+` gives the speaker a name.
    """
    markers = (f"Mark{number}Q" for number in itertools.count(1))
    messages: Messages = []
    unanswered: list[str] = []
    for written in text.split():
        word = written.removesuffix("+")
        message: Message = {"role": _ROLES.get(word, "assistant"), "content": ""}
        if word != written:
            message["name"] = next(markers)
        if word in _ROLES or "t" in word:
            message["content"] = next(markers)
        if word == "R":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "call_that_is_not_there"
        if word.startswith("C"):
            unanswered = [f"call_{len(messages):012}{number:012}" for number in range(1 + ("2" in word))]
            layout = '{"key": "%s' if "x" in word else '["%s"]' if "n" in word else '{"key": "%s"}'
            message["tool_calls"] = [_call(id, layout % next(markers)) for id in unanswered]
        if "r" in word:
            message["reasoning_content"] = "Thought"
        messages.append(message)
    return messages


def _call(id: str, arguments: str) -> Message:
    return {"id": id, "type": "function", "function": {"name": "look_up", "arguments": arguments}}
