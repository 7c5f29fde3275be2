"""The calls of a coding agent's session, with their replies, for `benchmarks.engine session`.

It has the shape of Claude Code's and OpenCode's sessions at about a tenth of their size, so that a small model can
hold it. Its files are functions of the standard library, and its prose is from their docstrings.
"""

import argparse
import ast
import asyncio
import difflib
import inspect
import json
import logging
import statistics
import tempfile
import textwrap
from dataclasses import dataclass


@dataclass
class Call:
    kind: str
    body: dict
    reply: str


def _definitions():
    for module in (argparse, asyncio.base_events, difflib, inspect, logging, statistics, tempfile):
        yield from (node for node in ast.walk(ast.parse(inspect.getsource(module))) if type(node) is ast.FunctionDef)


def functions():
    """The names and texts of those that are 700 to 1,000 characters long."""
    return [(node.name, text) for node in _definitions() if 700 <= len(text := ast.unparse(node)) <= 1000]


class _Agent:
    def __init__(self, calls, kind, setup, task):
        self._calls, self._kind = calls, kind
        self._body = setup | {"messages": [*setup["messages"], {"role": "user", "content": task}]}

    def says(self, text, kind="answer", **more):
        self._calls.append(Call(f"{self._kind}: {kind}", self._body, text + more.pop("written", "")))
        self.hears({"role": "assistant", "content": text, **more})

    def hears(self, message):
        self._body = self._body | {"messages": [*self._body["messages"], message]}

    def calls(self, tool, result, preface="", **arguments):
        function, id = {"name": tool, "arguments": json.dumps(arguments)}, f"call_{len(self._calls)}"
        written = f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"
        self.says(preface, tool, written=written, tool_calls=[{"id": id, "type": "function", "function": function}])
        self.hears({"role": "tool", "tool_call_id": id, "content": result})


def coding_session(rng):
    """In steps, each of the calls that are made at once. The title is asked for beside the first turn."""
    files = rng.sample(functions(), 4)
    sentences = list(dict.fromkeys(" ".join(text.split()) for n in _definitions() if (text := ast.get_docstring(n))))
    rng.shuffle(sentences)

    def prose(length):
        text = ""
        while len(text) < length:
            text += sentences.pop()[:200] + " "
        return textwrap.shorten(text, length, placeholder=".")

    def setup(*tools):
        described = [{"name": name, "description": prose(250), "parameters": {"type": "object"}} for name in tools]
        return {
            "messages": [{"role": "system", "content": prose(3000)}],
            "tools": [{"type": "function", "function": function} for function in described],
            # The reply is held to its text by a grammar, which llama.cpp allows beside tools only so.
            "tool_choice": "none",
        }

    calls, task = [], prose(200)
    title = [{"role": "system", "content": prose(500)}, {"role": "user", "content": task}]
    calls.append(Call("title", {"messages": title}, prose(40)))
    main, explorer = _Agent(calls, "agent", setup("read", "edit", "write", "task"), task), setup("read", "grep")
    for number, (_, text) in enumerate(files[:2]):
        question, report = prose(120), prose(200)
        main.calls("task", report, prompt=question)
        helper = _Agent(calls, "sub-agent", explorer, question)
        helper.calls("read", text, path=f"part{number}.py")
        helper.says(report)
    (edited_name, edited), (rewritten_name, rewritten) = files[2:]
    main.calls("read", edited, prose(60), path="edited.py")
    old = "\n".join(edited.splitlines()[-8:])
    main.calls("edit", "Done.", path="edited.py", old=old, new=f"{old}\n    log.debug('{edited_name} has ended')")
    main.calls("read", rewritten, path="rewritten.py")
    main.calls("write", "Done.", path="rewritten.py", content=rewritten.replace(rewritten_name, "run"))
    main.says(prose(250))
    return [calls[:2], *([call] for call in calls[2:])]
