"""`--fields`, `--summary`, `--sort`, `--max-chars`, short ids, and `stats --by`."""

import asyncio
import dataclasses
import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from asgi_recorder.client import AsyncClient, Client
from tests.cli.support import COMMAND, numbered, terminal, write_records
from tests.exports.service import agent, ask, loop, service
from tests.support.runs import agent_run, as_records
from tests.support.scripted import scripted_server, whole
from tests.support.servers import serve, spawn, wait_until

MIDNIGHT_IN_TOKYO = 1_798_729_200  # 2027-01-01


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    records = as_records(agent_run(0, 20, size=0.1, misses={3}))
    return "--file", write_records(tmp_path_factory.mktemp("long") / "run.jsonl", *records)


@pytest.fixture(scope="module")
def served():
    recorder, app = service(token="secret")

    async def play():
        await ask(recorder, app, agent(), {"run_id": "north-trip", "a.b": 1}, "the handler broke")
        await ask(recorder, app, loop(), {"run_id": "south-trip"}, path="/book")

    asyncio.run(play())
    with serve(app, lifespan="off") as url, Client(url, "secret") as client:
        yield SimpleNamespace(url=url, client=client, records=client.records(), at=("--url", url, "--token", "secret"))


@pytest.mark.parametrize(
    "command",
    ["list", "list --summary", "list --sort tokens", "show 9", "show 9 --run", "show 9 --conversation", "stats"],
)
@pytest.mark.parametrize("form", ["--json", "--text"])
def test_output_fits_and_says_that_it_was_cut(cli, long_run, command, form):
    whole = cli(*command.split(), form, *long_run)
    for limit in (40, len(whole.out) // 9 + 40, len(whole.out) - 1):
        result = cli(*command.split(), form, "--max-chars", limit, *long_run)
        assert result.code == 0 and 0 < len(result.out) <= limit and "raise --max-chars" in result.err
        if form == "--text":
            assert "characters cut]" in result.out
        else:
            assert all(line.get("cut") or line in whole.lines for line in result.lines)
    assert cli(*command.split(), form, "--max-chars", len(whole.out), *long_run) == whole


def test_a_cut_text_keeps_its_ends_and_counts_the_rest(cli, long_run):
    (whole,), result = cli("show", "9", *long_run).lines, cli("show", "9", "--max-chars", 3000, *long_run)
    head, count, tail = re.fullmatch(r"(.*)\[([\d,]+) characters cut\](.*)", result.lines[0]["request"]).groups()
    assert whole["request"].startswith(head) and whole["request"].endswith(tail) and len(result.out) > 2950
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(whole["request"])


def test_a_cut_list_keeps_the_newest_or_largest_and_says_how_to_go_on(cli, long_run):
    everything, result = cli("list", *long_run).ids, cli("list", "--max-chars", 5000, *long_run)
    older = cli("list", *re.search(r"--before \S+", result.err)[0].split(), *long_run)
    assert older.ids + result.ids == everything and f"newest {len(result.ids)} of 20" in result.err
    ranked = "list", "--sort", "tokens", "--fields", "id", *long_run
    assert cli(*ranked, "--max-chars", 50).ids == cli(*ranked).ids[:3]
    result = cli("show", "9", "--run", "--fields", "steps", "--max-chars", 3000, *long_run)
    steps = result.lines[0]["steps"]
    assert (steps[0]["id"], steps[-1]["id"]) == ("run-1", "run-20") and f"steps has {len(steps)} of 39" in result.err


def test_a_cut_request_is_not_replayed(cli, long_run, tmp_path):
    (tmp_path / "cut.jsonl").write_text(cli("show", "9", "--max-chars", 3000, *long_run).out)
    with scripted_server() as server:
        assert cli("replay", tmp_path / "cut.jsonl", "--to", server.origin).lines[0]["outcome"] == "refused"


def test_fields(cli, served):
    first = served.records[0]
    names = "id,tokens.input,annotations.a.b,preview,error"
    expected = dict(zip(names.split(","), (first.id, 4, 1, "arctic harbours", None), strict=True))
    assert cli("list", "--fields", names, *served.at).lines[0] == expected
    assert cli("show", first.id, "--fields", names, *served.at).lines == [expected]
    head, row, *_ = cli("list", "--fields", "model", "--fields", "preview", "--text", *served.at).out.splitlines()
    assert (head.split(), row) == (["model", "preview"], "embedder  arctic harbours")
    assert cli("show", first.id, "--fields", "model", "--text", *served.at).out == "model  embedder\n"
    steps = cli("show", "last", "--run", "--fields", "steps.name", *served.at).lines[0]["steps.name"]
    assert steps[:2] == ["large", "read_file"]
    for command in ("list", "runs", "conversations", "show last", "show last --run", "show last --run --summary"):
        result = cli(*command.split(), "--fields", "id,costs", *served.at)
        assert (result.code, result.out) == (2, "") and re.search("no costs.* cost,", result.err)
    assert cli("list", "--fields", "id,", *served.at).code == 2


def test_fields_do_not_hide_that_a_cost_leaves_something_out(cli, tmp_path):
    record = dataclasses.replace(numbered(1)[0], cost=1.0, cost_missing="a search")
    at = "--file", write_records(tmp_path / "f", record)
    assert "add cost_missing to" in cli("list", "--fields", "cost", *at).err
    assert "add unpriced to" in cli("runs", "--fields", "cost", *at).err
    assert not cli("runs", "--fields", "cost,unpriced", *at).err


def test_a_terminal_gets_the_summary_of_a_run(served):
    with terminal("show", "north-trip", "--run", "--summary", "--sort", "cost", *served.at) as screen:
        assert screen.finish() == 0
    failures = (
        r"Request +\S+  POST /ask  RuntimeError: the handler broke\nCall .* 429, tried again  Slow down, please\n"
    )
    assert re.search(failures + r"Tool +read_file, 1 time.*hotel.txt.*gave Error: no such file", screen.text)
    assert "Largest steps" in screen.text and "estimates" in screen.text and "Bon voyage" not in screen.text
    with terminal("show", "last", "--run", "--max-chars", 3000, *served.at) as screen:
        assert screen.finish() == 0
    assert re.search(r"Findings.*\nloop .*read_file.*See exchange \d.*characters cut\]", screen.text, re.DOTALL)


def test_a_summary_has_no_turns(cli, served):
    for flags in ((), ("--conversation",)):
        for form in ("--json", "--text"):
            assert "I give up" in cli("show", "last", form, *flags, *served.at).out
            assert "I give up" not in cli("show", "last", form, "--summary", *flags, *served.at).out


def test_a_sort_holds_across_models(cli, served):
    priced = sorted((one for one in served.records if one.cost), key=lambda one: (one.cost, one.started_at))[::-1]
    expected = [one.id for one in [*priced, *(one for one in served.records if not one.cost)]]

    async def asked():
        async with AsyncClient(served.url, "secret") as client:
            return await client.records(sort="cost")

    assert (
        [one.id for one in asyncio.run(asked())] == [one.id for one in served.client.records(sort="cost")] == expected
    )
    assert cli("list", "--sort", "cost", *served.at).ids == expected
    rows = cli("list", "--sort", "cost", "-n", 9, "--text", *served.at).out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == expected[:9]
    own = [id for id in expected if id in {one.id for one in served.records[:8]}]
    show = "show", "north-trip", "--run", "--sort", "cost", *served.at
    assert [one["id"] for one in cli(*show).lines[0]["exchanges"]] == own
    assert re.findall(r"^Exchange \d+  (\S+)", cli(*show, "--text").out, re.MULTILINE) == own
    assert cli("list", "--sort", "price").code == cli("list", "--sort", "cost", "--before", "7").code == 2


def test_filters_take_short_ids(cli, served):
    ids, cause = [one.id for one in served.records], served.records[-1].cause["id"]
    for flag, end in (("--run-id", "uth-trip"), ("--run-id", "last"), ("--cause", cause.rpartition("-")[2])):
        result = cli("list", flag, end, *served.at)
        assert result.ids == ids[8:] and f"{flag} {end} is taken for" in result.err
        assert cli("runs", flag, end, *served.at).ids == cli("check", flag, end, *served.at).ids == ["south-trip"]
    assert cli("list", "--run-id", "east-trip", *served.at).ids == []
    assert cli("list", "--route", "/book", "--upstream", served.records[-1].upstream, *served.at).ids == ids[8:]
    for command in ("list --run-id", "show --run", "context --run", "export --run", "check --run", "runs --before"):
        result = cli(*command.split(), "trip", *served.at)
        assert result.code == 1 and "2 ids end in trip: north-trip, south-trip." in result.err
    end = ids[-1].rpartition("-")[2]
    with scripted_server() as server:
        server.play(whole())
        assert (
            cli("replay", end, "--run-id", "uth-trip", "--id", end, "--to", server.origin, *served.at).ids == ids[-1:]
        )
    with spawn(*COMMAND, "tail", "-n", "1", "--id", end, "--run-id", "uth-trip", *served.at, wait=False) as tail:
        wait_until(lambda: f'"id":"{ids[-1]}"' in tail.output, 60)


@pytest.fixture
def tenants(tmp_path):
    """An hour apart, the third at midnight in Tokyo."""
    notes = [{"tenant": "acme"}, {"tenant": "[red]\x1b"}, {"tenant": "acme"}, {}]
    records = zip(numbered(4, MIDNIGHT_IN_TOKYO - 3 * 3600, 3600), notes, (1.0, 4.0, 2.0, None), strict=True)
    changed = (dataclasses.replace(record, annotations=note, cost=cost) for record, note, cost in records)
    return "--file", write_records(tmp_path / "f", *changed)


def test_stats_by_key(cli, tenants):
    table, notes = cli("stats", "--by", "annotation.tenant", "--text", *tenants).out.split("\n\n")
    rows = [re.split("  +", line.strip()) for line in table.splitlines()]
    expected = [("[red]\\x1b", "1", "$4.00"), ("acme", "2", "$3.00"), ("(none)", "1", "?"), ("all", "4", "≥ $7.00")]
    assert [(row[0], row[1], row[-1]) for row in rows] == [("annotation.tenant", "CALLS", "COST"), *expected]
    assert "at least $7.00, with 1 record not priced in full" in notes and "time zone" not in notes
    assert cli("stats", "--without", "annotation.tenant", *tenants).lines[0]["total"]["count"] == 1
    for flags, words in (("--by tenant", "--by must be one of"), ("--tz Mars/Olympus", "--tz must be")):
        result = cli("stats", *flags.split(), *tenants)
        assert result.code == 2 and words in result.err


def test_days_are_local_unless_a_zone_is_given(cli, tenants):
    def days(zone, *flags):
        command = *COMMAND, "stats", "--by", "day", *flags, *tenants
        return subprocess.run(command, env=os.environ | {"TZ": zone}, capture_output=True, text=True)

    local = days("Asia/Tokyo")
    assert {one["key"]["day"]: one["cost"] for one in json.loads(local.stdout)["groups"]} == {
        "2026-12-31": 5.0,
        "2027-01-01": 2.0,
    }
    assert "time zone Asia/Tokyo" in local.stderr
    assert "Give --tz" in days("XYZ-9").stderr
    text = cli("stats", "--by", "day", "--since", "2027-01-01", "--tz", "Asia/Tokyo", "--text", *tenants).out
    assert re.match(r"day .*\n2027-01-01 +2 .*\nHours and days are in the time zone Asia/Tokyo", text)
