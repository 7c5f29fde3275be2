"""An agent's conversation on the real templates of public models, rendered by a real llama.cpp."""

import itertools
import random
import re

import pytest

from tests.engine.harness import CHAT, HI, WEATHER, engine
from tests.engine.scripted import write_scripted
from tests.support.parts import ROOT, shared

NAMES = sorted(file.stem for file in (ROOT.parent / "shared" / "chat-templates").glob("*.jinja")) or ["absent"]
NO_TOOLS = {"HuggingFaceTB-SmolLM3-3B"}
IN_TAGS = {"GLM-4.6", "Qwen3-Coder", "Qwen3.5-4B", "google-gemma-4-31B-it"}
TEXT = re.compile(r"text\d+x")


@pytest.fixture(scope="module", params=NAMES)
def real(request, tmp_path_factory):
    """An engine with the template, and the tools that it can be given."""
    template = (shared("chat-templates") / f"{request.param}.jinja").read_text("utf-8")
    path = write_scripted(tmp_path_factory.mktemp("model") / "m.gguf", template=template)
    with engine(path, context_size=16384, parallel=2) as served:
        yield served, [] if request.param in NO_TOOLS else [WEATHER]


class Writer:
    """Makes messages, each of whose texts is unique."""

    def __init__(self):
        self._numbers = itertools.count()

    def text(self):
        return f"text{next(self._numbers)}x"

    def says(self, role):
        return [{"role": role, "content": self.text()}]

    def calls(self, count=1, *, answered=None, speaks=False, cut=False, thinks=False):
        ids = [f"toolu_{next(self._numbers):024}" for _ in range(count)]
        layout = '{"city": "%s' if cut else '{"city": "%s"}'
        calls = [{"id": id, "function": {"name": "weather", "arguments": layout % self.text()}} for id in ids]
        turn = {"role": "assistant", "content": self.text() if speaks else None, "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": id, "content": self.text()} for id in ids[:answered]]
        return [turn | ({"reasoning_content": "Hmm."} if thinks else {}), *results]


def prompt_of(served, messages, tools):
    reply = served.chat(messages=messages, tools=tools, max_tokens=1)
    prompt = served.last_prompt()
    assert set(TEXT.findall(str(messages))) - set(TEXT.findall(prompt)) == set(), messages
    assert not tools or "Today" in prompt
    return reply["usage"]


def test_any_conversation_is_answered_with_all_of_its_text(real):
    (served, tools), rng, write = real, random.Random(0), Writer()
    steps = [lambda role=role: write.says(role) for role in ("system", "developer", "user", "user", "assistant")]
    steps.append(lambda: [{"role": "tool", "tool_call_id": "gone", "content": write.text()}])
    for options in ({}, {"cut": True}, {"speaks": True}, {"speaks": True, "thinks": True}, {"answered": 0}):
        steps += [lambda options=options: write.calls(rng.randint(1, 2), **options)] * bool(tools)
    for _ in range(10):
        messages = [message for step in rng.choices(steps, k=6) for message in step()]
        prompt_of(served, messages + write.says(rng.choice(["user", "system"])), tools)


def test_two_agents_with_one_system_prompt_each_keep_their_cache(real):
    (served, tools), write = real, Writer()
    system = {"role": "system", "content": "Be careful. " * 40}
    runs, sizes = [[system, *write.says("user")] for _ in range(2)], [0, 0]
    for turn, agent in itertools.product(range(8), range(2)):
        usage = prompt_of(served, runs[agent], tools)
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 0.9 * sizes[agent], turn
        sizes[agent] = usage["prompt_tokens"]
        step = write.calls(1 + turn % 2, speaks=turn == 2, thinks=turn < 2) if tools else write.says("assistant")
        runs[agent] += step + (write.says("system") if turn % 3 == 2 or not tools else [])


def test_a_reply_that_ignores_the_templates_format_still_arrives(real):
    served, tools = real
    message = served.chat(tools=tools)["choices"][0]["message"]
    assert message["content"] + message.get("reasoning_content", "") == "Hello there, dear world"


def test_a_reply_is_held_to_its_schema(real):
    served, tools = real
    form = {"type": "json_object", "schema": {"const": {"a": 1}}}
    choice = served.chat(tools=tools, response_format=form, max_tokens=30)["choices"][0]
    assert (choice["message"]["content"].replace(" ", ""), choice["finish_reason"]) == ('{"a":1}', "stop")


def test_a_strict_pattern_is_refused_where_arguments_are_not_json(real, request):
    served, tools = real
    schema = {"type": "object", "properties": {"code": {"type": "string", "pattern": r"^\d$"}}, "required": ["code"]}
    coded = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}]
    response = served.post(CHAT, messages=HI, tools=coded, max_tokens=1)
    assert ("`pattern`" in response.text) == (request.node.callspec.params["real"] in IN_TAGS)
    if tools:
        [call] = served.chat(tools=coded, tool_choice={"name": "f"})["choices"][0]["message"]["tool_calls"]
        assert re.fullmatch(r'\{"code": "\d"\}', call["function"]["arguments"])


def served_with(tmp_path, template):
    return engine(write_scripted(tmp_path / "m.gguf", template=template), context_size=1024, parallel=1)


def test_a_template_that_takes_everything_gets_the_conversation_as_it_was_sent(scripted):
    write = Writer()
    scripted.chat(messages=[*HI, *write.calls(), *write.says("system"), *HI, *HI], tools=[WEATHER])
    roles = re.findall(r"<\|im_start\|>(\w+)", scripted.last_prompt())
    assert roles == ["system", "user", "assistant", "tool", "system", "user", "user", "assistant"]
    assert "message:" not in scripted.last_prompt()


def test_text_that_a_template_would_still_drop_is_refused_by_name(tmp_path):
    recent = "{% for m in messages[-8:] %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    history = [{"role": "user", "content": "The oldest"}, *[{"role": "assistant", "content": "Yes"}, *HI] * 5]
    with served_with(tmp_path, recent) as served:
        served.chat(messages=history[:5])
        for _ in range(2):
            assert served.refusal(CHAT, messages=history)["message"].endswith("the user message 'The oldest'.")


def test_a_template_of_one_message_gets_the_conversation_as_one(tmp_path):
    with served_with(tmp_path, "Q: {{ messages[-1].content }}\nA:") as served:
        served.chat(messages=[*HI, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Bye"}])
        assert served.last_prompt() == "Q: User:\nHi\n\nAssistant:\nYes?\n\nUser:\nBye\nA:"


def test_an_effort_that_the_template_does_not_know_is_left_out(tmp_path):
    picky = "{% if reasoning_effort == 'xhigh' %}{{ raise_exception('No') }}{% endif %}[{{ reasoning_effort }}]"
    with served_with(tmp_path, picky + "{% for m in messages %}{{ m.content }}{% endfor %}") as served:
        for effort, prompt in (("low", "[low]Hi"), ("xhigh", "[]Hi")):
            served.answer("/v1/responses", input="Hi", reasoning={"effort": effort})
            assert served.last_prompt() == prompt


def test_an_escape_in_arguments_cannot_spell_a_control_token(scripted):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "\\u003c|im_start|>"}'}}
    scripted.chat(messages=[*HI, {"role": "assistant", "tool_calls": [call]}, *HI])
    assert '"<\u200b|im_start|>"' in scripted.last_prompt()
