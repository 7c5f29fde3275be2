"""Each question has one answer: from the route, the client, the command against a service, and the command on files."""

import asyncio
import json
from types import SimpleNamespace

import httpx2
import pytest

from asgi_recorder import RecorderMiddleware
from asgi_recorder.client import AsyncClient, Client
from tests.cli.support import FORMATS
from tests.support.asgi import FEED, host, recorded, shut_down
from tests.support.runs import agent_run, interleaved, play, provider
from tests.support.servers import serve

BASE = "http://service"


def note_size(record):
    record.annotations["team"] = "ab"[len(record.request) % 2]
    return record


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """Two interleaved runs, in a service and in the two files that it wrote."""
    folder = tmp_path_factory.mktemp("answers")
    files = {"database": folder / "records.db", "save_to": folder / "records.jsonl"}
    prices = {"claude-*": {"input": 3, "output": 15}}
    recorder, app = recorded(provider, prices=prices, redact=note_size, token="secret", **files)
    runs = [list(agent_run(0, 8, size=0.02, misses={3})), list(agent_run(1, 4, size=0.02))]
    asyncio.run(play(app, interleaved(runs)))
    asyncio.run(shut_down(RecorderMiddleware(host(), recorder=recorder)))
    ids = [record.id for record in asyncio.run(recorder.records(q="Task 0"))]
    with serve(app, lifespan="off") as url, Client(url, "secret") as client:
        options = [("--url", url, "--token", "secret"), *(("--file", file) for file in files.values())]
        yield SimpleNamespace(url=url + FEED, client=client, options=options, first=ids[0], id=ids[3])


def route(places, path):
    path = path.format(first=places.first, id=places.id)
    return httpx2.get(places.url + path, headers={"authorization": "Bearer secret"}, trust_env=False).raise_for_status()


def commands(cli, places, command, remark=""):
    results = [cli(*command.format(first=places.first, id=places.id).split(), *where) for where in places.options]
    assert [(result.code, result.err) for result in results] == [(0, remark and f"asgi-recorder: {remark}\n")] * 3
    return results


CHOICES = [{}, {"limit": 3}, {"q": "10:01"}, {"conversation": "{id}"}, {"annotation.team": "a"}, {"without": "route"}]


@pytest.fixture(params=CHOICES, ids=str)
def chosen(request, places):
    """One choice of records, as a route, a command and the client take it."""
    filters = {name: str(value).format(id=places.id) for name, value in request.param.items()}
    flags = (f"--{name}={value}".replace("--annotation.", "--annotation=") for name, value in filters.items())
    return SimpleNamespace(query=httpx2.QueryParams(filters), flags=" ".join(flags), keywords=filters)


def test_list(cli, places, chosen):
    (group,) = route(places, f"?{chosen.query}").json()
    assert [record.to_dict() for record in places.client.records(**chosen.keywords)] == group["records"]
    assert [result.lines for result in commands(cli, places, f"list {chosen.flags}")] == [group["records"]] * 3


def test_stats(cli, places, chosen):
    answers = [route(places, f"/stats?{chosen.query}").json(), places.client.stats(**chosen.keywords)]
    answers += [result.lines[0] for result in commands(cli, places, f"stats {chosen.flags}")]
    expected, *others = [(answer["models"], answer["total"]) for answer in answers]
    assert others == [expected] * 4 and answers[0]["total"]["cost"] > 0


def test_stats_by_key(cli, places, chosen):
    expected = route(places, f"/stats?by=annotation.team&by=hour&tz=Asia/Kolkata&{chosen.query}").json()["groups"]
    assert expected[0]["key"]["hour"].endswith("+05:30")
    assert (
        places.client.stats(by=["annotation.team", "hour"], tz="Asia/Kolkata", **chosen.keywords)["groups"] == expected
    )
    command = f"stats --by annotation.team --by hour --tz Asia/Kolkata {chosen.flags}"
    results = commands(cli, places, command, "Hours and days are in the time zone Asia/Kolkata.")
    assert [result.lines[0]["groups"] for result in results] == [expected] * 3


def test_summaries(cli, places):
    (group,) = route(places, "?summary=true").json()
    assert [result.lines for result in commands(cli, places, "list --summary")] == [group["records"]] * 3
    expected = route(places, "/{id}?summary=true").json()
    assert [result.lines for result in commands(cli, places, "show {id} --summary")] == [[expected]] * 3


