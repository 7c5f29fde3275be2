"""What `authorize` may return, `read_token`, and what a confined caller is not told."""

import json
import uuid

import httpx2
import pytest

from asgi_recorder import Recorder, RecorderMiddleware, annotated
from asgi_recorder.transport import AsyncRecordingTransport
from tests.store.sqlite.support import fill, record
from tests.support.asgi import CHAT, FEED, call, get, listed, question, recorded
from tests.support.servers import serve
from tests.tenants.support import ADMIN, PRICES, by_tenant, served, service

ACME = {"x-tenant": "acme"}
ID = uuid.UUID(int=7)


@pytest.mark.parametrize(
    ("filters", "problem"),
    [
        ({}, "the dict has no filter"),
        ({"tz": "UTC"}, "the dict has no filter"),
        ({"anotation.team": "secret"}, "anotation.team is not a filter"),
        ({"annotation.team": None}, "annotation.team is None"),
        ({"annotation.team": "secret", "model": None}, "model is None"),
        ({"annotation": {"team": None}}, "annotation.team is None"),
        ({"annotation": {}}, "annotation must be a dict"),
        ({"annotation.team": ""}, "annotation.team is empty"),
        ({"annotation.team": []}, "annotation.team is empty"),
        ({"annotation.team": ["secret", None]}, "annotation.team is None"),
        ({"annotation.team": b"secret"}, "not bytes"),
        ({"annotation.team": "null"}, 'is "null"'),
        ({1: "secret"}, "1 is not a filter"),
        ({"state": "secret"}, "state must be one of"),
        ({"limit": 5}, "limit does not say"),
    ],
)
async def test_filters_that_cannot_be_used_refuse_the_caller_and_are_logged_once(filters, problem, caplog):
    _, app = recorded(authorize=lambda request: filters)
    assert [(await get(app, route)).status for route in ("", "/stats")] == [403, 403]
    assert caplog.text.count(problem) == 1 and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("filters", "query", "seen"),
    [
        ({"annotation": {"team": "acme"}}, "", "a"),
        ({"annotation.team": ["acme", 7]}, "", "ab"),
        ({"annotation.team": ["acme", 7]}, "?annotation.team=7&annotation.team=rival", "b"),
        ({"annotation.team": ID}, "", "c"),
        ({"without": "annotation.team", "since": "1h"}, "?since=2020-01-01", "e"),
        ({"q": "text d"}, "", "d"),
        ({"status": 200, "model": "m"}, "?status=404", ""),
        ({"model": "other"}, "?model=m", ""),
    ],
)
async def test_a_callers_own_filters_only_narrow(on_each_store, filters, query, seen):
    async def authorize(request):
        return filters

    app = on_each_store(service, authorize=authorize)
    for letter, team in zip("abcd", ("acme", 7, ID, "rival"), strict=True):
        await served(app, f"text {letter}", team=team)
    await served(app, "text e")
    assert "".join(json.loads(one["request"])["messages"][0]["content"][-1] for one in await listed(app, query)) == seen
    assert (await get(app, f"/stats{query}")).json()["total"]["count"] == len(seen)
    assert len((await get(app, f"/runs{query}")).json()) == len(seen)


@pytest.mark.parametrize("more", [{}, {"authorize": lambda request: "x-staff" in request.headers}])
async def test_read_token_reads_and_cannot_delete(more):
    recorder, app = recorded(token="all", read_token="reads", metrics=True, **more)
    reader = {"authorization": "Bearer reads"}
    await call(app)
    assert (await get(app, "/stats", headers=reader)).json()["recorder"].items() >= {
        ("read_only", True),
        ("records", 1),
    }
    assert (await get(app, "/metrics", headers=reader)).status == 200
    assert (await call(app, "DELETE", FEED, headers=reader)).status == 403 and len(await recorder.records()) == 1
    assert (await call(app, "DELETE", FEED, headers={"authorization": "Bearer all", "x-staff": ""})).status == 204


def test_read_token_cannot_be_the_token():
    with pytest.raises(ValueError, match="read_token must differ") as caught:
        Recorder(token="secret", read_token="secret")
    assert "secret" not in str(caught.value)


async def test_neither_ids_nor_figures_count_the_others_calls():
    recorder, app = recorded(service, authorize=by_tenant)
    for team in ("acme", "rival", "acme"):
        await served(app, team=team)
    assert len({record.id[:8] for record in await recorder.records()}) == 3
    own = (await get(app, "/stats", headers=ACME)).json()["recorder"]
    settings = {"instance", "max_records", "max_bytes", "scope", "degraded", "sample_rate"}
    assert own.keys() == {*settings, "read_only", "confined"}
    assert (await get(app, "/stats", headers=ADMIN)).json()["recorder"]["records"] == 3


async def test_a_tool_call_names_the_reply_behind_it_only_to_who_may_see_that(tmp_path):
    asking = [record(team, annotations={"team": team}) for team in ("acme", "rival")]
    tools = [record(f"tool-{n}", api="mcp", called_by=asking[n].id, annotations={"team": "acme"}) for n in (0, 1)]
    fill(tmp_path / "records.db", asking + tools)
    _, app = recorded(database=tmp_path / "records.db", authorize=by_tenant)
    assert [(await get(app, f"/tool-{n}", headers=ACME)).json().get("called_by") for n in (0, 1)] == ["acme", None]
    assert b"rival" not in (await get(app, "/runs/tool-1?turns=true", headers=ACME)).body


async def test_the_other_record_of_a_call_is_named_only_to_who_may_see_it():
    recorder, app = recorded(service, authorize=by_tenant, prices=PRICES)
    with serve(RecorderMiddleware(service, recorder=recorder), lifespan="off") as url, annotated(team="acme"):
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder)) as client:
            await client.post(url + CHAT, content=question())
    both = await recorder.records()
    assert len(both) == 2 and any(one.same_call for one in both)
    (own,) = [one for group in (await get(app, headers=ACME)).json() for one in group["records"]]
    assert "same_call" not in own and own["cost"] == 0.003
    assert [run["cost"] for run in (await get(app, "/runs", headers=ACME)).json()] == [0.003]
