"""Totals by any key and the largest of all, on every store, against plain Python over the same records."""

import math
import random
from collections import defaultdict
from datetime import datetime
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest

from asgi_recorder import annotated
from tests.store.conftest import on_each_store, valkey  # noqa: F401
from tests.support.asgi import FEED, call, get, listed, question, recorded, shut_down

CLOCKS_GO_BACK = datetime(2026, 11, 1, 1, 30, tzinfo=ZoneInfo("America/Los_Angeles")).timestamp()
KEYS = ("model", "api", "state", "upstream", "direction", "run_id", "route", "annotation.tenant", "hour", "day")


def varying(seed):
    """A `redact` that gives each record its own time and figures."""
    rng = random.Random(seed)

    def redact(record):
        near = rng.choice([3600 * 3, 3600 * 40])
        record.started_at = round(CLOCKS_GO_BACK + rng.choice([rng.uniform(-near, near), 1800, -1800.000001]), 6)
        record.model, record.api = rng.choice("abc"), rng.choice(["chat", "messages"])
        record.state = rng.choice(["completed"] * 5 + ["failed", "disconnected"])
        record.cost = rng.choice([None, 0, *(round(rng.random(), 6) for _ in range(5))])
        record.tokens = rng.choice([None, *[{"input": rng.randrange(999), "output": rng.choice([None, 5, 90])}] * 5])
        record.duration_ms, record.run_id = round(rng.uniform(1, 9000), 3), rng.choice([None, "r1", "r2", record.id])
        record.annotations = rng.choice([{}, {"tenant": None}, *({"tenant": name} for name in ("acme", "", 7, "é\n"))])
        if rng.random() < 0.5:
            record.direction, record.upstream = "outbound", rng.choice(["one:443", "two:443"])
            record.cause = {"id": f"request-{record.id}", "method": "POST", "url": rng.choice(["/ask", "/title"])}
        return record

    return redact


async def filled(make, count=150):
    app = make(redact=varying(0))
    for number in range(count):
        await call(app, body=question(f"Question {number}"))
    await shut_down(app)
    return app, await listed(app)


def key_of(record, name, zone):
    moment = datetime.fromtimestamp(record["started_at"], zone)
    return {
        "route": record.get("cause", {}).get("url"),
        "annotation.tenant": record["annotations"].get("tenant"),
        "day": f"{moment:%Y-%m-%d}",
        "hour": moment.replace(minute=0).isoformat(timespec="minutes"),
    }.get(name, record.get(name))


def plain_total(records):
    def known(values):
        return [value for value in values if value is not None]

    costs, inputs = known(one["cost"] for one in records), known((one["tokens"] or {}).get("input") for one in records)
    times = sorted(one["duration_ms"] for one in records if one["state"] == "completed")
    return (
        len(records),
        sum(one["state"] == "failed" for one in records),
        round(math.fsum(costs), 9) if costs else None,
        sum(inputs) if inputs else None,
        times[math.ceil(0.95 * len(times)) - 1] if times else None,
    )


def figures(total):
    cost, times = total["cost"] and round(total["cost"], 9), total["duration_ms"]
    return total["count"], total["errors"], cost, total["input_tokens"], times and times["p95"]


async def stats(app, *parameters):
    reply = await get(app, f"/stats?{urlencode(parameters)}")
    assert reply.status == 200, reply.body
    return reply.json()


async def test_groups_are_plain_sums_and_each_is_a_filter(on_each_store):  # noqa: F811
    app, records = await filled(on_each_store)
    cases = [([key], "America/Los_Angeles") for key in KEYS]
    cases += [(["hour"], "Asia/Kathmandu"), (["day"], "UTC"), (["annotation.tenant", "day", "route"], "America/Havana")]
    for keys, zone in cases:
        expected = defaultdict(list)
        for record in records:
            expected[tuple(key_of(record, key, ZoneInfo(zone)) for key in keys)].append(record)
        found = await stats(app, *(("by", key) for key in keys), ("tz", zone))
        groups = {tuple(group["key"].values()): group for group in found["groups"]}
        assert {key: figures(group) for key, group in groups.items()} == {
            key: plain_total(own) for key, own in expected.items()
        }, keys
        costs = [-1 if group["cost"] is None else group["cost"] for group in found["groups"]]
        assert costs == sorted(costs, reverse=True) and figures(found["total"]) == plain_total(records)
        for group in found["groups"][:8]:
            own = [(name, value) for name, value in group["key"].items() if name not in ("hour", "day")]
            filters = [("without", name) if value is None else (name, value) for name, value in own]
            filters += [(name, group[name]) for name in ("since", "until") if name in group]
            assert (await stats(app, *filters))["total"].items() <= group.items(), filters
    hours = {group["key"]["hour"] for group in (await stats(app, ("by", "hour"), ("tz", cases[0][1])))["groups"]}
    assert {"2026-11-01T01:00-07:00", "2026-11-01T01:00-08:00"} <= hours


