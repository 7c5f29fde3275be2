"""The manual's snippets run, against servers of our own in place of those that they name."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from gzip import compress
from pathlib import Path
from types import SimpleNamespace

import click
import httpx2
import pytest

from tests.project.surface import PROGRAMS, keys
from tests.support.asgi import CHAT, FEED, question, recorded
from tests.support.docs import blocks
from tests.support.models import demo_model
from tests.support.parts import ROOT, program
from tests.support.postgres import fresh_database
from tests.support.runs import agent_run, play, provider
from tests.support.servers import spawn, wait_until
from tests.support.valkey import Valkey

SERVICE, LLAMA_SERVER, REDIS = "http://127.0.0.1:8000", "http://127.0.0.1:8080", "redis://127.0.0.1:6379/0"
POSTGRES = "postgresql://recorder@db/traffic"
OLLAMA, OPENAI = "http://127.0.0.1:11434", "https://api.openai.com"

NOT_RUN_HERE = {
    r"pip install '(\.\[|asgi-recorder\[)": "tests/package installs each extra",
    r"scripts/run\b": "tests/example runs the example",
    r"scripts/test\b": "it runs these tests",
    r"ASGI_RECORDER_TOKEN=\S+ vllm ": "tests/hosts loads the class as vLLM does",
    r"asgi-recorder playback |OPENAI_BASE_URL=.* java ": "tests/run/test_playback.py serves a file to a client",
    r"pip install xllamacpp ": "it needs a GPU",
    r"gguf-engine check-gpu": "tests/engine/test_gpu.py runs it on software Vulkan",
    r"gguf-engine serve unsloth/": "it downloads 2.5 GB; tests/engine has a hub of its own",
    r"\.venv/bin/python -m benchmarks\.|python3\.12 -m venv \.\./mitmproxy ": "a benchmark",
}
OTHER_LANGUAGES = {
    "sql": "tests/store/sqlite/test_format.py",
    "yaml": "tests/engine/test_docs.py",
    "nginx": "tests/hosts/test_stacks.py",
    "toml": "Codex's own file",
    "text": "output, a diagram, a Prometheus query, and the ACL of tests/store/test_redis_recovery.py",
}
SERVES = r"asgi-recorder (view|proxy) |gguf-engine serve |llama-server "
FOLLOWS = r"asgi-recorder tail |curl -N "

BEFORE = """
from starlette.applications import Starlette
from starlette.routing import Route
from tests.support.asgi import CHAT, host, question

class Chat:
    __call__ = staticmethod(host())

app = Starlette(routes=[Route(CHAT, Chat(), methods=["POST"])])
"""
AFTER = """
from starlette.testclient import TestClient

with TestClient(app) as visitor:
    asked = {"model": "m", "messages": [{"role": "user", "content": "a@b.example"}], "max_tokens": 2}
    assert visitor.post(CHAT, json=asked).status_code == 200
    if "ask" in globals():
        assert visitor.get("/ask?q=Hi").status_code == 200
        (call,) = visitor.portal.call(lambda: recorder.records(direction="outbound"))
        assert visitor.portal.call(calls_of_the_same_request, call) == [call] and call.annotations == {"user": "u-17"}
"""
STAND_INS = {
    "claude": """#!/bin/sh
curl --fail "$ANTHROPIC_BASE_URL/v1/messages" -H 'Content-Type: application/json' \
    -d '{"model": "small", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}'
""",
    "agent.py": """import os, httpx2
body = {"model": "small", "prompt": "Hi", "max_tokens": 2}
httpx2.post(os.environ["OPENAI_BASE_URL"] + "/completions", json=body, timeout=120).raise_for_status()
""",
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The example service with a conversation in it, a Valkey, a llama-server, and the files that snippets name."""
    with (
        spawn(sys.executable, "-m", "example_app", "--port", "{port}") as service,
        Valkey(tmp_path_factory.mktemp("valkey")) as valkey,
        fresh_database() as postgres,
        spawn(program("llama-server"), "-m", demo_model(), "--port", "{port}", "-c", "512", "-t", "1") as llama_server,
    ):
        ours = dict.fromkeys((SERVICE, OLLAMA, OPENAI), service.url) | {LLAMA_SERVER: llama_server.url}
        ours |= {REDIS: valkey.url, POSTGRES: postgres}
        asyncio.run(play(recorded(provider, database=postgres)[1], agent_run(turns=1, size=0.01)))
        named = re.compile("|".join(map(re.escape, ours)))

        def localise(code):
            assert "://" not in named.sub("", code), "an example would call another server"
            return named.sub(lambda match: ours[match[0]], code)

        def chat(**more):
            asked = json.loads(question(model="small", max_tokens=2)) | more
            return httpx2.post(service.url + CHAT, json=asked, timeout=120).raise_for_status().json()

        def get(path):
            return httpx2.get(service.url + path, timeout=120).raise_for_status()

        asked = [{"role": "system", "content": "It is 10:00."}, {"role": "user", "content": "Name a tall tree."}]
        asked.append(chat(messages=asked, max_tokens=20)["choices"][0]["message"])
        chat(messages=[{"role": "system", "content": "It is 10:01."}, *asked[1:], {"role": "user", "content": "Why?"}])

        folder, jsonl, har = tmp_path_factory.mktemp("files"), get(f"{FEED}/export"), get(f"{FEED}/export?format=har")
        files = dict.fromkeys(("history.jsonl", "history.jsonl.1", "small.jsonl"), jsonl.content)
        files |= {"history.jsonl.1.gz": compress(jsonl.content), "small.har": har.content}
        files |= {"from-a-colleague.har": har.content, **{name: text.encode() for name, text in STAND_INS.items()}}
        files["your_app.py"] = files["agent.py"]
        files["history.db"] = (ROOT / "tests/store/sqlite/version-1.db").read_bytes()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "claude").chmod(0o700)
        (folder / "model.gguf").symlink_to(demo_model())

        folders = (folder, Path(sys.executable).parent, Path(program("llama-server")).parent, os.environ["PATH"])
        env = os.environ | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TOKEN", "KEY"), "none")
        env |= {"ASGI_RECORDER_URL": service.url, "PYTHONPATH": str(ROOT), "PATH": os.pathsep.join(map(str, folders))}
        env |= {"ANTHROPIC_BASE_URL": service.url, "OPENAI_BASE_URL": f"{service.url}/v1"}
        last = json.loads(jsonl.text.splitlines()[-1])["id"]
        yield SimpleNamespace(localise=localise, chat=chat, get=get, env=env, folder=folder, last=last)