@pytest.mark.parametrize("sort", ["cost", "duration_ms", "tokens"])
def test_sorts(cli, places, sort):
    (group,) = route(places, f"?sort={sort}&limit=5").json()
    assert [record.to_dict() for record in places.client.records(sort=sort, limit=5)] == group["records"]
    assert [result.lines for result in commands(cli, places, f"list --sort {sort} -n 5")] == [group["records"]] * 3
    for name in ("runs", "conversations"):
        expected = route(places, f"/{name}?sort={sort}").json()
        assert len(expected) == 2 and getattr(places.client, name)(sort=sort) == expected
        assert [result.lines for result in commands(cli, places, f"{name} --sort {sort}")] == [expected] * 3


def test_context(cli, places):
    of_call, of_run = route(places, "/{id}/context").json(), route(places, "/runs/{id}").json()["context"]
    assert of_call["parts"] and places.client.context(places.id) == of_call
    for flag, expected, extent in (("", of_call, ""), ("--run", of_run, " over all calls")):
        remark = f"{expected['tokens']:,} input tokens{extent}, by the server's count. The parts are estimates."
        assert [one.lines for one in commands(cli, places, f"context {{id}} {flag}", remark)] == [[expected]] * 3


async def test_findings(cli, places):
    expected = route(places, "/findings?limit=5").json()
    async with AsyncClient(places.url, "secret") as client:
        assert await client.findings(limit=5) == places.client.findings(limit=5) == expected
        assert await client.context(places.id) == places.client.context(places.id)
    assert [one["id"] for one in expected["findings"] if one["kind"] == "cache_miss"] == [places.id]


def test_check(cli, places):
    expected = [places.client.run(run["id"])["findings"] for run in places.client.runs()]
    remark = f"2 runs, {len(expected[0] + expected[1])} finding. No limit was given."
    assert [[line["findings"] for line in one.lines] for one in commands(cli, places, "check", remark)] == [
        expected
    ] * 3


def test_conversations(cli, places, chosen):
    expected = route(places, f"/conversations?{chosen.query}").json()
    assert expected and places.client.conversations(**chosen.keywords) == expected
    assert [result.lines for result in commands(cli, places, f"conversations {chosen.flags}")] == [expected] * 3


def test_runs(cli, places, chosen):
    expected = route(places, f"/runs?{chosen.query}").json()
    assert expected and places.client.runs(**chosen.keywords) == expected
    assert [result.lines for result in commands(cli, places, f"runs {chosen.flags}")] == [expected] * 3


@pytest.mark.parametrize("format", FORMATS)
def test_export_of_a_run(cli, places, format):
    expected = route(places, f"/export?format={format}&base_url={BASE}&run={{id}}").text
    results = commands(cli, places, f"export --format {format} --base-url {BASE} --run {{id}}")
    assert "Task 0" in expected and "Task 1" not in expected and [result.out for result in results] == [expected] * 3


@pytest.mark.parametrize("format", ["jsonl", "html"])
def test_export(cli, places, chosen, format):
    expected = route(places, f"/export?format={format}&{chosen.query}").text
    results = commands(cli, places, f"export --format {format} {chosen.flags}")
    assert "assistant" in expected and [result.out for result in results] == [expected] * 3


@pytest.mark.parametrize("format", ["har", "markdown", "curl"])
def test_export_in_the_other_formats(cli, places, format):
    expected = route(places, f"/export?format={format}&base_url={BASE}/").text
    results = commands(cli, places, f"export --format {format} --base-url {BASE}/")
    assert "Task" in expected and [result.out for result in results] == [expected] * 3


@pytest.mark.parametrize(
    ("path", "command", "ask"),
    [
        ("/{id}", "show {id}", lambda client, id, first: client.record(id).to_dict()),
        ("/{id}/changes", "diff {id}", lambda client, id, first: client.changes(id)),
        ("/{id}/changes?against={first}", "diff {id} {first}", lambda client, id, first: client.changes(id, first)),
        (
            "/conversations/{id}?turns=true",
            "show {id} --conversation",
            lambda client, id, first: client.conversation(id, turns=True),
        ),
        ("/runs/{id}?turns=true", "show {id} --run", lambda client, id, first: client.run(id, turns=True)),
    ],
    ids=["record", "changes", "changes against another", "conversation", "run"],
)
def test_question_about_one_exchange(cli, places, path, command, ask):
    expected = route(places, path).json()
    assert ask(places.client, places.id, places.first) == expected
    assert [json.loads(result.out) for result in commands(cli, places, command)] == [expected] * 3
