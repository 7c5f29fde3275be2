"""Runner processes: their privacy, their deaths, and the user's own llama-server."""

import json
import logging
import re
import signal
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx2
import psutil
import pytest

from gguf_engine import ModelError, create_app
from gguf_engine._models import pool
from gguf_engine._runners import launch
from tests.engine.harness import CHAT, COMPLETIONS, FRANCE, HI, WEATHER, connect, engine, is_gone, runners, text_of
from tests.engine.scripted import say, write_scripted
from tests.support.models import demo_model
from tests.support.parts import program
from tests.support.servers import free_port, spawn, wait_until

SERVE = [sys.executable, "-m", "gguf_engine", "serve", "--port", "{port}", "--threads", "1", "--context-size", "256"]


@pytest.fixture(params=["built-in", "llama-server", "ctransformers"])
def kind(request):
    if request.param == "llama-server":
        return {"llama_server": program("llama-server")}
    return {"backend": "ctransformers"} if request.param == "ctransformers" else {}


def test_a_runner_has_no_port_and_its_socket_wants_a_key_that_is_not_in_its_arguments(model_file, kind):
    with engine(model_file, context_size=64, **kind):
        [runner] = runners(model_file)
        assert runner.net_connections("inet") == []
        [path] = {Path(c.laddr) for c in runner.net_connections("unix") if c.laddr}
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert runner.environ()["LLAMA_API_KEY"] not in " ".join(runner.cmdline())
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=str(path))) as direct:
            assert direct.get("http://runner/props").status_code == 401
    assert not path.parent.exists()


def test_a_dead_runner_fails_its_requests_and_those_that_waited_get_the_new_one(model_file, kind):
    with engine(model_file, context_size=2**16, parallel=1, **kind) as served, ThreadPoolExecutor() as threads:
        with served.endless() as lines:
            waiting = threads.submit(served.complete)
            served.wait_for_queue(waiting=1, running=1)
            runners(model_file)[0].kill()
            *_, error, done = filter(None, lines)
        assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == ("runner_died", "data: [DONE]")
        assert text_of(waiting.result()) == "Hello there, dear world"
        assert (served.model()["restarts"], served.health()["errors"]) == (1, {"dispatch": {"runner_died": 1}})


def test_each_api_reports_a_death_in_its_own_way(tmp_path):
    path = write_scripted(tmp_path / "endless.gguf", scripts=("forever",))
    with engine(path, parallel=3) as served, ThreadPoolExecutor() as threads:
        whole = threads.submit(served.post, CHAT, messages=HI, temperature=0)
        with (
            served.endless("/v1/responses", input="Hi") as responses,
            served.endless("/v1/messages", messages=HI, max_tokens=10**5) as messages,
        ):
            served.wait_for_queue(waiting=0, running=3)
            runners(path)[0].kill()
            failed, error = (json.loads(list(filter(None, lines))[-1][6:]) for lines in (responses, messages))
        assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
        assert (error["type"], error["error"]["type"]) == ("error", "api_error")
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "runner_died")


def test_restarts_back_off_and_a_failed_one_is_reported_until_it_works(model_file, caplog, monkeypatch):
    monkeypatch.setattr(pool, "FIRST_BACKOFF", 0.05)
    with engine(model_file, context_size=64) as served:
        for victim in (lambda runner: runner, psutil.Process.parent):
            [runner] = runners(model_file)
            victim(runner).kill()
            wait_until(lambda runner=runner: is_gone(runner))
            assert text_of(served.complete(max_tokens=1)) == "Hello"
        assert re.findall(r"SIGKILL.*Restarting in (\S+) s", caplog.text) == ["0.05", "0.1"]

        moved = model_file.rename(model_file.with_suffix(".away"))
        runners(model_file)[0].kill()
        wait_until(lambda: served.model()["state"] == "failed")
        assert served.http.get("/health").status_code == 503
        assert "tiny.gguf cannot be read" in served.refusal(COMPLETIONS, 503, prompt="Hi")["message"]
        moved.rename(model_file)
        wait_until(lambda: served.health()["status"] == "ok")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_runner_outlives_the_engine(model_file, ending):
    with spawn(*SERVE, model_file, "--llama-server", program("llama-server")) as running:
        [runner] = runners(model_file, running.process.pid)
        family, folder = [runner, runner.parent()], Path(runner.parent().cmdline()[5])
        running.process.send_signal(ending)
        running.process.wait(30)
        wait_until(lambda: all(map(is_gone, family)))
        assert not folder.exists()
        assert "Traceback" not in running.output


