import json
import math
import random

import pytest

from gguf_engine._pipeline.stops import Stops
from tests.engine.harness import CITY, COMPLETIONS, reasons, text_of
from tests.engine.scripted import say

HELLO = "Hello there, dear world"
# The SDK warns that OpenAI has retired the models behind this API.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
both_ways = pytest.mark.parametrize("stream", [False, True])


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


def test_the_openai_client_gets_a_completion_of_the_prompt_as_it_is(smol):
    reply = smol.openai.completions.create(model="any", prompt="The capital of France is", temperature=0, max_tokens=4)
    assert "Paris" in reply.choices[0].text
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "any", "cmpl-")
    assert counts(reply.usage.to_dict()) == (5, 4, 9)
    assert reply.choices[0].finish_reason == "length"
    assert smol.last_prompt() == "The capital of France is"


@both_ways
def test_finish_reasons_are_true(scripted, stream):
    for body, text, reason in [
        ({}, HELLO, "stop"),
        ({"max_tokens": 2}, "Hello there", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"stop": "re, d"}, "Hello the", "stop"),
        ({"stop": [" there!"], "max_tokens": 2}, "Hello there", "length"),
        ({"echo": True, "max_tokens": 0}, "Hi", "length"),
        ({"echo": True}, "Hi" + HELLO, "stop"),
    ]:
        reply = scripted.complete(stream=stream, **body)
        assert (text_of(reply), reasons(reply)) == (text, [reason]), body


def test_usage_counts_what_was_generated_up_to_a_stop(scripted):
    assert counts(scripted.complete(max_tokens=0)["usage"]) == (3, 0, 3)
    reply = scripted.complete(logit_bias=say("forever"), stop="on and on and")
    assert (text_of(reply), counts(reply["usage"]), reply["timings"]["predicted_n"]) == (" and ", (3, 3, 6), 3)
    scripted.wait_for_queue(waiting=0, running=0)


def test_a_control_token_can_be_a_stop_string(scripted):
    assert text_of(scripted.complete(logit_bias=say("marker"))) == "beforeafter"
    assert text_of(scripted.complete(logit_bias=say("marker"), stop="<|fim_middle|>")) == "before"


def test_stops_are_found_however_the_text_is_cut():
    rng = random.Random(4)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=12))
        words = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        end = next((end for end in range(13) if text[:end].endswith(tuple(words))), None)
        expected = text if end is None else text[: end - max(len(w) for w in words if text[:end].endswith(w))]
        stops, sent, rest = Stops(words), "", text
        while rest and not stops.found:
            cut = rng.randint(1, 4)
            sent, rest = sent + stops.feed(rest[:cut], [])[0], rest[cut:]
        assert sent + stops.flush()[0] == expected


