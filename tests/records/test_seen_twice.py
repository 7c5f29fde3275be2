"""A call that a recorder sees twice counts once."""

import asyncio
import json

import httpx2
import pytest

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support.apis import compact
from tests.support.asgi import CHAT, call, get, host, question

PRICES = {"m": {"input": 500, "output": 5000}}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
ONE_DOLLAR = {"id": "c1", "model": "m", "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
ONE_DOLLAR |= {"usage": USAGE}
TRANSLATED = {"id": "msg", "type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}
OWN_ANSWER = ONE_DOLLAR | {"id": "c2", "choices": [{"message": {"content": "Mine"}, "finish_reason": "stop"}]}


def gateway(answer=ONE_DOLLAR, calls=1, **options):
    recorder = Recorder(prices=PRICES, allow_local=True, **options)
    mock = httpx2.MockTransport(lambda _: httpx2.Response(200, json=ONE_DOLLAR))

    async def app(scope, receive, send):
        await receive()
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, mock)) as http:
            for _ in range(calls):
                await asyncio.sleep(0)
                await http.post(f"http://provider{CHAT}", content=question(model="m"))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": compact(answer)})

    return recorder, RecorderMiddleware(app, recorder=recorder)


async def spent(app):
    total = (await get(app, "/stats")).json()["total"]
    return total["cost"], total["input_tokens"], total["output_tokens"], total["unpriced"]


async def metered(app):
    lines = (await get(app, "/metrics")).body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("asgi_recorder_cost_dollars_total"))


@pytest.mark.parametrize(
    ("answer", "calls", "expected"),
    [
        (ONE_DOLLAR, 1, (1, 1000, 100, 0)),
        (ONE_DOLLAR | {"usage": None}, 1, (1, 1000, 100, 0)),
        (ONE_DOLLAR | {"usage": USAGE | {"cost": 1.2}, "model": "alias"}, 1, (1, 1000, 100, 0)),
        (TRANSLATED | {"usage": {"input_tokens": 990, "output_tokens": 90}}, 1, (1, 1000, 100, 0)),
        (OWN_ANSWER, 1, (1, 1000, 100, 0)),
        (OWN_ANSWER | {"usage": {"prompt_tokens": 3000, "completion_tokens": 300}}, 3, (3, 3000, 300, 0)),
        (OWN_ANSWER | {"usage": {"prompt_tokens": 2000, "completion_tokens": 200}}, 1, (2 + 1, 3000, 300, 0)),
    ],
    ids=["forwarded", "no usage", "marked up", "translated", "rewritten", "summed", "asked on the side"],
)
async def test_a_gateway_counts_what_was_spent(answer, calls, expected):
    recorder, app = gateway(answer, calls)
    await call(app, body=question(model="m"))
    assert await spent(app) == expected
    assert [record.cost for record in await recorder.records(direction="outbound")] == [1] * calls


@pytest.mark.parametrize("options", [{}, {"record_bodies": False}, {"metrics": True}, {"database": "records.db"}])
async def test_equal_calls_at_once_each_count(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, app = gateway(**options)
    await asyncio.gather(*(call(app, body=question(model="m")) for _ in range(20)))
    assert await spent(app) == (20, 20_000, 2000, 0)
    assert "metrics" not in options or await metered(app) == 20


@pytest.mark.parametrize("left_out", [CHAT, "/v1/messages"])
async def test_a_call_counts_where_only_one_side_is_selected(left_out):
    recorder, app = gateway(exclude=[left_out])
    await call(app, target="/v1/messages", body=question(model="m"))
    assert len(await recorder.records()) == 1 and await spent(app) == (1, 1000, 100, 0)


@pytest.mark.parametrize("options", [{}, {"on_record": repr}], ids=["made on reading", "made at once"])
async def test_a_service_that_calls_itself_counts_each_call_once(options):
    recorder = Recorder(prices=PRICES, allow_local=True, **options)
    app = RecorderMiddleware(host(json.dumps(ONE_DOLLAR).encode()), recorder=recorder)
    async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, httpx2.ASGITransport(app))) as http:
        for _ in range(3):
            await http.post(f"http://self{CHAT}", content=question(model="m"))
    await call(app, body=question(model="m"))  # the same again, from somebody else
    assert len(await recorder.records()) == 7 and await spent(app) == (4, 4000, 400, 0)


async def test_a_call_to_itself_counts_once_also_when_the_caller_ends_first():
    async def send(request):
        served.append(asyncio.create_task(call(app, body=request.content, on_send=hold_the_end)))
        await is_sent.wait()
        return httpx2.Response(200, json=ONE_DOLLAR)

    async def hold_the_end(message):
        if message["type"] == "http.response.body":
            is_sent.set()
            await may_end.wait()

    served, is_sent, may_end = [], asyncio.Event(), asyncio.Event()
    recorder = Recorder(prices=PRICES, allow_local=True)
    app = RecorderMiddleware(host(json.dumps(ONE_DOLLAR).encode()), recorder=recorder)
    async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, httpx2.MockTransport(send))) as http:
        await http.post(f"http://self{CHAT}", content=question(model="m"))
    may_end.set()
    await served[0]
    assert {record.direction: record.cost for record in await recorder.records()} == {"outbound": 1, "inbound": 0}
