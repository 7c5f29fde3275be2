"""Fits context, slots and GPU layers to the memory there is. Context comes first; slots get what is left.

Our own figure for the cache is an upper bound, far too high for sliding-window and hybrid models. So it can only say
that a model is sure to fit on the GPUs. Any other model is "crowded", and llama.cpp measures it before it loads it.

A llama-server then chooses the layers itself. xllamacpp cannot, since it gives llama.cpp's fit no buffer for its
answer, and neither can one that is given `n_cpu_moe` or `tensor_split`. They say how much is missing and give up, and
`fit_again` takes that much off the GPUs: experts first, then whole layers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from gguf_engine._errors import ModelError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import EMBEDDING_CONTEXT, Config

MIB = 2**20
GPU_RESERVE = 1536 * MIB
"""Left free on each GPU, for compute buffers and other programs."""
FIT_MARGIN = 1024 * MIB
"""What llama.cpp's fit leaves free, having counted the compute buffers."""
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
class Shortfall:
    """Bytes of video memory, as llama.cpp measured them."""

    projected: int
    missing: int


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
    cpu_experts: int
    """How many layers, from the first, keep their experts on the CPU."""
    crowded: bool
    layers_open: bool
    """Whether llama.cpp is to choose the layers. `gpu_layers` is then all of them."""
    video_margin: int | None
    """What llama.cpp must leave free on a GPU, if not its default."""

    def describe(self) -> str:
        if not self.gpu_layers:
            return "the CPU"
        experts = f", the experts of {self.cpu_experts} on the CPU," if self.cpu_experts else ""
        return f"{'up to ' * self.layers_open}{self.gpu_layers} layers{experts} and a context of {self.context}"


def fit(
    config: Config, header: Header, memory: int, gpus: Sequence[Gpu], projector: int = 0, *, crowded: bool = False
) -> Sizes:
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
    movable = weights - sum(_expert_bytes(header)[: config.n_cpu_moe])
    if "output.weight" in header.tensors:
        # The input's embeddings stay on the CPU, unless they are the output's too.
        movable -= header.tensors.get("token_embd.weight", 0)
    if not gpus:
        offloaded = 0
    elif config.gpu_layers != "auto":
        offloaded = layers if config.gpu_layers == "all" else min(config.gpu_layers, layers)
    else:
        offloaded = layers
        # Where the context is open, llama.cpp measures how much of it fits beside all the weights.
        least = asked or (min(trained, LEAST_CONTEXT) if unified else 0)
        crowded = crowded or movable + per_token * least > video
        if crowded:
            asked = asked or min(trained, SPLIT_CONTEXT)

    # The cache of a layer lives where the layer does. Half of the host's spare memory stays free for the host.
    share = offloaded / layers
    host_weights = weights - int(movable * share)
    spare = max(0, memory - (weights if unified else host_weights))
    limits = [(video - movable * share) / (per_token * share)] if share else []
    limits += [spare / 2 / (per_token * (1 - share))] if share < 1 else []
    limits += [spare / 2 / per_token] if unified else []
    affordable = 0 if crowded else max(0, int(min(limits))) // 256 * 256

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
        prompt_cache=min(MAX_PROMPT_CACHE, max(0, memory - weights if crowded else spare) // 8),
        cpu_experts=config.n_cpu_moe,
        crowded=crowded,
        layers_open=crowded,
        video_margin=FIT_MARGIN + max(0, gpus[0].free - memory) if unified and crowded else None,
    )


def fit_again(
    failed: Sizes,
    shortfall: Shortfall | None,
    config: Config,
    header: Header,
    memory: int,
    gpus: Sequence[Gpu],
    projector: int = 0,
) -> Sizes:
    """The next try of `auto`. With no `shortfall`, the load itself ran out of memory."""
    if not failed.crowded:
        return replace(fit(config, header, memory, gpus, projector, crowded=True), layers_open=bool(shortfall))
    weights = sum(header.tensors.values())
    shortfall = shortfall or Shortfall(projected=weights, missing=weights // 3)
    experts, cpu_experts, freed = _expert_bytes(header), failed.cpu_experts, 0
    while freed <= shortfall.missing and any(experts[cpu_experts:]):
        freed += experts[cpu_experts]
        cpu_experts += 1
    # The rest is measured anew once experts have moved, since layers without them are of another size.
    kept = failed.gpu_layers * (shortfall.projected - shortfall.missing) // max(1, shortfall.projected)
    layers = failed.gpu_layers if freed else max(0, min(kept, failed.gpu_layers - 1))
    if not layers:
        return fit(config, header, memory, [], projector)
    return replace(failed, gpu_layers=layers, cpu_experts=cpu_experts, layers_open=False)


def cache_bytes_per_token(config: Config, header: Header) -> int:
    """An upper bound: layers with a sliding window or a recurrent state need less."""
    heads = header.number("attention.head_count")
    width = header.number("embedding_length") // heads if heads else 0
    per_head = 0.0
    for key, kind in (("key_length", config.cache_type_k), ("value_length", config.cache_type_v)):
        elements, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
        per_head += header.number(f"attention.{key}", width) * size / elements
    return int(header.number("block_count") * header.number("attention.head_count_kv", heads) * per_head)


def _expert_bytes(header: Header) -> list[int]:
    """Of each layer."""
    sizes = [0] * header.number("block_count")
    for name, size in header.tensors.items():
        if (expert := _EXPERTS.match(name)) and int(expert[1]) < len(sizes):
            sizes[int(expert[1])] += size
    return sizes


def _stretches_context(config: Config) -> bool:
    return any("rope" in setting or "yarn" in setting for setting in (*config.llama_cpp, *config.llama_server_args))
