"""Made-up traffic for the overview: priced calls of several tenants, and an agent that wastes money."""

import math
import random

from asgi_recorder import Record, annotated
from tests.dashboard.agents import Agent, result, tool
from tests.support.asgi import CHAT, chat_reply, question

RATES = {"claude-sonnet-4-5": 3, "gpt-5-mini": 0.8, "claude-haiku-4-5": 1, "gemini-2.5-flash": 0.5}
TENANTS = ("acme", "acme", "acme", "globex", "globex", "initech", "umbrella", None)
ASKED = ("Summarise this contract", "Answer the ticket about a refund", "Review this change", "Draft the release notes")
STUCK = "Find out why the nightly build fails."


def priced(number, at, cost=0.25, input=1000, output=100, cached=0, model="m", **fields):
    text = f"{ASKED[number % len(ASKED)]} ({number})"
    known = {
        "id": f"call-{number}",
        "url": CHAT,
        "api": "chat",
        "status_code": 200,
        "duration_ms": 100.0,
        "request": question(text, model).decode(),
        "response": chat_reply(f"Answer {number}").decode(),
        "tokens": {"input": input, "output": output, "cached": cached},
    }
    return Record(**known | fields, model=model, cost=cost, started_at=at, timestamp=int(at))


def busy_days(until, days=7, count=3000):
    """Oldest first. Most calls are made in the daytime."""
    chance, records = random.Random(1), []
    times = (until - chance.random() * days * 86400 for _ in range(2 * count))
    for number, at in enumerate(sorted(at for at in times if chance.random() < 0.5 - 0.4 * math.cos(at / 13751))):
        (model,) = chance.choices(list(RATES), (4, 4, 2, 2))
        tenant, input, output = chance.choice(TENANTS), int(chance.lognormvariate(9, 0.7)), chance.randint(80, 900)
        cached = int(input * chance.uniform(0.1, 0.5 + 0.15 * RATES[model]))
        notes = {"tenant": tenant} if tenant else {}
        fields = {"annotations": notes, "labels": notes, "duration_ms": output * chance.uniform(3, 5) * RATES[model]}
        if chance.random() < 0.02:
            fields |= {"state": "failed", "status_code": 429, "tokens": None, "response": None}
        cost = None if "state" in fields else RATES[model] * (input - 0.9 * cached + 5 * output) / 1e6
        records.append(priced(number, at, cost, input, output, cached, model, **fields))
    return records


async def get_stuck(client, name="read_log", seconds=0):
    """One run with a large result, and then a loop."""
    agent, read = Agent(client, "You fix builds.", tools=(name, "rerun")), tool(name, job="nightly")
    with annotated(run_id="nightly-fix", tenant="acme"):
        await agent.say(STUCK, read, seconds=seconds)
        last = result(read, "Linking the module failed after a long while.\n" * 150)
        for _ in range(4):
            await agent.say([last], again := tool("rerun", job="nightly"), seconds=seconds)
            last = result(again, "The job is locked.")
        await agent.say([last], "The job stays locked, so I cannot run it again.", seconds=seconds)
