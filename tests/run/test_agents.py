"""Real coding agents send the same under `run` as without it, and a session of each is shown as it went."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.run import session
from tests.run.network import KEY
from tests.support.parts import program

AGENTS = {
    "claude": ("-p", "go", "--allowedTools", "Bash"),
    "codex": ("exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "go"),
    "gemini": ("-p", "go", "--yolo", "--skip-trust", "-m", "gemini-2.5-flash"),
    "opencode": ("run", "-m", "anthropic/claude-sonnet-4-5", "go"),
}
MODEL_CALL = re.compile(r"/v1/messages|/v1/responses|enerateContent")
# What differs between any two runs of an agent: ids, hashes of them, times, and the order of Gemini CLI's two skills.
CHANGING = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32,64}\b|ses_\w+|msg_\w{20,}|cch=\w+|"
    r"\b1\d{9}(\d{3})?(\.\d+)?\b|(?<=_)1\d{12}|Wall time:? [\d.]+|PGID: \d+|Bash=\d+|"
    r"<skill>.*?</skill>|antigravity-support|skill-creator"
)
OWN_TO_A_CONNECTION = ("content-length", "sec-websocket-key")


def comparable(request):
    headers = [(name, CHANGING.sub("", value)) for name, value in request["headers"]]
    body = request["body"] and json.dumps(json.loads(request["body"].encode("latin-1")), sort_keys=True)
    kept = [header for header in headers if header[0].lower() not in OWN_TO_A_CONNECTION]
    return request["host"], request["method"], request["target"], sorted(kept), CHANGING.sub("", body)


def both_ways(shell, name, *more):
    """The model calls, and where all else went. Each way begins with the same empty folders."""
    shell.env["PATH"] += f":{Path(program(name)).parent}"
    shell.env = {"ANTHROPIC_API_KEY": "sk-ant-made-up", "CODEX_API_KEY": KEY, "GEMINI_API_KEY": "made-up"} | shell.env
    results = []
    for way in (shell.direct, shell.run):
        for folder in (shell.home, shell.folder):
            shutil.rmtree(folder)
            folder.mkdir()
        out, shell.said = way(program(name), *AGENTS[name], *more)
        seen = shell.network.take_seen()
        calls = sorted(comparable(request) for request in seen if MODEL_CALL.search(request["target"]))
        places = {(request["host"], request["method"], request["target"]) for request in seen}
        # Claude Code opens a connection ahead of time with this, unless it has a proxy.
        places.discard(("api.anthropic.com", "HEAD", "/api/hello"))
        results.append((out, (shell.folder / "proof.txt").exists(), places, calls))
    assert results[1] == results[0]
    return results[1]


@pytest.mark.parametrize(
    ("name", "upstream", "count"),
    [
        ("claude", "api.anthropic.com:443", 2),
        ("gemini", "generativelanguage.googleapis.com:443", 2),
        ("opencode", "api.anthropic.com:443", 3),  # one more asks for a title
    ],
)
def test_an_agent_sends_the_same_and_each_call_is_recorded_once(shell, name, upstream, count):
    out, has_run_its_tool, _, calls = both_ways(shell, name)
    assert (out, has_run_its_tool, len(calls)) == ("hello\n", True, count)
    assert [(record.upstream, record.state) for record in shell.records()] == [(upstream, "completed")] * count
    assert max(conversation["count"] for conversation in shell.cli("conversations")) == 2
    assert "--intercept" not in shell.said


def test_codex_keeps_its_websocket_and_shows_as_one_conversation_with_a_cost(shell):
    del shell.env["ASGI_RECORDER_COST"]
    out, has_run_its_tool, _, calls = both_ways(shell, "codex")
    assert (out, has_run_its_tool) == ("hello\n", True)
    assert [(method, headers) for _, method, _, headers, _ in calls[1:]] == [
        ("MESSAGE", [("is-compressed", "True")])
    ] * 3
    shape = ("websocket", "POST", "/v1/responses", "responses", 200, "completed", True)
    records = shell.records()
    assert [(r.transport, r.method, r.url, r.api, r.status_code, r.state, r.streamed) for r in records] == [shape] * 3
    (conversation,) = shell.cli("conversations")
    assert (conversation["title"], conversation["count"], conversation["tokens"]["input"]) == ("go", 3, 3000)
    assert conversation["cost"] == pytest.approx(sum(record.cost for record in records)) and conversation["cost"] > 0


def test_claude_code_obeys_a_policy_that_denies_its_shell(shell):
    shell.env["ANTHROPIC_API_KEY"] = "sk-ant-made-up-with-policy"
    _, has_run_its_tool, places, calls = both_ways(shell, "claude")
    assert ("api.anthropic.com", "GET", "/api/claude_code/settings") in places and not has_run_its_tool
    assert [record.url for record in shell.records()] == ["/v1/messages"] * len(calls)


@pytest.mark.parametrize(
    ("name", "others", "failed_tools"),
    [
        ("claude", ["compaction"], ["Bash"]),
        ("codex", ["compaction"], ["exec"]),
        ("gemini", [], ["run_shell_command"]),  # it compacts only between the user's turns
        ("opencode", ["side", "compaction"], []),  # it does not send a command's exit code
    ],
)
def test_a_session_is_one_run_with_its_retry_sub_agents_and_compaction(shell, name, others, failed_tools):
    del shell.env["ASGI_RECORDER_COST"]
    shell.env["PATH"] += f":{Path(program(name)).parent}"
    shell.env |= dict.fromkeys(("ANTHROPIC_API_KEY", "CODEX_API_KEY", "GEMINI_API_KEY"), f"sk-{session.MARK}-{name}")
    out, _ = shell.run(program(name), *(session.PROMPT if word == "go" else word for word in AGENTS[name]))
    assert out.endswith(session.ANSWER + "\n")

    records = shell.records()
    (run,) = shell.cli("show", records[-1].id, "--run")
    models, tools = ([step for step in run["steps"] if step["kind"] == kind] for kind in ("model", "tool"))
    assert (run["state"], run["partial"], run["title"].strip('"')) == ("completed", False, session.PROMPT)
    assert sorted(step["id"] for step in models) == sorted(record.id for record in records)
    assert run["tokens"]["input"] == sum(record.usage["input_tokens"] for record in records if record.usage)
    assert run["cost"] == pytest.approx(sum(record.cost or 0 for record in records))

    (refused,) = (step for step in models if step["failed"])
    assert [(step["retry_of"], step["conversation"]) for step in models if step["retry_of"]] == [
        (refused["id"], refused["conversation"])
    ]
    assert [step["role"] for step in models if step["role"] not in ("main", "subagent")] == others
    assert [step["name"] for step in tools if step["failed"]] == failed_tools
    assert run["tool_errors"] == len(failed_tools)
    sent = {record.id: record.request for record in records}
    for task in session.TASKS:
        (tool,) = (step for step in tools if task in step["arguments"])
        nested = [step for step in models if step["parent"] == tool["key"]]
        assert {(step["role"], step["depth"]) for step in nested} == {("subagent", 1)}
        assert task in sent[nested[-1]["id"]]
    assert "compaction" not in [conversation["role"] for conversation in run["conversations"]]
    assert all(bool(step["parent"]) == (step["role"] == "subagent") for step in models)
