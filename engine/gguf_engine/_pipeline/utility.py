"""Embeddings and tokens: requests that are prepared and dispatched like a generation, and answered at once."""

import base64
import math
import struct
from typing import Any

from asgi_recorder import annotate
from gguf_engine._errors import RequestError, invalid, stage, unsupported
from gguf_engine._pipeline.dispatch import in_slots
from gguf_engine._pipeline.prepare import check_length, check_tokens, tokenize
from gguf_engine._requests.base import crunch
from gguf_engine._requests.utility import DetokenizeRequest, EmbeddingRequest, TokenizeRequest
from gguf_engine._runners.runner import Runner, context_overflow
from gguf_engine._runners.slots import Slot
from gguf_engine._traffic import Traffic

MAX_TOKENIZE_CHARACTERS = 2**20


async def embed(request: EmbeddingRequest, runner: Runner, traffic: Traffic, body_size: int) -> dict[str, Any]:
    annotate(config=runner.settings)
    with stage("prepare"):
        if runner.abilities.parameters is not None:
            raise unsupported("model", "embeddings need the llama.cpp backend")
        if runner.abilities.reranks:
            raise unsupported("model", "this model reranks documents, and makes no embeddings")
        inputs = [await _tokens(item, runner, body_size) for item in request.input]
    vectors: list[Any] = [None] * len(inputs)

    async def embed_one(index: int, _: Slot) -> None:
        try:
            reply = await runner.client.call("/v1/embeddings", {"input": inputs[index]}, blame="input")
        except RequestError as error:
            if error.code == "runner_lacks_route":
                raise unsupported("model", "its llama-server was not started with --embeddings") from None
            raise
        vectors[index] = _encode(reply["data"][0]["embedding"], request)

    with stage("dispatch"):
        await in_slots(list(enumerate(map(len, inputs))), runner, traffic, embed_one)
    total = sum(map(len, inputs))
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(vectors)],
        "model": request.model,
        "usage": {"prompt_tokens": total, "total_tokens": total},
    }


async def tokens_of(request: TokenizeRequest, runner: Runner) -> Any:
    if len(request.content) > MAX_TOKENIZE_CHARACTERS:
        raise invalid("content", f"`content` can have at most {MAX_TOKENIZE_CHARACTERS} characters.")
    fields = {"content", "add_special", "parse_special", "with_pieces"}
    return await runner.client.call("/tokenize", request.model_dump(include=fields), blame="content")


async def text_of(request: DetokenizeRequest, runner: Runner) -> dict[str, str]:
    check_tokens(request.tokens, runner, "tokens")
    return {"content": await runner.client.detokenize(request.tokens)}


async def _tokens(item: str | list[int], runner: Runner, body_size: int) -> list[int]:
    abilities = runner.abilities
    if isinstance(item, str):
        check_length(len(item), runner, "input")
        tokens = await tokenize(await crunch(body_size, lambda: abilities.control_tokens.defuse(item)), runner, "input")
    else:
        check_tokens(tokens := item, runner, "input")
    if len(tokens) > abilities.context:
        raise context_overflow(len(tokens), abilities.context, "input")
    return tokens


def _encode(vector: list[float], request: EmbeddingRequest) -> list[float] | str:
    if request.dimensions:
        if request.dimensions > len(vector):
            raise invalid("dimensions", f"`dimensions` is {request.dimensions}, and this model has {len(vector)}.")
        length = math.hypot(*vector[: request.dimensions]) or 1.0
        vector = [value / length for value in vector[: request.dimensions]]
    if request.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector
