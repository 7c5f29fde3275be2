"""An agent whose replies and counts the test chooses, and prompts whose true shares are known."""

import json
import secrets

from tests.support.asgi import CHAT, call, get, recorded
from tests.support.runs import provider

PRICES = {"*": {"input": 3, "output": 15, "cached": 0.3, "cache_write": 3.75}}
_OPTIONS = {"prices": PRICES, "include": ["*"]}


def message(role, content):
    return {"role": role, "content": content}


def tool(name, description=""):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def calling(name, arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}1", "type": "function", "function": function}


def words(count):
    """About as many tokens."""
    return "the old house stood by a river " * (count // 7)


class Service:
    def __init__(self, app=None, **options):
        self.recorder, self.app = (None, app) if app else recorded(provider, **_OPTIONS | options)

    async def send(self, request, reply, path=CHAT, status=200, run="run"):
        """Returns the record's id."""
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        reply = status, "application/json", json.dumps(reply).encode()
        await call(self.app, "POST", path, body, {"helicone-session-id": run}, reply=reply)
        return (await self.recorder.records(limit=1))[0].id

    async def ask(self, route):
        reply = await get(self.app, route)
        assert reply.status == 200, reply.body
        return reply.json()

    async def parts(self, id):
        """By their kinds and names. They must add up."""
        context = await self.ask(f"/{id}/context")
        counts = [part["tokens"] for part in context["parts"]]
        assert sum(counts) == context["tokens"] and counts == sorted(counts, reverse=True)
        assert all(type(count) is int and count > 0 for count in counts)
        return {": ".join(filter(None, (part["kind"], part["name"]))): part["tokens"] for part in context["parts"]}


class Agent:
    """One conversation of chat completions. Unless it is told otherwise, a prompt has a token for four bytes."""

    def __init__(self, service, tools=(), run="run", model="m"):
        self.service, self.ids, self.system = service, [], "Be brief."
        self.history = [message("user", f"Fix bug {secrets.token_hex(8)}")]
        self._settings, self.run = {"model": model, "tools": list(tools)}, run

    async def turn(self, *calls, result="done", input=None, cached=None, finish="stop", status=200, **settings):
        """The reply makes these calls, and each gets the result. After one that makes none, the user goes on."""
        request = self._settings | settings | {"messages": [message("system", self.system), *self.history]}
        said = message("assistant", f"Answer {secrets.token_hex(30)}") | ({"tool_calls": calls} if calls else {})
        usage = {"prompt_tokens": input or len(json.dumps(request)) // 4, "completion_tokens": 20}
        usage |= {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
        reply = {"id": secrets.token_hex(9), "choices": [{"message": said, "finish_reason": finish}], "usage": usage}
        reply = reply if status == 200 else {"error": {"message": "Later."}}
        self.ids.append(await self.service.send(request, reply, status=status, run=self.run))
        if status == 200:
            results = [message("tool", result) | {"tool_call_id": one["id"]} for one in calls]
            self.history += [said, *(results or [message("user", f"Go on {secrets.token_hex(8)}")])]

    async def findings(self):
        return (await self.service.ask(f"/runs/{self.run}"))["findings"]


async def share_error(service, count, texts):
    """The largest error of a part's share, in points, for a prompt of five texts in the demo model's template."""
    system, definition, question, answer, result = texts
    called, offered = calling("read", '{"path": "a.txt"}'), tool("read", definition)
    history = [message("system", system), message("user", question), message("assistant", answer)]
    history += [message("assistant", None) | {"tool_calls": [called]}, message("tool", result)]
    history[-1]["tool_call_id"] = called["id"]
    framing = 5
    true = {
        "system": count(system) + framing,
        "tool_definitions: read": count(f"- read: {definition}") + framing,
        "user": count(question) + framing,
        "assistant": count(answer) + count(f"<tool_call>{json.dumps(called['function'])}</tool_call>") + 2 * framing,
        "tool_results: read": count(result) + framing,
    }
    total = sum(true.values())
    reply = {"choices": [{"message": message("assistant", "Yes")}], "usage": {"prompt_tokens": total}}
    found = await service.parts(await service.send({"model": "m", "messages": history, "tools": [offered]}, reply))
    assert found.keys() == true.keys() and sum(found.values()) == total
    return max(abs(found[name] - true[name]) for name in true) / total * 100
