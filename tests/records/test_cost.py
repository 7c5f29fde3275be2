import dataclasses
import json
import socket
import subprocess
import sys
import textwrap

import genai_prices
import pytest

from asgi_recorder import Recorder
from asgi_recorder._build.importers import read_record
from asgi_recorder._cost.list_prices_data import read_providers
from tests.support.apis import BEDROCK, CLAUDE, GEMINI, record_of
from tests.support.asgi import CHAT, question
from tests.support.parts import ROOT

OWN = {"input": 2, "output": 10, "cached": 0.5, "cache_write": 4}
LIST = {"cost": True}


def reply(model="served", **usage):
    details = {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 100}}
    usage = {"prompt_tokens": 1000, "completion_tokens": 200} | details | usage
    return {"model": model, "choices": [], "usage": usage}


async def cost_of(options, model="m", body=None, path=CHAT, **more):
    return (await record_of(path, question(model=model), body or reply(model), options=options, **more)).cost


def listed(model, provider, **usage):
    return pytest.approx(
        float(genai_prices.calc_price(genai_prices.Usage(**usage), model, provider_id=provider).total_price)
    )


async def test_each_kind_of_token_has_its_own_price():
    assert await cost_of({"prices": {"m": OWN}}) == pytest.approx((300 * 2 + 600 * 0.5 + 100 * 4 + 200 * 10) / 1e6)


async def test_cached_tokens_cost_as_input_unless_they_have_a_price():
    assert await cost_of({"prices": {"m": {"input": 2, "output": 10}}}) == pytest.approx(0.004)


@pytest.mark.parametrize(("model", "input"), [("gpt-5", 3), ("gpt-5-mini-2025", 2), ("gpt-5.1", 1), ("llama", 0)])
async def test_the_most_specific_glob_wins(model, input):
    rates = {"*": 0, "gpt-5*": 1, "gpt-5-mini*": 2, "gpt-5": 3}
    prices = {glob: {"input": rate, "output": 0} for glob, rate in rates.items()}
    assert await cost_of({"prices": prices}, model) == input / 1000


async def test_a_price_may_name_the_model_that_answered():
    assert await cost_of({"prices": {"served": OWN}}, "alias", reply("served"))


async def test_own_prices_come_first_then_the_stated_cost_then_the_list():
    stated = reply("gpt-4o", cost=0.25)
    assert await cost_of(LIST | {"prices": {"gpt*": {"input": 1, "output": 0}}}, "gpt-4o", stated) == 0.001
    assert await cost_of(LIST | {"prices": {"other": OWN}}, "gpt-4o", stated) == 0.25
    assert await cost_of({}, "gpt-4o", stated) == 0.25
    assert await cost_of({}, "gpt-4o") is None


@pytest.mark.parametrize(
    ("usage", "headers", "cost"),
    [
        ({"cost": 0}, {}, 0),
        ({"cost": {"total_cost": 0.5}}, {}, 0.5),
        ({"cost_in_usd_ticks": 25 * 10**8}, {}, 0.25),
        ({}, {"x-litellm-response-cost": "1.5e-05"}, 0.000015),
        *(({}, {"x-litellm-response-cost": value}, None) for value in ("0.0", "None", "nan", "inf", "-1")),
        *(({"cost": value}, {}, None) for value in (-1, True, "1", 1e300)),
    ],
)
async def test_a_stated_cost(usage, headers, cost):
    assert await cost_of({}, body=reply(**usage), reply_headers=headers) == cost


async def test_list_prices_are_the_librarys_and_need_no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    counts = {"input_tokens": 1000, "output_tokens": 200, "cache_read_tokens": 600}
    chat = reply("gpt-4o-2024-08-06", prompt_tokens_details={"cached_tokens": 600})
    assert await cost_of(LIST, "my-deployment", chat) == listed("gpt-4o-2024-08-06", "openai", **counts)

    usage = {"input_tokens": 300, "output_tokens": 200, "cache_read_input_tokens": 600}
    usage |= {"cache_creation_input_tokens": 100, "cache_creation": {"ephemeral_1h_input_tokens": 100}}
    assert await cost_of(LIST, "claude-sonnet-4-5", {"content": [], "usage": usage}, "/v1/messages") == listed(
        "claude-sonnet-4-5", "anthropic", **counts, cache_write_tokens=100, cache_write_1h_tokens=100
    )

    usage = {"inputTokens": 400, "outputTokens": 200, "cacheReadInputTokens": 600}
    converse = {"output": {"message": {"content": []}}, "usage": usage}
    assert await cost_of(LIST, None, converse, f"{BEDROCK}/converse") == listed(CLAUDE, "aws", **counts)

    usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 600, "candidatesTokenCount": 50}
    gemini = {"usageMetadata": usage | {"thoughtsTokenCount": 150}}
    assert await cost_of(LIST, None, gemini, f"{GEMINI}:generateContent") == listed(
        "gemini-2.5-flash", "google", **counts
    )


