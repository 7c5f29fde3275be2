"""Runners that live but do not move, and requests that may have ended one."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gguf_engine._runners import launch, watchdog
from tests.engine.harness import COMPLETIONS, engine, is_gone, runners, text_of
from tests.support.models import demo_model
from tests.support.parts import program
from tests.support.servers import spawn, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A runner is given up after 2.5 s."""
    monkeypatch.setattr(watchdog, "TICK", 0.1)


@pytest.mark.parametrize("kind", ["built-in", "llama-server", "ctransformers"])
def test_a_stopped_runner_is_replaced_and_a_request_that_it_never_read_is_answered(model_file, caplog, kind):
    options = (
        {"llama_server": program(kind)} if kind == "llama-server" else {} if kind == "built-in" else {"backend": kind}
    )
    with engine(model_file, context_size=64, **options) as served:
        [runner] = runners(model_file)
        runner.suspend()
        assert text_of(served.complete()) == "Hello there, dear world"
        assert (is_gone(runner), served.model()["restarts"]) == (True, 1)
        assert "gave no answer for" in caplog.text


def test_a_stopped_remote_server_fails_its_streams_and_the_health_check(model_file, monkeypatch):
    server = [program("llama-server"), "-m", model_file, "--port", "{port}", "-np", 1, "-c", 2**16, "-t", 1]
    with spawn(*server) as running, engine("m", llama_server=running.url) as served:
        monkeypatch.setattr(launch, "REMOTE_PATIENCE", 0.1)  # not before: the server may need longer to load
        with served.endless() as lines:
            psutil.Process(running.process.pid).suspend()
            *_, error, _ = filter(None, lines)
        try:
            assert json.loads(error[6:])["error"]["code"] == "runner_died"
            wait_until(lambda: served.http.get("/health").status_code == 503)
        finally:
            psutil.Process(running.process.pid).resume()
        wait_until(lambda: served.health()["status"] == "ok")


def test_a_request_that_may_have_hung_a_runner_is_not_sent_to_the_next(model_file):
    with engine(model_file, context_size=2**16, parallel=1) as served, ThreadPoolExecutor() as threads:
        [runner] = runners(model_file)
        idle = sum(runner.cpu_times()[:2])
        asking = threads.submit(served.post, COMPLETIONS, prompt="Hi", grammar='root ::= "a" root')
        wait_until(lambda: served.health()["queue"]["running"] and sum(runner.cpu_times()[:2]) > idle + 0.3)
        runner.suspend()
        response = asking.result()
        assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
        assert "`grammar` may be why" in response.text
        assert text_of(served.complete()) == "Hello there, dear world"
        assert served.model()["restarts"] == 1


def test_a_request_that_a_runner_had_read_when_it_died_is_not_sent_again(model_file):
    with engine(model_file, context_size=2**14, parallel=1) as served, ThreadPoolExecutor() as threads:
        [runner] = runners(model_file)
        idle = sum(runner.cpu_times()[:2])
        counting = threads.submit(served.post, "/tokenize", content="a " * 2**19)
        wait_until(lambda: sum(runner.cpu_times()[:2]) > idle + 0.05)
        runner.kill()
        assert counting.result().status_code == 503


def test_one_long_batch_is_not_taken_for_a_hang(tmp_path, monkeypatch):
    """Ticks are quick, but wait for each answer. So they are counted in answers, whatever the machine's speed."""
    ticks, tick = [], watchdog._Question.tick

    def tick_unless_asking(question):
        is_ours = question._runner.settings["context_size"] == 4096  # the shared engines have watchdogs too
        if is_ours and (question._asking is None or question._asking.done()):
            ticks.append(tick(question))

    monkeypatch.setattr(watchdog, "TICK", 0.005)
    monkeypatch.setattr(watchdog._Question, "tick", tick_unless_asking)
    model, others = demo_model(), set(runners(demo_model()))
    config = tmp_path / "m.yaml"
    config.write_text(json.dumps({"parameters": {"model": str(model)}, "llama_cpp": {"n_batch": "4096"}}))
    with engine(config, context_size=4096, parallel=1) as served, ThreadPoolExecutor() as threads:
        [runner] = set(runners(model)) - others
        idle = sum(runner.cpu_times()[:2])
        reading = threads.submit(served.post, COMPLETIONS, prompt="red green " * 2000, max_tokens=1)
        wait_until(lambda: sum(runner.cpu_times()[:2]) > idle + 0.3)
        ticks.clear()
        wait_until(lambda: len(ticks) > 2 * watchdog.SILENT_TICKS or reading.done(), 200)
        assert not reading.done() and not is_gone(runner)
        runner.kill()  # the rest of the batch would take long, and show no more
