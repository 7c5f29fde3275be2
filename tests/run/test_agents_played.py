"""Real coding agents are played to the same end with no network and no key, in another folder, on another day."""

import contextlib
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import httpx2
import pytest

from asgi_recorder import PlaybackMiss, playback
from tests.playback.echo import NOWHERE
from tests.run import task
from tests.run.network import RUN, OfflineShell, Shell
from tests.run.test_agents import AGENTS, MODEL_CALL
from tests.support.parts import program

CALLS = {"claude": 3, "codex": 4, "gemini": 3}  # Codex's first is its warm-up
NOTES = "buy milk\n"
BEHIND, AHEAD = "Etc/GMT+12", "Pacific/Kiritimati"  # these never have the same date


class Played(NamedTuple):
    file: Path
    first_request: dict
    shell: OfflineShell
    process: subprocess.Popen


def prepare(shell, name, zone, notes=NOTES):
    shell.env |= {"PATH": f"{shell.env['PATH']}:{Path(program(name)).parent}", "TZ": zone}
    shell.write("notes.txt", notes)
    shell.write("plan.txt", "go shopping\n")
    shell.direct("sh", "-c", "git init -q && git add . && git -c user.name=Tester -c user.email=$TZ commit -qm first")


def command(name):
    return program(name), *(task.PROMPT if word == "go" else word for word in AGENTS[name])


@pytest.fixture(scope="module")
def played(network, empty_network, tmp_path_factory):
    """With no network, agents wait long between their tries to fetch settings. So the other tests run meanwhile."""
    found = {}
    with contextlib.ExitStack() as processes:
        for name in CALLS:
            folder = tmp_path_factory.mktemp(name)
            shell, file = Shell(network, folder), folder / "recording.json"
            keys = ("ANTHROPIC_API_KEY", "CODEX_API_KEY", "GEMINI_API_KEY")
            shell.env |= dict.fromkeys(keys, f"sk-{task.MARK}-0123456789{name}")
            prepare(shell, name, BEHIND)
            assert shell.run("--playback", file, "--mode", "record", *command(name))[0] == task.ANSWER + "\n"
            (shell.folder / "notes.txt").unlink()
            first = next(
                one for one in network.take_seen() if MODEL_CALL.search(one["target"]) and task.PROMPT in one["body"]
            )

            offline = OfflineShell(empty_network, folder / "another/place")
            offline.folder = offline.folder.rename(offline.folder.with_name("elsewhere"))
            prepare(offline, name, AHEAD)
            started = offline.started(*RUN, "--playback", file, *command(name), stdin=subprocess.DEVNULL)
            found[name] = Played(file, first, offline, processes.enter_context(started))
        yield found


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_result_of_a_tool_is_a_miss_that_is_not_sent(played, shell, name):
    prepare(shell, name, AHEAD, notes="buy silk\n")
    _, said = shell.run("--playback", played[name].file, *command(name), code=None)
    assert f"played {CALLS[name] - 2} call" in said and "lacks 1 call" in said
    assert not (shell.folder / "copy.txt").exists()
    assert not [seen for seen in shell.network.take_seen() if MODEL_CALL.search(seen["target"])]


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_task_is_a_miss(played, name):
    first = played[name].first_request
    request = {key: value for key, value in json.loads(first["body"].encode("latin-1")).items() if key != "type"}
    body, url = json.dumps(request), NOWHERE + first["target"]
    with pytest.raises(PlaybackMiss, match=r"\+ Burn the notes"), playback(played[name].file):
        httpx2.post(url, content=body.replace("Copy the notes", "Burn the notes"))
    with playback(played[name].file):
        assert httpx2.post(url, content=body).status_code == 200


@pytest.mark.parametrize("name", CALLS)
def test_an_agent_comes_to_the_same_end(played, name):
    file, _, shell, process = played[name]
    out, said = process.communicate(timeout=200)
    assert (process.returncode, out) == (0, task.ANSWER + "\n"), said
    assert (shell.folder / "copy.txt").read_text() == NOTES
    assert f"played {CALLS[name]} calls" in said and not shell.database.exists()
    assert task.MARK not in file.read_text()
