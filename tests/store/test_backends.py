"""What every `Backend` does, against plain Python over the same records. A new one is added to the fixture."""

import hashlib
import json
import math
import random
import time
from urllib.parse import parse_qsl, quote

import pytest

from asgi_recorder import Record
from asgi_recorder._record.columns import FOR_TOTALS, columns_of
from asgi_recorder._record.filters import FIRST, LAST, Filter
from asgi_recorder._record.pieces import cut
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Stats
from asgi_recorder._settings import Settings, read_settings
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.choice import open_backend
from asgi_recorder._wire.stubs import Kept, Missing
from tests.support.servers import wait_until
from tests.support.totals import total_of


@pytest.fixture(params=["memory", "redis", "database", "postgres"])
def make(request, tmp_path, monkeypatch):
    monkeypatch.setattr("asgi_recorder._store.sqlite.backend._WINDOW_RECORDS", 7)
    for name in ("_ROWS_AT_ONCE", "_LEAST_WINDOW", "_COLUMNS_WINDOW", "_WINDOW") if request.param == "postgres" else ():
        monkeypatch.setattr(f"asgi_recorder._store.postgres.backend.{name}", 23)
    place = {"database": str(tmp_path / "records.db")} if request.param == "database" else {}
    if request.param == "redis":
        place = {"redis_url": request.getfixturevalue("valkey").url}
    if request.param == "postgres":
        place = {"database": request.getfixturevalue("postgres_url")}
    return lambda **limits: open_backend(read_settings(place | limits))


def record(id, config=None, **fields):
    return Stored.from_record(Record(id=id, **fields), config=config)


def write(backend, *records, lost=0):
    backend.write([record(one) if isinstance(one, str) else one for one in records], lost)
    return backend.sync()


def rows(backend, filter, low=FIRST, high=LAST):
    ranges = list(backend.select(filter, backend.sync(), low, high))
    assert ranges[-1][0] == low and all(row.place >= start for start, found in ranges for row in found)
    return [row for _, found in reversed(ranges) for row in found]


def ids(backend):
    return "".join(row.id for row in rows(backend, Filter()))


def test_an_empty_one(make):
    state = (backend := make()).sync()
    assert (state.first_seq, state.last_seq, state.records, state.bytes, state.evicted) == (1, 0, 0, 0, 0)
    assert (ids(backend), backend.numbers(0, None), backend.places(["a"]), backend.read([1])) == ("", [], {}, {1: None})
    assert backend.ranges(state) == []


def test_any_record_reads_back_whole(make):
    bodies = [b"", b"\0", b"a\0b" * 9000, b"\x80\xfe" * 9000, b"\xed\xa0\x80", "\ufeff😀".encode() * 30_000]
    fields = record("a", model="m\0n", started_at=1.5).fields()
    records = [Stored(fields | {"id": f"r{at}"}, body, body, body, b'{"n":1}', b"{}") for at, body in enumerate(bodies)]
    records.append(record("failed", error='{"error":"no"}', status_code=429, state="failed"))
    write(backend := make(), *records)
    for seq, added in enumerate(records, 1):
        found = backend.read([seq])[seq]
        for name in ("head", "request", "response", "error", "annotations", "config"):
            assert getattr(found, name) == getattr(added, name)
        assert backend.read([seq], with_bodies=False)[seq].to_summary() == added.to_summary()
        assert backend.places([added.id, "none"]) == {added.id: (added.started_at, seq)}


def test_reading_from_a_cursor_gives_what_came_after_it(make):
    before = write(backend := make(), *"ab")
    after = write(backend, *"cde")
    assert (after.epoch, after.last_seq, after.records) == (before.epoch, 5, 5)
    assert (backend.numbers(2, None), backend.numbers(2, 2), backend.numbers(5, None)) == ([3, 4, 5], [3, 4], [])
    assert [row.id for _, found in backend.select(Filter(), before, FIRST, LAST) for row in found] == ["a", "b"]


