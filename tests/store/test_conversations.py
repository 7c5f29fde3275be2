"""Every store gives the conversations that linking its records once, in order, would give."""

import json
import random

import pytest

from asgi_recorder import Record
from asgi_recorder._record.record import Stored
from tests.conversations.support import Linked, Traffic, Writer, assistant, result, user
from tests.conversations.test_links import HELLO, HI, greet, mixed_traffic
from tests.store.support import written
from tests.support.asgi import FEED, call, get, listed, subscribe
from tests.support.runs import agent_run, play, provider
from tests.support.servers import eventually


class Worker:
    """A host that stores the records that it is given, under ids of its own."""

    def __init__(self, make, **options):
        self._waiting = []
        self.app = make(redact=lambda _: self._waiting.pop(0), **options)

    async def store(self, records):
        for stored in records:
            self._waiting.append(stored.to_record())
            await call(self.app)
        await written(self.app)


async def answer(app, route):
    reply = await get(app, route)
    assert reply.status == 200 and "x-recorder-indexing" not in reply.headers, reply.body
    return reply.json()


async def delete(app, ids):
    reply = await call(app, "DELETE", f"{FEED}?{'&'.join(f'id={id}' for id in ids)}")
    assert reply.headers["x-recorder-count"] == str(len(ids))


async def records_of(app):
    records = map(Record.from_dict, map(json.loads, (await get(app, "/export")).body.splitlines()))
    return {record.id: Stored.from_record(record) for record in records}


async def assert_as_if_linked_once(app, samples=6):
    """Returns the list of conversations."""
    records = await records_of(app)
    linked = Linked(records)
    everything = list(map(linked.totals, linked.conversations()))
    assert await answer(app, "/conversations") == everything
    for id in random.Random(0).sample(list(records), min(samples, len(records))):
        for with_turns in (True, False):
            found = await answer(app, f"/conversations/{id}?turns={json.dumps(with_turns)}")
            assert found.pop("exchanges") == [linked.exchange(one).to_json(with_turns) for one in linked.members(id)]
            assert found == linked.totals(linked.members(id))
        assert await answer(app, f"/{id}/changes") == linked.exchange(id).changes()
        first = linked.members(id)[0]
        assert await answer(app, f"/{id}/changes?against={first}") == linked.exchange(id, first).changes()
    return everything


def hard_traffic(seed):
    """With crowds, ties, and a run that is played twice, whose links depend on other links."""
    traffic, _, rng = mixed_traffic(seed)
    question = user("Which of these two plans would you advise me to take, and why?")
    for number, opening in enumerate([HI] * 36 + [question] * 4):
        history, run = [opening], rng.choice([None, None, str(number)])
        for turn in range(rng.randint(1, 3)):
            said = assistant(f"Answer {turn}, {rng.randrange(2)}") if turn else HELLO
            traffic.send(history, said, run_id=run)
            history += [said, user(rng.choice(["More", "Why?"]))]
    for _ in range(2):
        send_chat(traffic, 6)
    return traffic, rng


def send_chat(traffic, turns, seed=0):
    write, history = Writer(seed), []
    for _ in range(turns):
        history += user(write.text()), assistant(write.text())
        traffic.send(history[:-1], history[-1])
    return traffic


async def test_the_links_do_not_depend_on_the_order_in_which_records_came_and_went(on_each_store):
    traffic, rng = hard_traffic(on_each_store.kind)
    worker, waiting = Worker(on_each_store), rng.sample(list(traffic.records.values()), len(traffic.records))
    while waiting:
        await worker.store(waiting[:50])
        del waiting[:50]
        await assert_as_if_linked_once(worker.app, samples=1)
        await delete(worker.app, rng.sample(list(await records_of(worker.app)), 8))
    assert max(one["count"] for one in await assert_as_if_linked_once(worker.app)) > 4


async def test_pages_and_filters_choose_whole_conversations(on_each_store):
    traffic, worker = mixed_traffic(1)[0], Worker(on_each_store)
    greet(traffic, 5, "interleaved")
    await worker.store(traffic.records.values())
    app = worker.app
    everything = await assert_as_if_linked_once(app, samples=0)
    assert await answer(app, "/conversations?limit=7") == everything[-7:]
    assert await answer(app, f"/conversations?limit=3&before={everything[9]['last_id']}") == everything[6:9]
    failed = [one for one in everything if one["errors"]]
    assert await answer(app, "/conversations?state=failed") == failed
    assert await answer(app, "/conversations?state=failed&limit=2") == failed[-2:]
    assert await answer(app, f"/conversations?model=m&limit=1&before={everything[3]['id']}") == everything[2:3]


async def test_a_filtered_page_has_the_newest_conversation_and_not_that_of_the_newest_exchanges(on_each_store):
    traffic, worker = send_chat(Traffic(), 30), Worker(on_each_store)
    traffic.now -= 25.5
    traffic.send([HI], HELLO)
    await worker.store(traffic.records.values())
    assert [one["title"] for one in await answer(worker.app, "/conversations?model=m&limit=1")] == ["Hi"]


