"""A confined caller's stream: its events, ids, gaps and live text."""

import asyncio

from tests.support.asgi import DONE, chunk, recorded, subscribe
from tests.tenants.support import ADMIN, by_tenant, served, service

ACME = {"x-tenant": "acme"}


def number(event):
    return int(event.id.rpartition("-")[2])


async def send(recorder, app, *teams):
    for team in teams:
        await served(app, f"words of {team}", team=team)
    await recorder.records()


async def test_it_resumes_with_none_missed_and_its_ids_count_nothing(on_each_store):
    app, recorder = on_each_store(service, authorize=by_tenant), on_each_store.recorders[0]
    async with subscribe(app, headers=ACME) as feed:
        await send(recorder, app, "rival", "acme", "rival")
        first = await feed.next("new_request")
    await send(recorder, app, "rival", "rival", "acme", "rival", "acme")
    assert await recorder.delete(annotation={"team": "rival"}, limit=3) == 3
    other = app if on_each_store.kind == "memory" else on_each_store(authorize=by_tenant)
    async with subscribe(other, headers=ACME | {"last-event-id": first.id}) as resumed:
        events = [first, await resumed.next("new_request"), await resumed.next("new_request")]
    own = await recorder.records(annotation={"team": "acme"})
    assert [(one.record["id"], number(one)) for one in events] == [(one.id, round(one.started_at * 1e6)) for one in own]
    assert b"dropped" not in feed.raw + resumed.raw and number(resumed.connected) == 0
    async with subscribe(app, headers=ADMIN) as whole:
        assert whole.connected.id.rpartition("-")[0] not in first.id


async def test_a_loss_is_told_without_its_number():
    recorder, app = recorded(service, authorize=by_tenant, max_records=3)
    async with subscribe(app, headers=ACME) as feed:
        pass
    await send(recorder, app, "acme", *["rival"] * 9, "acme")
    for id in (feed.connected.id, "0a-1", feed.connected.id[:13] + "0" * 32 + "-0"):
        async with subscribe(app, headers=ACME | {"last-event-id": id}) as resumed:
            assert (await resumed.next("dropped")).data == {"count": None}
            assert "acme" in (await resumed.next("new_request")).record["request"]


async def test_held_names_its_own_records_and_comes_only_for_them(on_each_store):
    app, recorder = on_each_store(service, authorize=by_tenant), on_each_store.recorders[0]
    await send(recorder, app, "acme", "rival", "acme")
    async with subscribe(app, "?include_existing=true", ACME, connected=False) as earlier:
        *sent, connected = await earlier.until("connected")
    async with subscribe(app, "?updates=true&state=completed", ACME | {"last-event-id": connected.id}) as feed:
        assert feed.connected.data["confined"] and "records" not in feed.connected.data
        assert (await feed.next("held")).data["numbers"] == [[number(one)] * 2 for one in sent]
        await recorder.delete(annotation={"team": "rival"})
        await send(recorder, app, "acme")
        new = await feed.next("new_request")
        await recorder.delete(id=sent[0].record["id"])
        assert (await feed.next("held")).data["numbers"] == [[number(one)] * 2 for one in (sent[1], new)]


async def test_watchers_who_ask_alike_share_no_event_and_no_live_text():
    (_, app), go_on = recorded(service, authorize=by_tenant), asyncio.Event()
    async with (
        subscribe(app, "?live=true", ADMIN) as whole,
        subscribe(app, "?live=true", {"x-tenant": "rival"}) as theirs,
        subscribe(app, "?live=true", ACME) as own,
    ):
        steps = {team: [chunk(f"said to {team}"), go_on.wait, DONE] for team in ("rival", "acme")}
        calls = [asyncio.create_task(served(app, team, steps[team], team=team, run_id="shared")) for team in steps]
        assert [(await feed.until("delta"))[-1].data["text"] for feed in (theirs, own)] == [
            "said to rival",
            "said to acme",
        ]
        async with subscribe(app, "?live=true&updates=true", ACME) as late:
            assert len((await late.until("held"))[-1].data["ids"]) == 1
        go_on.set()
        await asyncio.gather(*calls)
        for feed in (whole, whole, theirs, own):
            await feed.until("new_request")
    assert b"rival" not in own.raw + late.raw and b"acme" not in theirs.raw
    assert b"run_index" in whole.raw and b"run_index" not in own.raw
