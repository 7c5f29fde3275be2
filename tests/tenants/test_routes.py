"""A confined caller's answers are the same whether or not another tenant's records exist, on every route."""

import asyncio
import contextlib
import json
import re

import pytest

from asgi_recorder import Recorder, annotate, annotated
from tests.support.asgi import FEED, call, get, recorded
from tests.tenants.support import ADMIN, PRICES, ask, by_tenant, picture, request, service

ACME = {"x-tenant": "acme"}
FORMATS = ("jsonl", "har", "markdown", "html", "curl", "playback")
CHOICES = ("", "run=nightly", "conversation={own}")
LISTS = ["", "limit=2", "sort=cost&limit=1", "q=answer", "before={id}"]
WIDER = ["annotation.team=rival", "annotation.team=rival&annotation.team=acme", "without=annotation.team"]
QUERIES = {
    "": [*LISTS, *WIDER, "summary=true", "conversation={id}", "cause={id}"],
    "stream": ["include_existing=true&live=true&updates=true&full=true", "include_existing=true&limit=2"],
    "stats": [*LISTS[:4], *WIDER, "keys=true&by=annotation.team&by=route", "by=run_id&by=model"],
    "export": ["", *WIDER, "run={id}", *(f"format={name}&{choice}" for name in FORMATS for choice in CHOICES)],
    "conversations": [*LISTS, *WIDER],
    "conversations/{id}": ["turns=true"],
    "runs": [*LISTS, *WIDER, "sort=duration_ms", "state=failed", "correlation_id=rival-request"],
    "runs/{id}": ["turns=true"],
    "findings": ["", *WIDER],
    "{id}": ["media=true"],
    "{id}/turns": ["settings=true"],
    "{id}/changes": ["", "against={id}", "against={own}"],
    "{id}/context": [""],
    "{id}/media": [""],
    "{id}/media/{n}": [""],
    "metrics": [""],
}
"""A new route needs its requests here."""


def test_every_route_has_its_requests():
    assert QUERIES.keys() == {*Recorder(token="t").app._routes, "metrics"}


async def make_traffic(recorder, app):
    """The tenants share a conversation, a run, a request, a prompt and a picture. The rival goes first in each."""
    shared = [{"role": "system", "content": "Be brief."}]
    for number, tenant in enumerate(["rival", "acme", "rival", "acme", "rival"]):
        with annotated(team=tenant, **{f"{tenant}_note": 1}):
            await ask(recorder, f"Change day {number} of the plan for the week.", shared, model=f"{tenant}-model")

    with annotated(run_id="nightly"):
        await ask(recorder, "To be lost")
    for tenant in ("rival", "acme", "rival", "acme"):

        async def work(tenant=tenant):
            annotate(team=tenant, run_id="nightly", config={"owner": tenant})
            await ask(recorder, "The very same question.", status=429 if tenant == "rival" else 200)
            await ask(recorder, [picture("both"), picture(tenant), {"type": "text", "text": f"Secret of {tenant}"}])
            await ask(recorder, "", path=f"/v1/videos/{tenant}")

        await request(app, work, f"/{tenant}/work", headers={"x-request-id": f"{tenant}-request"})

    async def batch():
        await ask(recorder, "To be lost")
        for tenant in ("rival", "acme"):
            with annotated(team=tenant):
                await ask(recorder, f"Batch of {tenant}")
        annotate(team="rival")
        raise RuntimeError("The rival's row is wrong")

    with pytest.raises(RuntimeError):
        await request(app, batch, "/batch")
    with annotated(team="rival", run_id="rival-run"):
        await ask(recorder, "The rival's own run")
    await ask(recorder, "Of no tenant, and so of a rival too")


@contextlib.asynccontextmanager
async def rival_in_flight(recorder, app):
    has_begun, go_on = asyncio.Event(), asyncio.Event()

    async def work():
        annotate(team="rival", run_id="nightly")
        await ask(recorder, "The rival waits", meanwhile=lambda: has_begun.set() or go_on.wait())

    task = asyncio.create_task(request(app, work, "/rival/slow"))
    await has_begun.wait()
    yield
    go_on.set()
    await task


