import gzip
import io
import json
import random
import subprocess

import pytest

from asgi_recorder._build.importers import read_record, unwrap
from asgi_recorder._files import json_stream
from asgi_recorder._files.json_stream import BadLine, JsonStream, TooLong
from tests.cli.support import COMMAND, FORMATS, SAMPLE

TEXT = SAMPLE.read_text("utf-8")
LINES = TEXT.splitlines()
VALUES = [json.loads(line) for line in LINES]
RECORDS = [{key: item for key, item in value.items() if key not in ("config", "format_version")} for value in VALUES]
ADDED = {"cost": None, "reply_headers": {}, "run_id": None}
UPGRADED = [record | ADDED | {"tokens": read_record(record).tokens} for record in RECORDS]
IDS = [record["id"] for record in RECORDS]
GROUPS = [[{"count": 1, "model": record["model"], "config": {}, "records": [record]}] for record in RECORDS]

KEPT_AS = {
    "byte-order mark and CRLF": b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "PowerShell": TEXT.encode("utf-16"),
    "blank lines and no last line end": ("\n \n" + "\n\n".join(LINES)).encode(),
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES * 2).encode(),
    "joined without line ends": "".join(LINES).encode(),
    "trailing commas": "".join(f"{line[:-1]},}},\n" for line in LINES).encode(),
    "a list with trailing commas": json.dumps(VALUES, indent=2).replace("}\n", "},\n").encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "jq .": "\n".join(json.dumps(value, indent=2) for value in VALUES).encode(),
    "jq -s": json.dumps(VALUES, indent=2, sort_keys=True).encode(),
    "the feed's list": json.dumps([group for (group,) in GROUPS]).encode(),
    "docker model requests --follow": "\n".join(["Connected to request stream.", *map(json.dumps, GROUPS)]).encode(),
    "curl of the live feed": (
        'event: connected\ndata: {"status":"connected"}\n\n: keep-alive\n'
        + "".join(f"event: new_request\nid: 1\ndata: {json.dumps(group)}\n\n" for group in GROUPS)
    ).encode(),
}


@pytest.fixture
def listing(cli, tmp_path):
    def read(data):
        (tmp_path / "f").write_bytes(data.encode() if isinstance(data, str) else data)
        return cli("list", "--file", tmp_path / "f")

    return read


def test_sample_of_format_1_is_read_and_written_back_byte_for_byte(cli):
    assert cli("list", "--file", SAMPLE).lines == UPGRADED
    written = cli("export", "--file", SAMPLE).lines
    assert [{key: line[key] for key in value} for line, value in zip(written, VALUES, strict=True)] == VALUES


@pytest.mark.parametrize("form", KEPT_AS)
def test_file_is_read_however_it_was_kept(listing, form):
    result = listing(KEPT_AS[form])
    assert (result.code, result.err, result.lines) == (0, "", UPGRADED)


def pieces(text, size):
    """The records and bad lines of a text whose lines come in parts of this size."""
    file = io.StringIO(text)
    for piece in JsonStream(iter(lambda: file.readline(size), "")):
        yield from [piece] if isinstance(piece, BadLine) else unwrap(piece.value)


@pytest.mark.parametrize("size", [1, 24, 57, 300, 2000])
def test_text_is_read_the_same_in_pieces_of_any_size(cli, size):
    har = cli("export", "--file", SAMPLE, "--format", "har").out
    groups = [group for (group,) in GROUPS]
    forms = [KEPT_AS[name].decode() for name in ("jq .", "jq -s", "the feed's list", "trailing commas")]
    forms += [har, json.dumps(json.loads(har), sort_keys=True), json.dumps(groups, indent=1)]
    for form in forms:
        assert [read_record(fields).to_dict() for fields in pieces(form, size)] == UPGRADED


@pytest.mark.parametrize("size", [24, 2**20])
def test_document_cut_anywhere_gives_the_records_before_the_cut(size):
    records = [{"id": id, "url": "/", "duration_ms": 12.5, "streamed": False, "request": "\U0001f600"} for id in IDS]
    text = json.dumps([{"model": "m", "records": records}], indent=1)
    for cut in range(1, len(text)):
        *good, bad = pieces(text[:cut], size)
        assert [(one["id"], one["model"]) for one in good] == [(id, "m") for id in IDS[: text[:cut].count("\n   }")]]
        assert text[:cut].rstrip().count("\n") <= bad.number - 1 <= text[:cut].count("\n"), cut


def test_byte_that_is_not_utf8_costs_one_record_of_a_document(listing):
    records = [{"id": id, "url": "/"} for id in ("a", "\xe5", "c")]
    result = listing(json.dumps(records, indent=1, ensure_ascii=False).encode("latin-1"))
    assert result.ids == ["a", "c"] and "line 7: it is not UTF-8" in result.err


def test_numbers_are_read_as_other_tools_rewrite_them(listing):
    usage = {name: float(count) for name, count in RECORDS[1]["usage"].items()}
    changes = {"status_code": 200.0, "duration_ms": "800.0", "ttft_ms": float("nan"), "usage": usage}
    changes |= {name: RECORDS[1][name] * 1000 for name in ("timestamp", "started_at")}
    assert listing(json.dumps(VALUES[1] | changes)).out == listing(LINES[1]).out


