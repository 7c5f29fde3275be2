"""One load of a model: where its weights went, what it predicts, and how fast.

Two correct back ends round differently, so their texts part at the first near tie. Each load is therefore given the
CPU's text, a token at a time, and what is compared is the probabilities of the next token.
"""

import asyncio
import math
import statistics
import threading
from dataclasses import dataclass
from typing import Any

from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners.launch import launch
from gguf_engine._runners.runner import Client

PROMPT = "Along the banks of the river,"
COMPARED_TOKENS = 16
TIMED_TOKENS = 256
"""Of the prompt. An eighth as many are generated."""
CANDIDATES = 20

Prediction = dict[int, float]
"""The probabilities of the likeliest tokens."""


@dataclass(frozen=True)
class Trial:
    asked: int
    offloaded: int
    device_bytes: int
    predictions: list[Prediction]
    prompt_speed: float
    generation_speed: float

    @property
    def text(self) -> list[int]:
        return list(map(_likeliest, self.predictions))

    def same_tokens(self, other: "Trial") -> int:
        return sum(ours == theirs for ours, theirs in zip(self.text, other.text, strict=True))

    def difference(self, other: "Trial") -> float:
        """The mean share of probability that the two give to different tokens: 0 if they agree, and at most 1."""
        return statistics.mean(
            sum(abs(ours.get(token, 0) - theirs.get(token, 0)) for token in ours.keys() | theirs.keys())
            / (sum(ours.values()) + sum(theirs.values()) or 1)
            for ours, theirs in zip(self.predictions, other.predictions, strict=True)
        )


def run_trial(spec: ModelSpec, layers: int, text: list[int] | None, timed: int) -> Trial:
    """With no `text` to follow, the model follows its own."""
    sized = spec.configured(gpu_layers=layers, context_size=256 + 2 * timed, parallel=1, speculate=False)
    runner = launch(sized, threading.Event())
    assert runner.process
    try:
        predictions, timings = asyncio.run(_ask(runner.client, text, timed))
    finally:
        runner.ended.set()
        runner.close()
    return Trial(
        asked=layers,
        offloaded=runner.settings["offloaded_layers"] or 0,
        device_bytes=runner.process.placement.device_bytes,
        predictions=predictions,
        prompt_speed=timings["prompt_per_second"],
        generation_speed=timings["predicted_per_second"],
    )


async def _ask(client: Client, text: list[int] | None, timed: int) -> tuple[list[Prediction], dict[str, Any]]:
    tokens, predictions = await client.tokenize(PROMPT), []
    for position in range(COMPARED_TOKENS):
        body = {"prompt": tokens, "n_predict": 1, "temperature": 0, "n_probs": CANDIDATES}
        reply = await client.call("/completion", body)
        listed = (entry for token in reply.get("completion_probabilities", ()) for entry in token["top_logprobs"])
        # A device that computes NaN gives `null`.
        predictions.append(
            {entry["id"]: math.exp(entry["logprob"]) for entry in listed if entry["logprob"] is not None}
        )
        tokens.append(text[position] if text else _likeliest(predictions[-1]))
    body = {"prompt": (tokens * timed)[:timed], "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    # The first run compiles the kernels for a batch of this size.
    await client.call("/completion", body | {"n_predict": 1})
    return predictions, (await client.call("/completion", body | {"n_predict": timed // 8}))["timings"]


def _likeliest(prediction: Prediction) -> int:
    return max(prediction, key=prediction.__getitem__, default=0)
