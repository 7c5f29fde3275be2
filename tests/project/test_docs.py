"""The manual names all that is public, its links lead somewhere, and its examples run."""

import dataclasses
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import httpx2
import pytest

import gguf_engine
from asgi_recorder import Record, Recorder
from asgi_recorder._cli.main import commands
from asgi_recorder._records.filters import NAMES as FILTERS
from asgi_recorder._settings import Settings
from gguf_engine._cli import cli as engine_commands
from tests.project.test_surface import PUBLIC
from tests.support.asgi import CHAT, FEED, question
from tests.support.docs import PAGES, blocks
from tests.support.models import demo_model
from tests.support.parts import ROOT, program
from tests.support.servers import spawn
from tests.support.valkey import Valkey

PROGRAMS = {"asgi-recorder": commands, "gguf-engine": engine_commands}
SERVICE, LLAMA_SERVER, REDIS = "http://127.0.0.1:8000", "http://127.0.0.1:8080", "redis://127.0.0.1:6379/0"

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

with TestClient(app) as client:
    asked = {"model": "m", "messages": [{"role": "user", "content": "a@b.example"}], "max_tokens": 2}
    assert client.post(CHAT, json=asked).status_code == 200
"""


def undocumented(names, *pages):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code)]


def flags(group):
    options = [option for command in group.commands.values() for option in command.params]
    return [*group.commands, *(name for option in options if isinstance(option, click.Option) for name in option.opts)]


def test_every_keyword_field_filter_and_route_is_documented():
    assert undocumented(["no_such_keyword"], "configuration") == ["no_such_keyword"]
    assert not undocumented([item.name for item in dataclasses.fields(Settings)], "configuration")
    assert not undocumented([item.name for item in dataclasses.fields(Record) if item.name != "abridged"], "feed")
    assert not undocumented(
        [*FILTERS, *(f"{{path}}/{route}" for route in [*Recorder()._feed._routes, "ui"] if route)], "feed"
    )
    assert not undocumented(" ".join(PUBLIC.values()).split(), *(page.stem for page in PAGES[1:]))


def test_every_command_and_flag_is_documented():
    assert not undocumented(flags(commands), "command-line", "outbound", "run")
    # The engine's page lists keywords, and says that each is a flag too.
    keywords = {f"--{name.replace('_', '-')}" for name in inspect.signature(gguf_engine.create_app).parameters}
    assert not undocumented(set(flags(engine_commands)) - keywords, "engine", "models")


def test_every_keyword_and_route_of_the_engine_is_documented():
    paths = {
        route.path.removeprefix("/engines").partition("/{")[0] for route in gguf_engine.create_app(demo_model()).routes
    }
    assert not undocumented([*inspect.signature(gguf_engine.create_app).parameters, *paths], "engine", "models")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], anchor


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The example service with a record in it, a Valkey and a llama-server. Gives what points an example at them."""
    with (
        spawn(sys.executable, "-m", "example_app", "--port", "{port}") as service,
        Valkey(tmp_path_factory.mktemp("valkey")) as valkey,
        spawn(program("llama-server"), "-m", demo_model(), "--port", "{port}", "-c", "512", "-t", "1") as llama_server,
    ):
        ours = {SERVICE: service.url, LLAMA_SERVER: llama_server.url, REDIS: valkey.url}
        named = re.compile("|".join(map(re.escape, ours)))

        def localise(code):
            assert "://" not in named.sub("", code), "an example would call another server"
            return named.sub(lambda match: ours[match[0]], code)

        def chat():
            asked = json.loads(question(model="small", max_tokens=2))
            httpx2.post(service.url + CHAT, json=asked, timeout=120).raise_for_status()

        chat()
        keys = {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none", "TOKEN": "none"}
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | keys | {"ASGI_RECORDER_URL": service.url, "PYTHONPATH": str(ROOT), "PATH": search_path}
        yield localise, chat, env


# These recipes need a project around them, which tests/hosts gives them.
@pytest.mark.parametrize(
    "block",
    [block for block in blocks("python") if block.heading not in ("Django", "Quart", "SGLang")],
    ids=lambda block: f"{block.page}: {block.heading}",
)
def test_python_examples_run(block, world, tmp_path):
    localise, chat, env = world
    (tmp_path / "model.gguf").symlink_to(demo_model())
    command = [sys.executable, "-u", "-c", BEFORE + localise(block.code) + AFTER]
    with (tmp_path / "output").open("w+") as output:
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=output, stderr=output)
        try:
            # One that follows the feed never ends. It has worked when it has printed a record's duration.
            while ".follow(" in block.code and process.poll() is None:
                chat()
                if re.search(r"^\S+ \d+\.\d+$", Path(output.name).read_text(), re.MULTILINE):
                    return
            assert process.wait(200) == 0, Path(output.name).read_text()
            assert "was lost" not in Path(output.name).read_text()
        finally:
            process.kill()
            process.wait()


def shell_lines(*programs):
    for block in blocks("sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            if line.startswith(tuple(f"{name} " for name in programs)):
                yield line


@pytest.mark.parametrize("line", list(shell_lines(*PROGRAMS)))
def test_commands_in_examples_have_only_real_flags(line):
    name_of_program, name, *arguments = shlex.split(line, comments=True)
    command = PROGRAMS[name_of_program].commands[name]
    _, extra, _ = command.make_parser(click.Context(command)).parse_args(arguments)
    assert not extra


@pytest.mark.parametrize(
    "line",
    [one for one in shell_lines("asgi-recorder", "curl") if not re.search(r" (tail|view|proxy|replay|run|-N)\b", one)],
)
def test_commands_that_read_a_service_or_a_file_run(line, world, tmp_path):
    localise, _, env = world
    for name in ("history.jsonl", "history.jsonl.1"):
        (tmp_path / name).write_bytes(httpx2.get(localise(f"{SERVICE}{FEED}/export")).content)
    command = localise(line).replace("curl ", "curl --fail ", 1)
    result = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
