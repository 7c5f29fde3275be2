import asyncio
import json
import time
from datetime import UTC, datetime

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from tests.support.asgi import CHAT, DONE, FEED, call, chat_stream, chunk, get, host, listed, memory, question, recorded
from tests.support.servers import eventually

TRACE = "0af7651916cd43dd8448eb211c80319c"


async def service(scope, receive, send):
    body = json.loads((await receive())["body"])
    annotate(**body.get("annotate", {}))
    await JSONResponse({"said": body.get("say", "")}, body.get("status", 200))(scope, receive, send)


@pytest.fixture
async def filled():
    recorder, app = recorded(service)
    await call(app, body=question("Grüße, 你好", "a", annotate={"user": "u1", "n": 1}), headers={"x-request-id": "r"})
    await call(app, body=question('a "quoted"\nline', "b", status=404, say="Missing"))
    await call(app, target="/v1/embeddings", body=question(model="c", say="NEEDLE"))
    await call(app, body=question(model="d", status=503), headers={"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"})
    return recorder, app


async def test_an_empty_store_is_an_empty_list():
    reply = await get(recorded()[1])
    assert (reply.status, reply.body, reply.headers["content-type"]) == (200, b"[]", "application/json")
    assert reply.headers["cache-control"] == "no-store"


async def test_records_are_grouped_by_model_oldest_first():
    _, app = recorded()
    for text, model in ("1a", "2b", "3a"):
        await call(app, body=question(text, model))
    groups = (await get(app)).json()
    assert [(group["model"], group["count"], group["config"]) for group in groups] == [("a", 2, {}), ("b", 1, {})]
    assert [record["request"].encode() for record in groups[0]["records"]] == [question(n, "a") for n in "13"]


@pytest.mark.parametrize(
    ("query", "models"),
    [
        ("model=a", "a"),
        ("model=a&model=c", "ac"),
        ("model=", "abcd"),
        ("model=nobody", ""),
        ("api=embeddings", "c"),
        ("state=failed", "bd"),
        ("direction=outbound", ""),
        ("instance=elsewhere", ""),
        ("correlation_id=r", "a"),
        (f"trace_id={TRACE}", "d"),
        ("annotation.user=u1&annotation.n=1", "a"),
        ("annotation.user=u2", ""),
        ("annotation.user=", ""),
        ("status=404", "b"),
        ("status=5xx", "d"),
        ("q=needle", "c"),
        ("q=missing", "b"),
        ("q=GR%C3%9CSSE", "a"),
        ("q=%E4%BD%A0%E5%A5%BD", "a"),
        ("q=%22quoted%22%0Aline", "b"),
        ("since=1h", "abcd"),
        ("since=2999-01-01T00:00:00+01:00", ""),
        ("limit=2", "cd"),
        ("state=completed&limit=1", "c"),
    ],
)
async def test_filters(filled, query, models):
    _, app = filled
    assert "".join(record["model"] for record in await listed(app, f"?{query}")) == models
    assert "".join(model["model"] for model in (await get(app, f"/stats?{query}")).json()["models"]) == models


async def test_the_same_filters_work_from_python(filled):
    recorder, _ = filled
    records = await recorder.records()
    assert await recorder.records(since=records[2].started_at, status=200) == [records[2]]
    assert await recorder.records(annotation={"n": 1}, id=records[0].id, model=None) == [records[0]]
    assert await recorder.records(since=datetime.fromtimestamp(time.time() + 9, UTC)) == []
    with pytest.raises(ValueError, match="modle"):
        await recorder.records(modle="a")


@pytest.mark.parametrize(
    "query",
    ["api=x", "state=x", "direction=x", "status=6xx", "status=20", "since=soon", "since=nan", "limit=-1", "limit=1.5"],
)
@pytest.mark.parametrize("route", ["", "/stream", "/stats", "/export"])
async def test_a_bad_value_names_its_parameter(route, query):
    reply = await get(recorded()[1], f"{route}?{query}")
    name = query.partition("=")[0]
    assert (reply.status, reply.json()["error"]["param"]) == (400, name)
    assert reply.json()["error"]["message"].startswith(f"{name} must be")


async def test_one_record_by_id_until_it_is_evicted():
    _, app = recorded(max_records=1)
    await call(app)
    (record,) = await listed(app)
    assert (await get(app, f"/{record['id']}")).json() == record
    await call(app)
    assert (await get(app, f"/{record['id']}")).status == 404


