"""The first page and each guide work from top to bottom, and show what they say that they show."""

import json
import os
import re
import sys
from pathlib import Path

import httpx2
import pytest

from tests.engine.scripted import write_agent
from tests.run import session
from tests.run.network import Shell, private_network
from tests.support.asgi import FEED
from tests.support.docs import GUIDES, blocks
from tests.support.guide import Guide
from tests.support.parts import program
from tests.support.postgres import all_text
from tests.support.servers import spawn

EXAMPLE = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def example():
    with spawn(sys.executable, "-m", "example_app", "--port", "{port}") as service:
        yield service


@pytest.fixture
def follow(example, tmp_path):
    """In terminals that are set up as the first page says."""
    program("curl")
    setup = "".join(block.code for block in blocks("sh", GUIDES[0])).replace(EXAMPLE, example.url)
    exported = dict(re.findall(r"\b([A-Z_]+)='?((?<=').*(?=')|\S+)", setup.partition("asgi-recorder run")[0]))
    assert exported.keys() == {"OPENAI_BASE_URL", "OPENAI_API_KEY", "ASGI_RECORDER_PRICES"}
    # The reader has none of our other plugins, which are slow to load.
    exported |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "_asgi_recorder_pytest"}
    return lambda name, **more: Guide(f"guides/{name}", tmp_path, os.environ | exported, **more)


def answer(guide, command):
    return [json.loads(line) for line in guide.type(f"asgi-recorder {command} 2>/dev/null | cat").splitlines()]


def linked_runs(screen):
    """What the dashboard's link, as a server prints it, gives the page."""
    screen.expect("#token=")
    url, token = re.search(r"(http://\S+)/ui#token=(\S+)", screen.text).groups()
    return httpx2.get(f"{url}/runs", headers={"Authorization": f"Bearer {token}"}).raise_for_status().json()


def test_every_guide_has_a_test():
    assert [page.name for page in GUIDES if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


def test_index(example, tmp_path):
    with Guide("index", tmp_path, dict(os.environ), {EXAMPLE: example.url, ". .venv/bin/activate": ""}) as guide:
        assert guide.take("sh") == "scripts/run\n"  # tests/example runs it, and its /trip
        assert re.search(r"1 call; .* cost \$0\.0*[1-9]", guide.run())
        (command,) = re.findall(r"^asgi-recorder run .*", guide.text, re.MULTILINE)
        assert "set ASGI_RECORDER_PRICES=" in guide.type(f"env -u ASGI_RECORDER_PRICES {command}")


def test_coding_agent(tmp_path):
    with private_network(tmp_path) as network:
        shell = Shell(network, tmp_path)
        del shell.env["ASGI_RECORDER_COST"]
        shell.env["PATH"] += f":{Path(program('claude')).parent}"
        shell.env["ANTHROPIC_API_KEY"] = f"sk-{session.MARK}-guide"
        with Guide("guides/coding-agent", shell.folder, shell.env) as guide:
            assert session.ANSWER in guide.run(inside=network.enter)
            guide.run()
            (run,) = linked_runs(guide.start())
            assert run["cost"] > 0 and run["count"] > 5


def test_slow_request(follow):
    with follow("slow-request") as guide:
        guide.save()
        server = guide.start()
        assert "Documents: []" in guide.run()
        assert answer(guide, "show last --run")[0]["time"]["other_ms"] >= 3000
        assert answer(guide, "runs --correlation-id ticket-7")[0]["id"] == linked_runs(server)[0]["id"]


def test_spend(follow):
    with follow("spend") as guide:
        guide.save()
        guide.start()
        guide.run()
        (stats,) = answer(guide, "stats --by annotation.tenant")
        groups = {group["key"]["annotation.tenant"]: group for group in stats["groups"]}
        assert {tenant: group["count"] for tenant, group in groups.items()} == {"acme": 2, "globex": 1}
        for group in groups.values():
            assert group["cost"] == pytest.approx((3 * group["input_tokens"] + 15 * group["output_tokens"]) / 1e6)


def test_offline_test(follow, example):
    def calls():
        return httpx2.get(f"{example.url}{FEED}/stats").json()["total"]["count"]

    with follow("offline-test") as guide:
        source = guide.save()
        guide.run()
        recorded = calls()
        guide.save()
        assert "AssertionError" in guide.run(code=1)
        wrong, right = re.search(r"Replace `(.*?)` with\s+`(.*?)`", guide.text).groups()
        source.write_text(source.read_text().replace(wrong, right))
        assert "1 passed" in guide.type("env -u OPENAI_API_KEY -u OPENAI_BASE_URL pytest test_triage.py")
        guide.run()
        guide.type("asgi-recorder check --file calls.jsonl --max-cost 0.0001", code=3)
        source.write_text(source.read_text().replace("Is this ticket", "Is the ticket"))
        assert "PlaybackMiss" in guide.type("pytest", code=1)
        assert calls() == recorded
        assert "1 passed" in guide.type("pytest --playback=update")
        assert calls() == recorded + 1


def test_production(follow, postgres_url):
    # In place of the page's pause, which a busy machine would outlast.
    wait = "until asgi-recorder list --annotation user=u-42 --state completed 2>&1 | grep -q '\"id\"'; do :; done"
    with follow("production", replace={"postgresql://recorder@db/traffic": postgres_url, "sleep 1": wait}) as guide:
        guide.save()
        guide.start(ports=("8001", "8002"))
        guide.run()
        assert "u-42" in (stored := all_text(postgres_url)) and "diagnosis" not in stored
        guide.run()
        assert "u-42" not in all_text(postgres_url)
        left = answer(guide, f"list --url http://127.0.0.1:{guide.ports['8002']}")
        assert [record["annotations"] for record in left] == [{"user": "u-7"}]


def test_local_model(tmp_path):
    model = write_agent(tmp_path / "qwen3.gguf", "weather", {"city": "Rome"})
    ours = {"unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M": str(model), "32768": "4096"}
    with Guide("guides/local-model", tmp_path, dict(os.environ), ours) as guide:
        server = guide.start()
        guide.save()
        assert "No clouds over Rome" in guide.run()
        assert [(run["state"], run["count"]) for run in linked_runs(server)] == [("completed", 2)]
