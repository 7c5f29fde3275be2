"""Log probabilities of a prompt's own tokens, which `echo` with `logprobs` asks for and evaluation harnesses need.

llama.cpp reports them only for tokens that it generates. So it is made to generate the prompt, a token at a time, and
its prompt cache keeps that as cheap as any generation.
"""

from typing import Any

from gguf_engine._errors import RequestError, UnparsedReply
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Logprob
from gguf_engine._runners.runner import Runner

_IRRESISTIBLE = 1e6


async def score_prompt(job: Job, runner: Runner) -> list[Logprob]:
    tokens = job.prompt.tokens
    first = await runner.client.detokenize(tokens[:1])
    text = "" if first == runner.abilities.bos_token and len(tokens) > 1 else first
    scores: list[Logprob] = [{"token": text, "logprob": None, "top_logprobs": None}]
    return scores + [await score_token(tokens[: position + 1], job, runner) for position in range(1, len(tokens))]


async def score_token(tokens: list[int], job: Job, runner: Runner) -> Logprob:
    """The last of `tokens`, after those before it."""
    before, top = {"prompt": tokens[:-1], "id_slot": job.body.get("id_slot", -1)}, job.body["n_probs"]
    return await _force(before, tokens[-1], top, runner) or await _look_up(before, tokens[-1], top, runner)


async def _force(before: dict[str, Any], token: int, top: int, runner: Runner) -> Logprob | None:
    """The probabilities are those before sampling, so the bias does not show in them."""
    body: dict[str, Any] = {
        **before,
        "n_predict": 1,
        "n_probs": top,
        "temperature": 0,
        "logit_bias": [[token, _IRRESISTIBLE]],
        "response_fields": ["completion_probabilities"],
    }
    try:
        reply = await runner.client.call("/completion", body, blame="prompt")
    except UnparsedReply:
        # An older llama-server fails on a token that only ends a character.
        return None
    scores = (reply or {}).get("completion_probabilities") or [None]
    return scores[0] if scores[0] and scores[0]["id"] == token else None


async def _look_up(before: dict[str, Any], token: int, top: int, runner: Runner) -> Logprob:
    """For a token that is part of a character, of which llama.cpp reports nothing when it is the one generated."""
    stand_in = (await runner.client.tokenize("a", add_special=False))[-1]
    for depth in (1000, runner.abilities.vocabulary_size):
        ranked = (await _force(before, stand_in, depth, runner) or {}).get("top_logprobs", [])
        if entry := next((entry for entry in ranked if entry["id"] == token), None):
            return {**entry, "top_logprobs": ranked[:top]}
    raise RequestError(502, "runner_error", f"The model's runner gave no probability for the token {token}.")
