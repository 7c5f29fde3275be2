"""`recorder.capture()` and `outbound=True`."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from asgi_recorder import Recorder
from tests.support.asgi import CHAT, call, host, question, recorded
from tests.support.servers import serve


@pytest.fixture(scope="module")
def ask():
    with serve(host(), lifespan="off") as url, httpx2.Client(base_url=url) as client:
        yield lambda text: client.post(CHAT, content=question(text))


def texts(records):
    return [json.loads(record.request)["messages"][0]["content"] for record in records]


@pytest.mark.parametrize("keyword", [None, "database", "save_to"])
async def test_a_block_has_its_calls_as_soon_as_they_end(ask, keyword, tmp_path):
    recorder = Recorder(**{keyword: tmp_path / "calls"} if keyword else {})
    ask("before")
    with recorder.capture() as calls:
        assert calls == [] and not calls
        ask("one")
        assert calls[-1].tokens["output"] == 1
        ask("two")
    ask("after")
    assert texts(calls) == texts(calls[:]) == ["one", "two"] and calls == await recorder.records()


async def test_blocks_nest_and_leave_nothing_patched(ask):
    first, second, submit = Recorder(), Recorder(), ThreadPoolExecutor.submit
    with first.capture() as outer:
        with first.capture() as inner, second.capture() as other:
            ask("both")
        with pytest.raises(KeyError), first.capture():
            raise KeyError
        ask("outer")
    assert (texts(outer), texts(inner), texts(other)) == (["both", "outer"], ["both"], ["both"])
    assert len(await first.records()) == 2 and ThreadPoolExecutor.submit is submit


async def test_a_block_keeps_what_the_store_has_evicted(ask):
    recorder, sent = Recorder(max_records=2), [f"{'history ' * 8000}{number}" for number in range(5)]
    with recorder.capture() as calls:
        for text in sent:
            ask(text)
    assert texts(calls) == sent and len(await recorder.records()) == 2


async def test_a_block_has_only_what_redact_passes_and_no_inbound_request(ask):
    recorder, app = recorded(redact=lambda record: None if "private" in record.request else record)
    with recorder.capture() as calls:
        ask("private")
        ask("public")
        await call(app)
    assert texts(calls) == ["public"]


def test_a_block_whose_calls_nobody_holds_keeps_none(ask):
    block = Recorder().capture()
    calls = weakref.ref(block.__enter__())
    ask("one")
    assert calls() is None
    block.__exit__(None, None, None)


async def test_outbound_lasts_as_long_as_its_recorder(ask, monkeypatch):
    submit = ThreadPoolExecutor.submit
    monkeypatch.setenv("ASGI_RECORDER_OUTBOUND", "1")
    recorder = Recorder()
    with recorder.capture() as calls:
        ask("inside")
    ask("outside")
    assert texts(calls) == ["inside"] and texts(await recorder.records()) == ["inside", "outside"]
    del recorder
    gc.collect()
    assert ThreadPoolExecutor.submit is submit