def test_a_deleted_record_leaves_a_gap_and_is_not_counted_as_evicted(make):
    before = write(backend := make(), *"abcdefg")
    backend.delete(["a", "c", "d", "g", "unknown"])
    state = backend.sync()
    assert state.deletions != before.deletions and (state.records, state.evicted) == (3, 0)
    assert (backend.ranges(state), backend.read([3]), backend.places(["c"])) == ([(2, 2), (5, 6)], {3: None}, {})
    write(backend, "h")
    assert (ids(backend), backend.numbers(0, None)) == ("befh", [2, 5, 6, 8])
    backend.delete(list("befh"))
    assert backend.sync().bytes == 0


def test_lost_records_are_counted(make):
    state = write(backend := make(), "a", lost=3)
    assert (state.dropped if backend.is_shared else state.evicted, ids(backend)) == (3, "a")


def test_a_write_whose_answer_was_lost_counts_once(make, monkeypatch):
    backend = make()
    if script := getattr(backend, "_script", None):
        monkeypatch.setattr(backend, "_script", lambda *arguments: script(*arguments) and 1 / 0)
        with pytest.raises(Unavailable):
            write(backend, *"ab")
        monkeypatch.undo()
    else:
        write(backend, *"ab")
    assert (write(backend, *"ab").records, ids(backend)) == (2, "ab")


def test_each_models_oldest_go_for_its_limit(make):
    backend = make(max_records_per_model=2)
    state = write(backend, *(record(id, model="rare" if id == "a" else "m") for id in "abcdef"))
    assert (ids(backend), state.records, state.evicted) == ("aef", 3, 3)


def test_an_old_record_goes(make):
    write(backend := make(max_age=0.3), "a")
    assert backend.needs_tidying or not backend.sync().records
    time.sleep(0.4)  # with no look meanwhile, Redis lets its keys expire by itself
    wait_until(lambda: backend.sync().evicted)
    backend.tidy()
    assert (backend.numbers(0, None), backend.sync().last_seq, backend.sync().evicted) == ([], 1, 1)


def kept(content, is_url_safe=False):
    return Kept(hashlib.sha256(content).hexdigest()[:32], len(content), is_url_safe, content=content)


def picture(seed, size=200_000):
    return kept(random.Random(seed).randbytes(size))


def test_media_reads_back_whole_and_in_order(make):
    text = b"the same as a piece of its body. " * 1000
    media = [picture(0), Kept(missing=Missing.TOO_LARGE), kept(b"\0" * 99, True), kept(cut(text)[0]), picture(0)]
    write(backend := make(), "a", record("b", request=text.decode()).with_media(media))
    assert list(backend.media(2, range(5))) == media and backend.media(2, [2])[2] == media[2]
    assert [one._replace(content=None) for one in backend.media(2, ())] == [one._replace(content=None) for one in media]
    assert not backend.media(1, [0]) and not backend.media(3, [0]) and backend.read([2])[2].request == text
    backend.delete(["b"])
    assert backend.sync().bytes < 100_000 and not backend.media(2, [0])


def test_a_content_is_held_once_and_goes_with_its_last_record(make):
    backend, names = make(), [f"r{number}" for number in range(60)]
    for name in names:
        state = write(backend, record(name).with_media([picture(0), picture(0)]))
    assert 200_000 < state.bytes < 500_000
    backend.delete(names[1:])
    assert backend.sync().bytes > 200_000 and backend.media(1, [1])[1] == picture(0)
    write(backend, "other")
    backend.delete(names[:1])
    assert backend.sync().bytes < 100_000


def test_media_counts_towards_the_size_limit(make):
    backend = make(max_bytes=2**21, database_max_bytes=2**21)
    for number in range(20):
        state = write(backend, record(f"r{number}").with_media([picture("all"), picture(number)]))
        assert state.bytes <= 2**21
    assert 3 <= state.records <= 9 and not backend.media(1, [0])
    assert list(backend.media(state.first_seq, [0, 1])) == [picture("all"), picture(state.first_seq - 1)]


