"""Each command that gives a total says which calls it leaves out."""

import pytest

from asgi_recorder import annotated
from tests.cli.support import terminal
from tests.store.sqlite.support import stop
from tests.store.test_unread import post
from tests.support.asgi import CHAT, recorded

WORDS = "2 calls that could not be read (2 to api.openai.com/v1/[red]videos)"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("unread") / "calls.db"
    recorder, app = recorded(database=path, prices={"*": {"input": 1, "output": 1}})
    with recorder.capture(), annotated(run_id="film"):
        post(CHAT, "/v1/[red]videos", "/v1/[red]videos")
    stop(app)
    return str(path)


def shown(*arguments):
    with terminal(*arguments, columns=200) as screen:
        screen.finish()
        return " ".join(screen.text.split())


@pytest.mark.parametrize(
    "command",
    [
        ("stats",),
        ("stats", "--by", "model"),
        ("show", "film", "--run"),
        ("show", "film", "--run", "--summary"),
        ("export", "--run", "film", "--format", "html"),
    ],
)
def test_a_total_names_them(file, command):
    assert WORDS in shown(*command, "--file", file)


def test_the_table_of_runs_counts_them(file):
    assert "leave out 2 calls that could not be read" in shown("runs", "--file", file)


def test_a_limit_on_cost_cannot_be_checked(cli, file):
    result = cli("check", "--file", file, "--max-cost", "5")
    assert (result.code, result.lines[0]["unknown"]) == (1, [f"its cost leaves out {WORDS}"])
