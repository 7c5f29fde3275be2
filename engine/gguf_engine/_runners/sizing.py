"""Fits context, slots and GPU layers to the memory there is. Context comes first; slots get what is left."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from gguf_engine._errors import ModelError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import EMBEDDING_CONTEXT, Config

MIB = 2**20
GPU_RESERVE = 1536 * MIB
"""Left free on each GPU, for compute buffers and other programs."""
LEAST_CONTEXT = 4096
SPLIT_CONTEXT = 16384
"""The context of a model that is divided between GPU and CPU, where each token of it costs layers."""
AUTO_SLOTS = 8
MAX_SLOTS = 256
FEWEST_SLOTS = 4
MAX_PROMPT_CACHE = 2048 * MIB

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_\w+_(?:ch)?exps")


@dataclass(frozen=True)
class Gpu:
    name: str
    description: str
    free: int
    shares_memory: bool = False
    """Whether its memory is the host's, as on a Mac. `free` is then a limit, and need not be free at all."""


@dataclass(frozen=True)
class Sizes:
    context: int | None
    """`None` leaves it to llama.cpp to measure what fits in `budget`."""
    slots: int
    cache_tokens: int
    shared: bool
    """Whether the slots share the cache. Otherwise each has a whole context to itself."""
    gpu_layers: int
    budget: int
    """Bytes of host memory for the weights and the cache together."""
    prompt_cache: int


def fit(config: Config, header: Header, memory: int, gpus: Sequence[Gpu], projector: int = 0) -> Sizes:
    trained = header.number("context_length") or LEAST_CONTEXT
    layers = header.number("block_count") + 1
    weights = sum(header.tensors.values()) + projector
    per_token = max(1, cache_bytes_per_token(config, header))
    asked = None if config.context_size == "auto" else trained
    if isinstance(config.context_size, int):
        asked = config.context_size if _stretches_context(config) else min(config.context_size, trained)
    if config.embeddings:
        # An input is embedded in one batch, whose buffers grow faster than the context does.
        asked = asked or min(trained, 8192 if header.only_embeds else EMBEDDING_CONTEXT)

    video = sum(max(0, gpu.free - GPU_RESERVE) for gpu in gpus)
    if unified := any(gpu.shares_memory for gpu in gpus):
        video = min(video, max(0, memory - GPU_RESERVE))
    movable = weights - _experts_on_cpu(config, header)
    if not gpus:
        offloaded = 0
    elif config.gpu_layers != "auto":
        offloaded = layers if config.gpu_layers == "all" else min(config.gpu_layers, layers)
    elif movable + per_token * (asked or min(trained, LEAST_CONTEXT)) <= video:
        offloaded = layers
    else:
        asked = asked or min(trained, SPLIT_CONTEXT)
        offloaded = layers * video // (movable + per_token * asked)

    # The cache of a layer lives where the layer does. Half of the host's spare memory stays free for the host.
    share = offloaded / layers
    host_weights = weights - int(movable * share)
    spare = max(0, memory - (weights if unified else host_weights))
    limits = [(video - movable * share) / (per_token * share)] if share else []
    limits += [spare / 2 / (per_token * (1 - share))] if share < 1 else []
    limits += [spare / 2 / per_token] if unified else []
    affordable = max(0, int(min(limits))) // 256 * 256

    context = asked or trained
    if asked and share == 0 and per_token * asked > 8 * memory:
        needed = f"needs about {per_token * asked // MIB:,} MiB, and {memory // MIB:,} MiB are free"
        raise ModelError(f"A context of {asked:,} tokens {needed}: lower context_size.")
    measured = not asked and affordable < trained and share in (0, 1) and not (unified and share)
    if not asked and affordable < trained:
        context = min(trained, max(affordable, LEAST_CONTEXT))
    padded = -(-context // 256) * 256
    if config.parallel == "auto":
        wanted = min(padded * AUTO_SLOTS, affordable if share == 1 else affordable // 2)
        if config.embeddings and not header.only_embeds:
            slots, wanted = 1, padded
        elif wanted // padded >= FEWEST_SLOTS:
            # Slots with caches of their own are faster, since in a shared one each must step over the others' tokens.
            slots = wanted // padded
            wanted = slots * padded
        else:
            slots = AUTO_SLOTS if affordable >= context else FEWEST_SLOTS
    elif config.parallel > MAX_SLOTS:
        raise ModelError(f"`parallel` can be at most {MAX_SLOTS}, not {config.parallel}.")
    else:
        slots, wanted = config.parallel, padded * config.parallel
    cache_tokens = max(padded, min(wanted, affordable))
    return Sizes(
        context=None if measured else context,
        slots=slots,
        cache_tokens=cache_tokens,
        shared=measured or cache_tokens < padded * slots,
        gpu_layers=offloaded,
        budget=host_weights + spare // 2,
        prompt_cache=min(MAX_PROMPT_CACHE, spare // 8),
    )


def cache_bytes_per_token(config: Config, header: Header) -> int:
    """An upper bound: layers with a sliding window or a recurrent state need less."""
    heads = header.number("attention.head_count")
    width = header.number("embedding_length") // heads if heads else 0
    per_head = 0.0
    for key, kind in (("key_length", config.cache_type_k), ("value_length", config.cache_type_v)):
        elements, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
        per_head += header.number(f"attention.{key}", width) * size / elements
    return int(header.number("block_count") * header.number("attention.head_count_kv", heads) * per_head)


def _experts_on_cpu(config: Config, header: Header) -> int:
    found = ((_EXPERTS.match(name), size) for name, size in header.tensors.items())
    return sum(size for expert, size in found if expert and int(expert[1]) < config.n_cpu_moe)


def _stretches_context(config: Config) -> bool:
    return any("rope" in setting or "yarn" in setting for setting in (*config.llama_cpp, *config.llama_server_args))
