"""Stage one: checks a request against its model, applies the template, and counts the tokens against the context."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from gguf_engine._constraints.costs import Cost
from gguf_engine._errors import RequestError, invalid, unsupported
from gguf_engine._fitting.fixes import Messages
from gguf_engine._models.spec import Config
from gguf_engine._pipeline.constraining import limit_cost
from gguf_engine._pipeline.conversation import conversation, has_media, template_variables
from gguf_engine._pipeline.render import Renderer, render_template
from gguf_engine._pipeline.truncation import REPLY_SHARE, cut_points, first_that_fits, without_oldest
from gguf_engine._requests.base import crunch
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._requests.generation import Generation
from gguf_engine._runners.runner import Abilities, Runner, context_overflow

LONGEST_TOKEN = 128
"""In characters. Text that could not fit even at this rate is refused without being tokenized."""
PIECE = 2**15


@dataclass(frozen=True)
class Prompt:
    text: str
    """After the template."""
    tokens: list[int]
    size: int
    """In tokens, those of images included."""
    given: str = ""
    """As the caller sent it, which is what `echo` repeats."""
    chat: dict[str, Any] = field(default_factory=dict)
    """The chat for the runner to render again, where it reads tool calls and reasoning out of the reply."""
    agent: int | None = None
    """The same for every turn of one run with tools."""
    dropped: int = 0
    """Messages that truncation left out."""
    cost: Cost = field(default_factory=Cost)
    """What the reply's grammar can take for one token."""


async def prepare(
    request: CompletionRequest | ChatRequest, config: Config, runner: Runner, body_size: int
) -> list[Prompt]:
    if runner.abilities.only_embeds:
        job = "reranks documents" if runner.abilities.reranks else "makes embeddings"
        raise unsupported("model", f"this model {job}, and generates no text")
    check_tokens(list(map(int, request.logit_bias)), runner, "logit_bias")
    cost = await limit_cost(request, runner)
    if isinstance(request, ChatRequest):
        return [replace(await prepare_chat(request, config, runner, body_size), cost=cost)]
    template = config.template.completion
    if request.reasoning_effort not in (None, "none") and not (template and "reasoning_effort" in template.variables):
        raise unsupported("reasoning_effort", "the model has no completion template that uses it")
    prompts = [await _prepare_completion(prompt, request, config, runner, body_size) for prompt in request.prompt]
    return [replace(prompt, cost=cost) for prompt in prompts]


def check_context(prompts: list[Prompt], request: Generation, runner: Runner) -> None:
    longest, context = max(prompt.size for prompt in prompts), runner.abilities.context
    if longest + (request.max_tokens != 0) > context:
        raise context_overflow(longest, context, "messages" if isinstance(request, ChatRequest) else "prompt")


def check_tokens(tokens: list[int], runner: Runner, param: str) -> None:
    if (largest := max(tokens, default=0)) >= (size := runner.abilities.vocabulary_size):
        raise invalid(param, f"`{param}` has the token id {largest}, and this model's ids end at {size - 1}.")


