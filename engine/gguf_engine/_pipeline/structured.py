"""A reply that is held to a JSON schema.

llama.cpp's chat route allows any amount of whitespace around the JSON, and no tool call beside it. So a chat runs in
two steps. The model is first left free, to reason or to call a tool. If it turns to an answer instead, that is
dropped, and the prompt and the reasoning are completed as plain text under the schema. The cache holds both already.
"""

from dataclasses import replace
from typing import Any

from gguf_engine._errors import RequestError, UnparsedReply, invalid
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.conversation import has_media
from gguf_engine._pipeline.events import Delta, Emit, Event, Finish, Progress, prompt_timings
from gguf_engine._pipeline.generate import Enough, generate
from gguf_engine._runners.runner import Runner
from gguf_engine._runners.slots import Slot

MAX_PREAMBLE = 500
"""Characters of text within which a model may still begin a tool call."""

# For builds that compile schemas with llguidance: pass over a keyword that it cannot enforce, as other builds do,
# and allow no run of whitespace for a small model to lose itself in.
_GUIDANCE = {
    "x-guidance": {"lenient": True, "whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
}
_ANSWER = "AnswerBeginsHere"


async def held_to_schema(job: Job, runner: Runner) -> Job:
    """For a job whose prompt is plain text."""
    if not await _compiles(job, runner):
        raise invalid(job.blame, f"llama.cpp cannot compile the JSON schema in `{job.blame}`, or nothing satisfies it.")
    return _with_schema(job)


def _with_schema(job: Job) -> Job:
    assert job.schema is not None
    return replace(job, body=job.body | {"json_schema": job.schema | _GUIDANCE})


async def run_chat(job: Job, slot: Slot, runner: Runner, emit: Emit) -> None:
    chat = job.prompt.chat
    # Media and a reply that is being continued exist only on the chat route.
    as_text = "add_generation_prompt" not in chat and not has_media(chat["messages"]) and await _compiles(job, runner)
    steps = _Steps(emit, may_call=chat.get("tool_choice") == "auto")
    if steps.may_call or (as_text and runner.abilities.reasoning):
        body = {key: value for key, value in job.body.items() if key != "n_probs"}
        try:
            steps.timings = await generate(replace(job, body=body, stops=[], forced_calls=False), runner, steps.first)
        except UnparsedReply:
            if steps.called:
                raise
        if steps.finished:
            return
    room = job.max_tokens - steps.spent
    if as_text:
        tokens = await up_to_answer(job, "".join(steps.reasoning), runner)
        context = runner.abilities.context
        shared = runner.slots.tokens < runner.slots.count * context
        room = min(room, min(context, slot.tokens if shared else context) - len(tokens))
        job = _with_schema(job.as_text(tokens))
    else:
        job = replace(job, body=job.body | {"json_schema": job.schema} | _without_calls(chat))
    if room <= 0:
        return await steps.second([Finish(job.index, "length", {})])
    await generate(replace(job, body=job.body | {"n_predict": room}), runner, steps.second, on_end=slot.release)


class _Steps:
    """Makes the events of both steps read as those of one generation."""

    def __init__(self, emit: Emit, *, may_call: bool) -> None:
        self.may_call = may_call
        self.reasoning: list[str] = []
        self.spent = 0
        self.finished = False
        self.timings: dict[str, Any] = {}
        self._progress: Progress | None = None
        self._emit = emit
        self._text = ""
        self.called = False

    async def first(self, events: list[Event]) -> None:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Progress):
                passed.append(event)
                self._progress = event
            elif isinstance(event, Finish):
                self.finished = self.called
                passed += [event] * self.called
            else:
                self._text += event.text
                self.called |= bool(event.calls)
                if event.reasoning:
                    self.reasoning.append(event.reasoning)
                    self.spent = event.generated
                if event.reasoning or event.calls:
                    # A client would parse any text as the schema's JSON.
                    passed.append(replace(event, text=""))
        if passed:
            await self._emit(passed)
        text = "" if self.called else self._text.lstrip()
        if text and (not self.may_call or text[0] in "{`" or len(text) > MAX_PREAMBLE):
            raise Enough

    async def second(self, events: list[Event]) -> None:
        await self._emit([self._continued(event) for event in events] if self._progress else events)

    def _continued(self, event: Event) -> Event:
        if isinstance(event, Delta):
            return replace(event, generated=self.spent + event.generated)
        if isinstance(event, Progress):
            return self._progress or event
        generated = self.spent + event.timings.get("predicted_n", 0)
        duration = self.timings.get("predicted_ms", 0) + event.timings.get("predicted_ms", 0)
        return replace(
            event,
            timings=prompt_timings(self.timings or event.timings)
            | {"predicted_n": generated, "predicted_ms": duration},
        )


async def up_to_answer(job: Job, reasoning: str, runner: Runner) -> list[int]:
    """The prompt, the reasoning, and whatever the template puts between that and the answer."""
    if not runner.abilities.reasoning:
        return job.prompt.tokens
    chat = job.prompt.chat
    reply = {
        "role": "assistant",
        "content": _ANSWER,
        # llama.cpp adds the template's own line end before the closing tag.
        "reasoning_content": runner.abilities.control_tokens.defuse(reasoning.rstrip()),
    }
    continued = {"messages": [*chat["messages"], reply], "continue_final_message": True, "add_generation_prompt": False}
    rendered = await runner.client.call("/apply-template", chat | _without_calls(chat) | continued, blame="messages")
    before, found, _ = rendered["prompt"].rpartition(_ANSWER)
    return await runner.client.tokenize(before) if found else job.prompt.tokens


def _without_calls(chat: dict[str, Any]) -> dict[str, Any]:
    return {"tool_choice": "none"} if "tools" in chat else {}


async def _compiles(job: Job, runner: Runner) -> bool:
    """A build with llguidance drops a schema that it cannot compile, and says nothing. So we see whether it holds."""

    async def holds() -> bool:
        assert job.schema is not None
        not_json = (await runner.client.tokenize("#", add_special=False))[-1]
        body = {"prompt": [not_json], "n_predict": 1, "logit_bias": [[not_json, 1e6]]}
        try:
            reply = await runner.client.call("/completion", body | {"json_schema": job.schema | _GUIDANCE})
        except RequestError as error:
            if error.status != 400:
                raise
            raise invalid(job.blame, error.message) from None
        return bool(reply["content"].strip() != "#")

    return await runner.check_once(job.schema, holds)
