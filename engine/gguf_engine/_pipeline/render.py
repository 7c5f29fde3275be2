"""Renders a chat: fits it to the model's template, and sees that the template has left nothing out."""

import asyncio
from typing import Any

from gguf_engine._errors import RequestError, invalid, unsupported
from gguf_engine._fitting import descriptions, texts
from gguf_engine._fitting.fixes import Fix, Messages, Tools, fit
from gguf_engine._fitting.numbers import exact_values
from gguf_engine._fitting.probes import TOOL, find_fixes, first_lost, outline, writes_json_arguments
from gguf_engine._log import log
from gguf_engine._models.spec import Config
from gguf_engine._models.templates import Template
from gguf_engine._pipeline.conversation import chat_body, offered_tools, template_variables
from gguf_engine._requests.base import crunch
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._runners.runner import Runner

_PLAIN_REQUEST = ChatRequest.parse({"model": "", "messages": [{"role": "user", "content": "."}]})


class Renderer:
    def __init__(self, request: ChatRequest, config: Config, runner: Runner, body_size: int) -> None:
        self.tools = offered_tools(request, runner.abilities, lambda function: exact_values(function.shown))
        self._enforced = offered_tools(request, runner.abilities, lambda function: function.parameters)
        self._request = request
        self._config = config
        self._runner = runner
        self._body_size = body_size

    def characters(self, messages: Messages) -> int:
        """Of all that goes to the template but media."""
        size = len(str(self.tools)) + len(str(self._request.chat_template_kwargs)) + len(str(self._request.metadata))
        for message in messages:
            parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
            size += sum(len(part.get("text", "")) for part in parts) + len(str(message | {"content": ""}))
        return size

    async def render(self, messages: Messages) -> tuple[str, dict[str, Any]]:
        """The prompt, and the chat from which the runner renders it. That is empty where we do the rendering."""
        template = self._runner.abilities.chat_template
        if template and "messages" not in template.variables:
            return await self._apply(messages, [])
        fixes = await self._fixes()
        await self._check_patterns(fixes)
        tools = await self._described(fixes)
        rendered = await self._render(messages, tools, fixes)
        await self._check_whole(messages, fixes)
        if lacking := set(await crunch(self._body_size, lambda: texts.incomplete(messages, rendered[0]))):
            kept = [texts.with_tags_broken(one) if n in lacking else one for n, one in enumerate(messages)]
            rendered = await self._render(kept, tools, fixes)
            for position in await crunch(self._body_size, lambda: texts.incomplete(kept, rendered[0])):
                raise _left_out(f"a part of {_named(messages[position])}")
        return rendered

    async def _render(self, messages: Messages, tools: Tools, fixes: frozenset[Fix]) -> tuple[str, dict[str, Any]]:
        fitted = await crunch(self._body_size, lambda: fit(messages, self.tools, fixes))
        try:
            return await self._apply(fitted, self._enforced, shown=tools)
        except RequestError as error:
            if error.status != 400 or self._request.reasoning_effort in (None, "none"):
                raise
        # An effort is an allowance, and some templates refuse a level that they do not know.
        variables = {"enable_thinking": True} | self._request.chat_template_kwargs
        self._request = self._request.model_copy(update={"reasoning_effort": None, "chat_template_kwargs": variables})
        return await self._apply(fitted, self._enforced, shown=tools)

    async def _described(self, fixes: frozenset[Fix]) -> Tools:
        """The tools, with what the template would leave out of a schema in its description."""
        if not self.tools or Fix.TOOLS_IN_SYSTEM in fixes:
            return self.tools

        async def find_missing() -> list[str]:
            marked, facts = await crunch(self._body_size, lambda: descriptions.mark(self.tools))
            plain = Renderer(_PLAIN_REQUEST, self._config, self._runner, self._body_size)
            prompt = await plain._attempt([{"role": "user", "content": "."}], [TOOL], shown=marked)
            if self._config.template.chat and prompt and not descriptions.shows_any(prompt):
                # Whoever configured it chose to show tools by name alone, as suits a very small model.
                return [""] * len(facts)
            return await crunch(self._body_size, lambda: descriptions.missing(facts, prompt or ""))

        return descriptions.with_additions(
            self.tools, await self._runner.check_once(["facts", self.tools], find_missing)
        )

    async def _fixes(self) -> frozenset[Fix]:
        runner, with_tools = self._runner, bool(self.tools)
        if with_tools not in runner.fixes:
            found = await find_fixes(self._probe, with_tools=with_tools, with_calls=runner.abilities.tools)
            log().debug("The chat template needs these fixes: %s.", sorted(fix.name for fix in found))
            runner.fixes[with_tools] = found
        return runner.fixes[with_tools]

    async def _probe(self, messages: Messages, tools: Tools) -> str | None:
        return await Renderer(_PLAIN_REQUEST, self._config, self._runner, 0)._attempt(messages, tools)

    async def _check_patterns(self, fixes: frozenset[Fix]) -> None:
        name, chosen_freely = self._request.with_strict_pattern, self._request.may_call and not self._request.must_call
        if not (name and chosen_freely):
            return
        if not await self._runner.check_once("JSON arguments", lambda: writes_json_arguments(self._probe, fixes)):
            reason = (
                f"{name[:100]!r} is strict and has a `pattern`, which llama.cpp cannot enforce where the template "
                "does not write arguments as JSON. Turn `strict` off, or demand the call with `tool_choice`"
            )
            raise unsupported("tools", reason)

    async def _check_whole(self, messages: Messages, fixes: frozenset[Fix]) -> None:
        """Templates trim and escape text, so the check is made on an outline, whose markers they leave alone."""
        outlined, tools = outline(messages), [TOOL] * bool(self.tools)

        async def find_lost() -> int | None:
            prompt = await self._attempt(await crunch(self._body_size, lambda: fit(outlined, tools, fixes)), tools)
            return None if prompt is None else first_lost(outlined, tools, prompt)

        lost = await self._runner.check_once([outlined, tools, self._request.continue_final_message], find_lost)
        if lost is not None:
            raise _left_out("the tools" if lost == -1 else _named(messages[lost]))

    async def _attempt(self, messages: Messages, tools: Tools, shown: Tools | None = None) -> str | None:
        try:
            return (await self._apply(messages, tools, shown))[0]
        except RequestError as error:
            if error.status != 400:
                raise
            return None

    async def _apply(self, messages: Messages, tools: Tools, shown: Tools | None = None) -> tuple[str, dict[str, Any]]:
        request, config, abilities = self._request, self._config, self._runner.abilities
        if template := abilities.chat_template:
            earlier, continued = (
                (messages[:-1], messages[-1]["content"]) if request.continue_final_message else (messages, "")
            )

            def render() -> str:
                variables = template_variables(request, config, abilities, earlier, template)
                return render_template(template, variables, "messages")

            # A template's time need not grow with the request's size alone.
            return await asyncio.to_thread(render) + continued, {}
        chat = await crunch(self._body_size, lambda: chat_body(request, config, abilities, messages, tools))
        if shown and shown != tools:
            # llama.cpp makes its grammar from `tools`, and gives the template this variable in their place.
            chat["chat_template_kwargs"]["tools"] = shown
        suspect = "tools" if tools else "messages"
        try:
            return (await self._runner.client.call("/apply-template", chat, blame=suspect))["prompt"], chat
        except RequestError as error:
            if error.code != "runner_error":
                raise
            # A template that rejects a conversation makes llama.cpp answer 500.
            cause = error.message.partition(": ")[2].rpartition("Jinja Exception: ")[2]
            raise invalid(suspect, f"The model's chat template refused the request: {cause}") from None


def _named(message: dict[str, Any]) -> str:
    return f"the {message['role']} message {str(message['content'])[:60]!r}"


def _left_out(what: str) -> RequestError:
    return RequestError(400, "template_error", f"The model's chat template would leave out {what}.", "messages")


def render_template(template: Template, variables: dict[str, Any], param: str) -> str:
    try:
        return template.render(variables)
    except ValueError as error:
        raise RequestError(400, "template_error", f"The model's template refused the request: {error}", param) from None
