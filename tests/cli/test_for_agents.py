"""The commands of docs/for-agents.md, on a store of many runs, one of which has 150 turns and fails."""

import dataclasses
import json
import re
import shlex
from types import SimpleNamespace

import pytest

from tests.cli.support import COMMAND, numbered, write_database
from tests.support.parts import ROOT
from tests.support.runs import START, agent_run, as_records
from tests.support.servers import spawn

PAGE = (ROOT / "docs/for-agents.md").read_text()
TASKS = {part.partition("\n")[0]: re.findall("^asgi-recorder (.*)", part, re.M) for part in PAGE.split("\n## ")[1:]}
RUN, MISSES = "0b9c6a52-7d1e-4f7a-9a40-5c3e8d21f6b4", {20, 75, 140}
FAILURE = {"state": "failed", "status_code": 400, "response": None, "usage": None, "tokens": None}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """After the long run come 120 that got over a 429."""
    exchanges = list(agent_run(0, 150, size=0.1, misses=MISSES))
    records = [dataclasses.replace(record, run_id=RUN) for record in as_records(exchanges, "long")]
    error = json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": "prompt is too long"}})
    records[-1] = dataclasses.replace(records[-1], **FAILURE, error=error)
    for record in numbered(120, START + 1000, step=10):
        refused = FAILURE | {"status_code": 429, "id": f"first-{record.id}", "started_at": record.started_at - 1}
        records += [dataclasses.replace(record, run_id=f"job-{record.id}", **more) for more in (refused, {})]
    file = write_database(tmp_path_factory.mktemp("agents") / "records.db", *records)
    with spawn(*COMMAND, "view", file, "--port", "{port}", "--token", "secret") as viewer:
        options = {"file": ("--file", file), "service": ("--url", viewer.url, "--token", "secret")}
        yield SimpleNamespace(options=options, exchanges=exchanges)


@pytest.fixture(params=["file", "service"])
def do(request, cli, store):
    """Finds the failed run, and then does a task for it. `call` chooses an id from the answers so far."""

    def do(task, call=lambda results: "150"):
        results = []
        for line in dict.fromkeys([TASKS["Find the failed run"][0], *TASKS[task]]):
            line = line.replace("RUN", results[0].ids[-1][-6:]) if results else line
            line = line.replace("CALL", call(results)) if "CALL" in line else line
            results.append(cli(*shlex.split(line), *store.options[request.param]))
            assert results[-1].code == 0, results[-1].err
        if task != "Ask for anything else":
            assert len(results) <= 3 and sum(len((one.out + one.err).encode()) for one in results) <= 8000
        return results[1:]

    return do


def test_the_page_has_no_other_commands():
    assert len(TASKS) == 5 and sum(map(len, TASKS.values())) == PAGE.count("\nasgi-recorder ")


def test_find_the_failed_run(do):
    ((summary,),) = (result.lines for result in do("Find the failed run"))
    assert (summary["id"], summary["state"], summary["count"]) == (RUN, "failed", 150) and "cut" not in summary
    assert [(call["id"], call["error"]) for call in summary["failed_calls"]] == [("long-150", "prompt is too long")]


def test_name_the_failing_tool(do, store):
    (result,) = do("Name the failing tool")
    failures = [(number, one) for number, one in enumerate(store.exchanges, 1) if one.failed_tools]
    names, (number, exchange) = [one.failed_tools[0] for _, one in failures], failures[-1]
    tool = result.lines[0]["failed_tools"][-1]
    assert (tool["name"], tool["count"], tool["id"]) == (names[-1], names.count(names[-1]), f"long-{number}")
    assert tool["result"][:30] == json.loads(exchange.request)["messages"][-1]["content"][0]["content"][:30]
    assert f"leaves out {len(set(names)) - 3} of failed_tools" in result.err


def test_say_what_filled_the_context(do):
    for result in do("Say what filled the context", call=lambda results: "long-149"):
        assert result.lines[0]["parts"][0]["kind"] in ("tool_results", "assistant") and "estimates" in result.err


def test_say_why_the_cache_missed(do):
    def first_miss(results):
        return next(one["id"] for one in results[-1].lines[0]["findings"] if one["kind"] == "cache_miss")

    summary, diff = do("Say why the cache missed", first_miss)
    assert summary.lines[0]["misses"] == len(MISSES) and "clock" in summary.out
    assert "changed in the system prompt" in diff.out and "+ The time is 10:0" in diff.out


def test_ask_for_anything_else(do):
    runs, calls, call = do("Ask for anything else")
    assert runs.ids[0] == RUN and [id[:5] for id in calls.ids] == ["long-"] * 5 and "too long" in call.lines[0]["error"]