async def test_later_users_show_that_a_greeting_was_not_the_first_ones_own(on_each_store):
    traffic, worker = Traffic(), Worker(on_each_store)
    traffic.send([HI], HELLO)
    for number in range(9):
        traffic.send([HI, HELLO, user(f"Question {number}")], assistant(f"Answer {number}"))
    records = list(traffic.records.values())
    await worker.store(records[:2])
    assert [one["count"] for one in await answer(worker.app, "/conversations")] == [2]
    await worker.store(records[2:])
    assert [one["count"] for one in await answer(worker.app, "/conversations")] == [1] * 10


async def test_a_retry_or_a_second_fetch_counts_no_failed_tool_again(on_each_store):
    traffic, tool, worker = Traffic("messages"), Writer().call(), Worker(on_each_store)
    traffic.send([HI], assistant(call=tool))
    messages = json.loads(traffic.records.pop(traffic.send([HI, assistant(call=tool), result(tool, "No")])).request)
    messages["messages"][-1]["content"][0]["is_error"] = True
    for said in (None, None, HELLO):
        traffic.send([], said, more=messages)
    traffic.send([HI], assistant(), "responses", reply={"id": "resp_1", "status": "queued"})
    for _ in range(2):
        traffic.send([], HELLO, "responses", reply={"id": "resp_1"}, method="GET")
    await worker.store(traffic.records.values())
    found = await assert_as_if_linked_once(worker.app, samples=7)
    assert [(one["count"], one["tool_errors"]) for one in found] == [(4, 1), (3, 0)]


async def test_a_failed_tool_has_its_name_with_or_without_turns(on_each_store):
    app, exchanges = on_each_store(provider), list(agent_run(1, turns=30, size=0.02))
    await play(app, exchanges)
    (run,) = await assert_as_if_linked_once(app, samples=1)
    found = (await answer(app, f"/conversations/{run['id']}"))["exchanges"]
    assert [one["tool_errors"] for one in found] == [one.failed_tools for one in exchanges] != [[]] * 30


@pytest.mark.parametrize(("before", "deleted", "counts"), [(1, 63, [3]), (12, 57, [14]), (2, 64, [2, 2])])
async def test_a_run_is_whole_from_either_side_of_up_to_63_deleted_exchanges(on_each_store, before, deleted, counts):
    worker = Worker(on_each_store)
    await worker.store(send_chat(Traffic(), before + deleted + 2).records.values())
    assert [one["count"] for one in await answer(worker.app, "/conversations")] == [before + deleted + 2]
    await delete(worker.app, list(await records_of(worker.app))[before : before + deleted])
    assert [one["count"] for one in await assert_as_if_linked_once(worker.app, samples=3)] == counts


async def test_a_run_begins_at_the_earliest_exchange_that_is_not_evicted(on_each_store):
    traffic, worker = Traffic(), Worker(on_each_store, max_records_per_model=4)
    traffic.send([HI], HELLO, model="kept")
    for stored in send_chat(traffic, 8).records.values():
        await worker.store([stored])
        found = await assert_as_if_linked_once(worker.app, samples=1)
    assert [one["count"] for one in found] == [1, 4]


async def test_a_conversation_expires_with_its_records(on_each_store):
    worker = Worker(on_each_store, max_age=0.3)
    await worker.store(send_chat(Traffic(), 3).records.values())
    await answer(worker.app, "/conversations")

    async def is_empty():
        return not await listed(worker.app)

    await eventually(is_empty)
    assert await answer(worker.app, "/conversations") == []


@pytest.mark.parametrize("on_each_store", ["redis", "database", "postgres"], indirect=True)
async def test_every_worker_sees_one_conversation_and_what_another_deletes(on_each_store):
    workers = [on_each_store(provider), on_each_store(provider)]
    exchanges = list(agent_run(turns=6, size=0.05))
    for turn, exchange in enumerate(exchanges[:5]):
        await play(workers[turn % 2], [exchange])
        assert [one["count"] for one in await answer(workers[turn % 2], "/conversations")] == [turn + 1]
    ids = [record["id"] for record in await listed(workers[1])]

    async with subscribe(workers[0], f"?conversation={ids[0]}") as feed:
        await play(workers[1], [*agent_run(1, turns=1, size=0.05), exchanges[5]])
        assert (await feed.next("new_request")).record["request"] == exchanges[5].request.decode()
    assert (await call(workers[1], "DELETE", f"{FEED}?conversation={ids[2]}")).headers["x-recorder-count"] == "6"
    assert [one["count"] for one in await answer(workers[0], "/conversations")] == [1]
    assert (await get(workers[0], f"/conversations/{ids[0]}")).status == 404
