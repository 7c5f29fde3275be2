"""Reranking, against the scores that the model's published files give without llama.cpp."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.engine.harness import CHAT, HI, engine
from tests.engine.scripted import TOKENS, WIDTH
from tests.support import cross_encoder
from tests.support.models import bert_writer, embedding_model, reranking_model, write_gguf
from tests.support.parts import program
from tests.support.servers import spawn

RERANK = "/v1/rerank"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Bananas are yellow.",
    "In 2014, the city state Berlin had 37,368 live births.",
    "Zürich zählt 440’000 Einwohner 🏔️, 苏黎世.",
    "",
]


@pytest.fixture(scope="module")
def reranker():
    with engine(reranking_model()) as served:
        yield served


def ranked(served, **body):
    response = served.http.post(RERANK, json={"query": QUERY, "documents": DOCUMENTS} | body)
    assert response.status_code == 200, response.text
    return response.json()


def scores(reply):
    return {result["index"]: result["relevance_score"] for result in reply["results"]}


def assert_has_the_models_own_scores(served):
    reply = ranked(served)
    expected = {index: cross_encoder.score(QUERY, document) for index, document in enumerate(DOCUMENTS)}
    assert scores(reply) == pytest.approx(expected, abs=0.03)
    assert list(scores(reply)) == sorted(expected, key=expected.get, reverse=True)
    tokens = sum(len(cross_encoder.encode(QUERY, document)) for document in DOCUMENTS)
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}


def test_the_reference_gives_the_scores_on_the_models_card():
    found = [cross_encoder.score(QUERY, document) for document in DOCUMENTS[:2]]
    assert found == pytest.approx([-4.320078, 8.607138], abs=1e-3)


def test_a_reranker_gives_its_own_scores_with_no_setting(reranker):
    assert_has_the_models_own_scores(reranker)


def test_so_it_does_on_a_llama_server_binary():
    with engine(reranking_model(), llama_server=program("llama-server")) as served:
        assert_has_the_models_own_scores(served)


def test_top_n_and_documents_as_objects(reranker):
    reply = ranked(reranker, documents=[{"text": text} for text in DOCUMENTS], top_n=2, return_documents=True)
    assert [(one["index"], one["document"]["text"]) for one in reply["results"]] == [(n, DOCUMENTS[n]) for n in (1, 3)]
    assert (reply["model"], reply["object"]) == ("ms-marco-MiniLM-L6-v2", "list")
    whole = ranked(reranker, model="mine", top_n=99)
    assert (whole["model"], [list(one) for one in whole["results"]]) == ("mine", [["index", "relevance_score"]] * 6)


def test_a_separator_in_a_document_is_text(reranker):
    written, spaced = (ranked(reranker, documents=[text]) for text in ("Berlin [SEP] big", "Berlin [ SEP ] big"))
    assert (written["usage"], scores(written)) == (spaced["usage"], pytest.approx(scores(spaced), abs=0.01))


def test_a_pair_may_fill_the_context_and_a_longer_one_is_named(reranker):
    assert ranked(reranker, query="a", documents=["a " * 508] * 2)["usage"]["prompt_tokens"] == 1024
    error = reranker.refusal(RERANK, query="a", documents=["a", "a " * 509])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[1]")
    assert "513 tokens" in error["message"] and "512" in error["message"]
    assert reranker.refusal(RERANK, query="a " * 510, documents=[""])["param"] == "query"
    assert reranker.refusal(RERANK, query="a", documents=["a " * 10**6])["param"] == "documents[0]"


@pytest.mark.parametrize(
    "change",
    [
        {"query": None},
        {"query": ["a"]},
        {"documents": []},
        {"documents": "a"},
        {"documents": ["a", 1]},
        {"documents": [{"text": "a", "title": "b"}]},
        {"documents": ["a"] * 2049},
        {"top_n": -1},
        {"max_tokens_per_doc": 10},
    ],
)
def test_a_bad_request_names_its_parameter(reranker, change):
    assert [reranker.refusal(RERANK, **{"query": "a", "documents": ["a"]} | change)["param"]] == list(change)


def test_a_reranker_does_nothing_else_and_no_other_model_reranks(reranker, scripted):
    assert "reranks documents" in reranker.refusal(CHAT, messages=HI)["message"]
    assert "reranks documents" in reranker.refusal("/v1/embeddings", input="a")["message"]
    with engine(embedding_model()) as embedder:
        for served in (embedder, scripted):
            error = served.refusal(RERANK, query="a", documents=["b"])
            assert (error["param"], "cannot rerank" in error["message"]) == ("model", True)


def test_a_file_without_its_pooler_is_warned_of(tmp_path, caplog):
    path = tmp_path / "bare.gguf"
    write_gguf(bert_writer(path, cross_encoder.REPOSITORY, head={"classifier": "cls.output"}))
    with engine(path) as served:
        assert len(ranked(served)["results"]) == len(DOCUMENTS)
    assert "bare.gguf lacks its pooler" in caplog.text


def write_judge(path, source):
    """A reranker of Qwen3's kind, which reads a prompt and answers yes or no: yes if the document ends in `y`."""
    source, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "qwen3")
    for key, field in source.fields.items():
        if key.startswith(("llama.", "tokenizer.ggml.")):
            writer.add_key_value(key.replace("llama.", "qwen3."), field.contents(), field.types[0])
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_classifier_output_labels(["yes", "no"])
    writer.add_chat_template([{"name": "rerank", "template": "<|im_start|>{query}: {document}"}])
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    for name in ("q", "k"):
        writer.add_tensor(f"blk.0.attn_{name}_norm.weight", np.ones(64, np.float32))
    head = np.zeros((2, WIDTH), np.float32)
    head[0, TOKENS.index("<0x79>")] = 1
    writer.add_tensor("cls.output.weight", head)
    write_gguf(writer)
    return path


def test_a_language_model_that_reranks_reads_its_own_prompt(model_file):
    with engine(write_judge(model_file.with_name("judge.gguf"), model_file), context_size=1024) as served:
        reply = ranked(served, query="q", documents=["n", "a" * 900 + "y"])
        assert (list(scores(reply).items()), reply["usage"]["prompt_tokens"]) == (
            [(1, pytest.approx(1)), (0, 0.5)],
            910,
        )
        for length in (1020, 1021):
            error = served.refusal(RERANK, query="q", documents=["a" * length])
            assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[0]")


def test_a_llama_server_at_a_url_reranks_what_fits_in_its_batch(model_file):
    judge = write_judge(model_file.with_name("judge.gguf"), model_file)
    command = [program("llama-server"), "-m", judge, "--port", "{port}", "-t", 1, "-c", 1024, "--reranking"]
    with spawn(*command) as server, engine("judge", llama_server=server.url) as served:
        assert list(scores(ranked(served, query="q", documents=["n", "y"]))) == [1, 0]
        assert served.refusal(RERANK, query="q", documents=["a" * 600])["code"] == "context_length_exceeded"


def test_the_recorder_shows_the_ranking(reranker):
    best = ranked(reranker, top_n=2)["results"][0]["relevance_score"]
    record = reranker.last_record()
    assert (record["api"], record["tokens"]["input"] > 100) == ("rerank", True)
    command = [sys.executable, "-m", "asgi_recorder", "show", record["id"], "--text", "--url", reranker.url]
    shown = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    ranking = shown[shown.index("ranking") :]
    assert str(best)[:5] in ranking and ranking.index("population") < ranking.index("live births")
