"""A long session, which the mock of the providers plays with a coding agent whose key has `MARK` in it.

The first call with tools gets 429. Then the model runs a command that fails, starts two sub-agents, and reports a full
context, so that the agent compacts its history before the last answer.
"""

import json
import secrets
from typing import NamedTuple

from tests.support import apis

MARK = "long-session"
PROMPT = "Find out why the build of this project fails"
TASKS = ("List the source files that the build reads, and say which is the largest", "Read the last log of the build")
FAILING = "echo no rule for all; exit 3"
SUMMARY = "The user asked why the build fails. The command ended with code 3, and two helpers looked at files and logs."
ANSWER = "The build has no rule for all."
ASKS_FOR_SUMMARY = ("create a detailed summary", "Here is the conversation so far", "compaction_trigger")
FULL = 990_000


class Call(NamedTuple):
    name: str
    arguments: dict | str


class Reply(NamedTuple):
    text: str = ""
    calls: tuple[Call, ...] = ()
    input_tokens: int = 1000


def turns_with(tools):
    """The main agent's replies, in the tools of the agent that offers these."""
    if "Bash" in tools:
        shell = [Call("Bash", {"command": command}) for command in (FAILING, "true")]
        more = {"description": "Look", "subagent_type": "general-purpose", "model": "haiku", "run_in_background": False}
        helpers = [Call("Agent", {"prompt": task} | more) for task in TASKS]
    elif "bash" in tools:
        shell = [Call("bash", {"command": command, "description": "Builds"}) for command in (FAILING, "true")]
        helpers = [Call("task", {"prompt": task, "description": "Look", "subagent_type": "general"}) for task in TASKS]
    elif "run_shell_command" in tools:
        shell = [Call("run_shell_command", {"command": command}) for command in (FAILING, "true")]
        helpers = [Call("invoke_agent", {"prompt": task, "agent_name": "generalist"}) for task in TASKS]
    else:
        shell = [Call("exec", f"text(await tools.exec_command({json.dumps({'cmd': c})}))") for c in (FAILING, "true")]
        forks = zip(TASKS, ("none", "all"), strict=True)
        helpers = [Call("spawn_agent", {"message": t, "task_name": f"look_{f}", "fork_turns": f}) for t, f in forks]
    yield Reply(calls=(shell[0],))
    yield Reply(calls=tuple(helpers))
    if helpers[0].name == "spawn_agent":
        yield Reply(calls=(Call("wait_agent", {}),))
    yield Reply(calls=(shell[1],), input_tokens=FULL)
    while True:
        yield Reply(ANSWER)


class Session:
    def __init__(self):
        self.turns = None

    def reply(self, tools, messages):
        """`None` stands for 429. `messages` are those of the user's side."""
        last, every = json.dumps(messages[-1:]), json.dumps(messages)
        if any(words in last for words in ASKS_FOR_SUMMARY):
            return Reply(f"<summary>\n{SUMMARY}\n</summary>")
        if not tools:
            return Reply("Why the build fails")
        if task := next((task for task in TASKS if task in every), None):
            found = f"Helper {TASKS.index(task)} found nothing unusual in what it was asked to read."
            if "complete_task" in tools:
                return Reply(calls=(Call("complete_task", {"result": {"response": found}}),))
            return Reply(found)
        if self.turns is None:
            self.turns = turns_with(tools)
            return None
        return next(self.turns)

    def note(self, asked):
        """It is shown each request first."""

    def messages(self, asked):
        tools = [tool.get("name") for tool in asked.get("tools", ())]
        if not (reply := self.reply(tools, [one for one in asked["messages"] if one["role"] == "user"])):
            return None
        start, *text, end, stop = apis.claude_events(reply.text)
        start["message"] |= {"id": new_id("msg"), "model": asked["model"]}
        start["message"]["usage"]["input_tokens"] = reply.input_tokens
        blocks = []
        for index, call in enumerate(reply.calls):
            block = {"type": "tool_use", "id": new_id("toolu"), "name": call.name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
            blocks += [
                {"type": "content_block_start", "index": index, "content_block": block},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
            end["delta"]["stop_reason"] = "tool_use"
        return [start, *(blocks or text), end, stop]

    def gemini(self, asked, model):
        tools = [one["name"] for tool in asked.get("tools", ()) for one in tool.get("functionDeclarations", ())]
        said = [part for one in asked["contents"] if one["role"] == "user" for part in one["parts"] if "text" in part]
        if not (reply := self.reply(tools, said)):
            return None
        parts = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in reply.calls]
        event = apis.gemini_event(*parts or [{"text": reply.text}], finish="STOP")
        event["usageMetadata"] |= {"promptTokenCount": reply.input_tokens, "totalTokenCount": reply.input_tokens + 1}
        return event | {"responseId": new_id("r"), "modelVersion": model}

    def responses(self, asked):
        """The output and the usage."""
        said = [item for item in asked["input"] if item.get("type") not in ("function_call", "additional_tools")]
        reply = Reply() if asked.get("generate") is False else self.reply(["exec"], said)
        if not reply:
            return None
        output = [as_item(call) for call in reply.calls]
        if said and said[-1].get("type") == "compaction_trigger":
            output = [{"type": "compaction", "id": new_id("cmp"), "encrypted_content": secrets.token_hex(40)}]
        elif reply.text:
            text = {"type": "output_text", "text": reply.text, "annotations": []}
            output = [{"type": "message", "id": new_id("msg"), "role": "assistant", "content": [text]}]
        return output, reply.input_tokens


def as_item(call):
    item = {"id": new_id("fc"), "call_id": new_id("call"), "name": call.name}
    if isinstance(call.arguments, str):
        return item | {"type": "custom_tool_call", "input": call.arguments}
    return item | {"type": "function_call", "namespace": "collaboration", "arguments": json.dumps(call.arguments)}


def new_id(prefix):
    return f"{prefix}_{secrets.token_hex(12)}"