@both_ways
def test_a_prompt_list_with_n_above_the_slots_has_right_indexes_and_summed_usage(scripted, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = scripted.complete(prompt=["a", "bcd"], n=3, echo=True, max_tokens=2, **options)
    assert [text_of(reply, index) for index in range(6)] == ["aHello there"] * 3 + ["bcdHello there"] * 3
    assert reasons(reply) == ["length"] * 6
    last = reply[-1] if stream else reply
    assert counts(last["usage"]) == (2 + 4, 12, 18)
    assert last["timings"]["predicted_n"] == 12
    assert scripted.last_prompt() == ["a", "bcd"]


def test_prompts_can_be_token_ids_or_empty(smol):
    tokens = smol.post("/tokenize", content="The capital of France is").json()["tokens"]
    for prompt in (tokens, [tokens]):
        assert text_of(smol.complete(prompt=prompt, echo=True, max_tokens=1)) == "The capital of France is Paris"
    assert smol.complete(prompt="", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert "49151" in smol.refusal(COMPLETIONS, prompt=[49152])["message"]
    assert smol.refusal(COMPLETIONS, prompt="a", logit_bias={"49152": 1})["param"] == "logit_bias"


@both_ways
def test_the_correlation_id_is_echoed_and_is_the_id(scripted, stream):
    given = scripted.post(COMPLETIONS, {"X-Correlation-ID": 'my "id"'}, prompt="Hi", stream=stream)
    assert given.headers["x-correlation-id"] == 'my "id"'
    assert given.text.count('"id":"my \\"id\\""') == given.text.count('"object"') > 0
    made = scripted.post(COMPLETIONS, prompt="Hi", stream=stream)
    assert f'"id":"{made.headers["x-correlation-id"]}"' in made.text


@both_ways
def test_extra_usage_adds_the_timings_and_brings_usage_to_a_stream(scripted, stream):
    reply = scripted.complete({"Extra-Usage": "true"}, prompt=["a", "b"], stream=stream)
    last = reply[-1] if stream else reply
    assert last["usage"]["timing_prompt_processing"] == last["timings"]["prompt_ms"] > 0
    assert last["usage"]["timing_token_generation"] == last["timings"]["predicted_ms"] > 0
    assert "timing_token_generation" not in scripted.complete()["usage"]


def test_a_stream_has_usage_only_as_asked(scripted):
    plain = scripted.complete(stream=True)
    assert not any("usage" in chunk for chunk in plain)
    assert plain[-1]["timings"]["predicted_n"] == 5

    *chunks, last = scripted.complete(stream=True, stream_options={"include_usage": True})
    assert [chunk["usage"] for chunk in chunks] == [None] * 5
    assert (last["choices"], last["object"], counts(last["usage"])) == ([], "text_completion", (3, 5, 8))

    running = scripted.complete(stream=True, stream_options={"continuous_usage_stats": True})
    assert [counts(chunk["usage"])[1] for chunk in running] == [1, 2, 3, 4, 5, 5]


def test_an_emoji_over_four_tokens_is_one_whole_character(scripted):
    chunks = scripted.complete(
        logit_bias=say("emoji"), max_tokens=4, stream=True, stream_options={"include_usage": True}
    )
    assert [choice["text"] for chunk in chunks for choice in chunk["choices"]] == ["😀", ""]
    assert chunks[-1]["usage"]["completion_tokens"] == 4


def test_unicode_line_separators_are_escaped_in_frames(scripted):
    assert text_of(scripted.complete(logit_bias=say("separators"), stream=True)) == "one\u2028two\u0085"


def test_logprobs_have_the_completions_shape(smol):
    prompt = "The capital of France is"
    choice = smol.openai.completions.create(model="m", prompt=prompt, temperature=0, max_tokens=3, logprobs=2).choices[
        0
    ]
    found = choice.logprobs
    assert "".join(found.tokens) == choice.text
    assert found.text_offset == [len(prompt + "".join(found.tokens[:n])) for n in range(3)]
    for token, logprob, top in zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True):
        assert len(top) == 2
        assert top[token] == logprob == max(top.values()) < 0
    chunks = smol.complete(prompt=prompt, max_tokens=3, logprobs=0, stream=True)[:-1]
    assert [list(chunk["choices"][0]["logprobs"]["top_logprobs"][0]) for chunk in chunks] == [[t] for t in found.tokens]


def test_logprobs_end_where_a_stop_string_begins(scripted):
    assert scripted.complete(logprobs=1, stop=" there, d")["choices"][0]["logprobs"]["tokens"] == ["Hello"]


def test_echo_with_logprobs_scores_the_prompt(smol):
    generated = smol.complete(prompt="The capital of France is", max_tokens=1, logprobs=0)["choices"][0]["logprobs"]
    prompts = ["The capital of France is Paris", "The capital of France is cheese"]
    paris, cheese = (
        c["logprobs"] for c in smol.complete(prompt=prompts, max_tokens=0, echo=True, logprobs=1)["choices"]
    )
    assert paris["tokens"] == ["The", " capital", " of", " France", " is", " Paris"]
    assert (paris["token_logprobs"][0], paris["top_logprobs"][0], paris["text_offset"][:2]) == (None, None, [0, 3])
    assert paris["token_logprobs"][-1] == pytest.approx(generated["token_logprobs"][0], abs=0.2)
    assert cheese["token_logprobs"][-1] < paris["token_logprobs"][-1] - 3


def test_the_bytes_of_an_emoji_in_a_prompt_are_scored_too(scripted):
    scores = scripted.complete(prompt="😀", max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]
    # The first byte is 6 behind `Hello`, and each of the others is certain.
    assert scores["token_logprobs"][1:] == pytest.approx([-6 - math.log1p(6 * math.exp(-6)), 0, 0, 0], abs=0.01)


def test_best_of_returns_the_likeliest_and_counts_them_all(scripted):
    sampling = {"temperature": 2, "min_p": 0, "top_p": 1, "seed": 1, "max_tokens": 1, "logit_bias": say("marker")}
    everything = scripted.complete(n=20, **sampling)
    assert text_of(everything) != "Hello"
    assert "Hello" in [choice["text"] for choice in everything["choices"]]
    best = scripted.complete(best_of=20, **sampling)
    assert best["choices"] == [{"index": 0, "text": "Hello", "logprobs": None, "finish_reason": "length"}]
    assert best["usage"]["completion_tokens"] == 20


def test_a_seed_repeats_a_sample_and_its_choices_differ(smol):
    def sample(seed, n=1):
        reply = smol.complete(prompt="Once", temperature=1.5, max_tokens=8, seed=seed, n=n, cache_prompt=False)
        return [choice["text"] for choice in reply["choices"]]

    assert sample(2**40) == sample(2**40) != sample(8)
    assert len(set(sample(7, n=3))) == 3


def test_grammars_and_schemas_constrain_the_text(smol):
    for name in ("grammar", "ebnf"):
        assert text_of(smol.complete(**{name: 'root ::= "yes" | "no"'})) in ("yes", "no")
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    unenforced = CITY | {"propertyNames": {"maxLength": 9}}
    for constraint in ({"response_format": schema}, {"json_schema": json.dumps(unenforced)}):
        assert json.loads(text_of(smol.complete(prompt="JSON:", max_tokens=60, **constraint)))["city"] in (
            "Paris",
            "Rome",
        )
    assert text_of(smol.complete(response_format={"type": "json_object"}, max_tokens=2)).startswith("{")


@both_ways
def test_a_grammar_that_does_not_parse_is_a_400_before_any_stream(smol, stream):
    assert smol.refusal(COMPLETIONS, prompt="a", grammar="root ::= (", echo=True, stream=stream)["param"] == "grammar"
    assert smol.refusal(COMPLETIONS, prompt="a", json_schema={"type": "cat"}, stream=stream)["param"] == "json_schema"


def test_a_suffix_is_filled_in_or_refused_by_name(scripted, smol):
    assert text_of(scripted.complete(prompt="def ", suffix="(): pass")) == "after"
    assert scripted.last_prompt() == "<|fim_prefix|>def <|fim_suffix|>(): pass<|fim_middle|>"
    assert smol.refusal(COMPLETIONS, prompt="def ", suffix="(): pass")["param"] == "suffix"
