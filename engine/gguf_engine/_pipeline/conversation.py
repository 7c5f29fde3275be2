"""A chat's messages and tools in the form that templates expect, refusing what the model could not see."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import orjson

from gguf_engine._errors import unsupported
from gguf_engine._fitting.fixes import Messages, Tools, with_instruction
from gguf_engine._fitting.numbers import exact_arguments
from gguf_engine._models.spec import Config
from gguf_engine._models.templates import Template
from gguf_engine._pipeline.images import check_image
from gguf_engine._requests.chat import ChatRequest, ContentPart, Function, Message, ToolCall, left_out
from gguf_engine._requests.generation import Generation
from gguf_engine._runners.runner import Abilities

_ROLES = {"developer": "system", "function": "tool"}
_MODALITIES = {"image_url": "vision", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}
_NO_TOOLS = "this model's chat template has no place for tools"


def conversation(request: ChatRequest, config: Config, abilities: Abilities) -> Messages:
    if request.may_call and not abilities.tools:
        raise unsupported("functions" if request.functions else "tools", _NO_TOOLS)
    messages: Messages = []
    for message in request.messages:
        plain = _plain(message, abilities)
        # Many templates take one system message only, and agents send several.
        texts = [item["content"] for item in (*messages[:2], plain) if item["role"] == "system"]
        if (
            len(messages) == 1
            and len(texts) == 2
            and all(isinstance(text, str) for text in texts)
            and "name" not in plain
        ):
            messages[0]["content"] = "\n\n".join(texts)
        else:
            messages.append(plain)
    if config.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    if described := abilities.control_tokens.defuse(request.described_format):
        return with_instruction(messages, f"Answer with JSON that fits this schema:\n{described}")
    return messages


def has_media(messages: Messages) -> bool:
    return any(isinstance(message["content"], list) for message in messages)


def template_variables(
    request: Generation, config: Config, abilities: Abilities, messages: Messages | None, template: Template
) -> dict[str, Any]:
    defuse = abilities.control_tokens.defuse
    variables = {
        "system_prompt": config.system_prompt,
        "reasoning_effort": defuse(request.reasoning_effort or ""),
        "metadata": defuse(request.metadata),
        "bos_token": abilities.bos_token,
        "eos_token": abilities.eos_token,
    }
    if messages is None or not isinstance(request, ChatRequest):
        return variables
    turns = [message for message in messages if isinstance(message["content"], str)]
    if "system_prompt" in template.variables and turns and turns[0]["role"] == "system":
        variables["system_prompt"] = turns.pop(0)["content"]
    return {
        **variables,
        **defuse(request.chat_template_kwargs),
        "input": "\n".join(message["content"] for message in turns),
        "messages": messages,
        "add_generation_prompt": request.add_generation_prompt or request.continue_final_message,
    }


def chat_body(
    request: ChatRequest, config: Config, abilities: Abilities, messages: Messages, tools: Tools
) -> dict[str, Any]:
    """All of a chat that bears on its prompt, for a runner that renders it."""
    variables = abilities.control_tokens.defuse(request.chat_template_kwargs)
    if request.reasoning_effort and abilities.reasoning:
        variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        if request.reasoning_effort != "none":
            variables.setdefault("reasoning_effort", abilities.control_tokens.defuse(request.reasoning_effort))
    if template := config.template.chat:
        ours = template_variables(request, config, abilities, messages, template)
        wanted = template.variables & {"input", "system_prompt", "metadata"}
        variables = {name: ours[name] for name in wanted} | variables
    # In llama.cpp these would replace the conversation that has been checked.
    variables = {name: value for name, value in variables.items() if name not in ("messages", "tools")}
    body: dict[str, Any] = {"messages": messages, "chat_template_kwargs": variables}
    if request.continue_final_message:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    elif not request.add_generation_prompt:
        body["add_generation_prompt"] = False
    if request.thinking_budget_tokens is not None:
        body["thinking_budget_tokens"] = request.thinking_budget_tokens
    if tools:
        # llama.cpp ignores a named tool, so a call that must be made is held to a schema instead.
        body |= {"tools": tools, "tool_choice": "auto" if request.may_call and not request.must_call else "none"}
        if request.parallel_tool_calls is False:
            body["parallel_tool_calls"] = False
    return body


def allowed_functions(request: ChatRequest) -> list[Function]:
    names = request.tool_choice and request.tool_choice.names
    return [tool.function for tool in request.tools if names is None or tool.function.name in names]


def offered_tools(request: ChatRequest, abilities: Abilities, schema_of: Callable[[Function], Any]) -> Tools:
    functions = allowed_functions(request) if abilities.tools else []
    described = ({"name": f.name, "description": f.description, "parameters": schema_of(f)} for f in functions)
    return [{"type": "function", "function": abilities.control_tokens.defuse(one)} for one in described]


def _plain(message: Message, abilities: Abilities) -> dict[str, Any]:
    defuse = abilities.control_tokens.defuse
    plain = defuse(message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True))
    plain["role"] = _ROLES.get(message.role, message.role)
    parts: list[dict[str, Any]] = []
    content = [_readable(part, message, abilities) for part in message.content or ()]
    for is_media, run in itertools.groupby(content, lambda part: part.type in _MODALITIES):
        if is_media:
            parts += [_media(part, abilities) for part in run]
        else:
            parts.append({"type": "text", "text": defuse("\n".join(getattr(part, part.type) for part in run))})
    only_text = all(part["type"] == "text" for part in parts)
    plain["content"] = "".join(part["text"] for part in parts) if only_text else parts
    if message.tool_calls:
        if not abilities.tools:
            raise unsupported("messages", f"they hold tool calls, and {_NO_TOOLS}")
        plain["tool_calls"] = [_call(call, abilities) for call in message.tool_calls]
    return dict(plain)


def _call(call: ToolCall, abilities: Abilities) -> dict[str, Any]:
    defuse, arguments = abilities.control_tokens.defuse, exact_arguments(call.function.arguments or "{}")
    if "\\u" in arguments:
        # llama.cpp parses the arguments, so an escape could spell a control token.
        with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError, RecursionError):
            if (defused := defuse(parsed := orjson.loads(arguments))) != parsed:
                arguments = orjson.dumps(defused).decode()
    function = {"name": call.function.name, "arguments": arguments}
    return dict(defuse({"id": call.id, "type": "function", "function": function}))


def _readable(part: ContentPart, message: Message, abilities: Abilities) -> ContentPart:
    """An agent cannot take back what its tool returned, so a refusal would end its run. The model is told instead."""
    modality = _MODALITIES.get(part.type)
    if modality and modality not in abilities.modalities and message.role == "tool":
        return ContentPart(type="text", text=left_out({"vision": "image"}.get(modality, modality)))
    return part


def _media(part: ContentPart, abilities: Abilities) -> dict[str, Any]:
    value, modality = getattr(part, part.type), _MODALITIES[part.type]
    if modality not in abilities.modalities:
        what = {"vision": "an image"}.get(modality, modality)
        raise unsupported("messages", f"they hold {what} ({part.type}), and this model has no `mmproj` that reads one")
    data = value.data if part.type == "input_audio" else value.url
    if not data.startswith("data:") and (part.type != "input_audio" or ":" in data or data.startswith("http")):
        raise unsupported("messages", f"the engine fetches no URLs, so send the {part.type} as a base64 `data:` URL")
    if modality == "vision":
        check_image(data)
    if modality == "audio":
        return {"type": "input_audio", "input_audio": {"data": data.rpartition(",")[2], "format": "wav"}}
    return {"type": part.type, part.type: {"url": data}}
