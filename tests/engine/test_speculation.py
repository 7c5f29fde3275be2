"""Speculation: where it is on, that clients share nothing through it, and that it changes no reply."""

import base64
import io
import json

import pytest
from PIL import Image

from gguf_engine import ModelError, create_app
from tests.engine.harness import CHAT, HI, engine, reasons, text_of
from tests.engine.scripted import TEMPLATE, say, write_projector, write_scripted
from tests.support.models import demo_model
from tests.support.parts import program
from tests.support.servers import free_port

PROSE = "Seven quiet owls carried a brass kettle across the frozen harbour at dawn, and nobody asked them why.\n"
LINE = PROSE.replace(" ", "_").replace("nobody", "one🦉")
"""The scripted model has two tokens for a space, and would write one where its prompt has the other."""
CONTINUED = [{"role": "user", "content": LINE}, {"role": "assistant", "content": '"'}]


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}", "max_tokens": 400}


def drafted(served):
    return served.complete(prompt=LINE, **saying(LINE))["timings"].get("draft_n_accepted", 0)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with engine(
        write_scripted(tmp_path_factory.mktemp("model") / "plain.gguf", context=512), speculate=False
    ) as served:
        yield served


def configured(model_file, **keys):
    path = model_file.with_suffix(".yaml")
    path.write_text(json.dumps({"parameters": {"model": model_file.name}, "context_size": 512} | keys))
    return path


def entries(reply):
    chunks = reply if isinstance(reply, list) else [reply]
    return [entry for chunk in chunks for entry in (chunk["choices"][0].get("logprobs") or {}).get("content", [])]


@pytest.mark.parametrize("binary", [False, True], ids=["built-in", "llama-server"])
def test_by_default_a_reply_is_drafted_from_its_own_request_and_from_no_other(model_file, binary):
    options = {"llama_server": program("llama-server")} if binary else {}
    with engine(model_file, context_size=512, **options) as served:
        assert (served.model()["speculate"], drafted(served) > 60) == (True, True)
        unrelated = served.complete(**saying(LINE))
        assert (text_of(unrelated), "draft_n" in unrelated["timings"]) == (LINE, False)
        together = served.complete(prompt=LINE, n=8, logprobs=1, **saying(LINE * 2))
        assert ["".join(choice["logprobs"]["tokens"]) for choice in together["choices"]] == [LINE * 2] * 8


def test_drafted_tokens_of_a_real_model_have_the_logprobs_that_they_have_without_speculation(tmp_path):
    """Only the reasoning has the sentence, so the answer's probabilities are low unless that is read first."""
    config = tmp_path / "thinker.yaml"
    config.write_text(json.dumps({"parameters": {"model": str(demo_model())}, "template": {"chat": TEMPLATE}}))
    replies = []
    for speculate in ("auto", False):
        with engine(config, context_size=256, speculate=speculate) as served:
            parts = (f"<think>\n{PROSE}</think>\n\n", f"{PROSE}So")
            tokens = [token for part in parts for token in served.answer("/tokenize", content=part)["tokens"]]
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
            replies.append(served.chat(grammar=grammar, logprobs=True, top_logprobs=3, stream=True))
    assert [reply[-1]["timings"].get("draft_n_accepted", 0) > 5 for reply in replies] == [True, False]
    ours, plain = map(entries, replies)
    assert "".join(entry["token"] for entry in ours) == text_of(replies[0]) == PROSE + "So"
    assert [(entry["token"], entry["bytes"]) for entry in ours] == [(entry["token"], entry["bytes"]) for entry in plain]
    # Batches of different sizes round differently.
    assert [entry["logprob"] for entry in ours] == pytest.approx([entry["logprob"] for entry in plain], abs=0.3)
    assert {len(entry["top_logprobs"]) for entry in ours} == {3}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        saying(LINE * 2),
        saying(LINE * 2) | {"stop": "harbour"},
        saying(LINE * 2) | {"max_tokens": 50},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": LINE[:70]}}}},
        {"messages": [*HI, {"role": "assistant", "content": "Well:"}], "continue_final_message": True},
        {"messages": CONTINUED, "continue_final_message": True, "json_schema": {"const": LINE[:70]}},
        {
            "json_schema": {
                "const": LINE[:70],
                "not": {"type": "integer"},
                "oneOf": [{"type": "string"}, {"minLength": 99}],
            }
        },
        {"logit_bias": say("thought")},
    ],
    ids=["whole", "stop", "length", "schema", "continued", "continued schema", "hard schema", "reasoning"],
)
def test_a_chat_with_logprobs_is_the_same_as_without_speculation(scripted, plain, body, stream):
    body = {"messages": [{"role": "user", "content": LINE}], "logprobs": True, "top_logprobs": 1} | body
    ours, theirs = (served.chat(**body, stream=stream) for served in (scripted, plain))
    assert (text_of(ours), reasons(ours)) == (text_of(theirs), reasons(theirs))
    assert "".join(entry["token"] for entry in entries(ours)).strip() == text_of(ours).strip() != ""
    assert {e["token"].strip(): pytest.approx(e["logprob"], abs=0.01) for e in entries(theirs)} == {
        e["token"].strip(): e["logprob"] for e in entries(ours)
    }


def test_best_of_and_echo_count_drafted_tokens(scripted, plain):
    body = {"prompt": LINE, "best_of": 2, "echo": True, "logprobs": 0} | saying(LINE)
    ours, theirs = (served.complete(**body)["choices"][0]["logprobs"] for served in (scripted, plain))
    assert (ours["tokens"], ours["text_offset"]) == (theirs["tokens"], theirs["text_offset"])
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=0.01)


@pytest.mark.parametrize(
    ("keys", "on"),
    [
        ({"speculate": False}, False),
        ({"speculate": True, "parallel": 40}, True),
        ({"llama_cpp": {"n_batch": 32}}, False),
        ({"llama_cpp": {"speculative.ngram_mod.n_max": 8}}, False),
    ],
)
def test_a_config_decides(model_file, keys, on):
    with engine(configured(model_file, **keys)) as served:
        assert (served.model()["speculate"], drafted(served) > 0) == (on, on)


def test_a_config_that_sets_up_the_shared_pool_gets_it(model_file):
    with engine(configured(model_file, speculate=True, llama_cpp={"speculative.ngram_mod.n_max": 8})) as served:
        assert drafted(served) > 0
        assert served.complete(**saying(LINE))["timings"]["draft_n_accepted"] > 0


def test_a_model_with_a_projector_speculates_only_when_told_to(model_file):
    write_projector(model_file.with_name("mmproj.gguf"))
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")
    url = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    with engine(configured(model_file, mmproj="mmproj.gguf")) as served:
        assert (served.model()["speculate"], len(entries(served.chat(**body, logprobs=True)))) == (False, 4)
    with engine(configured(model_file, mmproj="mmproj.gguf", speculate=True)) as served:
        assert served.refusal(CHAT, **body, logprobs=True)["param"] == "logprobs"


def test_speculation_is_refused_where_it_cannot_work(model_file):
    remote = {"llama_server": f"http://127.0.0.1:{free_port()}"}
    for options in ({"backend": "ctransformers"}, remote, {"speculate": "often"}):
        with pytest.raises(ModelError, match="`speculate`"):
            create_app(model_file, **{"speculate": True} | options)
