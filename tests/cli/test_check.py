"""`check`, whose exit code a CI job relies on."""

import asyncio
import dataclasses
import os
import subprocess

import pytest

from asgi_recorder import Record
from tests.cli.support import COMMAND, numbered, write_records
from tests.exports.service import ask, loop, service


@pytest.fixture(scope="module")
def looping():
    recorder, app = service()
    asyncio.run(ask(recorder, app, loop(), {"run_id": "stuck"}))
    return asyncio.run(recorder.records())


@pytest.fixture
def check(cli, tmp_path):
    return lambda records, flags: cli("check", "--file", write_records(tmp_path / "f", *records), *flags.split())


def costing(*costs, **fields):
    return [dataclasses.replace(one, cost=cost, **fields) for one, cost in zip(numbered(9), costs, strict=False)]


def test_the_cost_limit_is_for_each_run(check):
    assert check(costing(0.5, 0.5, 0.5), "--max-cost 0.5").code == 0
    assert check(costing(0.5, 0.5, run_id="both"), "--max-cost 0.5").code == check(costing(1), "--max-cost 0").code == 3
    result = check(costing(0.5, 0.501), "--max-cost 0.5")
    assert result.code == 3 and "1 run exceeded a limit" in result.err
    assert [line["exceeded"] for line in result.lines] == [[], ["it cost $0.501, and --max-cost is $0.5"]]
    assert check(costing(0.5, 0.501), "--max-cost 0.5 --run 1").code == 0


def test_only_the_named_kinds_fail(check, looping):
    codes = [check(looping, flags).code for flags in ("", "--fail-on cut_off", "--fail-on cut_off --fail-on loop")]
    assert codes == [0, 0, 3]
    (finding,) = check(looping, "").lines[0]["findings"]
    text = check([*costing(1), *looping], "--fail-on loop --text").out
    assert text.startswith("Run stuck") and finding["message"] in text and f"See {finding['id']}" in text
    assert "FAILED  it has 1 finding of the kind loop" in text and "2 runs, 1 finding. 1 run exceeded a limit." in text
    result = check(looping, "--fail-on cache_miss")
    assert result.code == 0 and "No call reports cached tokens" in result.err


@pytest.mark.parametrize(
    ("records", "flags", "words"),
    [
        (costing(1), "--max-cost 5 --model other", "No run matches, so nothing was checked"),
        ([Record(id="a", url="/v1/embeddings", api="embeddings")], "--fail-on loop", "There are no runs"),
        (costing(None), "--max-cost 5", "its cost is unknown: 1 call with no price"),
        (costing(1, cost_missing="a search"), "--max-cost 5", "its cost is at least $1.00"),
        (costing(1, partial_run=True), "--max-cost 5", "some of it is not stored"),
        (costing(1, sample_rate=0.1), "--fail-on loop", "of which 10% was kept"),
        (costing(1, state="in_flight"), "--max-cost 5", "it has not ended"),
        (costing(1, request="", response=None, run_id="a"), "--fail-on loop", "1 call were cut or not kept"),
        (costing(1, truncated=True), "--fail-on unused_tools", "1 call were cut or not kept"),
    ],
)
def test_what_cannot_be_known_fails_unless_it_is_allowed(check, records, flags, words):
    for more, code in (("--text", 1), ("--json", 1), ("--allow-unknown", 0)):
        result = check(records, f"{flags} {more}")
        assert result.code == code and words in result.out + result.err and "hold" not in result.out + result.err


def test_a_run_with_no_price_is_told_how_to_get_one(check):
    assert "ASGI_RECORDER_PRICES=" in check(costing(None), "--max-cost 5 --text").out
    assert "ASGI_RECORDER_PRICES=" not in check(costing(1), "--max-cost 5 --text").out


def test_a_cut_off_is_found_without_bodies(check):
    record = costing(1, request="", response=None, run_id="a", finish_reason="length")
    assert check(record, "--fail-on cut_off").code == 3


def test_a_lower_bound_can_pass_a_limit_and_a_price_is_no_matter_for_findings(check):
    assert check(costing(9, None, run_id="both"), "--max-cost 5 --allow-unknown").code == 3
    assert check(costing(None), "--fail-on loop").code == 0


@pytest.mark.parametrize("flags", ["--fail-on loops", "--max-cost nan", "--max-cost -1", "--run 1 --model m1"])
def test_a_bad_limit_is_a_usage_error(check, flags):
    result = check(costing(1), flags)
    assert (result.code, result.out) == (2, "") and flags.split()[0] in result.err


def test_a_reader_that_leaves_does_not_hide_a_failure(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = *COMMAND, "check", "--max-cost", "1", "--file", write_records(tmp_path / "f", *costing(2))
    with open(writing, "wb") as closed:
        assert subprocess.run(command, stdout=closed).returncode == 3
