"""Reranking: each document is scored together with the query, in a slot of its own."""

from dataclasses import dataclass
from typing import Any

from asgi_recorder import annotate
from gguf_engine._errors import RequestError, stage, unsupported
from gguf_engine._pipeline.dispatch import in_slots
from gguf_engine._pipeline.prepare import check_length, tokenize
from gguf_engine._requests.base import crunch
from gguf_engine._requests.utility import RerankRequest
from gguf_engine._runners.runner import Runner
from gguf_engine._runners.slots import Slot
from gguf_engine._traffic import Traffic


@dataclass
class _Text:
    text: str
    tokens: list[int]
    """With those that the model puts around one text."""


@dataclass
class _Framing:
    """The number of tokens that the model puts around one text, and around a query and a document."""

    single: int
    pair: int


async def ranking(request: RerankRequest, runner: Runner, traffic: Traffic, body_size: int) -> dict[str, Any]:
    annotate(config=runner.settings)
    with stage("prepare"):
        framing = await runner.check_once("rerank", lambda: _framing(runner))
        query = await _read(request.query, "query", runner, body_size)
        fixed = framing.pair + len(query.tokens) - framing.single
        _check_size(fixed, "query", runner)
        documents, sizes = [], []
        for number, text in enumerate(request.documents):
            documents.append(await _read(text, f"documents[{number}]", runner, body_size))
            sizes.append(fixed + len(documents[-1].tokens) - framing.single)
            _check_size(sizes[-1], f"documents[{number}]", runner)
    results: list[dict[str, Any]] = []
    counts: list[int] = []

    async def score_one(index: int, _: Slot) -> None:
        score, count = await _score(query, documents[index], f"documents[{index}]", runner)
        shown = {"document": {"text": request.documents[index]}} if request.return_documents else {}
        results.append({"index": index, "relevance_score": score, **shown})
        counts.append(count)

    with stage("dispatch"):
        await in_slots(list(enumerate(sizes)), runner, traffic, score_one)
    results.sort(key=lambda result: (-result["relevance_score"], result["index"]))
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    return {"model": request.model, "object": "list", "usage": usage, "results": results[: request.top_n]}


async def _framing(runner: Runner) -> _Framing:
    """Found by scoring an empty pair, which also shows whether the runner can rerank."""
    empty = _Text("", await runner.client.tokenize(""))
    try:
        _, count = await _score(empty, empty, "query", runner)
    except RequestError as error:
        if error.code != "runner_lacks_route":
            raise
        cause = "its llama-server was not started with --reranking" if runner.process is None else "it is no reranker"
        raise unsupported("model", f"this model cannot rerank, since {cause}") from None
    return _Framing(single=len(empty.tokens), pair=count)


async def _read(text: str, param: str, runner: Runner, body_size: int) -> _Text:
    check_length(len(text), runner, param)
    text = await crunch(body_size, lambda: runner.abilities.control_tokens.defuse(text))
    return _Text(text, await tokenize(text, runner, param))


def _check_size(tokens: int, param: str, runner: Runner) -> None:
    if tokens > (context := runner.abilities.context):
        subject = "`query` has" if param == "query" else f"`{param}` and the query have"
        message = f"{subject} {tokens} tokens, and this model takes at most {context}. Shorten or split the text."
        raise RequestError(400, "context_length_exceeded", message, param)


async def _score(query: _Text, document: _Text, param: str, runner: Runner) -> tuple[float, int]:
    """The score, and the number of tokens that were read."""
    if offset := runner.abilities.document_offset:
        # [CLS] query [SEP] document [SEP]
        body: dict[str, Any] = {"input": query.tokens + [token + offset for token in document.tokens[1:]]}
        reply = await runner.client.call("/v1/embeddings", body | {"embd_normalize": -1}, blame=param)
        return reply["data"][0]["embedding"][0], reply["usage"]["prompt_tokens"]
    try:
        reply = await runner.client.call("/v1/rerank", {"query": query.text, "documents": [document.text]}, blame=param)
    except RequestError as error:
        # A llama-server's batch can be smaller than its context.
        if "too large to process" in error.message:
            raise RequestError(400, "context_length_exceeded", error.message, param) from None
        raise
    return reply["results"][0]["relevance_score"], reply["usage"]["prompt_tokens"]
