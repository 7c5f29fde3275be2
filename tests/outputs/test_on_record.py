import asyncio
import contextlib
import threading

import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from asgi_recorder import RecorderMiddleware
from tests.support.asgi import CHAT, call, host, memory, question, recorded, shut_down
from tests.support.servers import eventually, wait_until


async def test_sync_callbacks_run_in_a_thread_and_async_ones_on_the_hosts_loop():
    async def asynchronous(record):
        on_loop.append((record, asyncio.get_running_loop()))

    in_thread, on_loop = [], []
    recorder, app = recorded(on_record=[lambda r: in_thread.append((r, threading.current_thread())), asynchronous])
    for name in "abc":
        await call(app, body=question(model=name))
    await eventually(lambda: len(in_thread) == len(on_loop) == 3)
    records = await recorder.records()
    assert on_loop == [(record, asyncio.get_running_loop()) for record in records]
    assert [record for record, thread in in_thread if thread is not threading.current_thread()] == records


async def test_a_stuck_callback_has_a_bounded_queue_and_holds_up_nothing():
    release, slow, quick = threading.Event(), [], []
    _, app = recorded(on_record=[lambda record: release.wait() and slow.append(record), quick.append], max_bytes=50_000)
    for count in range(1, 41):
        assert (await call(app)).status == 200
        await eventually(lambda count=count: len(quick) == count)
    dropped = (await memory(app))["dropped"]["on_record"]
    release.set()
    assert 10 < dropped < 40
    await eventually(lambda: len(slow) == 40 - dropped)


async def fail_later(record):
    raise LookupError


@pytest.mark.parametrize("callback", [lambda record: 1 / 0, fail_later])
async def test_a_failing_callback_is_counted_and_logged_once(callback, caplog):
    recorder, app = recorded(on_record=callback)
    for _ in range(3):
        await call(app)
    await shut_down(app)
    assert (await memory(app))["dropped"]["on_record"] == 3
    assert caplog.text.count("a record was lost") == 1 and len(await recorder.records()) == 3


def test_an_async_callback_runs_though_the_requests_loop_has_ended():
    async def callback(record):
        await asyncio.sleep(0)
        given.append(record.model)

    given = []
    client = TestClient(recorded(on_record=callback)[1])
    client.post(CHAT, content=question())
    assert wait_until(lambda: given) == ["m"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_callbacks_finish_before_the_host_shuts_down(backend):
    async def callback(record):
        await anyio.sleep(0.05)
        order.append("record")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield
        order.append("shutdown")

    order = []
    app = Starlette(routes=[Mount("/", host())], lifespan=lifespan)
    app.add_middleware(RecorderMiddleware, on_record=callback)
    with TestClient(app, backend=backend) as client:
        client.post(CHAT, content=question())
    assert order == ["record", "shutdown"]
