"""Conversations written once, and sent in any API. A history is a list of `Message`s."""

import json
import random
from collections import defaultdict
from typing import NamedTuple

from asgi_recorder import Record
from asgi_recorder._conversations.cache import is_missed
from asgi_recorder._conversations.digest import digest_of, pack, unpack
from asgi_recorder._conversations.links import link_of
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import attempt_of, step_after, step_against
from asgi_recorder._conversations.table import CROWD, Entry, keys_of, order_of
from asgi_recorder._conversations.views import Counted, Exchange, Totals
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


class Linked:
    """A fixed set of records, linked once and in order, with no store. Every store must give the same answers."""

    def __init__(self, records):
        self._records, self._scanner = dict(records), Scanner()
        digests = {id: digest_of(stored, self._scanner) for id, stored in records.items()}
        assert [unpack(pack(digest)) for digest in digests.values()] == list(digests.values())
        self._entries = {seq: Entry(seq, id, digest) for seq, (id, digest) in enumerate(digests.items(), 1)}
        self._holders, self._children, self._parents = defaultdict(list), defaultdict(list), {}
        self.entry, self.parent = self._entries.get, self._parents.get
        for entry in self._entries.values():
            for key in keys_of(entry.digest):
                self._holders[key].append(entry.seq)
        self._steps, self._roots, prompts = {}, {}, set()
        for entry in sorted(self._entries.values(), key=order_of):
            self._link(entry, is_repeated=entry.digest.prompt.whole in prompts)
            prompts |= {entry.digest.prompt.whole} - {0}

    def _link(self, entry, is_repeated):
        parent, depth, _ = link_of(entry, self)
        step = step_after(entry, parent, depth)
        if parent:
            siblings = [self.entry(seq).digest for seq in self._children[parent.seq][-CROWD:]]
            sent_at = max(one.started_at for one in (parent.digest, *(one for one in siblings if not one.is_fetch)))
            is_retry = step.is_retry or attempt_of(entry.digest) in map(attempt_of, siblings)
            step = step._replace(is_retry=is_retry, idle_seconds=entry.digest.started_at - sent_at)
            self._parents[entry.seq] = parent.seq
            self._children[parent.seq].append(entry.seq)
        self._steps[entry.id] = step._replace(is_repeated=step.is_repeated or is_repeated)
        self._roots[entry.id] = self._roots[parent.id] if parent else entry.id

    def holders(self, key):
        return self._holders[key][: CROWD + 1]

    def children(self, seq):
        return self._children[seq][:CROWD]

    def members(self, id):
        return [other for other, root in self._roots.items() if root == self._roots[id]]

    def conversations(self):
        found = [self.members(id) for id, root in self._roots.items() if id == root]
        return [ids for ids in found if len(ids) > 1 or self._steps[ids[0]].digest.is_listed]

    def totals(self, ids):
        totals = Totals()
        for step in map(self._steps.get, ids):
            stored = self._records[step.id]
            totals.add(stored, Counted(step.seq, step.count_failed_tools(), is_missed(step)), stored.fields())
        return totals.result()

    def exchange(self, id, against=None):
        step = self._steps[id]
        if against:
            line = [id]
            while previous := self._steps[line[-1]].previous_id:
                line.append(previous)
            is_same = self._records[id].request == self._records[against].request
            step = step_against(step, self.entry(self._steps[against].seq), against in line, is_same)
        return Exchange(step, self._records[id], self._records.get(step.previous_id), self._scanner)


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
        return Linked(self.records)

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
