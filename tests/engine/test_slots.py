"""A second agent starts from what the first has read, and costs it nothing."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.engine.harness import FRANCE, WEATHER, engine, runners, text_of
from tests.support.models import demo_model
from tests.support.parts import program

SYSTEM = {"role": "system", "content": "Rule. " * 100}


def turn(served, task, *later, **more):
    reply = served.chat(messages=[SYSTEM, {"role": "user", "content": task}, *later], tools=[WEATHER], **more)
    assert text_of(reply) == "Hello there, dear world"
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def folder_of(model_file):
    [runner] = runners(model_file)
    return next(Path(word).parent for word in runner.cmdline() if word.endswith(("settings.json", "runner.sock")))


@pytest.mark.parametrize("binary", [False, True], ids=["built-in", "llama-server"])
def test_a_sub_agent_does_not_read_its_parents_system_prompt_again(model_file, binary):
    options = {"llama_server": program("llama-server")} if binary else {}
    with engine(model_file, context_size=4096, **options) as served:
        first, _ = turn(served, "Plan the work. " * 20)
        size, cached = turn(served, "Search.")
        assert cached > size - 30 > 600
        onward = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
        assert turn(served, "Plan the work. " * 20, *onward)[1] >= first
        assert turn(served, "Search.", *onward)[1] >= size
        assert turn(served, "Other.", cache_prompt=False)[1] == 0
        assert list(folder_of(model_file).glob("slot*")) == []


def test_agents_that_start_together_are_all_answered(model_file):
    with engine(model_file, context_size=2048, parallel=4) as served, ThreadPoolExecutor(6) as pool:
        turn(served, "0")
        assert len(list(pool.map(lambda number: turn(served, str(number % 6)), range(30)))) == 30


def test_a_copy_that_fails_costs_only_the_reading(model_file):
    with engine(model_file, context_size=2048) as served:
        turn(served, "Plan.")
        (folder_of(model_file) / "slot-1").symlink_to("missing/slot")
        assert turn(served, "Search.")[1] == 0


def test_a_real_model_goes_on_rightly_from_a_copy(tmp_path):
    template = shutil.copy(Path(__file__).parents[2] / "example_app/chat_template.jinja", tmp_path / "chat.jinja")
    config = tmp_path / "model.yaml"
    config.write_text(f"parameters:\n  model: {demo_model()}\ntemplate:\n  chat: {template.name}\n")
    system = {"role": "system", "content": "Answer briefly. " * 90 + "The password is Marmalade."}
    with engine(config, context_size=1024) as served:
        served.chat(messages=[system, *FRANCE], tools=[WEATHER], max_tokens=1)
        asked = [system, {"role": "user", "content": "What is the password?"}]
        reply = served.chat(messages=asked, tools=[WEATHER], tool_choice="none", max_tokens=12)
        assert ("Marmalade" in text_of(reply), reply["timings"]["cache_n"] > 256) == (True, True)
