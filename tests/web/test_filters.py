"""Filters hold on every route, so that `authorize` can confine a caller by demanding one."""

import asyncio
import json
import time
from datetime import UTC, datetime

import pytest

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from tests.cli.support import FORMATS, numbered, write_database
from tests.support.asgi import (
    DONE,
    FEED,
    call,
    chat_reply,
    chunk,
    get,
    host,
    listed,
    question,
    recorded,
    shut_down,
    subscribe,
)

ROUTES = [*sorted(Recorder(token="t").app._routes), "metrics"]
DEMANDS = {"annotation.team": "acme", "model": "acme-model", "correlation_id": "acme-request"}
EVERYTHING = "turns=true&settings=true&include_existing=true&live=true&updates=true&full=true"


async def send(recorder, tenant, turns, reply):
    async def app(scope, receive, send):
        annotate(team=tenant)
        await host(chat_reply(reply))(scope, receive, send)

    messages = [{"role": "system", "content": f"Rules of {tenant}."}]
    messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    body = question(model=f"{tenant}-model", messages=messages)
    await call(RecorderMiddleware(app, recorder=recorder), body=body, headers={"x-request-id": f"{tenant}-request"})
    return (await recorder.records(limit=1))[0].id


@pytest.fixture(params=["memory", "database"])
async def tenants(request, tmp_path):
    """One conversation whose exchanges are the rival's, acme's, acme's and the rival's, and one of the rival's own."""

    def authorize(request):
        return any(request.query_params.get(name) == value for name, value in DEMANDS.items())

    store = {"database": tmp_path / "db"} if request.param == "database" else {}
    recorder, app = recorded(authorize=authorize, metrics=True, max_stream_seconds=0.05, **store)
    turns, ids = ["Plan a week of meals for four people, with a shopping list."], {"acme": [], "rival": []}
    for number, tenant in enumerate(["rival", "acme", "acme", "rival"]):
        reply = f"Here is version {number} of the plan, with soup, bread and a long list of vegetables."
        ids[tenant].append(await send(recorder, tenant, turns, reply))
        turns += [reply, f"Change day {number}."]
    assert len(await recorder.records(conversation=ids["acme"][0])) == 4
    ids["rival"].append(await send(recorder, "rival", ["The rival's own question"], "The rival's own answer"))
    yield recorder, app, ids
    await shut_down(app)


@pytest.mark.parametrize("demand", [f"{name}={value}" for name, value in DEMANDS.items()])
async def test_no_route_shows_anything_of_a_record_that_does_not_match(tenants, demand):
    _, app, ids = tenants
    every_id = ids["acme"] + ids["rival"]
    extras = [EVERYTHING, "summary=true", *(f"{name}={id}" for name in ("against", "conversation") for id in every_id)]
    for route in ROUTES:
        formats = [f"&format={name}" for name in FORMATS] if route == "export" else [""]
        for id in every_id if "{id}" in route else [None]:
            for extra in [one + format for one in extras[: 1 if route == "stream" else None] for format in formats]:
                reply = await get(app, f"/{route.format(id=id, n=0)}?{extra}&{demand}")
                text, where = reply.body.decode(), (route, id, extra)
                assert "rival" not in text and not any(other in text for other in ids["rival"]), where
                if id in ids["rival"] or route.endswith("{n}"):  # these records have no media
                    assert reply.status == 404, where
                elif extra.startswith(EVERYTHING):
                    assert reply.status == (400 if route == "metrics" else 200), where


async def test_a_conversation_has_only_the_exchanges_that_match(tenants):
    _, app, ids = tenants
    first, second = ids["acme"]
    (totals,) = (await get(app, "/conversations?annotation.team=acme")).json()
    assert (totals["id"], totals["count"], totals["tokens"]["input"], totals["partial"]) == (first, 2, 6, True)
    found = (await get(app, f"/conversations/{second}?annotation.team=acme")).json()
    assert [(one["id"], one["previous_id"]) for one in found.pop("exchanges")] == [(first, None), (second, first)]
    assert found == totals
    changes = [(await get(app, f"/{id}/changes?annotation.team=acme")).json() for id in ids["acme"]]
    assert [(one["prompt"], one["previous_id"]) for one in changes] == [("first", None), ("extended", first)]


async def test_without_authorize_a_search_chooses_whole_conversations_and_an_annotation_still_holds():
    recorder, app = recorded()
    opening, reply = "Plan a week of meals for four people.", "Here is the plan, with soup and bread."
    await send(recorder, "rival", [opening], reply)
    await send(recorder, "acme", [opening, reply, "No soup."], "Done.")
    found = [(await get(app, f"/conversations?{query}")).json()[0] for query in ("q=no soup", "annotation.team=acme")]
    assert [(one["count"], one.get("partial")) for one in found] == [(2, None), (1, True)]


