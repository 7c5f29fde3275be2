"""What a newcomer reads: each command's help, and the next step after a slip."""

import re
import shlex

import click
import pytest

from tests.cli.support import SAMPLE, numbered, write_database
from tests.project.surface import PROGRAMS
from tests.support.asgi import recorded
from tests.support.servers import serve

COMMANDS = PROGRAMS["asgi-recorder"].commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_with_real_flags(cli, name):
    examples = re.findall(r"^ +asgi-recorder (.*)", cli(*name.split(), "--help").out, re.MULTILINE)
    assert examples
    for used, *arguments in map(shlex.split, examples):
        assert name in ("", used)
        assert not COMMANDS[used].make_parser(click.Context(COMMANDS[used])).parse_args(arguments)[1]


def test_the_list_of_commands_cuts_no_description_short(cli):
    lines = cli().out.partition("Commands:\n")[2].splitlines()
    assert len(lines) == len(COMMANDS) and not [line for line in lines if line.endswith("...")]


@pytest.fixture(scope="module")
def url():
    with serve(recorded(token="secret", read_token="reader", allow_local=False)[1]) as url:
        yield url


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("runs", "give its address with --url. To read a file, give --file.\n"),
        ("tail", "give its address with --url.\n"),
        ("runs --url URL --token wrong", "with --token or ASGI_RECORDER_TOKEN"),
        ("runs --url URL/elsewhere --token secret", "Give the dashboard's link"),
        ("runs --file absent.db", "Check the path."),
        ("runs --file LICENSE", "Give a database, or a JSONL or HAR file."),
        ("show zz --file SAMPLE", "Find an id with `list` or `runs`."),
        ("show", "See `asgi-recorder show --help`."),
        ("list history.db", "(history.db). See `asgi-recorder list --help`."),
        ("delete --all --url URL --token reader", "Give a --token that allows it."),
        ("lst", "See `asgi-recorder --help`."),
        ("view --port 0", "record a program with `run`"),
    ],
)
def test_a_slip_says_what_to_do_next(cli, url, arguments, advice, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    result = cli(*({"SAMPLE": SAMPLE}.get(word, word.replace("URL", url)) for word in arguments.split()))
    assert result.code and advice in result.err


def test_an_export_says_its_format_where_the_name_chose_none(cli, tmp_path):
    assert "as JSON lines; see --format" in cli("export", "--file", SAMPLE, "-o", tmp_path / "test.json").err
    assert "JSON lines" not in cli("export", "--file", SAMPLE, "-o", tmp_path / "calls.har").err


def test_with_no_service_the_advice_leads_to_what_run_recorded(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my state"))
    (tmp_path / "my state/asgi-recorder").mkdir(parents=True)
    write_database(tmp_path / "my state/asgi-recorder/records.db", *numbered(2))
    advised = shlex.split(cli("list").err.partition("recorded, add ")[2])
    assert len(cli("list", *advised).ids) == 2
