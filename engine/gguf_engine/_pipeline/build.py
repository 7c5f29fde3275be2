"""Stage two: turns a prepared request into the runner's requests, one for each completion.

llama.cpp caps `n` at its slots and counts the usage of a list's first prompt only, so it is never given either.
"""

from dataclasses import dataclass, replace
from typing import Any

from gguf_engine._errors import unsupported
from gguf_engine._models.spec import Config
from gguf_engine._pipeline.conversation import allowed_functions, has_media
from gguf_engine._pipeline.forced_calls import calls_schema
from gguf_engine._pipeline.prepare import Prompt
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._requests.generation import Generation, Sampling
from gguf_engine._runners.abilities import TRANSCRIPT
from gguf_engine._runners.runner import Abilities

RANDOM_SEED = 2**32 - 1
TAG_TOKENS = 64
"""Room for the tags that a template puts around reasoning, when that is read back in before an answer."""
UNDRAFTED_TOKENS = 2
"""llama.cpp drafts nothing for a reply that may be no longer than this."""

# Values that switch a sampler off, and that a runner without the sampler therefore honours.
_NEUTRAL = {"min_p": 0, "typical_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "mirostat": 0, "cache_prompt": 1}
# llama.cpp allocates the whole of such a window at once, though no more than a context can ever be in it.
_WINDOWS = {"repeat_last_n", "dry_penalty_last_n", "dry_allowed_length"}


@dataclass(frozen=True)
class Job:
    index: int
    prompt: Prompt
    path: str
    body: dict[str, Any]
    max_tokens: int
    cache_tokens: int
    """The most that the runner's cache may have to hold for it."""
    stops: list[str]
    blame: str | None
    """The parameter at fault if the runner refuses the job."""
    schema: dict[str, Any] | None = None
    """What the answer is held to. `structured` adds it to the body."""
    forced_calls: bool = False
    single_call: bool = False
    echo: bool = False
    score_prompt: bool = False
    scores_drafts: bool = False
    """Whether it wants log probabilities, and the runner may draft some of its tokens."""

    def as_text(self, tokens: list[int]) -> "Job":
        """A chat's job as the completion of tokens, in whose reply llama.cpp looks for no reasoning and no calls."""
        settings = {key: value for key, value in self.body.items() if key not in self.prompt.chat}
        return replace(self, path="/completion", body=settings | {"prompt": tokens})


def build(
    request: CompletionRequest | ChatRequest, prompts: list[Prompt], config: Config, abilities: Abilities
) -> list[Job]:
    settings = _sampling(request, config, abilities.context) | _output(request)
    _check_support(settings, request, abilities)
    schema = settings.pop("json_schema", None)
    chat = request if isinstance(request, ChatRequest) else None
    if chat and chat.must_call:
        schema = calls_schema(allowed_functions(chat), several=chat.parallel_tool_calls is not False)
    completion = request if isinstance(request, CompletionRequest) else None
    stops = [*request.stop, *config.stopwords]
    if chat and abilities.chat_template is TRANSCRIPT:
        stops.append("\nUser:")
    limit = request.max_tokens
    if limit is None:
        limit = config.parameters.max_tokens if config.parameters.max_tokens > 0 else abilities.context
    # With progress reports the runner writes between batches, which is how it notices a hang-up during a long prompt.
    settings |= {"stream": True, "return_progress": True, "timings_per_token": True}
    if shown := [stop for stop in stops if stop in abilities.control_tokens]:
        settings["preserved_tokens"] = shown

    jobs: list[Job] = []
    for prompt in prompts:
        max_tokens = min(limit, abilities.context - prompt.size)
        unmeasured = bool(prompt.chat) and has_media(prompt.chat["messages"]) and prompt.size == len(prompt.tokens)
        scores_drafts = abilities.speculates and "n_probs" in settings and max_tokens > UNDRAFTED_TOKENS
        if scores_drafts and prompt.chat and has_media(prompt.chat["messages"]):
            raise unsupported("logprobs", "this model runs with `speculate`, so a chat with media cannot have them")
        tags = TAG_TOKENS if chat and (schema or scores_drafts) else 0
        for attempt in range(completion.best_of if completion else request.n):
            body = settings | (prompt.chat or {"prompt": prompt.tokens}) | {"n_predict": max_tokens}
            if "seed" in settings:
                body["seed"] = (settings["seed"] + attempt) % RANDOM_SEED
            job = Job(
                index=len(jobs),
                prompt=prompt,
                path="/v1/chat/completions" if prompt.chat else "/completion",
                body=body,
                max_tokens=max_tokens,
                cache_tokens=2**31 if unmeasured else prompt.size + max_tokens + tags,
                stops=stops,
                blame=_blame(request),
                schema=schema,
                forced_calls=bool(chat and chat.must_call),
                single_call=bool(chat and chat.parallel_tool_calls is False),
                echo=bool(completion and completion.echo),
                score_prompt=bool(completion and completion.echo and completion.logprobs is not None),
                scores_drafts=scores_drafts,
            )
            jobs.append(job)
    return jobs


def _blame(request: CompletionRequest | ChatRequest) -> str:
    if not isinstance(request, ChatRequest):
        return request.constraint or "prompt"
    return "tools" if request.must_call else request.constraint or ("tools" if request.may_call else "messages")


def _sampling(request: Generation, config: Config, context: int) -> dict[str, Any]:
    names = set(Sampling.model_fields)
    settings = config.parameters.model_dump(include=names, exclude_none=True)
    settings |= request.model_dump(include=names, exclude_none=True)
    if settings.get("seed") == -1:
        del settings["seed"]
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    if settings.get("repeat_penalty") == 0:
        # Logits are divided by it. Zero is LocalAI's way to leave it unset.
        settings["repeat_penalty"] = 1.0
    for name in settings.keys() & _WINDOWS:
        settings[name] = min(settings[name], context)
    if biases := {int(token): bias for token, bias in request.logit_bias.items()}:
        settings["logit_bias"] = list(biases.items())
    return settings


def _output(request: CompletionRequest | ChatRequest) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if request.output_schema is not None:
        settings["json_schema"] = request.output_schema
    if grammar := request.grammar or request.ebnf:
        settings["grammar"] = grammar
    # llama.cpp reports the chosen token only along with at least one of the likeliest.
    if isinstance(request, ChatRequest):
        if request.logprobs:
            settings["n_probs"] = request.top_logprobs or 1
    elif request.logprobs is not None or request.best_of > request.n:
        settings["n_probs"] = request.logprobs or 1
    return settings


def _check_support(settings: dict[str, Any], request: CompletionRequest | ChatRequest, abilities: Abilities) -> None:
    scoring = "best_of" if request.logprobs is None else "logprobs"
    for name, value in settings.items():
        if abilities.parameters is None or name in abilities.parameters or _NEUTRAL.get(name) == value:
            continue
        if name == "n_probs":
            name = scoring
        elif name in ("json_schema", "grammar"):
            name = request.constraint or name
        raise unsupported(name, "the ctransformers backend does not support it")