@pytest.mark.parametrize(
    ("route", "advice"),
    [
        ("/stat", "Did you mean stats?"),
        ("/1/turn", "{id}/turns"),
        ("/export?run=1", "List the runs"),
        ("/1", "List the records"),
        ("/runs/1", "List the runs"),
    ],
)
async def test_a_404_says_what_to_do_next(route, advice):
    reply = await get(recorded()[1], route)
    message = reply.json()["error"]["message"]
    assert reply.status == 404 and advice in message and ("Did you mean" in message) == (route == "/stat")


async def test_a_summary_has_no_bodies(filled):
    row = (await listed(filled[1], "?summary=true"))[0]
    assert (row["preview"], row["response_bytes"]) == ("Grüße, 你好", 11)
    assert not {"request", "response", "error", "annotations"} & row.keys()


async def test_delete_removes_what_matches_or_all(filled):
    _, app = filled
    assert (await call(app, "DELETE", FEED + "?state=failed")).status == 204
    assert [record["model"] for record in await listed(app)] == ["a", "c"]
    await call(app, "DELETE", FEED)
    assert await listed(app) == [] and (await memory(app))["bytes"] == 0


@pytest.mark.parametrize("query", ["modle=a", "model="])
async def test_a_mistaken_delete_removes_nothing(filled, query):
    assert (await call(filled[1], "DELETE", f"{FEED}?{query}")).status == 400
    assert len(await listed(filled[1])) == 4


async def test_a_record_deleted_in_flight_does_not_come_back():
    finish = asyncio.Event()
    _, app = recorded(host(chunk("a"), finish.wait, DONE))
    task = asyncio.create_task(call(app))
    await eventually(lambda: listed(app))
    await call(app, "DELETE", FEED)
    assert await listed(app) == []
    finish.set()
    assert (await task).body == chunk("a") + DONE
    assert await listed(app) == []


async def test_other_methods_are_refused_and_neighbouring_paths_are_the_hosts():
    _, app = recorded()
    assert (await call(app, "POST", FEED)).headers["allow"] == "GET, HEAD, DELETE"
    assert (await call(app, "DELETE", FEED + "/stats")).status == 405
    assert (await call(app, "HEAD", FEED + "/stream")).body == b""
    for path in (FEED + "-archive", "/other" + FEED):
        assert (await call(app, "GET", path)).json()["object"] == "chat.completion"


async def test_stats_count_and_rank():
    recorder = Recorder(allow_local=True)
    for app in [host(*chat_stream("a", "b"))] * 10 + [host(b"{}", status=500)]:
        await call(wrapped := RecorderMiddleware(app, recorder=recorder))
    stats = (await get(wrapped, "/stats")).json()
    (model,) = stats["models"]
    durations = sorted(record.duration_ms for record in await recorder.records(state="completed"))
    assert (model["count"], model["errors"], model["input_tokens"], model["output_tokens"]) == (11, 1, 30, 20)
    assert model["duration_ms"] == {"p50": durations[4], "p90": durations[8], "p95": durations[9], "p99": durations[9]}
    assert model["ttft_ms"]["p50"] > 0 and model["tokens_per_second"]["p50"] > 0
    assert (stats["total"]["count"], stats["recorder"]["records"], stats["recorder"]["scope"]) == (11, 11, "process")


def test_the_feed_can_be_mounted_behind_the_same_rule():
    recorder = Recorder(path=None, token="t")
    app = Starlette(routes=[Mount("/admin/llm", recorder.app), Mount("/", host())])
    app.add_middleware(RecorderMiddleware, recorder=recorder)
    client = TestClient(app)
    client.post(CHAT, content=question())
    assert client.get("/admin/llm/").status_code == 401
    assert client.get("/admin/llm/", headers={"authorization": "Bearer t"}).json()[0]["count"] == 1
    assert client.get(FEED).json()["object"] == "chat.completion"


async def test_a_long_list_lets_other_tasks_run():
    _, app = recorded(host(*chat_stream(*"x" * 200)))
    for _ in range(500):
        await call(app)
    listing, turns = asyncio.create_task(listed(app, "?q=absent")), 0
    while not listing.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns > 10


def test_a_mounted_feed_does_not_record_itself():
    recorder = Recorder(path=None, allow_local=True, include="*")
    app = Starlette(routes=[Mount("/feed", recorder.app), Mount("/", host())])
    app.add_middleware(RecorderMiddleware, recorder=recorder)
    client = TestClient(app)
    client.get("/other")
    for _ in range(2):
        listing = client.get("/feed/", headers={"host": "localhost"}).json()
        assert [record["url"] for group in listing for record in group["records"]] == ["/other"]
