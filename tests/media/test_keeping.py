"""What `keep_media` keeps, for how long, and what it must not."""

import asyncio
import json
import re

import pytest

from asgi_recorder import RecorderMiddleware
from tests.media.support import asking, contents, image_url, pcm, png, sent, spoken
from tests.store.support import all_bytes_in, written
from tests.support.asgi import FEED, call, get, host, listed, memory, recorded, shut_down
from tests.support.servers import eventually

LARGE = png(0, 400, 250)


async def test_a_record_is_as_it_was_and_its_media_is_beside_it(on_each_store):
    reply, body = host(*spoken(pcm())), asking(image_url(png(1)), image_url(png(2)), image_url(png(1)))
    apps = [recorded(reply)[1], on_each_store(reply, keep_media=True)]
    ids = [await sent(app, body) for app in apps]
    plain, kept = [(await get(app, f"/{id}")).json() for app, id in zip(apps, ids, strict=True)]
    assert (kept["request"], kept["response"], kept.keys()) == (plain["request"], plain["response"], plain.keys())
    assert await contents(apps[0], ids[0]) == ["not_kept"] * 4
    assert await contents(apps[1], ids[1]) == [png(1), png(2), png(1), pcm()]
    if on_each_store.kind != "memory":
        assert await contents(on_each_store(), ids[1]) == [png(1), png(2), png(1), pcm()]


async def test_it_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_KEEP_MEDIA", "true")
    app = recorded()[1]
    assert await contents(app, await sent(app, asking(image_url(png())))) == [png()]


async def test_a_screenshot_that_is_sent_on_60_turns_is_held_once_and_goes_with_the_last(on_each_store):
    app = on_each_store(keep_media=True, max_bytes=2**21, database_max_bytes=2**22)
    ids = [await sent(app, asking(image_url(LARGE), turn=turn)) for turn in range(60)]
    stats = await memory(app)
    assert stats["records"] == 60 and len(LARGE) < stats["bytes"] < 2 * len(LARGE)
    await sent(app, asking())
    await call(app, "DELETE", f"{FEED}?{'&'.join(f'id={id}' for id in ids[1:])}")
    assert await contents(app, ids[0]) == [LARGE]
    await call(app, "DELETE", f"{FEED}?id={ids[0]}")
    assert (await memory(app))["bytes"] < len(LARGE) / 2 and (await get(app, f"/{ids[0]}/media/0")).status == 404


@pytest.mark.parametrize("on_each_store", ["memory", "redis", "database"], indirect=True)
@pytest.mark.parametrize("way", ["delete", "eviction", "age"])
async def test_nothing_is_left_of_it(on_each_store, way, tmp_path, request):
    limits = {"eviction": {"max_records_per_model": 1}, "age": {"max_age": 1}}.get(way, {})
    app, middle = on_each_store(keep_media=True, **limits), LARGE[5000:5040]

    def is_held():
        if on_each_store.kind == "memory":
            return middle in all_bytes_in(on_each_store.recorders[0])
        if on_each_store.kind == "database":
            return any(middle in file.read_bytes() for file in tmp_path.glob("records.db*"))
        client = request.getfixturevalue("valkey").client
        return any(middle in value for key in client.keys("*:media") for value in client.hvals(key))

    id = await sent(app, asking(image_url(LARGE)))
    assert way == "age" or await eventually(is_held)
    await (call(app, "DELETE", f"{FEED}?id={id}") if way == "delete" else sent(app, asking()))
    await eventually(lambda: not is_held())


async def test_what_is_too_large_says_so_and_costs_no_record(on_each_store):
    app = on_each_store(keep_media=True, max_bytes=500_000, database_max_bytes=2**20)
    body = asking(image_url(png()), image_url(LARGE))
    id = await sent(app, [body[at : at + 20_000] for at in range(0, len(body), 20_000)])
    assert await contents(app, id) == [png(), "too_large"] and not (await listed(app))[0]["truncated"]
    assert "max_bytes" in (await get(app, f"/{id}/media/1")).json()["error"]["message"]


async def test_exchanges_in_flight_give_up_their_media_before_any_text():
    go_on, most = asyncio.Event(), 2**22
    _, app = recorded(host(go_on.wait, *spoken(pcm(0.1))), keep_media=True, max_bytes=most)

    async def ask(seed):
        body = asking(image_url(png(seed, 400, 250)), user="x" * 5000)
        await call(app, body=[body[at : at + 16_000] for at in range(0, len(body), 16_000)])

    tasks = []
    for seed in range(20):
        tasks.append(asyncio.create_task(ask(seed)))
        for _ in range(50):
            await asyncio.sleep(0)
    stats, ids = await memory(app), [record["id"] for record in await listed(app)]
    assert stats["in_flight"] == 20 and most // 2 < stats["in_flight_bytes"] <= most * 1.01
    assert await contents(app, ids[0]) == ["in_flight"]
    go_on.set()
    await asyncio.gather(*tasks)
    assert [record["truncated"] for record in await listed(app)] == [False] * 20
    found = [(await contents(app, id))[0] for id in ids]
    assert found[0] == LARGE and found[-1] == "no_memory"


