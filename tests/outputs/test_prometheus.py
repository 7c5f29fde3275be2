import asyncio
import concurrent.futures
import contextlib
import os
import signal

import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from asgi_recorder import RecorderMiddleware, annotated
from gguf_engine import create_app
from tests.support.asgi import FEED, call, chat_stream, chunk, get, host, listed, memory, question, recorded
from tests.support.models import demo_model
from tests.support.servers import wait_until


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    return sum(sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items())


async def scrape(app):
    reply = await get(app, "/metrics")
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    return samples(reply.body.decode())


async def test_requests_tokens_and_the_three_histograms():
    role, first, *rest = chat_stream("a", "b", "c")
    recorder, app = recorded(host(role, first, lambda: asyncio.sleep(0.02), *rest), metrics=True, max_records=3)
    await call(app), await call(app)
    durations = [record.duration_ms / 1000 for record in await recorder.records()]
    for failing in (host(b"{}", status=429), host(chunk("a"), LookupError())):
        with contextlib.suppress(LookupError):
            await call(RecorderMiddleware(failing, recorder=recorder))
    found = await scrape(app)
    assert total(found, "asgi_recorder_requests_total", model="m", api="chat", state="completed", status="200") == 2
    assert total(found, "asgi_recorder_requests_total", state="failed") == 2
    assert [total(found, "asgi_recorder_tokens_total", type=kind) for kind in ("input", "output")] == [6, 6]
    duration = "gen_ai_server_request_duration_seconds"
    assert total(found, f"{duration}_sum", error_type="", gen_ai_request_model="m") == pytest.approx(sum(durations))
    assert [total(found, f"{duration}_count", error_type=kind) for kind in ("429", "stream_error")] == [1, 1]
    assert total(found, f"{duration}_bucket", le="81.92") == 4
    assert total(found, "gen_ai_server_time_to_first_token_seconds_count", gen_ai_operation_name="chat") == 2
    assert 0.02 <= total(found, "gen_ai_server_time_per_output_token_seconds_sum") < sum(durations)
    assert (total(found, "asgi_recorder_records"), total(found, "asgi_recorder_evicted_total")) == (3, 1)
    assert total(found, "asgi_recorder_bytes") == (await memory(app))["bytes"]


@pytest.mark.parametrize(("options", "drops"), [({"sample_rate": 0}, 0), ({"redact": lambda record: None}, 3)])
async def test_every_exchange_counts_though_none_is_stored(options, drops):
    _, app = recorded(metrics=True, **options)
    for _ in range(3):
        await call(app)
    found = await scrape(app)
    assert (total(found, "asgi_recorder_requests_total"), total(found, "asgi_recorder_tokens_total")) == (3, 12)
    assert total(found, "asgi_recorder_dropped_total", cause="redact") == drops and await listed(app) == []


async def test_the_default_registry_has_all_recorders_as_they_are_now():
    def now(name):
        return total([sample for metric in REGISTRY.collect() for sample in metric.samples], f"asgi_recorder_{name}")

    apps = [recorded(metrics=True)[1] for _ in range(2)]
    requests, records = now("requests_total"), now("records")
    for app in apps:
        await call(app)
    await call(apps[0], "DELETE", FEED)
    assert (now("requests_total") - requests, now("records") - records) == (2, 1)


async def test_labels_stay_bounded_and_refused_names_leave_room_for_real_ones():
    recorder, app = recorded(metrics=True)
    refusing = RecorderMiddleware(host(b"{}", status=404), recorder=recorder)
    for number in range(300):
        await call(refusing, body=question(model=f'typo "{number}"\n'))
    for number in range(300):
        await call(app, body=question(model=f"served {number}"))
    found = await scrape(app)
    names = {sample.labels["model"] for sample in found if "model" in sample.labels}
    assert len(names) == 101 and {"other", "served 79", 'typo "0"\n'} <= names
    assert total(found, "asgi_recorder_requests_total") == 600


async def test_the_metrics_token_opens_that_route_alone():
    _, app = recorded(metrics=True, metrics_token="scraper", allow_local=False)
    headers = {"authorization": "Bearer scraper"}
    assert [(await get(app, route, headers=headers)).status for route in ("/metrics", "", "/stats")] == [200, 401, 401]
    assert (await get(app, "/metrics")).status == 401
    assert (await get(recorded()[1], "/metrics")).status == 404


async def test_the_engines_errors_and_queue_are_there_and_the_hosts_own_metrics_are_not():

    _, app = recorded(create_app(demo_model()), metrics=True)
    before = total(await scrape(app), "gguf_engine_errors_total")
    assert (await call(app, body=question(temperature=9), headers={"content-type": "application/json"})).status == 400
    found = await scrape(app)
    assert total(found, "gguf_engine_errors_total") == before + 1
    names = {sample.name for sample in found}
    assert "gguf_engine_requests_waiting" in names and "python_info" not in names


def test_in_multi_process_mode_any_worker_reports_for_all(tmp_path, workers):
    with workers({"ASGI_RECORDER_METRICS": "true", "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(server.send, ["hi"] * 200))

        def figures():
            found = samples(server.client.get(FEED + "/metrics").text)
            return total(found, "asgi_recorder_requests_total"), total(found, "asgi_recorder_records")

        for _ in range(5):
            wait_until(lambda: figures() == (200, 200))
        assert len(list(tmp_path.glob("counter_*"))) == 3
        found = samples(server.client.get(FEED + "/metrics").text)
        assert total(found, "asgi_recorder_unpriced_total") == 200
        assert not any(sample.name == "asgi_recorder_cost_dollars_total" for sample in found)

        victim = wait_until(lambda: (one := server.client.get(FEED + "/stats").json()["recorder"])["records"] and one)
        os.kill(int(victim["instance"].rpartition(":")[2]), signal.SIGKILL)
        wait_until(lambda: server.output.count("Application startup complete") == 4, 120)
        assert figures() == (200, 200 - victim["records"])


@pytest.mark.parametrize("options", [{}, {"sample_rate": 0, "redact": lambda record: record, "record_bodies": False}])
async def test_labels_are_on_the_counters_and_their_number_is_bounded(options):
    prices = {"m": {"input": 1e6, "output": 0}}
    _, app = recorded(metrics=True, prices=prices, labels=["tenant", "model", "plan-name"], **options)
    for tenant in ['a"b\n', 'a"b\n', *range(120)]:
        with annotated(tenant=tenant, model="theirs"):
            await call(app)
    await call(app)
    families = text_string_to_metric_families((await get(app, "/metrics")).body.decode())
    samples = [one for family in families for one in family.samples if one.name == "asgi_recorder_cost_dollars_total"]
    costs = {(one.labels["tenant"], one.labels["label_model"], one.labels["plan_name"]): one.value for one in samples}
    assert (costs['a"b\n', "theirs", ""], costs["other", "other", "other"], costs["", "", ""]) == (6, 63, 3)
    assert len(costs) == 102
