import concurrent.futures
import json
import stat
import subprocess
import sys

import pytest

from asgi_recorder import Recorder
from tests.support.asgi import FEED, call, get, memory, question, recorded, shut_down
from tests.support.parts import ROOT


async def save(app, *models):
    for model in models:
        await call(app, body=question(model=model))
    await shut_down(app)


def models(*paths):
    return [json.loads(line)["model"] for path in paths for line in path.read_text().splitlines()]


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True, check=True
    )


async def test_the_file_is_the_jsonl_export_is_private_and_outlives_delete(tmp_path):
    path = tmp_path / "history.jsonl"
    path.touch(0o644)
    _, app = recorded(save_to=path)
    await save(app, "a", "b")
    exported = (await get(app, "/export")).body
    await call(app, "DELETE", FEED)
    assert path.read_bytes() == exported and stat.S_IMODE(path.stat().st_mode) == 0o600
    shown = python("from asgi_recorder.__main__ import main; main()", "list", "--json", "--file", path).stdout
    assert [json.loads(line)["model"] for line in shown.splitlines()] == ["a", "b"]


def test_a_path_that_cannot_be_written_stops_start_up(tmp_path):
    with pytest.raises(ValueError, match=r"save_to cannot be written.*No such file"):
        Recorder(save_to=tmp_path / "missing" / "history.jsonl")


async def test_files_rotate_at_their_size_and_only_the_oldest_go(tmp_path):
    path = tmp_path / "h"
    _, app = recorded(save_to=path, save_max_bytes=3200, save_backups=2)
    await save(app, *"abcdefghijk")
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files] == ["h.2", "h.1", "h"] and models(*files) == list("defghijk")
    assert all(file.stat().st_size <= 3200 and stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)


async def test_a_file_that_was_moved_away_is_made_again(tmp_path):
    _, app = recorded(save_to=tmp_path / "h")
    await save(app, "a")
    moved = (tmp_path / "h").rename(tmp_path / "moved")
    await save(app, "b")
    assert (models(moved), models(tmp_path / "h")) == (["a"], ["b"])


async def test_a_torn_line_costs_no_other_record(tmp_path):
    path = tmp_path / "h"
    path.write_text('{"id":"torn","mod')
    await save(recorded(save_to=path)[1], "a")
    torn, whole = path.read_text().splitlines()
    assert (torn, json.loads(whole)["model"]) == ('{"id":"torn","mod', "a")


FILLS_THE_DISK = """
import asyncio, resource, signal, sys
from tests.outputs.test_history import memory, recorded, save

async def main():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _, app = recorded(save_to=sys.argv[1])
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, most))
    await save(app, "a", "b", "c", "d")
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    await save(app, "e")
    print((await memory(app))["dropped"]["save_to"])

asyncio.run(main())
"""


def test_a_write_that_runs_out_of_room_leaves_whole_lines_and_is_counted(tmp_path):
    result = python(FILLS_THE_DISK, tmp_path / "h")
    assert (models(tmp_path / "h"), result.stdout) == (["a", "b", "e"], "2\n")
    assert result.stderr.count("File too large") == 1


async def test_a_full_device_does_not_touch_traffic():
    recorder, app = recorded(save_to="/dev/full")
    await save(app, "a", "b")
    assert len(await recorder.records()) == (await memory(app))["dropped"]["save_to"] == 2


def test_a_script_that_just_ends_has_its_records_saved(tmp_path):
    code = "import asyncio, sys; from tests.support.asgi import *; asyncio.run(call(recorded(save_to=sys.argv[1])[1]))"
    python(code, tmp_path / "h")
    assert models(tmp_path / "h") == ["m"]


def test_several_workers_share_one_file_and_shutdown_flushes_it(tmp_path, workers):
    settings = {"SAVE_TO": str(tmp_path / "h"), "SAVE_MAX_BYTES": "200000", "SAVE_BACKUPS": "100"}
    env = {f"ASGI_RECORDER_{name}": value for name, value in settings.items()}
    with workers(env) as server, concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(server.send, (f"{number} " * 3000 for number in range(300))))
    records = [json.loads(line) for file in tmp_path.iterdir() for line in file.read_text().splitlines()]
    assert len(records) == len({record["request"] for record in records}) == 300
    assert len({record["instance"] for record in records}) > 1
    assert max(file.stat().st_size for file in tmp_path.iterdir()) <= 200_000