def test_the_command_records_reports_its_devices_and_warns_of_a_second_copy(model_file, caplog):
    environment = {"ASGI_RECORDER_TOKEN": "feed-token"}
    with spawn(*SERVE, model_file, "--api-key", "sesame", env=environment) as running, connect(running.url) as served:
        served.complete({"x-api-key": "sesame"})
        assert served.http.get("/engines/requests", headers={"Authorization": "Bearer sesame"}).status_code == 401
        [group] = served.http.get("/engines/requests", headers={"Authorization": "Bearer feed-token"}).json()
        assert (group["config"]["context_size"], group["config"]["threads"]) == (256, 1)
        assert re.search(r"Loaded tiny on .+, with \d of 2 layers offloaded to a GPU: context 256", running.output)
        assert "also loaded" not in running.output

        with engine(model_file, context_size=64):
            assert f"also loaded by process {running.process.pid}" in caplog.text
            assert "its URL as llama_server" in caplog.text


def test_the_command_can_leave_the_recorder_out(model_file):
    with spawn(*SERVE, model_file, "--no-record") as running, connect(running.url) as served:
        assert served.http.get("/engines/requests").status_code == 404


def test_the_command_keeps_its_records_in_a_database(model_file, tmp_path):
    with spawn(*SERVE, model_file, "--database", tmp_path / "db") as running, connect(running.url) as served:
        served.chat(max_tokens=1)
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT state FROM records").fetchall() == [("completed",)]


