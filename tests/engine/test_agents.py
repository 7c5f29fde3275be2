"""The Responses and Messages APIs, through their official clients."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.engine.harness import CITY, FRANCE, HI, engine
from tests.engine.scripted import write_scripted

FLAT_WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLAUDE_WEATHER = {"name": "weather", "input_schema": CITY}
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}


class Place(BaseModel):
    city: Literal["Paris"]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A model that thinks, says a few words, and calls two tools. These APIs have no `logit_bias` to choose by."""
    path = write_scripted(tmp_path_factory.mktemp("model") / "agent.gguf", scripts=("thought", "calls"))
    with engine(path, context_size=2048) as served:
        yield served


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def respond(request):
    def call(served, **body):
        if not request.param:
            return Response.model_validate(served.openai.responses.create(**GREEDY | body).to_dict())
        with served.openai.responses.stream(**GREEDY | body) as stream:
            return list(stream)[-1].response

    return call


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    def call(served, **body):
        body = GREEDY | {"messages": HI, "max_tokens": 50} | body
        if not request.param:
            return served.anthropic.messages.create(**body)
        with served.anthropic.messages.stream(**body) as stream:
            return stream.get_final_message()

    return call


def test_a_response_has_its_text_usage_and_prompt(smol, respond):
    response = respond(smol, input=FRANCE[0]["content"], instructions="Be brief.", max_output_tokens=8, model="mine")
    assert "Paris" in response.output_text
    assert response.model == "mine"
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens
    assert smol.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert smol.last_record()["usage"]["output_tokens"] == response.usage.output_tokens > 0


def test_a_response_cut_short_is_incomplete(scripted, respond):
    response = respond(scripted, input="Hi", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == "Hello there"
    assert respond(scripted, input="Hi").status == "completed"


def test_a_responses_tool_loop(agent, respond):
    first = respond(agent, input=HI, tools=[FLAT_WEATHER])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [json.loads(item.arguments)["city"] for item in first.output[2:]] == ["Paris", "Rome"]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    history = [*HI, *(item.to_dict() for item in first.output)]
    history.append({"type": "function_call_output", "call_id": first.output[2].call_id, "output": "sunny"})
    respond(agent, input=history, tools=[FLAT_WEATHER])
    prompt = agent.last_prompt()
    assert prompt.count("<|im_start|>assistant") == 2
    assert all(part in prompt for part in ("Let me ponder.", "It is four.", '"Rome"}}', "tool\nsunny"))


def test_every_responses_event_is_valid_and_numbered(agent):
    text = agent.post("/v1/responses", input="Hi", tools=[FLAT_WEATHER], temperature=0, stream=True).text
    frames = [frame.split("\n") for frame in text.strip().split("\n\n")]
    adapter = TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [f"event: {event.type}" for event in events] == [name for name, _ in frames]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"


def test_both_apis_give_structured_output(smol):
    assert smol.openai.responses.parse(input=FRANCE, text_format=Place, **GREEDY).output_parsed == Place(city="Paris")
    form = {"format": {"type": "json_schema", "schema": Place.model_json_schema()}}
    reply = smol.anthropic.messages.create(messages=FRANCE, max_tokens=40, output_config=form, **GREEDY)
    assert json.loads(reply.content[0].text) == {"city": "Paris"}


def test_a_message_has_its_text_and_the_count_agrees(smol, ask):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"}, {"type": "text", "text": "Be brief."}]
    reply = ask(smol, messages=FRANCE, system=system, max_tokens=8)
    assert "Paris" in reply.content[0].text
    assert smol.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")
    counted = smol.anthropic.messages.count_tokens(model="m", messages=FRANCE, system="Be brief.").input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_message_is_recorded_as_the_sdk_got_it(smol, ask):
    message = ask(smol, messages=FRANCE, max_tokens=8)
    record = smol.last_record()
    assert (record["api"], record["finish_reason"]) == ("messages", message.stop_reason)
    assert json.loads(record["response"])["content"][0]["text"] == message.content[0].text
    assert record["usage"]["output_tokens"] == message.usage.output_tokens


def test_a_message_says_why_it_ended(scripted, ask):
    for body, ending in [
        ({}, ("Hello there, dear world", "end_turn", None)),
        ({"max_tokens": 1}, ("Hello", "max_tokens", None)),
        ({"stop_sequences": [*"12345", "dear"]}, ("Hello there, ", "stop_sequence", "dear")),
    ]:
        reply = ask(scripted, **body)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ending


def test_a_messages_tool_loop(agent, ask):
    first = ask(agent, tools=[CLAUDE_WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert ([block.input["city"] for block in first.content[2:]], first.stop_reason) == (["Paris", "Rome"], "tool_use")
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "no signal", "is_error": True}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    ask(agent, messages=history, tools=[CLAUDE_WEATHER])
    assert all(part in agent.last_prompt() for part in ("Let me ponder.", '"Rome"}}', "The call failed:\nno signal"))


def test_messages_can_prefill_and_turn_thinking_off(scripted, ask):
    ask(scripted, messages=[*HI, {"role": "assistant", "content": "Well:"}])
    assert scripted.last_prompt().endswith("Well:")
    ask(scripted, thinking={"type": "disabled"})
    assert scripted.last_prompt().endswith("<think>\n\n</think>\n\n")


def test_errors_come_in_each_apis_shape_and_names(smol, respond, ask):
    with pytest.raises(openai.BadRequestError) as refused:
        respond(smol, input="word " * 600)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.BadRequestError, match=r"schema in `text\.format` has `minItems` 2 and `maxItems` 1"):
        respond(
            smol,
            input="Hi",
            text={"format": {"type": "json_schema", "name": "a", "schema": {"minItems": 2, "maxItems": 1}}},
        )
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 6\d\d tokens > 512 maximum") as refused:
        ask(smol, messages=[{"role": "user", "content": "word " * 600}])
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.BadRequestError, match="`tools` cannot be honoured"):
        ask(smol, tools=[CLAUDE_WEATHER])
