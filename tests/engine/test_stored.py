"""Stored Responses, and truncation."""

import json
import random
import tracemalloc

import openai
import pytest
from openai.types.responses import ResponseItemList

from gguf_engine._errors import RequestError
from gguf_engine._stored import StoredResponses
from tests.engine.harness import HI, engine

RESPONSES = "/v1/responses"


def create(served, **body):
    return served.openai.responses.create(model="m", temperature=0, **body)


def test_a_response_is_continued_fetched_listed_and_deleted(scripted):
    responses = scripted.openai.responses
    first = create(scripted, input="One", instructions="Only now")
    with responses.stream(model="m", temperature=0, input="Two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    turns = "<|im_start|>user\nOne<|im_end|>\n<|im_start|>assistant\nHello there, dear world<|im_end|>\n"
    assert scripted.last_prompt().startswith(turns)
    assert (
        responses.input_tokens.count(input="Two", previous_response_id=first.id).input_tokens
        == second.usage.input_tokens
    )
    assert responses.retrieve(first.id) == first
    assert (second.previous_response_id, second.store) == (first.id, True)

    listed = ResponseItemList.model_validate(scripted.http.get(f"{RESPONSES}/{second.id}/input_items").json())
    assert [item.content[0].text for item in listed.data] == ["Two", "Hello there, dear world", "One"]
    assert [item.id for item in responses.input_items.list(second.id, limit=1, order="asc")] == [
        i.id for i in listed.data
    ][::-1]

    assert scripted.http.delete(f"{RESPONSES}/{first.id}").json()["deleted"] is True
    for use in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=r"expired.*another worker"):
            use(first.id)
    create(scripted, input="Three", previous_response_id=second.id)
    assert scripted.last_prompt().startswith(turns)


def test_an_output_item_can_be_named_by_its_id(scripted):
    reference = {"type": "item_reference", "id": create(scripted, input="Hi").output[0].id}
    create(scripted, input=[*HI, reference, *HI])
    assert "assistant\nHello there, dear world" in scripted.last_prompt()
    assert "'msg_1' was not found" in scripted.refusal(RESPONSES, 404, input=[{"id": "msg_1"}])["message"]


def test_a_client_cannot_choose_an_id_and_can_opt_out(scripted):
    chosen = scripted.answer(RESPONSES, {"x-correlation-id": "resp_mine"}, input="Hi", id="resp_mine")
    assert len(chosen["id"]) == len("resp_") + 48
    unstored = scripted.answer(RESPONSES, input="Hi", store=False)
    assert unstored["store"] is False
    for id in ("resp_mine", unstored["id"]):
        error = scripted.refusal(RESPONSES, 404, input="Hi", previous_response_id=id)
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize(
    "query", ["/input_items?limit=0", "/input_items?order=up", "/input_items?after=x", "?stream=true"]
)
def test_a_bad_query_is_named(scripted, query):
    response = scripted.http.get(f"{RESPONSES}/{create(scripted, input='Hi').id}{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("?")[1].split("=")[0])


def test_the_oldest_go_first_and_stored_responses_need_the_key(model_file):
    with engine(model_file, context_size=512, max_stored_bytes=10_000, api_key="none") as served:
        ids = [create(served, input="Hi").id for _ in range(10)]
        assert served.http.get(f"{RESPONSES}/{ids[-1]}").status_code == 401
        assert served.openai.responses.retrieve(ids[-1]).id == ids[-1]
        with pytest.raises(openai.NotFoundError):
            served.openai.responses.retrieve(ids[0])
        assert create(served, input="Hi", metadata={"a": "b" * 10_000}).store is False
        assert 5000 < served.health()["stored_responses"]["bytes"] <= 10_000


def test_a_server_can_store_none(model_file):
    with engine(model_file, context_size=512, max_stored_bytes=0) as served:
        response = create(served, input="Hi")
        assert response.store is False
        assert "max_stored_bytes is 0" in served.refusal(RESPONSES, 404, previous_response_id=response.id)["message"]


def test_the_limit_bounds_real_memory_and_a_history_is_whole_or_gone():
    rng, limit = random.Random(0), 300_000
    stored, depths = StoredResponses(limit), {}
    tracemalloc.start()
    try:
        for number in range(1500):
            previous, before = f"r{number - rng.randint(1, 4)}", None
            try:
                before = stored.history(previous) if rng.random() < 0.9 else None
                if rng.random() < 0.2:
                    stored.delete(previous)
            except RequestError:
                pass
            assert not before or len(before.items()) == 2 * depths[previous]
            response = {"id": f"r{number}", "output": [{"id": f"m{number}"}]}
            if stored.add(response, before, [{"content": "x" * rng.choice([1, 5000])}]):
                depths[response["id"]] = 1 + (depths[previous] if before else 0)
            depths.pop(f"r{number - 5}", None)
        assert limit / 3 < tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()
    for id in list(stored._entries):
        stored.delete(id)
    assert stored.report()["bytes"] == 0


def test_truncation_drops_the_oldest_turns_says_so_and_keeps_the_cache(model_file):
    history, body, cuts = (
        [{"role": "user", "content": "The task"}],
        {"instructions": "Be brief.", "truncation": "auto"},
        [],
    )
    with engine(model_file, context_size=2048, parallel=1) as served:
        for turn in range(26):
            history.append(
                {"type": "function_call", "call_id": str(turn), "name": "f", "arguments": json.dumps({"n": turn})}
            )
            history.append({"type": "function_call_output", "call_id": str(turn), "output": f"Result {turn}." * 3})
            response = served.post(RESPONSES, input=history, temperature=0, **body)
            prompt, usage = served.last_prompt(), response.json()["usage"]
            assert (response.json()["status"], usage["input_tokens"] <= 2048 - 256) == ("completed", True)
            assert prompt.startswith("<|im_start|>system\nBe brief.") and f"Result {turn}." in prompt
            assert prompt.count("<tool_call>") == prompt.count("<|im_start|>tool")
            cuts.append(int(response.headers.get("x-truncated-messages", 0)))
            assert ("The task" in prompt) == (cuts[-1] == 0)
        assert cuts == sorted(cuts) and cuts[0] == 0 and 2 < len(set(cuts)) < 10
        assert served.refusal(RESPONSES, input=history)["code"] == "context_length_exceeded"
        assert served.refusal(RESPONSES, input="a" * 5000, **body)["code"] == "context_length_exceeded"