def varied_records(count):
    rng = random.Random(0)
    phrases = ["Straße 5", "100% sure_", "two\nlines", "你好世界", 'say "hi"', "Привет", "plain WORDS", "words plain"]
    for number in range(count):
        filler = rng.choice(["", "lorem ipsum " * 900, "x" * 8178, "语" * 5000])
        text = json.dumps({"text": filler + rng.choice(phrases) + filler[:3000]}, ensure_ascii=rng.random() < 0.5)
        has_failed = rng.random() < 0.2
        yield record(
            f"r{number}",
            model=rng.choice(["a", "b", "é", "Z"]),
            request=rng.choice(["", "", "\0"]) + text,
            response=None if has_failed else json.dumps(rng.choice(phrases)),
            error='{"error":"too many"}' if has_failed else None,
            state="failed" if has_failed else "completed",
            status_code=429 if has_failed else 200,
            started_at=1_790_000_000.123456 + rng.randrange(count // 2),
            duration_ms=round(rng.uniform(1, 900), 3),
            ttft_ms=rng.choice([None, rng.randrange(9) / 2]),
            tokens=rng.choice([None, {"input": rng.randrange(999), "output": 7, "cached": None}]),
            cost=rng.choice([None, 0.25]),
            run_id=rng.choice([None, "one", "two"]),
            trace_id=rng.choice([None, "t"]),
            cause=[None, {"id": "r1", "method": "GET"}, {"id": "7"}, {"id": 7}, {}][number % 5],
            annotations=rng.choice([{}, {"user": "ann"}, {"user": 7, "ok": True}]),
        )


PHRASES = ["STRASSE", "0% sure_", "0%s", "two lines", "好世", '"hi"', "привет", "plain words", "xplain", "many", "no"]
QUERIES = [
    *("", "model=é", "model=a&model=Z", "status=4xx", "state=completed&api=other", "id=r3&id=r40&id=none"),
    *("run_id=one", "run_id=one&model=b", "trace_id=t", "direction=outbound", "q=lorem&q=words"),
    *("cause=r1", "cause=7&model=a", "cause=r1&cause=7", "cause=r1&run_id=one", "cause=none"),
    *("annotation.user=ann", "annotation.user=7&annotation.ok=true"),
    *("since=1790000010.123456&until=1790000020.123456", *(f"q={quote(phrase)}" for phrase in PHRASES)),
]


def plain_stats(records):
    """Some figures of each model, in the order in which the models first come, and of all."""

    def figures(records):
        times = sorted(one["duration_ms"] for one in records if one["state"] == "completed")
        inputs, costs = [one["tokens"]["input"] for one in records if one["tokens"]], [one["cost"] for one in records]
        return (
            len(records),
            sum(one["state"] == "failed" for one in records),
            sum(inputs) if inputs else None,
            sum(filter(None, costs)) or None,
            {f"p{rank}": times[math.ceil(len(times) * rank / 100) - 1] for rank in (50, 90, 95, 99)} if times else None,
        )

    names = dict.fromkeys(one["model"] for one in records)
    return [*((name, figures([one for one in records if one["model"] == name])) for name in names), figures(records)]


def assert_adds_up(backend, filter, records, low=FIRST, high=LAST):
    def figures(totals):
        return tuple(totals[name] for name in ("count", "failed", "input_tokens", "cost", "duration_ms"))

    stats = Stats()
    for groups in backend.aggregate(filter, backend.sync(), low, high):
        stats.add(groups)
    found, fields = stats.result(), [stored.fields() for stored in records]
    assert [*((one["model"], figures(one)) for one in found["models"]), figures(found["total"])] == plain_stats(fields)
    assert found["total"] == total_of(records)


def in_order(records, filter, low=FIRST, high=LAST):
    placed = sorted(((stored.started_at, seq), stored) for seq, stored in enumerate(records, 1) if stored)
    return [stored for place, stored in placed if low <= place < high and filter.matches(stored)]


def test_every_filter_selects_and_adds_up_what_matches(make):
    write(backend := make(), *(records := list(varied_records(60))))
    some = sorted((records[seq - 1].started_at, seq) for seq in (17, 50))
    for query in QUERIES:
        filter = Filter.parse(parse_qsl(query))
        for low, high in ((FIRST, LAST), some):
            expected = in_order(records, filter, low, high)
            assert [row.id for row in rows(backend, filter, low, high)] == [one.id for one in expected], query
            assert_adds_up(backend, filter, expected, low, high)


def test_the_stats_of_many_records_are_exact_before_and_after_tidying_and_deleting(make, monkeypatch):
    monkeypatch.setattr("asgi_recorder._record.stats._SORTED_AT_ONCE", 16)
    monkeypatch.setattr("asgi_recorder._record.stats._LEAST_RUN", 8)
    monkeypatch.setattr("asgi_recorder._store.sqlite.blocks.BLOCK_RECORDS", 128)
    rng, start = random.Random(0), time.time()
    records = [
        record(
            f"r{number}",
            model=rng.choice("abc"),
            state=rng.choice(["completed"] * 9 + ["failed"]),
            started_at=start + number + rng.uniform(-5, 5),
            duration_ms=round(rng.lognormvariate(5, 2), 3),
            ttft_ms=rng.choice([0, 0, 0, 7.5]),
            tokens={"input": rng.randrange(999)},
            cost=0.25,
        )
        for number in range(700)
    ]
    write(backend := make(), *records)
    queries = ["", "model=b", f"since={start + 200}&until={start + 600}", "state=failed", "status=200"]
    for deleted in (None, 300):
        if deleted:
            backend.delete([records[deleted].id])
            records[deleted] = None
        assert_adds_up(backend, Filter(), in_order(records, Filter()))
        while backend.tidy():
            pass
        for filter in (Filter.parse(parse_qsl(query)) for query in queries):
            assert_adds_up(backend, filter, in_order(records, filter))


def test_redis_is_sent_a_batch_in_one_piece():
    """Each send costs a wait for the GIL, and with one a record a busy worker's queue overflows."""
    backend = open_backend(Settings(redis_url="redis://127.0.0.1:1"))
    (piece,) = backend._client.connection_pool.make_connection().pack_command("EVALSHA", *[b"x" * 20_000] * 50)
    assert piece.startswith(b"*51\r\n") and piece.count(b"x") == 1_000_000


def test_columns_are_those_of_the_records_before_and_after_tidying_and_deleting(make, monkeypatch, tmp_path):
    monkeypatch.setattr("asgi_recorder._store.sqlite.blocks.BLOCK_RECORDS", 32)
    rng, start = random.Random(1), 1_790_000_000
    tenants = [
        {},
        {"tenant": None},
        *({"tenant": name} for name in ("acme", 7, "7", '"acme"', "null", "private " * 90)),
    ]
    records = [
        record(
            f"r{number}",
            model=rng.choice("ab"),
            started_at=round(start + number + rng.uniform(-5, 5), 6),
            cost=rng.choice([None, 0.125]),
            sample_rate=rng.choice([None, 0.5]),
            cause=rng.choice([None, {"id": "c", "url": "/ask"}, {"id": "c", "url": 5}]),
            annotations=rng.choice(tenants) | ({f"key{at}": 1 for at in range(20)} if number == 70 else {}),
        )
        for number in range(200)
    ]
    records[100] = record("r100", started_at=start + 100, annotations={"tenant": "erase-me"})
    write(backend := make(), *records)
    names = [*FOR_TOTALS, "route", "run_id", "annotation.tenant", "annotation.key19", "annotation.none"]
    queries = ["", "route=/ask&model=a", "without=route", "without=annotation.tenant", "without=route&route=/ask"]
    queries += [f"annotation.tenant={value}" for value in ("acme", "7", '"acme"', "null")]
    queries += [f"since={records[40].started_at}&until={records[140].started_at}", "annotation.key19=1"]
    for step in ("written", "tidied", "deleted"):
        while step == "tidied" and backend.tidy():
            pass
        if step == "deleted":
            backend.delete([records[100].id])
            records[100] = None
        for query in queries:
            filter = Filter.parse(parse_qsl(query))
            matching = [(seq, one) for seq, one in enumerate(records, 1) if one and filter.matches(one)]
            parts = backend.columns(filter, backend.sync(), FIRST, LAST, names)
            found = sorted(row for part in parts for row in zip(*map(part.get, names), strict=True))
            assert found == list(zip(*columns_of(matching, names).values(), strict=True)), (step, query)
    assert not any(b"erase-me" in file.read_bytes() for file in tmp_path.glob("records.db*"))
