"""What earlier releases stored gives the answers that they gave, and can be added to and deleted from.

Each folder of `released/` was made by `samples.py` with that release's own code. Never make one anew with later code.
"""

import contextlib
import json
import lzma
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from tests.project.samples import TURNS, agent_turn
from tests.support.asgi import CHAT, FEED
from tests.support.servers import spawn, wait_until
from tests.support.valkey import Valkey

RELEASED = Path(__file__).with_name("released")
RELEASES = sorted(folder.name for folder in RELEASED.iterdir() if folder.is_dir())
STORES = sorted((file.parent.name, file.name.partition("-")[0]) for file in RELEASED.glob("*/*-feed.json.xz"))
SERVICE = ("uvicorn", "tests.support.service:app")


def sample(release, name):
    return lzma.decompress((RELEASED / release / f"{name}.xz").read_bytes())


def unpack(release, name, folder):
    (folder / name).write_bytes(sample(release, name))
    return folder / name


def differences(found, released, place=""):
    """Keys that later releases added are none."""
    if isinstance(found, dict) and isinstance(released, dict):
        for key, value in released.items():
            yield from differences(found.get(key, "(absent)"), value, f"{place}.{key}")
    elif isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        for index, pair in enumerate(zip(found, released, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif found != (pytest.approx(released, rel=1e-12) if isinstance(released, float) else released):
        yield f"{place} is {found!r:.200}, and was {released!r:.200}"


class Feed:
    def __init__(self, client):
        self.client = client

    def get(self, route):
        return self.client.get(FEED + route).raise_for_status().json()

    def records(self, query=""):
        lines = self.client.get(f"{FEED}/export{query}").raise_for_status().content.splitlines()
        return [json.loads(line) for line in lines]

    def delete(self, query=""):
        return int(self.client.delete(FEED + query).raise_for_status().headers["x-recorder-count"])

    def assert_answers(self, released):
        assert list(differences({route: self.get(route) for route in released}, released)) == []

    def exchanges_with(self, id):
        return [exchange["id"] for exchange in self.get(f"/conversations/{id}")["exchanges"]]


@contextlib.contextmanager
def running(*command, **settings):
    env = {f"ASGI_RECORDER_{name.upper()}": str(value) for name, value in (settings | {"token": "secret"}).items()}
    with (
        spawn(sys.executable, "-m", *command, "--port", "{port}", env=env) as server,
        httpx2.Client(base_url=server.url, headers={"authorization": "Bearer secret"}, timeout=60) as client,
    ):
        yield Feed(client)


@pytest.fixture(params=STORES, ids="-".join)
def old(request, tmp_path):
    """The `settings` that lead to a copy of a release's store, and what that release said about it."""
    release, store = request.param
    said = json.loads(sample(release, f"{store}-feed.json"))
    if release == "5f09e25":  # its sums left out Anthropic's cached input
        for figures in (said["answers"]["/stats"]["total"], *said["answers"]["/stats"]["models"]):
            del figures["input_tokens"]
    if store == "database":
        yield SimpleNamespace(settings={"database": unpack(release, "records.db", tmp_path)}, **said)
        return
    with Valkey(tmp_path) as valkey:
        for command in json.loads(sample(release, "redis.json")):
            valkey.client.execute_command(*(part.encode("latin-1") for part in command))
        yield SimpleNamespace(settings={"redis_url": valkey.url}, **said)


def ids_of_the_run(records):
    return [record["id"] for record in records if "Read them all." in record["request"]]


def test_a_store_gives_the_same_answers_and_a_stream_resumes(old):
    with running(*SERVICE, **old.settings) as feed:
        feed.assert_answers(old.answers)
        runs = [feed.get(f"/runs/{run['last_id']}") for run in feed.get("/runs")]
        in_runs = [step["id"] for run in runs for step in run["steps"] if step["kind"] == "model"]
        in_runs += [request["id"] for run in runs for request in run["requests"] if request["is_exchange"]]
        in_conversations = [id for one in feed.get("/conversations") for id in feed.exchanges_with(one["id"])]
        assert len(set(in_runs)) == len(in_runs) > TURNS and set(in_runs) >= set(in_conversations)

        *_, seen, missed, last = old.events
        with feed.client.stream("GET", f"{FEED}/stream", headers={"last-event-id": seen["id"]}) as stream:
            data = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: ["))
            assert [next(data)[0]["records"][0]["id"] for _ in range(2)] == [missed["record"], last["record"]]


def test_a_run_goes_on_in_a_store_and_its_old_records_can_be_deleted(old):
    request, _ = agent_turn(TURNS)
    with running(*SERVICE, **old.settings) as feed:
        before = feed.records()
        run = ids_of_the_run(before)
        assert len(run) == TURNS - 1
        feed.client.post(CHAT, content=request).raise_for_status()
        (new,) = wait_until(lambda: feed.records("?state=completed&model=gpt-4o&q=line+7+of+file+23"))
        assert feed.exchanges_with(run[0]) == feed.exchanges_with(new["id"]) == [*run, new["id"]]

        # The first of these brought most of the text that the later ones share.
        gone, run = run[:3] + run[10:12], run[3:10] + run[12:]
        assert feed.delete("?" + "&".join(f"id={id}" for id in gone)) == len(gone)

    with running(*SERVICE, **old.settings) as feed:
        assert feed.records() == [*(record for record in before if record["id"] not in gone), new]
        assert new["request"] == request.decode()
        assert feed.exchanges_with(new["id"]) == [*run, new["id"]]
        assert feed.delete() == len(before) - len(gone) + 1
        assert feed.records() == feed.get("/conversations") == []

    if database := old.settings.get("database"):
        assert b"as they are" not in database.read_bytes()
        with contextlib.closing(sqlite3.connect(database)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("release", [release for release, store in STORES if store == "database"])
def test_viewing_a_database_gives_the_same_answers_and_leaves_it_as_it_was(release, tmp_path):
    database = unpack(release, "records.db", tmp_path)
    with running("asgi_recorder", "view", database) as feed:
        feed.assert_answers(json.loads(sample(release, "database-feed.json"))["answers"])
    assert database.read_bytes() == sample(release, "records.db")


@pytest.mark.parametrize("release", RELEASES)
def test_a_history_file_takes_more_and_opens_whole(release, tmp_path):
    history = unpack(release, "history.jsonl", tmp_path)
    released = json.loads(sample(release, "redis-feed.json"))["before_deletions"]
    with running(*SERVICE, save_to=history) as feed:
        feed.client.post(CHAT, content=agent_turn(TURNS)[0]).raise_for_status()
    assert history.read_bytes().startswith(sample(release, "history.jsonl"))

    with running("asgi_recorder", "view", history) as feed:
        *found, new = feed.records()
        assert list(differences(found, released)) == []
        assert feed.exchanges_with(new["id"]) == [*ids_of_the_run(released), new["id"]]
