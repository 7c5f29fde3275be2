"""Redis recovers by itself from a full server, a failover and a lost key."""

import asyncio
import contextlib
import itertools
import shlex

import pytest
import redis

from tests.store.support import models, send, written
from tests.support.asgi import FEED, call, listed, memory, subscribe
from tests.support.docs import blocks
from tests.support.servers import eventually
from tests.support.valkey import PASSWORD, Valkey

SMALL = ("--maxmemory", "12mb")
TEXT = "word " * 20_000
KEYS = ("index", "models", "meta")


def fill(valkey):
    with pytest.raises(redis.OutOfMemoryError):
        for number in itertools.count():
            valkey.client.set(f"host:{number}", bytes(20_000))
    valkey.client.config_set("maxmemory", valkey.client.info("memory")["used_memory"] - 2**20)


@pytest.mark.parametrize("valkey", [SMALL], indirect=True)
@pytest.mark.parametrize("may_ask", [True, False], ids=["with INFO", "without"])
async def test_a_server_smaller_than_max_bytes_keeps_the_newest_and_has_room_for_the_host(worker, valkey, may_ask):
    valkey.client.execute_command("ACL", "SETUSER", "default", "+info" if may_ask else "-info")
    app = worker()
    for _ in range(20):
        await send(app, "a" * 9 + "z", TEXT)
        await written(app)
        assert not may_ask or valkey.client.set("host", bytes(500_000))
    kept, figures = await models(worker(), "?summary=true"), await memory(app)
    assert 40 < len(kept) < 120 and kept.count("z") == (len(kept) + 9) // 10
    assert (figures["degraded"], figures["evicted"], figures["dropped"]["redis"]) == (False, 200 - len(kept), 0)
    assert (await call(app, "DELETE", FEED)).status == 204 and await listed(app) == []


@pytest.mark.parametrize("valkey", [SMALL], indirect=True)
async def test_on_a_server_that_others_have_filled_reading_and_deleting_work_and_writing_comes_back(worker, valkey):
    app = worker()
    await send(app, "ab")
    await written(app)
    fill(valkey)
    await send(app, "cd", TEXT)

    async def is_degraded():
        return (await memory(app))["degraded"]

    await eventually(is_degraded)
    assert (await models(app), await models(worker())) == ("abcd", "ab")
    assert (await call(app, "DELETE", FEED + "?model=a&model=c")).status == 204
    valkey.client.config_set("maxmemory", "100mb")
    await written(app)
    assert await models(worker()) == await models(app) == "bd" and not (await memory(app))["degraded"]


@pytest.mark.parametrize("valkey", [SMALL], indirect=True)
async def test_a_full_server_with_none_of_our_keys_can_be_read(worker, valkey):
    fill(valkey)
    assert not (await memory(worker()))["degraded"]


@contextlib.asynccontextmanager
async def forwarder(target):
    """Stands for a name in DNS or a load balancer: `target()` gives the port for new connections alone."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def serve(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target())
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    tasks = []
    server = await asyncio.start_server(lambda *ends: tasks.append(asyncio.create_task(serve(*ends))), "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_after_a_failover_writers_and_readers_go_to_the_new_primary(worker, valkey, tmp_path):
    (tmp_path / "second").mkdir()
    following = ("--replicaof", "127.0.0.1", valkey.port, "--masterauth", PASSWORD)
    valkey.client.config_set("repl-diskless-sync-delay", 0)
    with Valkey(tmp_path / "second", *following) as second:
        primary = valkey
        async with forwarder(lambda: primary.port) as port:
            writer, reader = (worker(redis_url=f"redis://:{PASSWORD}@127.0.0.1:{port}/0") for _ in range(2))
            async with subscribe(reader) as subscriber:
                await send(writer, "a")
                await subscriber.next("new_request")
                await eventually(lambda: second.client.exists("asgi-recorder:v1:records"))
                second.client.replicaof("no", "one")
                # With no password the old primary never catches up, so a reader that stayed would miss records.
                valkey.client.replicaof("127.0.0.1", second.port)
                primary = second
                await send(writer, "bc")
                arrived = [(await subscriber.until("new_request"))[-1].record["model"] for _ in "bc"]
            assert arrived == ["b", "c"] and second.client.xlen("asgi-recorder:v1:records") == 3
            await written(writer)
            assert not (await memory(writer))["degraded"]


@pytest.mark.parametrize(
    "lost", [lost for count in (1, 2, 3) for lost in itertools.combinations(KEYS, count)], ids="+".join
)
async def test_what_is_left_after_a_key_is_evicted_is_kept_and_still_bounded(worker, valkey, lost):
    app = worker(max_records=4)
    await send(app, "abc")
    await written(app)
    async with subscribe(app) as subscriber:
        valkey.client.delete(*(f"asgi-recorder:v1:{key}" for key in lost))
        await send(app, "d")
        assert (await subscriber.next("new_request")).record["model"] == "d"
    assert await models(worker()) == "abcd"
    await send(app, "e")
    assert (await call(app, "DELETE", FEED + "?model=c")).status == 204
    assert await models(app) == await models(worker()) == "bde"
    assert valkey.client.xlen("asgi-recorder:v1:records") == valkey.client.zcard("asgi-recorder:v1:models") == 3
    assert (await call(app, "DELETE", FEED)).status == 204
    assert valkey.client.hget("asgi-recorder:v1:meta", "bytes") == b"0"


async def test_when_the_stream_itself_is_evicted_its_records_count_as_evicted(worker, valkey):
    app = worker()
    await send(app, "ab")
    assert await models(app) == "ab"
    valkey.client.delete("asgi-recorder:v1:records")
    await send(app, "c")
    assert (await models(app), (await memory(app))["evicted"]) == ("c", 2)


async def test_the_manuals_acl_is_enough(worker, valkey):
    (line,) = [block.code for block in blocks("text") if block.code.startswith("ACL SETUSER")]
    valkey.client.execute_command(*shlex.split(line))
    limits = {"max_age": 600, "max_records_per_model": 1, "max_records": 2}
    app = worker(redis_url=f"redis://recorder:change-me@127.0.0.1:{valkey.port}/1", **limits)
    async with subscribe(app) as subscriber:
        await send(app, "aabc")
        await eventually(lambda: b'"model":"c"' in subscriber.raw)
    valkey.client.select(1)
    assert valkey.client.delete("asgi-recorder:v1:index")
    assert (await call(app, "DELETE", FEED + "?model=b")).status == 204
    assert await models(app) == "c" and valkey.client.acl_log() == []