def check_length(characters: int, runner: Runner, param: str) -> None:
    context = runner.abilities.context
    if characters > max(context, 8192) * LONGEST_TOKEN:
        raise context_overflow(characters // LONGEST_TOKEN, context, param, at_least=True)


async def tokenize(text: str, runner: Runner, param: str) -> list[int]:
    check_length(len(text), runner, param)
    context, counted = runner.abilities.context, 0
    # llama.cpp can take minutes over megabytes of text and cannot be interrupted, so what may well be too long is
    # first counted in pieces. A cut can add a token or two.
    for start in range(0, len(text) if len(text) > max(PIECE, 5 * context) else 0, PIECE):
        counted += len(await runner.client.tokenize(text[start : start + PIECE], add_special=False)) - 8
        if counted > context + PIECE:
            raise context_overflow(counted, context, param, at_least=True)
    return await runner.client.tokenize(text)


async def prepare_chat(request: ChatRequest, config: Config, runner: Runner, body_size: int) -> Prompt:
    if not request.truncates:
        # Before control tokens are sought in it, which can take a minute over megabytes.
        parts = (part for message in request.messages for part in message.content or ())
        check_length(await crunch(body_size, lambda: sum(len(part.text or "") for part in parts)), runner, "messages")
    messages = await crunch(body_size, lambda: conversation(request, config, runner.abilities))
    renderer = await crunch(body_size, lambda: Renderer(request, config, runner, body_size))

    async def prompt_of(kept: Messages) -> Prompt:
        check_length(await crunch(body_size, lambda: renderer.characters(kept)), runner, "messages")
        text, chat = await renderer.render(kept)
        tokens = await (tokenize if chat else _tokenize_rendered)(text, runner, "messages")
        size = await _count_with_media(chat, runner) if has_media(kept) else None
        agent = _run_of(kept) if renderer.tools else None
        return Prompt(text, tokens, size or len(tokens), chat=chat, agent=agent, dropped=len(messages) - len(kept))

    if not request.truncates:
        return await prompt_of(messages)
    context = runner.abilities.context
    room = context - min(request.max_tokens or context, context // REPLY_SHARE)
    cuts = await crunch(body_size, lambda: cut_points(messages, context))

    async def fitting(cut: int) -> Prompt | None:
        try:
            prompt = await prompt_of(without_oldest(messages, cut))
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return None
        return prompt if prompt.size <= room else None

    return await first_that_fits(cuts, fitting) or await prompt_of(without_oldest(messages, cuts[-1]))


async def _prepare_completion(
    prompt: str | list[int], request: CompletionRequest, config: Config, runner: Runner, body_size: int
) -> Prompt:
    abilities = runner.abilities
    if not isinstance(prompt, str):
        check_tokens(prompt, runner, "prompt")
        text = await runner.client.detokenize(prompt) if len(prompt) <= abilities.context else ""
        return Prompt(text, prompt, len(prompt), text)
    check_length(len(prompt) + len(request.suffix), runner, "prompt")
    text = await crunch(body_size, lambda: _completion_text(prompt, request, config, abilities))
    tokens = await _tokenize_rendered(text, runner, "prompt")
    return Prompt(text, tokens, len(tokens), prompt)


def _completion_text(prompt: str, request: CompletionRequest, config: Config, abilities: Abilities) -> str:
    """A prompt that goes to the model as it is may hold control tokens. One that goes into a template is text."""
    defuse = abilities.control_tokens.defuse
    if request.suffix:
        if not abilities.infill:
            raise unsupported("suffix", "this model was not trained to fill in the middle")
        before, after, middle = abilities.infill
        return f"{before}{defuse(prompt)}{after}{defuse(request.suffix)}{middle}"
    if template := config.template.completion:
        if request.echo and request.logprobs is not None:
            raise unsupported("logprobs", "with `echo` they would be those of the model's completion template")
        variables = template_variables(request, config, abilities, None, template) | {"input": defuse(prompt)}
        return render_template(template, variables, "prompt")
    return prompt


async def _tokenize_rendered(text: str, runner: Runner, param: str) -> list[int]:
    tokens = await tokenize(text, runner, param)
    bos = runner.abilities.bos_token
    if bos and text.startswith(bos) and tokens[:1] == tokens[1:2] and not text.startswith(bos * 2):
        # The template wrote the first token, and the tokenizer added it again.
        return tokens[1:]
    # A model needs something to continue. With no prompt, it starts a new document.
    return tokens or await runner.client.tokenize(bos or runner.abilities.eos_token or "\n")


def _run_of(messages: Messages) -> int:
    opening = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
    return hash(tuple(str(message["content"]) for message in opening))


async def _count_with_media(chat: dict[str, Any], runner: Runner) -> int | None:
    try:
        return int(
            (await runner.client.call("/v1/chat/completions/input_tokens", chat, blame="messages"))["input_tokens"]
        )
    except RequestError as error:
        if error.code == "runner_lacks_route":
            return None
        if error.code == "runner_error":
            raise invalid("messages", f"The media cannot be read: {error.message.partition(': ')[2]}") from None
        raise
