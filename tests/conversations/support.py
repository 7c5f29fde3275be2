"""Conversations written once, and sent in any API. A history is a list of `Message`s."""

import json
import random
from typing import NamedTuple

from asgi_recorder import Record
from asgi_recorder._conversations.linked import LinkedRecords
from asgi_recorder._record.record import Stored

START = 1_790_000_000.0


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict


class Message(NamedTuple):
    role: str
    text: str = ""
    call: Call | None = None
    """Of the assistant, or the one that a tool answers."""
    thought: str = ""


def user(text):
    return Message("user", text)


def assistant(text="", call=None, thought=""):
    return Message("assistant", text, call, thought)


def result(call, text):
    return Message("tool", text, call)


def _chat(one, write=json.dumps):
    if one.role == "tool":
        return {"role": "tool", "tool_call_id": one.call.id, "content": one.text}
    message = {"role": one.role, "content": one.text} | ({"reasoning_content": one.thought} if one.thought else {})
    if call := one.call:
        function = {"name": call.name, "arguments": write(call.arguments)}
        message["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
    return message


def _ollama(one):
    message = _chat(one._replace(call=one.call and one.call._replace(id="")), write=dict)
    return message | {"thinking": message.pop("reasoning_content", None)}


def _responses(one):
    if one.role == "tool":
        return [{"type": "function_call_output", "call_id": one.call.id, "output": one.text}]
    items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": one.thought}]}] if one.thought else []
    if one.text:
        kind = "input_text" if one.role == "user" else "output_text"
        items.append({"type": "message", "role": one.role, "content": [{"type": kind, "text": one.text}]})
    if call := one.call:
        arguments = json.dumps(call.arguments)
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments})
    return items


def _blocks(one, thought, text, call, result):
    if one.role == "tool":
        return [result(one.call, one.text)]
    found = [(thought, one.thought), (text, one.text), (call, one.call)]
    return [write(value) for write, value in found if value]


def _role(one, assistant="assistant"):
    return assistant if one.role == "assistant" else "user"


def _messages(one):
    blocks = _blocks(
        one,
        lambda text: {"type": "thinking", "thinking": text},
        lambda text: {"type": "text", "text": text},
        lambda call: {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments},
        lambda call, text: {"type": "tool_result", "tool_use_id": call.id, "content": text},
    )
    return {"role": _role(one), "content": blocks}


def _gemini(one):
    parts = _blocks(
        one,
        lambda text: {"text": text, "thought": True},
        lambda text: {"text": text},
        lambda call: {"functionCall": {"name": call.name, "args": call.arguments}},
        lambda call, text: {"functionResponse": {"name": call.name, "response": {"output": text}}},
    )
    return {"role": _role(one, "model"), "parts": parts}


def _bedrock(one):
    blocks = _blocks(
        one,
        lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        lambda text: {"text": text},
        lambda call: {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}},
        lambda call, text: {"toolResult": {"toolUseId": call.id, "content": [{"text": text}]}},
    )
    return {"role": _role(one), "content": blocks}


def request_in(api, history, system="", tools=()):
    functions = [{"name": name, "description": f"The tool {name}."} for name in tools]
    if api in ("chat", "ollama"):
        messages = list(map(_chat if api == "chat" else _ollama, history))
        leading = [{"role": "system", "content": system}] if system else []
        return {"messages": leading + messages, "tools": [{"type": "function", "function": one} for one in functions]}
    if api == "responses":
        items = [item for one in history for item in _responses(one)]
        return {"instructions": system, "input": items, "tools": [{"type": "function", **one} for one in functions]}
    if api == "messages":
        return {"messages": list(map(_messages, history)), "system": system, "tools": functions}
    if api == "gemini":
        request = {"contents": list(map(_gemini, history)), "systemInstruction": {"parts": [{"text": system}]}}
        return request | {"tools": [{"functionDeclarations": functions}]}
    request = {"system": [{"text": system}], "messages": list(map(_bedrock, history))}
    return request | {"toolConfig": {"tools": [{"toolSpec": one} for one in functions]}}


REPLIES = {
    "chat": lambda said: {"choices": [{"message": _chat(said), "finish_reason": "stop"}]},
    "responses": lambda said: {"object": "response", "output": _responses(said)},
    "messages": lambda said: _messages(said) | {"type": "message"},
    "gemini": lambda said: {"candidates": [{"content": _gemini(said), "finishReason": "STOP"}]},
    "ollama": lambda said: {"model": "m", "created_at": "", "message": _ollama(said), "done": True},
    "bedrock": lambda said: {"output": {"message": _bedrock(said)}, "stopReason": "end_turn"},
}
APIS = list(REPLIES)


class Traffic:
    """Stored records, a second apart."""

    def __init__(self, api="chat", model="m"):
        self.api, self.model = api, model
        self.records = {}
        self.now = START
        self._count = 0

    def send(self, history, said=None, api=None, system="", tools=(), more=(), reply=(), tokens=None, **fields):
        """Returns the record's id. With nothing `said` it fails. `more` and `reply` are members of its bodies."""
        api, fields = api or self.api, {"model": self.model} | fields
        self.now, self._count = self.now + 1, self._count + 1
        named = {} if api in ("gemini", "bedrock") else {"model": fields["model"]}
        request = json.dumps(named | request_in(api, history, system, tools) | dict(more))
        if said is None:
            fields |= {"state": "failed", "status_code": 500, "error": '{"error": {"message": "Overloaded"}}'}
        else:
            fields |= {"status_code": 200, "response": json.dumps(REPLIES[api](said) | dict(reply))}
        tokens = tokens and dict(zip(("input", "cached", "cache_write"), tokens, strict=False))
        record = Record(id=f"r-{self._count}", api=api, request=request, started_at=self.now, tokens=tokens, **fields)
        self.records[record.id] = Stored.from_record(record)
        return record.id

    def linked(self):
        return LinkedRecords(self.records.values(), self.records.get)

    def changes(self, id):
        return self.linked().exchange(id).changes()

    def parents(self):
        linked = self.linked()
        return {id: linked.exchange(id).step.previous_id for id in self.records}


class Writer:
    """Texts and calls that no other seed gives."""

    def __init__(self, seed=0):
        self.rng = random.Random(seed)

    def text(self, words=12):
        return " ".join(self.rng.randbytes(3).hex() for _ in range(words))

    def call(self, name="search"):
        return Call(f"call_A1{self.rng.randbytes(10).hex()}", name, {"query": self.text(2), "count": 3})
