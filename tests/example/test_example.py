import json
import re
import shlex
import subprocess
import sys
import time

import httpx2
import openai
import pytest

from tests.support.models import demo_model
from tests.support.parts import ROOT, program
from tests.support.servers import spawn, wait_until


@pytest.fixture(scope="module")
def example():
    demo_model()
    with spawn(sys.executable, "-m", "example_app", "--port", "{port}") as running:
        wait_until(lambda: "chat/completions" in running.output)
        yield running


def events(response):
    """The fields of each event."""
    lines = (line for line in response.iter_lines() if not line.startswith(":"))
    while True:
        yield dict(line.split(": ", 1) for line in iter(lines.__next__, ""))


def test_a_streamed_chat_arrives_on_the_feed_with_its_text_usage_and_timings(example):
    with (
        httpx2.stream("GET", f"{example.url}/engines/requests/stream", timeout=200) as feed,
        openai.OpenAI(base_url=f"{example.url}/v1", api_key="none") as client,
    ):
        feed_events = events(feed)
        assert next(feed_events)["event"] == "connected"
        chunks = list(
            client.chat.completions.create(
                model="demo",
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                temperature=0,
                max_tokens=12,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        event = next(feed_events)

    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert "Paris" in text
    assert event["event"] == "new_request"
    [group] = json.loads(event["data"])
    [record] = group["records"]
    response, last = json.loads(record["response"]), chunks[-1]
    assert response["choices"][0]["message"]["content"] == text
    assert response["usage"] == last.usage.to_dict()
    assert response["timings"] == last.timings
    assert last.timings["predicted_n"] == last.usage.completion_tokens == record["usage"]["output_tokens"]
    assert record["usage"]["input_tokens"] == last.usage.prompt_tokens
    assert (record["state"], record["model"]) == ("completed", "demo")
    assert record["annotations"]["prompt"].endswith("capital of France?<|im_end|>\n<|im_start|>assistant\n")
    assert group["config"]["context_size"] == 8192


def test_the_printed_curl_line_works(example):
    line = re.search(r"curl \S+/v1/chat/completions .*", example.output)[0]
    reply = subprocess.run([program("curl"), *shlex.split(line)[1:]], capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_the_service_keeps_its_own_routes_unrecorded(example):
    assert httpx2.post(f"{example.url}/notes", content="buy milk").status_code == 201
    assert httpx2.get(f"{example.url}/notes").json() == [{"id": 1, "text": "buy milk"}]
    assert httpx2.post(f"{example.url}/notes", content=" ").status_code == 400
    assert httpx2.post(f"{example.url}/notes", content="x" * 10_001).status_code == 413
    assert httpx2.get(example.url).json()["openai_api"] == f"{example.url}/v1"
    assert "buy milk" not in httpx2.get(f"{example.url}/engines/requests").text


def test_a_port_in_use_or_a_missing_model_is_one_sentence(example):
    for arguments, cause in [
        (["--port", str(example.port)], "Choose another with --port."),
        (
            ["--port", "0", "--model", "absent.gguf"],
            "absent.gguf does not exist. Check the path, or give owner/repo[:quant] to download a model.",
        ),
    ]:
        command = [sys.executable, "-m", "example_app", *arguments]
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert ended.returncode == 1
        [line] = ended.stderr.splitlines()
        assert line.endswith(cause)


def test_a_client_that_offers_an_upgrade_keeps_its_body(example):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    reply = httpx2.post(f"{example.url}/tokenize", json={"content": "Hello"}, headers=offer)
    assert reply.json()["tokens"]


def test_the_agents_run_is_one_conversation_with_a_failed_tool_and_an_explained_miss(example):
    started, again = (httpx2.get(f"{example.url}/agent", timeout=200) for _ in range(2))
    assert started.headers["location"] == again.headers["location"]
    page, id = started.headers["location"].split("#view=runs&id=")
    assert httpx2.get(f"{example.url}/{page}").status_code == 200

    def finished():
        time.sleep(0.5)
        run = httpx2.get(f"{example.url}/engines/requests/conversations/{id}").json()
        return run.get("count") == 7 and run

    run = wait_until(finished, timeout=300)
    assert (run["errors"], run["tool_errors"], run["misses"]) == (0, 1, 1)
    assert run["cost"] > 0
    verdicts = [exchange["cache"]["verdict"] for exchange in run["exchanges"][1:]]
    assert verdicts == ["hit", "hit", "hit", "hit", "miss", "hit"]
    assert "clock" in run["exchanges"][5]["cache"]["reason"]


def test_the_printed_request_fans_out_retries_and_fails_as_one_run_with_true_totals(example):
    def get(path, **query):
        return httpx2.get(f"{example.url}/engines/requests{path}", params=query).json()

    def listed():
        return {record["id"]: record for group in get("") for record in group["records"]}

    before, runs_before = listed(), get("/runs")
    line = re.search(r"curl -N -X POST \S+/trip .*", example.output)[0]
    ended = subprocess.run([program("curl"), *shlex.split(line)[1:]], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.endswith("Booking a room...\n")) == (18, True)  # the reply broke off

    (summary,) = get("/runs", correlation_id="ticket-4711")
    assert len(get("/runs")) == len(runs_before) + 1
    run, calls = get(f"/runs/{summary['id']}"), [record for id, record in listed().items() if id not in before]
    assert (run["state"], run["count"], run["errors"], run["tool_errors"]) == ("failed", 7, 1, 1)
    assert (len(calls), run["title"], run["partial"]) == (7, "Plan a weekend in Porto.", False)
    assert run["cost"] == pytest.approx(sum(call.get("cost") or 0 for call in calls)) and run["cost"] > 0
    assert run["tokens"]["output"] == sum(call["usage"]["output_tokens"] for call in calls if call.get("usage"))
    assert sorted(call["labels"]["feature"] for call in calls) == ["guide", "packing", *["plan"] * 4, "title"]
    assert {call["labels"]["tenant"] for call in calls} == {"acme"}

    (request,) = run["requests"]
    assert (request["url"], request["status_code"], request["state"]) == ("/trip", 200, "failed")
    assert "BookingError" in request["error"] and request["correlation_id"] == "ticket-4711"
    models = [step for step in run["steps"] if step["kind"] == "model"]
    train, guide = (step for step in run["steps"] if step["kind"] == "tool")
    assert [(step["name"], step["failed"]) for step in (train, guide)] == [("find_train", True), ("ask_guide", False)]
    assert sorted(step["role"] for step in models) == [*["main"] * 4, "side", "side", "subagent"]
    assert [step["parent"] for step in models if step["parent"]] == [guide["key"]]
    (refused,) = (step for step in models if step["failed"])
    assert refused["status_code"] == 429
    assert [step["retry_of"] for step in models if step["retry_of"]] == [refused["id"]]


def test_a_browser_is_sent_to_the_run_while_it_goes_on(example):
    page, id = httpx2.get(f"{example.url}/trip", timeout=200).headers["location"].split("#view=runs&id=")
    assert httpx2.get(f"{example.url}/{page}").status_code == 200
    (request,) = httpx2.get(f"{example.url}/engines/requests/runs/{id}").json()["requests"]
    assert (request["method"], request["url"], request["state"]) == ("POST", "/trip", "in_flight")
