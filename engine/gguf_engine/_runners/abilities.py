"""Works out what a loaded model can do, from its runner and its file."""

import re
from typing import Any

from gguf_engine._errors import ModelError, RequestError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import ModelSpec
from gguf_engine._models.templates import Template
from gguf_engine._runners import llama_cpp, token_types
from gguf_engine._runners.control_tokens import ControlTokens
from gguf_engine._runners.runner import Abilities, Client

_LOOKS_SPECIAL = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,30}\]")
_REASONS = re.compile(r"think|reasoning", re.IGNORECASE)
_INFILL_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
# For a file that has no chat template and a config that gives none: a transcript, which base models continue.
_TRANSCRIPT = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
TRANSCRIPT = Template(_TRANSCRIPT)


async def discover(
    spec: ModelSpec, header: Header | None, client: Client, props: dict[str, Any], limit: int | None
) -> Abilities:
    if not props.get("total_slots"):
        raise ModelError("The llama-server has no model of its own: start it with one, not as a router.")
    context = props["default_generation_settings"]["n_ctx"]
    bos, eos = props.get("bos_token", ""), props.get("eos_token", "")
    source = props.get("chat_template", "")
    template = _own_template(spec, header)
    capabilities = props.get("chat_template_caps", {}) if template is None else {}
    tool_template = template is None and "chat_template_tool_use" in props
    control = header.control_tokens() if header else await _probe_control_tokens(client, f"{source} {bos} {eos}")
    infill = tuple(header.token(f"fim_{part}") for part in ("pre", "suf", "mid")) if header else ("",)
    if not all(infill):
        infill = await _probe_infill(client)
    return Abilities(
        context=min(context, limit or context),
        vocabulary_size=(await client.call("/v1/models"))["data"][0]["meta"]["n_vocab"],
        bos_token=bos,
        eos_token=eos,
        control_tokens=ControlTokens(control),
        chat_template=template,
        # Either is enough, since the fitting can write the tools, or the calls, as text.
        tools=tool_template or any(capabilities.get(name) for name in ("supports_tools", "supports_tool_calls")),
        reasoning="reasoning_effort" in template.variables if template else bool(_REASONS.search(source)),
        modalities=frozenset(name for name, able in props.get("modalities", {}).items() if able and not template),
        infill=infill,
        only_embeds=spec.config.embeddings,
        reranks=bool(header and header.reranks),
        document_offset=token_types.document_offset(header) if header and not spec.remote else 0,
        speculates=await _speculates(client),
    )


async def _speculates(client: Client) -> bool:
    """The runner is asked, since a config or a remote server may have speculation of its own."""
    try:
        return any(slot.get("speculative") for slot in await client.call("/slots"))
    except RequestError as error:
        if error.code != "runner_lacks_route":
            raise
        return False


def _own_template(spec: ModelSpec, header: Header | None) -> Template | None:
    if spec.config.template.chat and not llama_cpp.chat_template(spec):
        return spec.config.template.chat
    if spec.config.backend == "llama.cpp":
        return None
    source = header.metadata.get("tokenizer.chat_template") if header else None
    try:
        return Template(source.removesuffix("\n")) if source else TRANSCRIPT
    except ValueError as error:
        raise ModelError(f"The chat template in the file of {spec.name} {error}. Set `template.chat`.") from None


async def _probe_control_tokens(client: Client, text: str) -> list[str]:
    """Without the file at hand: those that the chat template uses, which are the ones that mark turns."""
    return [
        candidate
        for candidate in set(_LOOKS_SPECIAL.findall(text))
        if await client.tokenize(candidate) != await client.tokenize(candidate, parse_special=False)
    ]


async def _probe_infill(client: Client) -> tuple[str, ...]:
    for spelling in _INFILL_SPELLINGS:
        if len(await client.tokenize("".join(spelling), add_special=False)) == len(spelling):
            return spelling
    return ()