def without_first_image(record):
    request = json.loads(record.request)
    del request["messages"][0]["content"][1]
    record.request = json.dumps(request)
    return record


def replacing(pattern, new):
    return lambda record: setattr(record, "request", re.sub(pattern, new, record.request)) or record


@pytest.mark.parametrize(
    ("options", "second", "left"),
    [
        ({"record_bodies": False}, png(2, 50), []),
        ({"sample_rate": 0}, png(2, 50), None),
        ({"redact": lambda record: None}, png(2, 50), None),
        ({"redact": replacing("(?s).+", "{}")}, png(2, 50), []),
        ({"redact": replacing(r"\.\.\.\[truncated \d+ chars\]", "")}, png(2, 50), []),
        ({"redact": without_first_image}, png(2, 50), [png(2, 50)]),
        ({"redact": without_first_image}, png(2), ["ambiguous"]),
        ({"redact_text": lambda text: "[image]" if text.startswith("data:") else text}, png(2, 50), []),
    ],
    ids=lambda value: "",
)
async def test_media_whose_marker_is_not_stored_is_not_stored(options, second, left):
    recorder, app = recorded(keep_media=True, **options)
    await call(app, body=asking(image_url(png(1)), image_url(second)))
    records = await listed(app)
    assert (await contents(app, records[0]["id"]) if records else None) == left
    assert png(1)[500:540] not in all_bytes_in(recorder)


async def test_a_redact_that_leaves_the_markers_leaves_the_media():
    _, app = recorded(keep_media=True, redact=replacing("What", "Who"), redact_text=lambda text: text.replace("?", "!"))
    assert await contents(app, await sent(app, asking(image_url(png(1)), image_url(png(2))))) == [png(1), png(2)]


async def test_text_that_redact_text_has_not_seen_is_not_kept():
    _, app = recorded(keep_media=True, redact_text=str.strip)
    files = [image_url(b"ann@example.com, " * 20, kind) for kind in ("text/plain", "application/json", "image/svg+xml")]
    assert await contents(app, await sent(app, asking(*files, image_url(png())))) == [*["redacted"] * 3, png()]


async def test_a_failure_that_sampling_keeps_has_its_media():
    _, app = recorded(host(b"{}", status=500), keep_media=True, sample_rate=1e-9)
    assert await contents(app, await sent(app, asking(image_url(png())))) == [png()]


async def test_files_and_callbacks_have_only_the_markers(tmp_path):
    seen = []
    app = RecorderMiddleware(host(), keep_media=True, allow_local=True, save_to=tmp_path / "a", on_record=seen.append)
    await sent(app, asking(image_url(LARGE)))
    await shut_down(app)
    exports = [(await get(app, f"/export?format={name}")).body.decode() for name in ("jsonl", "har", "markdown")]
    for text in (*exports, (tmp_path / "a").read_text(), seen[0].request):
        assert "[truncated " in text and len(text) < 10_000


@pytest.mark.parametrize("on_each_store", ["redis"], indirect=True)
async def test_redis_drops_the_media_of_a_record_that_an_older_release_removed(on_each_store, valkey):
    app, prefix = on_each_store(keep_media=True), "asgi-recorder:v1"
    for seed in (0, 1):
        await sent(app, asking(image_url(png(seed))))
    await written(app)
    ((member, _),) = valkey.client.zpopmin(f"{prefix}:index")
    valkey.client.xdel(f"{prefix}:records", member.split()[0])
    valkey.client.hincrby(f"{prefix}:meta", "evicted")
    assert len(await listed(app)) == 1
    assert {png(0), png(1)} & set(valkey.client.hvals(f"{prefix}:media")) == {png(1)}


@pytest.mark.parametrize("on_each_store", ["redis"], indirect=True)
async def test_an_outage_is_not_taken_for_media_that_was_never_kept(on_each_store, valkey):
    app = on_each_store(keep_media=True)
    id = await sent(app, asking(image_url(png())))
    await written(app)
    assert await contents(app, id) == [png()]
    valkey.kill()
    assert await contents(app, id) == ["unavailable"]
