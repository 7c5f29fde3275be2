"""The manual names all that is public, and its links lead somewhere."""

import dataclasses
import inspect
import re

import click
import pytest

import gguf_engine
from asgi_recorder import Record, Recorder
from asgi_recorder._record.filters import NAMES as FILTERS
from tests.project.surface import PROGRAMS, keywords
from tests.project.test_surface import PUBLIC
from tests.support.docs import PAGES, REFERENCE
from tests.support.models import demo_model
from tests.support.parts import ROOT


def undocumented(names, *pages):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code)]


def flags(group):
    options = [option for command in group.commands.values() for option in command.params]
    return [*group.commands, *(name for option in options if isinstance(option, click.Option) for name in option.opts)]


def test_every_keyword_field_filter_and_route_is_documented():
    assert undocumented(["no_such_keyword"], "configuration") == ["no_such_keyword"]
    assert not undocumented(keywords(), "configuration")
    assert not undocumented([item.name for item in dataclasses.fields(Record) if item.name != "abridged"], "feed")
    assert not undocumented(
        [*FILTERS, *(f"{{path}}/{route}" for route in [*Recorder().app._routes, "ui"] if route)], "feed"
    )
    assert not undocumented(" ".join(PUBLIC.values()).split(), *(page.stem for page in REFERENCE))


def test_every_command_and_flag_is_documented():
    assert not undocumented(flags(PROGRAMS["asgi-recorder"]), "command-line", "outbound", "run")
    # The engine's page lists keywords, and says that each is a flag too.
    from_keywords = {f"--{name.replace('_', '-')}" for name in inspect.signature(gguf_engine.create_app).parameters}
    assert not undocumented(set(flags(PROGRAMS["gguf-engine"])) - from_keywords, "engine", "models")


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