@pytest.mark.parametrize("model", ["no-such-model", "", "a/b/c", "x" * 10_000, "../gpt", "qwen2.5-0.5b-instruct.gguf"])
async def test_an_unknown_model_has_no_cost(model):
    assert await cost_of(LIST | {"prices": {"other": OWN}}, model) is None


async def test_a_reply_without_counts_has_no_cost():
    assert await cost_of(LIST | {"prices": {"*": OWN}}, "gpt-4o", {"choices": []}) is None


@pytest.mark.parametrize(
    ("path", "more", "headers"),
    [
        (CHAT, {}, {"x-powered-by": "gguf-engine"}),
        (CHAT, {}, {"server": "llama.cpp"}),
        (CHAT, {"timings": {"prompt_n": 1}}, {}),
        (CHAT, {"system_fingerprint": "b6000-abc123"}, {}),
        (CHAT, {"system_fingerprint": "fp_ollama"}, {}),
        ("/api/chat", {"done": True, "prompt_eval_count": 9, "eval_count": 9}, {}),
    ],
)
async def test_a_local_engine_gets_own_prices_and_never_list_prices(path, more, headers):
    body = reply("gpt-4o") | more
    assert await cost_of(LIST, "gpt-4o", body, path, reply_headers=headers) is None
    assert await cost_of(LIST | {"prices": {"*": OWN}}, "gpt-4o", body, path, reply_headers=headers) > 0


def test_every_provider_and_model_is_read_as_the_library_has_it():
    from genai_prices.data import providers

    read = [dataclasses.replace(provider, models=list(provider.models)) for provider in read_providers()]
    assert read == providers
    assert not any(mine is theirs for mine, theirs in zip(read, providers, strict=True))


def test_the_library_is_imported_whole_where_it_has_no_source(monkeypatch, tmp_path):
    from genai_prices.data import providers

    monkeypatch.setattr("asgi_recorder._cost.list_prices_data._SOURCE", tmp_path / "absent.py")
    assert read_providers() == providers


def run_with_list_prices(script):
    """In a new Python, in which `exchange()` makes one call that has a list price."""
    start = f"""
        import asyncio, os, sys, threading
        from tests.support.asgi import call, host, question, recorded

        def exchange():
            asyncio.run(call(app, body=question(model="gpt-4o")))

        def costs():
            return [record.cost for record in asyncio.run(recorder.records())]

        upstream = host({json.dumps(reply("gpt-4o")).encode()!r})
        """
    command = sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(script)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_list_prices_are_loaded_by_the_first_call_and_not_on_its_thread():
    run_with_list_prices("""
        threads = []
        def note(event, arguments):
            if event == "import" and arguments[0].startswith("genai_prices"):
                threads.append(threading.current_thread())
        sys.addaudithook(note)

        recorder, app = recorded(upstream, cost=True)
        assert not threads
        exchange()
        assert costs()[0] > 0
        assert threads and threading.main_thread() not in threads
        assert "genai_prices.data" not in sys.modules
        """)


def test_a_child_that_is_forked_while_list_prices_load_has_them():
    run_with_list_prices("""
        is_loading = threading.Event()
        sys.addaudithook(lambda event, about: event == "import" and about[0] == "pydantic" and is_loading.set())

        recorder, app = recorded(upstream, cost=True, on_record=id)
        exchange()
        assert is_loading.wait(30)
        if not (child := os.fork()):
            import signal
            signal.alarm(30)
            exchange()
            os._exit(0 if costs()[-1] > 0 else 1)
        assert os.waitpid(child, 0)[1] == 0
        """)


def test_a_call_just_before_the_exit_gets_its_list_price():
    assert (
        float(
            run_with_list_prices("""
        recorder, app = recorded(upstream, cost=True, on_record=lambda record: print(record.cost))
        exchange()
        """)
        )
        > 0
    )


def test_list_prices_without_their_extra_are_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    with pytest.raises(ImportError, match=r"cost=True needs the \[cost\] extra"):
        Recorder(cost=True)


async def test_a_stored_cost_does_not_change_when_prices_do(monkeypatch):
    record = await record_of(CHAT, question(), reply(), options={"prices": {"m": OWN}})
    monkeypatch.setenv("ASGI_RECORDER_PRICES", json.dumps({"m": {"input": 1, "output": 0}}))
    assert await cost_of({}) == 0.001
    assert read_record(record.to_dict()).cost == record.cost == 0.0033


@pytest.mark.parametrize(
    ("prices", "named"),
    [
        ([OWN], "model globs"),
        ("not json", "model globs"),
        ({1: OWN}, "model globs"),
        ({"m": 3}, "'m' has an input and an output price"),
        ({"m": {"input": 1}}, "'m' has an input and an output price"),
        ({"m": OWN | {"cahced": 1}}, "'m' has no 'cahced'"),
        *(({"m": OWN | {"output": bad}}, "output price of 'm'") for bad in (-1, "1", True, None, float("nan"), 1e400)),
    ],
)
def test_bad_prices_are_refused_by_name(prices, named):
    with pytest.raises(ValueError, match=f"prices must be .*{named}"):
        Recorder(prices=prices)