def test_own_har_is_read_back(cli, listing):
    assert listing(cli("export", "--file", SAMPLE, "--format", "har").out).lines == UPGRADED


def test_docker_model_runners_records_gain_what_can_be_derived(listing):
    theirs = ("id", "model", "method", "url", "request", "response", "error", "timestamp", "status_code")
    records = [{key: record[key] for key in theirs if key in record} for record in RECORDS]
    groups = [{"count": 3, "model": "sha256:1", "config": {"context-size": 1}, "records": records}, {"records": None}]
    derived = ("api", "state", "usage", "finish_reason", "streamed")
    for read, record in zip(listing(json.dumps(groups)).lines, RECORDS, strict=True):
        assert [read[key] for key in derived] == [record[key] for key in derived]
        assert read["started_at"] == record["timestamp"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINES[0][:100], "cut short"),
        ("{", "cut short"),
        ("[" * 100_000, "not valid JSON"),
        ('{"messages":[]}', "not a record"),
        (json.dumps(VALUES[0] | {"status_code": "OK"}), "status_code must be a whole number"),
        (json.dumps(VALUES[0] | {"format_version": 2}), "newer asgi-recorder"),
        ('{"id":"x","url":"/","model":"\xe5"}'.encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_line_is_reported_by_number_and_costs_no_other(listing, line, reason):
    first, *rest = (text.encode() for text in LINES)
    result = listing(b"\n".join([first, line if isinstance(line, bytes) else line.encode(), *rest]))
    assert (result.code, result.ids, result.err.count("\n")) == (0, IDS, 1)
    assert "line 2: " in result.err and reason in result.err


@pytest.mark.parametrize("after", [b"\n", b"", b"\0\0\0"])
def test_line_torn_anywhere_costs_no_other_and_no_object_in_it_is_taken_for_a_record(listing, after):
    inner = {"cause": {"id": "inbound", "method": "POST", "url": "/ask"}, "annotations": {"a": {"id": "p", "url": "/"}}}
    torn = json.dumps(VALUES[0] | inner, ensure_ascii=False).encode()
    cuts = range(1, len(torn))
    wholes = [json.dumps(VALUES[1] | {"id": f"whole-{cut}"}).encode() for cut in cuts]
    result = listing(b"".join(torn[:cut] + after + whole + b"\n" for cut, whole in zip(cuts, wholes, strict=True)))
    assert result.ids == [f"whole-{cut}" for cut in cuts]
    assert f", line {3 if after == chr(10).encode() else 2}: " in result.err and f" {len(cuts) - 20} more" in result.err


@pytest.mark.parametrize("format", ["jsonl", "har"])
def test_break_in_a_document_is_reported_at_its_own_line_and_costs_one_record(cli, listing, format):
    value = json.loads(cli("export", "--file", SAMPLE, "--format", "har").out) if format == "har" else VALUES
    lines = json.dumps(value, indent=2).split("\n")
    lines[14] = "oops"
    result = listing("\n".join(lines))
    assert (result.code, result.ids, result.err.count("\n")) == (0, IDS[1:], 1) and "line 15: " in result.err
    lines[-12] = "oops"
    result = listing("\n".join(lines))
    assert (result.ids, result.err.count("\n")) == (IDS[1:2], 2) and f"line {len(lines) - 11}: " in result.err


def test_cut_gzip_gives_what_it_has(listing):
    text = "".join(json.dumps(VALUES[0] | {"id": str(number)}) + "\n" for number in range(2000))
    result = listing(gzip.compress(text.encode())[:-2000])
    assert 1000 < len(result.lines) < 2000 and "compressed data" in result.err


@pytest.mark.parametrize("text", [TEXT, json.dumps([{"id": "x" * 500}], indent=1)], ids=["line", "document"])
def test_value_over_the_limit_is_refused(monkeypatch, text):
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARS", 100)
    with pytest.raises(TooLong):
        list(pieces(text, 24))


def test_field_of_any_type_never_gives_a_traceback(cli, tmp_path):
    chance, odd = (
        random.Random(3),
        [None, -1, 1e300, 2**70, True, "", "\ud800", [], [1], {"a": [1]}, {"input_tokens": "x"}],
    )
    values = [VALUES[0] | {"id": str(n), chance.choice(list(VALUES[0])): chance.choice(odd)} for n in range(800)]
    (tmp_path / "f").write_text("\n".join(map(json.dumps, values)))
    formats = [("export", "--format", format) for format in FORMATS]
    views = ("list", "stats", "show last", "conversations", "show last --conversation", "diff last")
    for command in (*([*view.split(), "--text"] for view in views), *formats):
        result = cli(*command, "--file", tmp_path / "f")
        assert result.code == 0 and result.out


def test_standard_input_is_a_file():
    result = subprocess.run([*COMMAND, "stats", "--file", "-"], input=TEXT.encode(), capture_output=True, check=True)
    assert json.loads(result.stdout)["total"]["count"] == 3