async def first_answer(app, target):
    """Of a stream, all up to the last event with which it begins."""
    last_event, leave = b"event: held" if "updates=true" in target else b"event: connected", asyncio.Event()

    async def on_send(message):
        if last_event in message.get("body", b""):
            leave.set()

    reply = await get(app, target, headers=ACME, leave=leave, on_send=on_send)
    if leave.is_set():
        reply.chunks[:] = [reply.body[: reply.body.index(b"\n\n", reply.body.index(last_event))]]
    return reply


async def answers(app, ids, own):
    """By each target: its status, its headers and its text."""
    found = {}
    for route, queries in QUERIES.items():
        for template in (f"/{route}?{query}" for query in queries):
            for id in ids if "{id}" in template else [None]:
                reply = await first_answer(app, target := template.format(id=id, own=own, n=1))
                # The position in an event's id is encrypted anew each time.
                text = re.sub(r"(?m)^(id: \w+)-\w+", r"\1", reply.body.decode(errors="replace"))
                found[target] = reply.status, reply.headers, text
    return found


async def test_a_tenants_answers_do_not_depend_on_another_tenants_records(on_each_store):
    options = {"prices": PRICES, "labels": "team", "keep_media": True, "metrics": True}
    app = on_each_store(service, authorize=by_tenant, **options)
    (recorder,) = on_each_store.recorders
    await make_traffic(recorder, app)
    # The shared runs will be partial once the rival's calls are deleted, so they are made so from the start.
    assert await recorder.delete(q="To be lost") == 2

    async with rival_in_flight(recorder, app):
        records = await recorder.records()
        own = [one for one in records if one.annotations.get("team") == "acme"]
        own_ids = {id for one in own for id in (one.id, one.run_id, one.cause and one.cause["id"]) if id}
        other_ids = {
            id for one in records for id in (one.id, one.run_id, one.cause and one.cause["id"]) if id
        } - own_ids
        assert len(await recorder.records(conversation=own[0].id)) == 5 and len(own) == 7
        others = [one for one in records if one not in own]
        ids = [*(own[n].id for n in (1, 5, 6)), "nightly", "rival-run", "unknown"]
        ids += [*(others[n].id for n in (1, 4, -1)), others[5].cause["id"]]
        with_rival = await answers(app, ids, own[0].id)

    for target, (status, _, text) in with_rival.items():
        assert "rival" not in text.lower() and not any(id in text for id in other_ids), target
        assert "run_index" not in text and status in (200, 400, 403, 404), target
        for id in other_ids & set(ids):
            if id in target:
                assert with_rival[target] == with_rival[target.replace(id, "unknown")], target
    for route in QUERIES.keys() - {"metrics"}:
        status, _, text = with_rival[f"/{route}?{QUERIES[route][0]}".format(id=own[5].id, n=1)]
        assert status == 200 and len(text) > 100, route
    assert with_rival["/metrics?"][0] == 403
    run = json.loads(with_rival["/runs/nightly?turns=true"][2])
    assert (run["count"], run["state"], run["unread"]["count"]) == (4, "completed", 2)
    assert json.loads(with_rival[f"/{own[1].id}/changes?"][2])["previous_id"] == own[0].id

    await recorder.delete(annotation={"team": "rival"})
    await recorder.delete(without="annotation.team")
    assert await recorder.records() == own
    for target, alone in (await answers(app, ids, own[0].id)).items():
        assert with_rival[target] == alone, target


async def test_a_confined_caller_can_only_read(on_each_store):
    app = on_each_store(service, authorize=by_tenant)
    with annotated(team="acme"):
        await ask(recorder := on_each_store.recorders[0], "hi")
    for query in ("", "?annotation.team=acme", "?dry_run=true"):
        assert (await call(app, "DELETE", FEED + query, headers=ACME)).status == 403
    assert len(await recorder.records()) == 1
    assert (await call(app, "DELETE", FEED, headers=ADMIN)).headers["x-recorder-count"] == "1"


async def test_a_shared_run_is_partial_only_once_it_has_lost_a_call():
    recorder, app = recorded(service, authorize=by_tenant)
    for tenant, text in (("rival", "zero"), ("acme", "one"), ("acme", "two"), ("acme", "three")):
        with annotated(team=tenant, run_id="job"):
            await ask(recorder, text)
    assert [run["partial"] for run in (await get(app, "/runs", headers=ACME)).json()] == [False]
    await recorder.delete(q="two")
    assert [run["partial"] for run in (await get(app, "/runs", headers=ACME)).json()] == [True]