async def test_a_date_is_in_the_zone_that_is_given():
    app, records = await filled(lambda **options: recorded(**options)[1])
    day = [one for one in records if key_of(one, "day", ZoneInfo("America/Los_Angeles")) == "2026-11-01"]
    found = await stats(app, ("since", "2026-11-01"), ("until", "2026-11-01"), ("tz", "America/Los_Angeles"))
    assert figures(found["total"]) == plain_total(day) and "groups" not in found


def size_of(item, sort):
    if sort == "duration_ms":
        return item[sort] if sort in item else round((item["ended_at"] - item["started_at"]) * 1000, 3)
    tokens = item["tokens"] or {}
    parts = [item["cost"]] if sort == "cost" else [tokens.get("input"), tokens.get("output")]
    return sum(filter(None, parts)) if any(part is not None for part in parts) else -1


@pytest.mark.parametrize("sort", ["cost", "duration_ms", "tokens"])
async def test_sort_gives_the_largest_of_all_that_match(on_each_store, sort):  # noqa: F811
    app, records = await filled(on_each_store, 80)
    for query in ("", "model=b&", "annotation.tenant=acme&"):
        sizes = sorted((size_of(one, sort) for one in await listed(app, f"?{query}")), reverse=True)
        groups = (await get(app, f"?{query}sort={sort}&limit=7")).json()
        found = [[size_of(one, sort) for one in group["records"]] for group in groups]
        assert found[0][0] == sizes[0] and all(own == sorted(own, reverse=True) for own in found)
        assert sorted((size for own in found for size in own), reverse=True) == sizes[:7]
        for route in ("conversations", "runs"):
            every = (await get(app, f"/{route}?{query}")).json()
            expected = sorted(every, key=lambda one: (size_of(one, sort), one["started_at"], one["id"]), reverse=True)
            assert (await get(app, f"/{route}?{query}sort={sort}&limit=5")).json() == expected[:5], (route, query)
            assert len((await get(app, f"/{route}?{query}sort={sort}")).json()) == len(every)
    top = await on_each_store.recorders[0].records(sort=sort, limit=3)
    assert [size_of(one.to_dict(), sort) for one in top] == sorted(size_of(one, sort) for one in records)[:-4:-1]
    assert figures((await stats(app, ("sort", sort), ("limit", 3)))["total"]) == plain_total(
        [one.to_dict() for one in top]
    )


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("/stats?by=tenant", "annotation.NAME"),
        ("/stats?by=annotation.", "annotation.NAME"),
        ("/stats?by=model&by=api&by=state&by=day&by=hour", "at most 4"),
        ("/stats?by=day&tz=Mars/Olympus", "IANA"),
        ("/stats?by=day&tz=../../etc/passwd", "IANA"),
        ("/stats?by=day&tz=America", "IANA"),
        ("?sort=price", "cost, duration_ms, tokens"),
        ("/runs?sort=cost&before=x", "sort"),
        ("?without=model", "annotation.KEY"),
    ],
)
async def test_a_bad_value_is_named(query, words):
    reply = await get(recorded()[1], query)
    assert reply.status == 400 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize("query", ["tz=UTC", "sort=cost&limit=1"])
async def test_a_delete_refuses_what_does_not_choose(query):
    _, app = recorded()
    await call(app)
    assert (await call(app, "DELETE", f"{FEED}?{query}")).status == 400 and len(await listed(app)) == 1


async def test_too_many_groups_are_refused_and_long_values_stay_apart():
    _, app = recorded(max_records=10_001, labels="user")
    for number in range(10_001):
        with annotated(user=number, text="x" * 900 + str(number % 2)):
            await call(app)
    assert b"10,000 groups" in (await get(app, "/stats?by=annotation.user")).body
    assert b"at most 10,000" in (await get(app, "?sort=cost")).body
    found = await stats(app, ("by", "annotation.text"), ("keys", "true"))
    assert [(group["count"], len(group["key"]["annotation.text"]) < 300) for group in found["groups"]] == [
        (5001, True),
        (5000, True),
    ]
    assert (found["labels"], found["annotation_keys"]) == (["user"], ["user", "text"])