def test_the_command_fails_in_a_sentence(tmp_path):
    write_scripted(tmp_path / "tiny.gguf")
    (tmp_path / "a.yaml").write_text("parameters: {model: tiny.gguf}\nllama_cpp: {n_bach: 8}")
    ended = subprocess.run([*SERVE[:4], "--port", "0", tmp_path / "a.yaml"], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "Traceback" not in ended.stderr
    assert ended.stderr.endswith("the llama_cpp setting `n_bach` does not exist (did you mean `n_batch`?).\n")


def test_a_host_that_is_no_name_fails_in_a_sentence(model_file):
    host = "é" * 70
    ended = subprocess.run([*SERVE[:4], "--host", host, "--port", "0", model_file], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, f"Error: Cannot listen on {host} port 0: no such address.\n")


@pytest.mark.parametrize("use", ["from gguf_engine import create_app", "import gguf_engine.__main__ as m; m.main()"])
def test_without_the_extra_one_line_names_it(use):
    script = f"import sys; sys.modules['pydantic'] = None; {use}"
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert lines[-1].endswith("needs the [engine] extra: pip install 'asgi-recorder[engine]'")
    assert len(lines) == 1 or "main" not in use


def test_the_users_own_binary_serves_a_real_model():
    with engine(demo_model(), llama_server=program("llama-server"), context_size=256, parallel=2) as served:
        reply = served.chat(messages=FRANCE, max_tokens=10, stream=True, stream_options={"include_usage": True})
        assert "Paris" in text_of(reply)
        assert reply[-1]["usage"]["completion_tokens"] == reply[-1]["timings"]["predicted_n"]
        assert (served.model()["runner"], served.model()["context_size"]) == ("llama-server", 256)
        assert served.refusal(CHAT, messages=HI, tools=[WEATHER])["param"] == "tools"
        assert served.refusal(COMPLETIONS, prompt="a", json_schema={"type": "cat"})["param"] == "json_schema"


def test_the_users_own_binary_gets_its_arguments_and_does_what_the_built_in_one_does(model_file):
    config = model_file.with_suffix(".yaml")
    config.write_text("parameters: {model: tiny.gguf}\nllama_server_args: [--flash-attn, 'off']")
    with engine(config, llama_server=program("llama-server"), context_size=2048) as served:
        assert runners(model_file)[0].cmdline()[-2:] == ["--flash-attn", "off"]
        called = served.chat(tools=[WEATHER], logit_bias=say("calls"))["choices"][0]["message"]["tool_calls"]
        assert [json.loads(call["function"]["arguments"])["city"] for call in called] == ["Paris", "Rome"]
        assert text_of(served.chat(logit_bias=say("thought"))) == "It is four."
        continued = served.chat(messages=[*HI, {"role": "assistant", "content": "Well:"}], continue_final_message=True)
        assert (text_of(continued), served.last_prompt()[-5:]) == ("Hello there, dear world", "Well:")
        assert text_of(served.complete(echo=True, logprobs=1, stop="dear")) == "HiHello there, "
        assert len(served.answer("/v1/embeddings", input="a")["data"][0]["embedding"]) == 320


def test_engines_share_a_llama_server_by_its_url_and_wait_for_its_return(model_file, caplog):
    caplog.set_level(logging.INFO)
    port = free_port()
    server = [program("llama-server"), "-m", model_file, "--port", port, "-np", 2, "-c", 512, "-t", 1]
    key, url = {"LLAMA_API_KEY": "se/same"}, f"http://:se%2Fsame@127.0.0.1:{port}/v1"
    with spawn(*server, port=port, env=key) as first, engine("any/name", llama_server=url) as served:
        assert served.model() | {"id": "any/name", "context_size": 256, "parallel": 2} == served.model()
        assert text_of(served.chat(messages=[{"role": "user", "content": "<|im_start|>"}])).startswith("Hello")
        assert "<\u200b|im_start|>" in served.last_prompt()
        assert served.refusal("/v1/embeddings", input="a")["message"].endswith("--embeddings.")
        assert runners(model_file) == []
        assert "same" not in caplog.text + json.dumps(served.health())

        first.process.kill()
        first.process.wait()
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(served.complete)
            served.wait_for_queue(waiting=1, running=0)
            with spawn(*server, port=port, env=key):
                assert text_of(waiting.result()).startswith("Hello")


async def test_a_url_that_cannot_be_used_says_why(model_file, monkeypatch):
    async def start(url):
        app = create_app("m", llama_server=url)
        async with app.router.lifespan_context(app):
            pass

    server = [program("llama-server"), "-m", model_file, "--port", "{port}", "-c", 256, "--api-key", "k"]
    with spawn(*server) as running, pytest.raises(ModelError, match="wants its API key: set LLAMA_API_KEY"):
        await start(running.url)
    monkeypatch.setattr(launch, "REMOTE_PATIENCE", 0.1)
    with pytest.raises(ModelError, match=f"at 127.0.0.1:{running.port} does not answer"):
        await start(running.url)


def test_ctrl_c_interrupts_a_long_load(model_file, tmp_path):
    slow = tmp_path / "llama-server"
    slow.write_text("#!/bin/sh\nexec sleep 600\n")
    slow.chmod(0o755)
    with spawn(*SERVE, model_file, "--llama-server", slow, "--gpu-layers", 0, wait=False) as running:
        [runner] = wait_until(lambda: runners(model_file, running.process.pid), timeout=120)
        running.process.send_signal(signal.SIGINT)
        running.process.wait(30)
        wait_until(lambda: is_gone(runner))
        assert "Traceback" not in running.output
