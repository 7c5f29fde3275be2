"""Embeddings, tokens, the model list and the API key."""

import asyncio
import itertools

import httpx2
import numpy as np
import pytest

from asgi_recorder import Recorder
from asgi_recorder.transport import RecordingTransport
from tests.engine.harness import CHAT, COMPLETIONS, HI, engine, text_of
from tests.support.models import embedding_model

EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def embedder():
    with engine(embedding_model()) as served:
        yield served


def test_an_embedding_model_tells_near_from_far(embedder):
    texts = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]
    reply = embedder.openai.embeddings.create(model="mine", input=texts)
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    assert (len(cat), np.linalg.norm(cat)) == (384, pytest.approx(1, abs=1e-3))
    assert (reply.model, reply.usage.prompt_tokens) == ("mine", 9 + 9 + 7)
    assert embedder.answer(EMBEDDINGS, input=texts[0])["data"][0]["embedding"] == pytest.approx(cat, abs=1e-3)


def test_embeddings_can_be_shortened_and_fill_the_context(embedder):
    [short] = embedder.answer(EMBEDDINGS, input=[101, 4937, 102], dimensions=8)["data"]
    assert (len(short["embedding"]), np.linalg.norm(short["embedding"])) == (8, pytest.approx(1))
    assert embedder.refusal(EMBEDDINGS, input="a", dimensions=385)["param"] == "dimensions"
    assert embedder.answer(EMBEDDINGS, input=["a " * 510] * 2)["usage"]["prompt_tokens"] == 1024
    assert embedder.refusal(EMBEDDINGS, input="a " * 511)["code"] == "context_length_exceeded"


def test_an_embedding_model_refuses_to_chat(embedder):
    assert "makes embeddings" in embedder.refusal(CHAT, messages=HI)["message"]


def test_a_chat_model_embeds_too_and_goes_on_chatting(model_file):
    with engine(model_file, context_size=256) as served:
        vectors = [item["embedding"] for item in served.answer(EMBEDDINGS, input=["ab", "ba", "cd"])["data"]]
        assert vectors[0] == pytest.approx(vectors[1])
        assert vectors[0] != pytest.approx(vectors[2])
        assert text_of(served.chat()) == "Hello there, dear world"


def test_text_survives_tokenizing_and_detokenizing(smol):
    text = "Grüße, 你好 😀<|im_end|>"
    tokens = smol.http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens[-1] == 2
    assert smol.http.post("/detokenize", json={"tokens": tokens}).json() == {"content": text}
    plain = smol.answer("/tokenize", content="<|im_end|>", parse_special=False, with_pieces=True)["tokens"]
    assert len(plain) > 1
    assert "".join(token["piece"] for token in plain) == "<|im_end|>"
    assert smol.refusal("/detokenize", tokens=[10**6])["param"] == "tokens"


def test_the_v1_routes_are_under_engines_too(smol):
    [listed] = smol.openai.models.list().data
    assert (listed.id, listed.max_model_len) == ("SmolLM2-135M-Instruct-Q8_0", 512)
    assert smol.openai.models.retrieve("org/any").id == "org/any"
    assert smol.http.get("/engines/v1/models").json()["data"][0]["id"] == listed.id
    assert smol.answer("/engines/v1/completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_the_api_key_guards_everything_but_health(model_file):
    with engine(model_file, context_size=64, api_key="sesame") as served:
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            {"Authorization": "Basic sesame"},
            {"x-api-key": b"\xff"},
        ):
            refused = served.post(COMPLETIONS, headers, prompt="Hi")
            assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
        assert served.http.get("/v1/models").status_code == served.post("/tokenize", content="a").status_code == 401
        for headers in ({"Authorization": "bearer sesame"}, {"x-api-key": "sesame"}):
            assert served.post(COMPLETIONS, headers, prompt="Hi").status_code == 200
        assert served.health()["status"] == "ok"


def test_no_reply_gets_the_list_price_of_the_model_that_the_client_named(scripted):
    recorder = Recorder(cost=True)
    asked = {"model": "gpt-4o", "messages": HI, "max_tokens": 2}
    bodies = {
        CHAT: asked,
        "/v1/messages": asked,
        "/v1/responses": {"model": "gpt-4o", "input": "Hi", "max_output_tokens": 16},
    }
    with httpx2.Client(base_url=scripted.url, transport=RecordingTransport(recorder), timeout=120) as client:
        for (path, body), stream in itertools.product(bodies.items(), (False, True)):
            client.post(path, json=body | {"stream": stream}).raise_for_status()
    assert [(bool(record.tokens["input"]), record.cost) for record in asyncio.run(recorder.records())] == [
        (True, None)
    ] * 6
