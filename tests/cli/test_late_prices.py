"""Every reader of a file gives the same prices, and marks what they leave out."""

import asyncio
import json

import pytest

from asgi_recorder._build.importers import read_record
from tests.cli.support import write_database, write_records
from tests.cli.test_view import view  # noqa: F401
from tests.records.test_bills import SEARCHED, message, response
from tests.support.asgi import host, recorded
from tests.support.servers import serve


def stored(id, reply, url="/v1/responses", **more):
    fields = {"id": id, "url": url, "model": reply["model"], "status_code": 200, "started_at": 1_798_000_000}
    return read_record(fields | {"request": "{}", "response": json.dumps(reply)} | more)


CUT = message(output_tokens=1) | {"stop_reason": None}
PLAIN = [
    stored("searched", SEARCHED),
    stored("ran-code", response("code_interpreter_call")),
    stored("cut", CUT, "/v1/messages", streamed=True, state="disconnected"),
    stored("ours", response(model="ours")),
]


@pytest.mark.parametrize("write", [write_database, write_records])
def test_every_reader_prices_what_was_stored_with_no_cost(cli, view, tmp_path, monkeypatch, write):  # noqa: F811
    monkeypatch.delenv("ASGI_RECORDER_COST")
    before = (file := write(tmp_path / "plain", *PLAIN)).read_bytes()
    viewed = view(file, look=lambda client: client.stats()["total"])
    (stats,) = cli("stats", "--file", file).lines
    for total in (viewed.seen, stats["total"]):
        assert (total["cost"], total["unpriced"], total["output_tokens"]) == (0.0305, 3, 300)
    for command in ("list", "export"):
        costs = {line["id"]: line["cost"] for line in cli(command, "--file", file).lines}
        assert costs == {"searched": 0.02225, "ran-code": 0.00225, "cut": 0.006, "ours": None}
    assert sum(one["cost"] or 0 for one in cli("conversations", "--file", file).lines) == pytest.approx(0.0305)
    assert "≥ $0.006" in cli("list", "--file", file, "--text").out
    shown = cli("show", "ran-code", "--file", file, "--text").out
    assert "at least $0.00225, leaving out the time of a code container" in shown
    text = cli("stats", "--file", file, "--text").out
    assert "≥ 300" in text and "Tokens leave out all or part of 1 record." in text
    assert text.count("set ASGI_RECORDER_PRICES") == viewed.err.count("set ASGI_RECORDER_PRICES") == 1
    assert str(file) in viewed.err and file.read_bytes() == before


def test_one_record_that_has_a_price_is_found_among_many_that_have_none(cli, view, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("ASGI_RECORDER_PRICES", '{"paid": {"input": 1000, "output": 1000}}')
    records = [stored(str(n), response(model="paid" if n == 150 else "free"), model="alias") for n in range(200)]
    file = write_database(tmp_path / "db", *records)
    viewed = view(file, look=lambda client: client.stats()["total"])
    for total in (viewed.seen, cli("stats", "--file", file).lines[0]["total"]):
        assert (total["count"], total["cost"], total["unpriced"]) == (200, 1.1, 199)
    assert [one["cost"] for one in cli("conversations", "--file", file).lines if one["cost"]] == [1.1]


def test_view_names_each_file(view, tmp_path):  # noqa: F811
    files = [write_records(tmp_path / name, *PLAIN) for name in "ab"]
    assert f"of {files[0]}, {files[1]} at" in view(*files).err


def test_stats_of_a_service_with_a_database_gives_the_databases_limit(cli, tmp_path):
    options = {"database": write_database(tmp_path / "db", *PLAIN), "max_records": 2, "allow_local": True}
    with serve(recorded(host(), **options)[1]) as url:
        text = cli("stats", "--url", url, "--text").out
    assert "4 records in a database" in text and "of 1,024.0 MiB" in text and "cost=True" in text


def test_commands_keep_numbers_digit_for_digit(cli, tmp_path):
    numbers = '{"iccid":89014103211118510720,"amount":19.90}'
    line = f'{{"id":"a","url":"/x","duration_ms":1.50,"request":{numbers},"annotations":{numbers}}}'
    for text in (line, f"[\n{line}\n]"):
        (tmp_path / "f").write_text(text)
        out = cli("list", "--file", tmp_path / "f").out
        assert json.loads(out)["request"] == numbers and f'"annotations":{numbers}' in out

    call = f'{{"content":[{{"type":"tool_use","name":"f","input":{numbers}}}]}}'
    record = read_record({"id": "a", "url": "/v1/messages", "request": numbers, "response": call})
    recorder, app = recorded()
    with serve(app) as url:
        (line,) = cli("replay", write_records(tmp_path / "f", record), "--to", url, "--model", "new").lines
    assert asyncio.run(recorder.records())[0].request == numbers[:-1] + ',"model":"new"}'
    assert line["recorded"]["text"].endswith('{"amount": 19.90, "iccid": 89014103211118510720}')
