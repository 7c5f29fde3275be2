"""Calls to a provider that no dialect reads are counted, and totals say that they leave them out."""

import asyncio

import httpx2
import pytest

from asgi_recorder import annotated
from tests.store.support import written
from tests.support.asgi import CHAT, call, chat_reply, get, host, listed, question, recorded

OPENAI, KEY = "https://api.openai.com", "sk-made-up-0123456789-marker"


def post(*urls, method="POST"):
    """Nothing is sent: the transport answers."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=chat_reply()))
    with httpx2.Client(transport=transport, headers={"authorization": f"Bearer {KEY}"}) as client:
        for url in urls:
            client.request(method, url if "//" in url else OPENAI + url, content=question("private words"))


async def unread(app, query=""):
    await written(app)
    return (await get(app, f"/stats{query}")).json()["total"].get("unread")


def paths(found):
    return {one["path"]: one["count"] for one in found["paths"]}


async def test_they_are_counted_by_path_and_are_no_records(on_each_store):
    app = on_each_store()
    with on_each_store.recorders[0].capture() as calls:
        post(CHAT, "/v1/videos", "/v1/batches/batch_67ab01cd99/cancel", "/v1/batches/batch_99cd01ab67/cancel")
        post("https://generativelanguage.googleapis.com/v1beta/models/veo-3.1-generate:predictLongRunning?key=k")
    found = await unread(app)
    assert (found["count"], found["partial"]) == (4, False)
    assert found["paths"][0] == {"upstream": "api.openai.com:443", "path": "/v1/batches/{id}/cancel", "count": 2}
    assert paths(found).keys() >= {"/v1/videos", "/v1beta/models/veo-3.1-generate:predictLongRunning"}
    stats = (await get(app, "/stats")).json()
    assert len(calls) == len(await listed(app)) == stats["total"]["count"] == stats["recorder"]["records"] == 1


async def test_filters_and_runs_have_their_own(on_each_store):
    app = on_each_store()
    with on_each_store.recorders[0].capture():
        for tenant, videos in (("acme", 1), ("globex", 2), ("initech", 0)):
            with annotated(tenant=tenant, run_id=f"job-{tenant}"):
                post(CHAT, *["/v1/videos"] * videos)
    assert (await unread(app, "?annotation.tenant=globex"))["count"] == 2
    assert await unread(app, "?annotation.tenant=initech") is await unread(app, "?until=2020-01-01") is None
    assert [run.get("unread", {}).get("count") for run in (await get(app, "/runs")).json()] == [1, 2, None]
    assert paths((await get(app, "/runs/job-acme")).json()["unread"]) == {"/v1/videos": 1}


async def test_only_the_newest_are_kept_and_the_count_says_so(on_each_store):
    app = on_each_store(max_bytes=2**20, database_max_bytes=2**20)
    with on_each_store.recorders[0].capture():
        post(*["/v1/files"] * 30)
    found = await unread(app)
    assert found["partial"] and found["count"] in (16, 17)


async def test_they_go_at_max_age(on_each_store):
    app = on_each_store(max_age=1.5)
    with on_each_store.recorders[0].capture():
        post("/v1/videos")
    assert await unread(app)
    async with asyncio.timeout(30):
        while await unread(app):
            await asyncio.sleep(0.1)


async def test_a_call_during_a_request_is_in_that_requests_run():
    async def handler(scope, receive, send):
        post("/v1/videos", CHAT)
        await host()(scope, receive, send)

    recorder, app = recorded(handler)
    with recorder.capture():
        await call(app, target="/film")
    (run,) = (await get(app, "/runs")).json()
    assert (run["count"], run["partial"], paths(run["unread"])) == (1, False, {"/v1/videos": 1})
    assert await unread(app, "?route=/film") == run["unread"]


@pytest.mark.parametrize(
    ("url", "method", "options"),
    [
        ("https://shop.example/v1/videos", "POST", {}),
        ("/v1/videos", "GET", {}),
        ("/v1/traces/ingest", "POST", {}),
        ("https://api.anthropic.com/v1/messages/count_tokens", "POST", {}),
        ("https://api.anthropic.com/api/event_logging/batch", "POST", {}),
        ("/v1/videos", "POST", {"exclude": ["*/videos"]}),
        ("/v1/videos", "POST", {"include": ["*/chat/completions"]}),
        ("/v1/videos", "POST", {"redact": lambda record: None}),
        (CHAT, "POST", {"exclude": [CHAT]}),
    ],
)
async def test_what_is_free_or_left_out_on_purpose_is_not_counted(url, method, options):
    recorder, app = recorded(**options)
    with recorder.capture():
        post(url, method=method)
    assert await unread(app) is None


async def test_no_body_key_or_private_annotation_is_stored(tmp_path):
    file = tmp_path / "calls.db"
    recorder, app = recorded(database=file, record_bodies=False, labels=["tenant", "echo"])
    with recorder.capture(), annotated(tenant="acme", email="ann@example.com", echo=KEY):
        post("/v1/videos")
    assert (await unread(app, "?annotation.tenant=acme"))["count"] == 1
    data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"/v1/videos" in data and not any(text in data for text in (b"private words", b"ann@", KEY.encode()))
