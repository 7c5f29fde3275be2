"""A request may be written in several ways that mean the same. This gives each the one form that is compared.

Files hold that form, so a change here has to be applied to those that are read too.
"""

from itertools import groupby
from typing import Any

from asgi_recorder._apis.content import first
from asgi_recorder._apis.folding.deltas import objects
from asgi_recorder._apis.gemini.live.conversation import PREVIOUS_ID, TRANSCRIBED

_DEPTH = 5
"""Enough for the parts of the messages of a request in an envelope."""


def in_one_form(value: Any, depth: int = _DEPTH) -> Any:
    """It changes the objects in place."""
    if type(value) is dict and depth:
        _drop_what_a_stream_decides(value)
        _drop_all_but_the_checksum(value)
        _drop_what_a_server_added(value)
        for key, member in value.items():
            if type(member) in (list, dict) and key != "tools":
                value[key] = in_one_form(_with_chunks_joined(member) if key == "contents" else member, depth - 1)
    elif type(value) is list and depth:
        # Programs send results as their tools finish. Those with no id keep their order, which says whose each is.
        ordered = []
        for is_result, items in groupby(value, lambda item: _result_key(item) is not None):
            own = [in_one_form(item, depth - 1) for item in items]
            ordered += sorted(own, key=lambda item: _result_key(item) or "") if is_result else own
        return ordered
    return value


def _drop_what_a_stream_decides(item: dict[str, Any]) -> None:
    """A client sends back what it had from a stream's events, which may differ in these from the folded reply."""
    if "tool_calls" in item and not item.get("content"):
        item.pop("content", None)
    elif item.get("type") == "reasoning" and "summary" in item:
        item.pop("id", None)
        item.pop("encrypted_content", None)


def _drop_all_but_the_checksum(item: dict[str, Any]) -> None:
    """Of a file in a form. Its name is often that of a temporary file."""
    if item.keys() == {"filename", "data", "bytes", "crc32"}:
        del item["filename"], item["data"]


def _drop_what_a_server_added(item: dict[str, Any]) -> None:
    """The request of a call over a socket has what the server heard in its audio, and for Live an id of our own."""
    item.pop(PREVIOUS_ID, None)
    if item.get("type") == "input_audio" and "media_type" in item:
        item.pop("transcript", None)
    if type(turns := item.get("contents")) is list:
        turns[:] = [turn for turn in turns if not any(TRANSCRIBED in part for part in objects(first(turn, "parts")))]


def _with_chunks_joined(contents: Any) -> Any:
    """Google's SDK keeps each chunk of a streamed reply as a turn of its own."""
    if type(contents) is not list:
        return contents
    joined: list[Any] = []
    for is_said, turns in groupby(contents, _is_said):
        own = list(turns)
        if is_said:
            own = [{"role": "model", "parts": _with_texts_joined([part for turn in own for part in turn["parts"]])}]
        joined += own
    return joined


def _is_said(turn: Any) -> bool:
    return type(turn) is dict and turn.get("role") == "model" and type(turn.get("parts")) is list


def _with_texts_joined(parts: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for part in parts:
        if not _is_text(part):
            joined.append(part)
        elif joined and _is_text(last := joined[-1]) and last.get("thought") == part.get("thought"):
            joined[-1] = last | part | {"text": last["text"] + part["text"]}
        elif part != {"text": ""}:
            joined.append(part)
    return joined


def _is_text(part: Any) -> bool:
    return type(part) is dict and isinstance(part.get("text"), str)


def _result_key(item: Any) -> str | None:
    if type(item) is not dict:
        return None
    if type(result := item.get("functionResponse") or item.get("function_response") or item.get("toolResult")) is dict:
        return f"{result.get('name')} {result.get('id') or result.get('toolUseId')}"
    if item.get("role") == "tool" or str(item.get("type")).endswith(("tool_result", "_call_output")):
        return str(next(filter(None, map(item.get, ("tool_call_id", "tool_use_id", "call_id", "tool_name"))), ""))
    return None
