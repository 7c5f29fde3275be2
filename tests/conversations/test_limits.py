"""What is not stored, what was removed, bodies of any shape, and the work that is done."""

import base64
import copy
import hashlib
import json
import random

import pytest

from asgi_recorder._apis import dialect_named
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations import scanner
from asgi_recorder._conversations.digest import digest_of
from asgi_recorder._conversations.packing import to_json
from asgi_recorder._conversations.table import keys_of
from asgi_recorder._record.record import Stored
from tests.conversations.support import APIS, REPLIES, Traffic, Writer, assistant, request_in, result, user
from tests.conversations.test_links import mixed_traffic
from tests.support.asgi import CHAT, FEED, call, chat_reply, get, listed, memory, recorded
from tests.support.runs import agent_run, play, provider


async def whole_run(app):
    (conversation,) = (await get(app, "/conversations")).json()
    return (await get(app, f"/conversations/{conversation['id']}?turns=true")).json()


async def chat(app, history, said):
    request = json.dumps({"model": "m", "messages": history}).encode()
    await call(app, "POST", CHAT, request, reply=(200, "application/json", chat_reply(said)))
    return [*history, {"role": "assistant", "content": said}]


async def test_a_run_whose_start_is_evicted_begins_at_its_earliest_stored_exchange():
    _, app = recorded(provider, max_records=5)
    for exchange in agent_run(turns=9, size=0.05):
        await play(app, [exchange])
        found = await whole_run(app)
    first = found["exchanges"][0]
    assert (found["id"], found["count"]) == ((await listed(app))[0]["id"], 5)
    assert (first["previous_id"], first["prompt"], len(first["turns"])) == (None, "first", 11)


async def test_the_turns_of_a_deleted_exchange_come_from_the_next_ones_history():
    _, app = recorded(provider)
    await play(app, agent_run(turns=9, size=0.05))
    before = await whole_run(app)
    for one in before["exchanges"][1:7]:
        await call(app, "DELETE", f"{FEED}?id={one['id']}")
    after = await whole_run(app)
    assert [one["prompt"] for one in after["exchanges"]] == ["first", "extended", "extended"]
    parts = [[turn["parts"] for one in run["exchanges"] for turn in one["turns"]] for run in (before, after)]
    assert parts[0] == parts[1]


async def test_cut_media_links_and_is_no_change():
    _, app = recorded(provider)
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(90_000)).decode()
    history = await chat(
        app, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}], "A cat."
    )
    await chat(app, [*history, {"role": "user", "content": "Whose?"}], "Yours.")
    exchanges = (await whole_run(app))["exchanges"]
    assert [one["prompt"] for one in exchanges] == ["first", "extended"]
    assert exchanges[1]["request_bytes"] < 1000


async def test_requests_that_were_too_large_still_link_and_are_not_called_changed():
    _, app = recorded(provider, max_body_bytes=100_000)
    await play(app, agent_run(turns=60, size=0.8))
    found = await whole_run(app)
    assert found["count"] == 60
    assert sum(one["truncated"] for one in found["exchanges"]) > 25
    assert {one["prompt"] for one in found["exchanges"][1:]} == {"extended"}
    assert {len(one["turns"]) for one in found["exchanges"][1:]} == {2}


async def test_without_bodies_there_are_only_run_ids():
    _, app = recorded(provider, record_bodies=False)
    await play(app, agent_run(turns=3, size=0.05), {"x-claude-code-session-id": "run"})
    found = (await get(app, "/conversations?run_id=run")).json()
    assert [(one["count"], one["title"], one["run_id"]) for one in found] == [(1, "", "run")] * 3
    (exchange,) = (await get(app, f"/conversations/{found[1]['id']}?turns=true")).json()["exchanges"]
    assert (exchange["prompt"], exchange["turns"]) == ("first", [])


async def test_nothing_comes_from_text_that_redact_removed():
    def redact(record):
        for secret in ("1234", "5678"):
            record.request = record.request.replace(secret, "****")
        return record

    _, app = recorded(provider, redact=redact)
    history = await chat(app, [{"role": "user", "content": "My PIN is 1234"}], "Noted")
    await chat(
        app, [{"role": "user", "content": "My PIN is 5678"}, history[1], {"role": "user", "content": "Hi"}], "Hi"
    )
    found = await whole_run(app)
    assert (found["title"], found["exchanges"][1]["prompt"]) == ("My PIN is ****", "extended")


def test_a_scanner_forgets_the_oldest_histories(monkeypatch):
    monkeypatch.setattr(scanner, "_MAX_GROUPS", 40)
    parsed, next_group, known = [], scanner.next_group, scanner.Scanner()
    monkeypatch.setattr(scanner, "next_group", lambda *arguments: parsed.append(1) or next_group(*arguments))
    requests = [list(agent_run(seed, turns=10, size=0.02))[-1].request for seed in range(3)]
    counts = []
    for request in (*requests, requests[2], requests[0]):
        known.scan(dialect_named("messages"), request)
        counts.append(len(parsed))
        parsed.clear()
    assert counts == [19, 19, 19, 1, 19]