# These recipes need a project around them, which tests/hosts gives them.
@pytest.mark.parametrize(
    "block",
    [block for block in blocks("python") if block.heading not in ("Django", "Quart", "SGLang")],
    ids=lambda block: f"{block.page}: {block.heading}",
)
def test_python_runs(block, world, tmp_path):
    (tmp_path / "model.gguf").symlink_to(demo_model())
    code = BEFORE + world.localise(block.code) + AFTER
    with spawn(sys.executable, "-u", "-c", code, cwd=tmp_path, env=world.env, wait=False) as running:
        # One that follows the feed never ends. It has worked when it has printed a record's duration.
        while ".follow(" in block.code and running.process.poll() is None:
            world.chat()
            if re.search(r"^\S+ \d+\.\d+$", running.output, re.MULTILINE):
                return
        assert running.process.wait(200) == 0, running.output
        assert "was lost" not in running.output


def shell_lines():
    for block in blocks("sh"):
        exports = ""
        for line in block.code.replace("\\\n", " ").splitlines():
            if line := re.sub(r"(^|\s+)#.*", "", line):
                if line.startswith("export "):
                    exports += f"{line}; "
                else:
                    yield exports, line


LINES = [one for one in dict.fromkeys(shell_lines()) if not any(re.match(start, one[1]) for start in NOT_RUN_HERE)]


@pytest.mark.parametrize("line", [line for _, line in LINES if not re.match(f"{SERVES}|{FOLLOWS}", line)])
def test_a_command_that_ends_succeeds(line, world):
    if line.startswith(("curl ", "jq ")):
        program(line.split()[0])
    command = world.localise(line).replace("curl ", "curl --fail ", 1)
    options = {"cwd": world.folder, "env": world.env, "capture_output": True, "text": True, "timeout": 200}
    result = subprocess.run(command, shell=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " run " not in line or "asgi-recorder: 1 call;" in result.stderr


@pytest.mark.parametrize("line", [line for _, line in LINES if re.match(FOLLOWS, line)])
def test_a_command_that_follows_the_feed_shows_a_new_request(line, world):
    with spawn("sh", "-c", f"exec {world.localise(line)}", env=world.env, wait=False) as running:
        wait_until(lambda: world.chat(user="a-new-user") and "a-new-user" in running.output, 120)


@pytest.mark.parametrize(("exports", "line"), [one for one in LINES if re.match(SERVES, one[1])])
def test_a_command_that_serves_answers(exports, line, world):
    # The demo model was not trained for a coding agent's context.
    command = re.sub(r" --port \d+", "", world.localise(line)).replace("65536", "1024")
    script, env = f"{exports}exec {command} --port {{port}}", world.env | {"ASGI_RECORDER_TOKEN": "secret"}
    with spawn("sh", "-c", script, cwd=world.folder, env=env) as running:
        url = running.url + (FEED if " view " in line else "/v1/models")
        headers = {"Authorization": "Bearer secret"}
        wait_until(lambda: httpx2.get(url, headers=headers, timeout=120).status_code != 503, 120)
        assert '"id"' in httpx2.get(url, headers=headers, timeout=120).raise_for_status().text


def test_commands_that_are_not_run_have_only_real_flags_and_no_reason_is_stale():
    lines = [line for _, line in shell_lines()]
    assert [start for start in NOT_RUN_HERE if not any(re.match(start, line) for line in lines)] == []
    for name_of_program, name, *arguments in (shlex.split(line) for line in lines if line.startswith((*PROGRAMS,))):
        command = PROGRAMS[name_of_program].commands[name]
        assert not command.make_parser(click.Context(command)).parse_args(arguments)[1]


@pytest.mark.parametrize("block", list(blocks("json")), ids=lambda block: block.page)
def test_a_sample_reply_has_only_real_keys(block, world):
    routes = {"conversations.md": f"{FEED}/{world.last}/changes", "feed.md": f"{FEED}/{world.last}/turns"}
    routes["context.md"] = f"{FEED}/{world.last}/context"
    real = set(keys(world.get(routes.get(block.page, "/health")).json()))
    # These come only with a tool call, and with an error.
    optional = {"parts.id", "parts.name", "parts.arguments", "parts.details"}
    sample = {key for key in keys(json.loads(block.code)) if not key.startswith("errors.")}
    assert sample - optional <= real


def test_no_snippet_is_in_a_language_that_no_test_reads():
    assert {block.language for block in blocks()} == {"python", "sh", "json", *OTHER_LANGUAGES}