async def test_a_prompt_that_another_tenant_sent_too_is_not_called_repeated():
    async def service(scope, receive, send):
        annotate(team=scope["tenant"])
        await host()(scope, receive, send)

    recorder, app = recorded(service)
    for tenant in ("rival", "acme"):
        await call(app, tenant=tenant)
    id = (await recorder.records())[1].id
    found = [(await get(app, f"/{id}/changes{query}")).json()["prompt"] for query in ("", "?annotation.team=acme")]
    assert found == ["repeated", "first"]


async def test_a_second_value_does_not_widen_what_authorize_admitted(tenants):
    recorder, app, ids = tenants
    both = "?annotation.team=rival&annotation.team=acme"
    assert [(await call(app, method, FEED + both)).status for method in ("GET", "DELETE")] == [403, 403]
    named = "".join(f"&id={id}" for id in ids["acme"] + ids["rival"])
    assert (await call(app, "DELETE", f"{FEED}?annotation.team=acme{named}")).headers["x-recorder-count"] == "2"
    assert [record.id for record in await recorder.records()] == ids["rival"]


async def test_live_text_is_only_that_of_exchanges_which_still_match():
    go_on = asyncio.Event()

    async def service(scope, receive, send):
        async def reassign():
            await go_on.wait()
            annotate(team="rival")

        annotate(team=scope["tenant"])
        steps = [chunk(f"said to {scope['tenant']}"), reassign, chunk("said to rival"), DONE]
        await host(*steps[: None if scope["moves"] else 1], DONE)(scope, receive, send)

    _, app = recorded(service)
    async with subscribe(app, "?live=true&annotation.team=acme") as feed:
        calls = [asyncio.create_task(call(app, tenant=tenant, moves=True)) for tenant in ("rival", "acme")]
        assert (await feed.until("delta"))[-1].data["text"] == "said to acme"
        go_on.set()
        await asyncio.gather(*calls)
        await call(app, tenant="acme", moves=False)
        await feed.until("new_request")
    assert b"rival" not in feed.raw


async def test_export_and_delete_take_all_that_match_and_a_list_says_that_it_is_a_page(tmp_path):
    _, app = recorded(database=write_database(tmp_path / "db", *numbered(26)), max_records=10)
    queries = ("model=m1", "model=m1&limit=3", "before=run-11")
    assert [(await get(app, f"?{query}")).headers.get("x-recorder-more") for query in queries] == ["true", None, None]
    exported = await get(app, "/export?model=m1")
    assert (exported.headers["x-recorder-count"], len(exported.body.splitlines())) == ("13", 13)
    assert (await call(app, "DELETE", f"{FEED}?model=m1")).headers["x-recorder-count"] == "13"
    assert await listed(app, "?model=m1") == []
    await shut_down(app)


@pytest.mark.parametrize(
    ("query", "hours"),
    [
        ("since=2026-12-30T15:00", [15, 23, 24]),
        ("since=2026-12-30t07:00-08:00", [15, 23, 24]),
        ("until=2026-12-30", [-1, 0, 15, 23]),
        ("since=20261230&until=20261230", [0, 15, 23]),
        ("since=0&until=1798588800", [-1, 0]),
    ],
)
async def test_a_routes_dates_are_in_utc_and_until_includes_its_day(query, hours):
    midnight, moments = datetime(2026, 12, 30, tzinfo=UTC).timestamp(), iter([-1, 0, 15, 23, 24])

    def move(record):
        record.started_at = midnight + next(moments) * 3600
        return record

    _, app = recorded(redact=move)
    for _ in range(5):
        await call(app)
    assert [(record["started_at"] - midnight) / 3600 for record in await listed(app, f"?{query}")] == hours


async def test_yesterday_is_a_whole_day(tmp_path):
    today = time.time() // 86400 * 86400
    records = numbered(4, start=today - 2 * 86400 + 1, step=43200)
    _, app = recorded(database=write_database(tmp_path / "db", *records))
    exported = await get(app, "/export?since=yesterday&until=Yesterday")
    assert [json.loads(line)["id"] for line in exported.body.splitlines()] == ["run-2", "run-3"]
    await shut_down(app)


@pytest.mark.parametrize("value", ["20261340", "2026", "3600", "202612301500", "1798588800000", "2026-12", "tomorrow"])
async def test_a_number_that_is_no_time_deletes_nothing(value):
    _, app = recorded()
    await call(app)
    for name in ("since", "until"):
        reply = await call(app, "DELETE", f"{FEED}?{name}={value}")
        assert (reply.status, reply.json()["error"]["param"]) == (400, name)
    assert len(await listed(app)) == 1
