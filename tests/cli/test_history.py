"""The commands on a database: as a file, and behind a service whose list has only the newest records."""

import gzip
import os

import pytest

from asgi_recorder.client import Client
from tests.cli.support import numbered, write_database, write_records
from tests.support.asgi import recorded
from tests.support.servers import serve

RECORDS = numbered(40)
RECORDS[20].started_at = RECORDS[21].started_at = RECORDS[19].started_at
IDS = [record.id for record in RECORDS]


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """The options that name the same records in each place."""
    folder = tmp_path_factory.mktemp("history")
    database = write_database(folder / "db", *RECORDS)
    (folder / "gz").write_bytes(gzip.compress(database.read_bytes()))
    halves = write_database(folder / "half", *RECORDS[:25]), write_records(folder / "rest", *RECORDS[15:])
    _, app = recorded(database=write_database(folder / "served", *RECORDS), max_records=5)
    with serve(app) as url:
        yield {
            "JSONL": ["--file", write_records(folder / "jsonl", *RECORDS)],
            "database": ["--file", database],
            "gzipped": ["--file", folder / "gz"],
            "halves": ["--file", halves[0], "--file", halves[1]],
            "service": ["--url", url],
        }


COMMANDS = [
    "list", "list --text --since 1750000023", "list --model m1 -q question", "list --before 21 -n 3", "stats",
    "show last", "show 3", "show run-7 --conversation", "conversations", "conversations --before 9 -n 2", "diff 2 1",
    "export", "export --format har", "export --format html", "export --id 1 --id 30",
]  # fmt: skip


@pytest.mark.parametrize("command", COMMANDS)
def test_a_database_gives_what_the_same_records_give_as_jsonl(cli, places, command):
    expected = cli(*command.split(), *places["JSONL"])
    assert (expected.code, expected.err) == (0, "") and expected.out
    for place in ("database", "gzipped", "halves"):
        assert cli(*command.split(), *places[place]) == expected, place


@pytest.mark.parametrize("place", ["JSONL", "database", "service"])
def test_before_pages_through_every_record_once_and_until_ends_a_range(cli, places, place):
    page = seen = cli("list", "-n", 19, *places[place]).ids
    while page := cli("list", "-n", 19, "--before", page[0], *places[place]).ids:
        seen = page + seen
    assert sorted(seen) == sorted(IDS)
    ends = "--since", RECORDS[2].started_at - 0.5, "--until", RECORDS[4].started_at + 0.5
    assert cli("list", *ends, *places[place]).ids == IDS[2:5]
    assert cli("list", "--before", "last", "-n", 1, *places[place]).ids == [IDS[-2]]
    missing = cli("list", "--before", "nothing", *places[place])
    assert missing.code == 1 and "No record has the id nothing." in missing.err


def test_the_commands_see_past_the_newest_records_of_a_service(cli, places):
    service = places["service"]
    listed = cli("list", *service)
    assert listed.ids == IDS[-5:] and f"--before {IDS[-5]} " in listed.err
    assert cli("list", "--before", IDS[5], *service).err == cli("list", "-n", 3, *service).err == ""
    assert len(cli("list", "-n", 100, *service).ids) == 40 and cli("export", *service).ids == IDS
    assert cli("stats", *service).lines[0]["total"]["count"] == 40
    for given, id in (("1", IDS[0]), ("n-2", IDS[1]), (IDS[2], IDS[2]), ("last", IDS[-1])):
        assert cli("show", given, *service).ids == cli("export", "--id", given, *service).ids == [id]
    assert cli("show", "41", *service).code == 1


def test_the_end_of_an_id_is_found_on_an_older_page_of_a_service(cli, tmp_path):
    with serve(recorded(database=write_database(tmp_path / "db", *numbered(2020)))[1]) as url:
        assert cli("show", "7", "--url", url).ids == ["run-7"]


def test_the_client_pages_and_follows_from_any_number_of_records(places):
    with Client(places["service"][1]) as client:
        assert client.records(before=IDS[10], until=RECORDS[7].started_at + 0.5, limit=2) == RECORDS[6:8]
        with client.follow(include_existing=True, limit=30) as records:
            assert [next(records).id for _ in range(30)] == IDS[10:]


def test_a_large_database_says_when_its_links_may_be_incomplete(cli, tmp_path):
    result = cli("show", "run-1", "--conversation", "--file", write_database(tmp_path / "db", *numbered(8000)))
    assert result.lines[0]["id"] == "run-1" and "not wholly indexed" in result.err


def test_damage_that_is_met_halfway_fails_the_command(cli, tmp_path):
    file = write_database(tmp_path / "db", *numbered(2000))
    data = file.read_bytes()
    start = data.index(b"question 1000") // 4096 * 4096
    file.write_bytes(data[:start] + b"\xff" * 2**15 + data[start + 2**15 :])
    result = cli("export", "--file", file, "-o", tmp_path / "out.jsonl")
    assert (result.code, result.err.count("\n")) == (1, 1) and f"{file} cannot be read: " in result.err
    assert os.listdir(tmp_path) == ["db"]
