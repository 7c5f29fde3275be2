import asyncio
import dataclasses
import gzip
import json
import re
import resource
import subprocess
import tracemalloc
from types import SimpleNamespace

import pytest

from asgi_recorder import Record
from tests.cli.support import COMMAND, SAMPLE, terminal, write_records
from tests.support.asgi import recorded
from tests.support.runs import agent_run, as_records, interleaved, play, provider
from tests.support.servers import serve


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two interleaved runs, in a service and in a file. In the first, the fourth exchange misses the cache."""
    first, second = list(agent_run(0, 20, size=0.03, misses={3})), list(agent_run(1, 4, size=0.02))
    recorder, app = recorded(
        provider,
        prices={"claude-*": {"input": 3, "output": 15}},
        redact=lambda record: dataclasses.replace(record, run_id="night" if "Task 1" in record.request else None),
    )
    asyncio.run(play(app, interleaved([first, second])))
    records = asyncio.run(recorder.records())
    ids = [[record.id for record in records if f"Task {seed}" in record.request] for seed in (0, 1)]
    file = write_records(tmp_path_factory.mktemp("runs") / "runs.jsonl", *records)
    with serve(app, lifespan="off") as url:
        yield SimpleNamespace(url=url, file=file, records=records, first=ids[0], second=ids[1], exchanges=first)


@pytest.fixture(params=["url", "file"])
def ask(request, cli, runs):
    return lambda *arguments: cli(*arguments, f"--{request.param}", getattr(runs, request.param))


def number(id):
    return id.rpartition("-")[2]


def test_conversations_are_listed_with_their_totals(ask, runs):
    found = {one["id"]: one for one in ask("conversations").lines}
    assert {id: one["count"] for id, one in found.items()} == {runs.first[0]: 20, runs.second[0]: 4}
    input = sum(exchange.tokens["input"] for exchange in runs.exchanges)
    failures = sum(len(exchange.failed_tools) for exchange in runs.exchanges)
    assert (found[runs.first[0]]["tokens"]["input"], found[runs.first[0]]["tool_errors"]) == (input, failures)

    head, *rows = ask("conversations", "--text").out.splitlines()
    row = next(row for row in rows if row.startswith(f"{runs.first[0]} "))
    assert re.search("CALLS +TOOL ERR +MISSES +IN +CACHED .*COST +TITLE", head)
    assert re.search(rf" 20 +{failures} +1 +{input:,} +\d\d% .*\$0\.\d+  Task 0", row)


def test_the_list_fits_80_columns_with_what_matters_most(runs):
    with terminal("conversations", "--url", runs.url, columns=80) as screen:
        assert screen.finish() == 0
    assert max(map(len, screen.text.splitlines())) <= 80
    assert all(words in screen.text for words in (runs.first[0], "TOOL ERR", "CACHED", "$0.", "Task 0"))


def test_filters_choose_whole_conversations(ask, runs):
    def counts(*flags):
        return [one["count"] for one in ask("conversations", *flags).lines]

    assert counts("--id", number(runs.first[7])) == counts("--conversation", runs.first[7]) == [20]
    assert counts("--run-id", "night") == counts("-q", "task 1:") == [4]
    assert counts("--limit", 1) == counts()[-1:]
    result = ask("conversations", "--model", "other", "--text")
    assert (result.code, result.out) == (0, "") and "No conversation matches." in result.err


def test_the_new_filters_work_in_list_stats_and_export(ask, runs):
    assert ask("list", "--conversation", number(runs.second[2])).ids == runs.second
    assert ask("list", "--run-id", "night").ids == runs.second
    assert ask("list", "--conversation", runs.second[0], "--id", "last").ids == runs.second[-1:]
    assert len(ask("list", "--conversation", runs.first[1], "--conversation", runs.second[1]).ids) == 24
    assert ask("stats", "--conversation", runs.second[0]).lines[0]["total"]["count"] == 4
    assert ask("export", "--conversation", "last", "--limit", 2).ids == runs.first[-2:]
    assert ask("list", "--conversation", "unknown").ids == []


def test_tail_follows_one_conversation(runs):
    with terminal("tail", "--include-existing", "--conversation", number(runs.second[1]), "--url", runs.url) as screen:
        screen.expect(f"{runs.second[-1]} ")
    assert re.findall(r"^\w+-\d+", screen.text, re.MULTILINE) == runs.second


def test_show_has_each_turn_once_and_says_where_to_look(ask, runs):
    out = ask("show", runs.first[9], "--conversation", "--text").out
    assert re.findall(r"^Exchange (\d+)  (\S+)", out, re.MULTILINE) == [
        (str(place), id) for place, id in enumerate(runs.first, 1)
    ]
    calls = [json.loads(exchange.response)["content"][-1] for exchange in runs.exchanges[:-1]]
    for call in calls:
        assert out.count(f"calls {call['name']} ({call['id']})") == 1
        assert out.count(f"result of {call['name']} ({call['id']})") == 1
    assert out.count("Task 0: fix the failing test.") == 1

    failed = [str(place) for place, exchange in enumerate(runs.exchanges, 1) if exchange.failed_tools]
    assert re.search(rf"^Failed tools +in exchanges? {', '.join(failed)}$", out, re.MULTILINE) and failed
    assert re.search("^Cache misses +in exchange 4$", out, re.MULTILINE)
    assert out.count("failed result of") == len(failed)


def test_diff_points_at_the_change(ask, runs):
    expected = runs.exchanges[2].tokens["input"]
    lines = ask("diff", number(runs.first[3]), "--text").out.splitlines()
    assert lines[:2] == [f"Exchange   {runs.first[3]}", f"Continues  {runs.first[2]}"]
    assert lines[3] == f"Cache      miss, 0 tokens read of {expected:,} expected"
    assert lines[4].startswith("Reason     The system prompt changed")
    assert lines[5] == "Prompt     changed in the system prompt, at /system/0/text, offset 16"
    assert [line[:20] for line in lines[7:]] == [
        "- The time is 10:00.",
        "                 ^^",
        "+ The time is 10:01.",
        "                 ^^",
    ]


def test_diff_of_a_first_an_extended_and_another_exchange(ask, runs):
    first, second, _, fourth = runs.first[:4]
    assert re.search("no stored exchange.*Prompt +first", ask("diff", first, "--text").out, re.DOTALL)
    assert re.search("Cache +hit.*Prompt +extended", ask("diff", second, "--text").out, re.DOTALL)
    (changes,) = ask("diff", fourth, number(first)).lines
    assert (changes["previous_id"], changes["change"]["part"]) == (first, "system")
    assert re.search(f"Against +{first}\n", ask("diff", fourth, first, "--text").out)


@pytest.mark.parametrize(
    "command", ["diff gone", "diff last gone", "show gone --conversation", "export --conversation gone"]
)
def test_an_unknown_id_is_named(ask, command):
    result = ask(*command.split())
    assert (result.code, result.out) == (1, "") and "No record has the id gone." in result.err


@pytest.mark.parametrize(
    "command",
    [
        "conversations --json",
        "conversations --text",
        "show last --conversation --json",
        "show last --conversation --text",
        "diff last {first} --json",
        "export --conversation last --format markdown",
        "export --format html",
        "export --format html --limit 3",
    ],
)
def test_a_service_and_a_file_of_any_form_give_the_same(cli, runs, tmp_path, command):
    command = command.format(first=runs.first[0])
    expected = cli(*command.split(), "--url", runs.url)
    assert expected.code == 0 and expected.out
    lines = runs.file.read_bytes().splitlines(keepends=True)
    (tmp_path / "newer").write_bytes(gzip.compress(b"".join(lines[10:])))
    (tmp_path / "older").write_bytes(b"".join(lines[12::-1]))
    cli("export", "--file", runs.file, "-o", tmp_path / "all.har")
    for names in (["all.har"], ["newer", "older"]):
        assert cli(*command.split(), *(f"--file={tmp_path / name}" for name in names)) == expected


def test_standard_input_serves_though_it_is_read_more_than_once(runs):
    command = [*COMMAND, "diff", "last", "--file", "-"]
    result = subprocess.run(command, input=runs.file.read_bytes(), capture_output=True, check=True)
    assert json.loads(result.stdout)["previous_id"] == runs.first[-2]


def test_conversation_may_stand_before_a_command_as_a_flag_or_with_a_value(ask, runs):
    assert ask("--conversation", "show", runs.second[1]).lines[0]["count"] == 4
    assert ask("--conversation", runs.second[1], "list").ids == runs.second


def test_a_cost_that_leaves_exchanges_out_is_marked(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_COST", "false")
    partly, never = (list(as_records(agent_run(seed, 2, size=0.02), name)) for seed, name in enumerate("ab"))
    partly[0].cost = 0.5
    file = write_records(tmp_path / "f", *partly, *never)
    _, first, second, note = cli("conversations", "--file", file, "--text").out.splitlines()
    assert " ≥ $0.50 " in first and " ? " in second and "all or part of 3 exchanges" in note
    shown = cli("show", "a-1", "--conversation", "--file", file, "--text").out
    assert "at least $0.50, with 1 exchange not priced in full" in shown


def test_recorded_text_cannot_control_the_terminal(cli, tmp_path):
    def record(number, system, *history):
        messages = [{"role": "system", "content": system}, *history]
        reply = {"choices": [{"message": {"role": "assistant", "content": f"{text} reply {number}"}}]}
        fields = {"id": f"{text}-{number}", "model": text, "run_id": text, "api": "chat", "started_at": number}
        return Record(**fields, request=json.dumps({"messages": messages}), response=json.dumps(reply))

    text = "a\x1b]0;title\x07\x9b2J\r\u202e[bold]z"
    asked, said = {"role": "user", "content": text}, {"role": "assistant", "content": f"{text} reply 1"}
    file = write_records(tmp_path / "f", record(1, f"one {text}", asked), record(2, f"two {text}", asked, said, asked))
    for command in ("conversations", "show 2 --conversation", "diff 2"):
        out = cli(*command.split(), "--file", file, "--text").out
        assert r"\x1b]0;title" in out and all(char.isprintable() or char == "\n" for char in out)
    assert r"- one a\x1b" in out


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("large"), list(as_records(agent_run(turns=110, size=0.25)))
    write_records(folder / "jsonl", *records)
    subprocess.run(
        [*COMMAND, "export", "--file", folder / "jsonl", "-o", folder / "har", "--format", "har"], check=True
    )
    (folder / "feed").write_text(json.dumps([{"count": 110, "records": [record.to_dict() for record in records]}]))
    return folder


@pytest.mark.parametrize(
    ("command", "form"), [("show last --conversation", "jsonl"), ("conversations", "har"), ("diff last", "feed")]
)
def test_a_large_file_is_not_held_in_memory(cli, large_files, command, form):
    cli("stats", "--file", SAMPLE)  # so that no import is counted, nor the list prices
    tracemalloc.start()
    try:
        result = cli(*command.split(), "--file", large_files / form)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.code, result.err) == (0, "") and re.search("run-109|run-110", result.out)
    assert peak < 0.75 * (large_files / form).stat().st_size


def test_no_room_for_the_temporary_copy_is_said_plainly(large_files):
    def without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))

    command = [*COMMAND, "conversations", "--file", large_files / "jsonl"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=without_room)
    assert result.returncode == 1 and "temporary copy" in result.stderr and "TMPDIR" in result.stderr


def test_an_annotation_chooses_the_exchanges_of_a_file_that_are_counted(cli, tmp_path):
    records = list(as_records(agent_run(turns=3, size=0.01)))
    records[1].annotations = records[2].annotations = {"team": "a"}
    file = write_records(tmp_path / "run.jsonl", *records)
    found = [cli("conversations", "--file", file, *more).lines[0] for more in ((), ("--annotation", "team=a"))]
    assert [(one["count"], one.get("partial")) for one in found] == [(3, None), (2, True)]