async def test_a_new_turn_is_all_that_is_parsed_and_linked(monkeypatch):
    _, app = recorded(provider)
    *earlier, last = agent_run(turns=60, size=0.5)
    await play(app, earlier)
    await get(app, "/conversations")
    await play(app, [last])
    await get(app, "/stats")
    parsed, loads = [], jsonlib.loads
    monkeypatch.setattr(jsonlib, "loads", lambda data: parsed.append(len(data)) or loads(data))
    groups, next_group = [], scanner.next_group
    monkeypatch.setattr(scanner, "next_group", lambda *arguments: groups.append(1) or next_group(*arguments))
    assert (await whole_run(app))["count"] == 60
    assert len(groups) == 4  # the reply and the result, the result that lost its cache mark, and the reply before it
    assert max(parsed) < len(last.request) // 4


async def test_a_changed_system_prompt_is_found_without_reading_the_history(monkeypatch):
    _, app = recorded(provider)
    await play(app, agent_run(turns=9, size=0.05, misses=range(9)))
    await get(app, "/conversations")
    monkeypatch.delattr(scanner.Scanner, "scan")
    assert [one["change"]["part"] for one in (await whole_run(app))["exchanges"][1:]] == ["system"] * 8


def test_a_request_with_very_many_members_is_compared_too():
    traffic, settings = Traffic(), {f"setting {number}": 1 for number in range(100)}
    traffic.send([user("A")], assistant("B"), more=settings)
    id = traffic.send([user("A"), assistant("B"), user("C")], more=settings | {"a/b~": 1})
    assert traffic.changes(id)["change"]["pointer"] == "/a~1b~0"
    assert traffic.linked().exchange(id).step.digest.prompt.layout is None


async def test_a_record_that_cannot_be_linked_is_counted_and_costs_no_other():
    def redact(record):
        record.upstream = 1 if "odd" in record.request else None
        return record

    _, app = recorded(provider, redact=redact)
    for text in ("odd", "even"):
        await chat(app, [{"role": "user", "content": text}], "Yes")
    assert (await whole_run(app))["title"] == "even"
    assert (await memory(app))["dropped"]["internal"] == 1


def spoiled(value, rng):
    """A copy in which one value somewhere is of another kind."""
    value = copy.deepcopy(value)
    places, waiting = [], [value]
    for holder in waiting:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] if isinstance(holder[key], dict | list) else []
    holder, key = rng.choice(places)
    deep = json.loads("[" * 300 + "]" * 300)
    holder[key] = rng.choice(
        [None, 1, 1e400, 2**70, True, "", "\ud800", "system", [], {}, [[]], ["a"], {"a": {}}, deep]
    )
    return value


@pytest.mark.parametrize("api", APIS)
def test_bodies_of_any_shape_are_read(api):
    rng, write, traffic = random.Random(api), Writer(), Traffic(api)
    tool = write.call()
    history = [user(write.text()), assistant("So", tool, "Hm"), result(tool, "A"), assistant(write.text()), user("B")]
    for _ in range(60):
        for end in (1, 3, 5):
            request = request_in(api, history[:end], "Rules", ["search"])
            reply = REPLIES[api]([*history, history[1]][end])
            bodies = [json.dumps(spoiled(one, rng) if rng.random() < 0.6 else one).encode() for one in (request, reply)]
            bodies[0] = bodies[0][: rng.randrange(len(bodies[0]))] if rng.random() < 0.05 else bodies[0]
            id = traffic.send([], tokens=(2000, 0))
            traffic.records[id] = Stored(traffic.records[id].fields(), *bodies)
    linked, ids = traffic.linked(), list(traffic.records)
    assert sorted(id for ids in linked.conversations() for id in ids) == sorted(ids)
    for id in ids:
        found = jsonlib.loads(jsonlib.dumps(linked.exchange(id).to_json(with_turns=True)))
        assert found["prompt"] in ("first", "extended", "repeated", "changed")
        assert linked.exchange(id, against=rng.choice(ids)).changes()["previous_id"]


def test_digests_are_those_that_the_links_in_users_files_were_made_from():
    """They are the same in every process and on every Python. If they change, raise the version of the tables too."""
    digests = [digest_of(stored, scanner.Scanner()) for stored in mixed_traffic(0)[0].records.values()]
    written = b"".join(to_json((digest, tuple(sorted(keys_of(digest))))) for digest in digests)
    assert hashlib.sha256(written).hexdigest()[:16] == "66f71925f5f356ac"
