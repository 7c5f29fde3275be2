"""The command that runs a model on llama.cpp: from the xllamacpp wheel, or the user's own llama-server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
from gguf.constants import PoolingType

from gguf_engine._errors import ModelError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners import speculation, token_types
from gguf_engine._runners.process import Process, environment, python_script
from gguf_engine._runners.sizing import LEAST_CONTEXT, MIB, Gpu, Sizes

CPU_BATCH = 64
"""llama.cpp notices a hang-up only between batches, and on a CPU larger ones read one prompt no faster."""
SLOT_BATCH = 32
"""For each slot. Prompts that arrive together and do not fit in one batch make generation run in many small ones."""
FULL_BATCH = 512
"""What llama.cpp computes at once, and what an image must fit in."""
DEFAULT_BATCH = 2048

# What keeps the runner private, and what the engine's own accounting of context and slots relies on.
_OWN_SETTINGS = re.compile(
    r"hostnames|port|reuse_port|api_keys|api_prefix|ssl_.*|model(\..*)?|mmproj\..*|server_tools.*|mcp_.*|ui_mcp_proxy"
    r"|n_ctx|n_parallel|kv_unified.*|ctx_shift|n_gpu_layers|embedding"
)
_OWN_FLAGS = re.compile(
    r"--(host|port|reuse-port|api-key.*|api-prefix|ssl-.*|model|mmproj|tools.*|mcp-.*|ctx-size|parallel|context-shift"
    r"|(no-)?kv-unified.*|(n-)?gpu-layers|embeddings?)|-(m|mm|c|np|kvu|no-kvu|ngl)"
)
_DEVICE = re.compile(r"^\s+(\S+): (.*) \(([1-9]\d*) MiB, (\d+) MiB free\)( integrated)?", re.MULTILINE)


def check(spec: ModelSpec) -> None:
    config = spec.config
    if config.llama_cpp and spec.llama_server:
        raise ModelError(f"{spec.name}: `llama_cpp` sets up the built-in runner. Use `llama_server_args` for your own.")
    if config.llama_server_args and not spec.llama_server:
        raise ModelError(f"{spec.name}: `llama_server_args` needs a llama_server binary. Without one, use `llama_cpp`.")
    if config.speculate is True and spec.remote:
        raise ModelError(
            f"{spec.name}: `speculate` cannot reach a running llama-server. Give it --spec-type ngram-simple."
        )
    owned = [name for name in config.llama_cpp if _OWN_SETTINGS.fullmatch(name)]
    owned += [word for word in config.llama_server_args if _OWN_FLAGS.fullmatch(word.split("=")[0].replace("_", "-"))]
    if owned:
        raise ModelError(f"{spec.name}: the engine sets `{owned[0]}` itself, from the config's own keys.")


def find_gpus(spec: ModelSpec) -> list[Gpu]:
    """Asked in a process, since loading a GPU library here would take video memory for as long as we run."""
    command = [spec.llama_server] if spec.llama_server else python_script("llama_child.py")
    try:
        listing = subprocess.run(
            [*command, "--list-devices"], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, env=environment()
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelError(f"llama.cpp cannot be started: {error}.") from None
    if listing.returncode:
        lines = listing.stderr.decode(errors="replace").strip().splitlines() or [f"status {listing.returncode}"]
        raise ModelError(f"llama.cpp cannot be started: {lines[-1].rstrip('.')}.")
    found = _DEVICE.findall(listing.stdout.decode(errors="replace"))
    gpus = [
        Gpu(name, description, int(free) * MIB, shares_memory=bool(integrated) or name.startswith(("MTL", "Metal")))
        for name, description, _, free, integrated in found
    ]
    # llama.cpp leaves an integrated GPU idle when there is a discrete one.
    return [gpu for gpu in gpus if not gpu.shares_memory] or gpus


def gpu_advice(spec: ModelSpec) -> str:
    """For a user whose runner finds no GPU."""
    if spec.llama_server:
        return "Use a llama-server that was built for your GPU."
    if sys.platform == "darwin":
        return "On a Mac, xllamacpp uses Metal, which needs Apple silicon and a Python that was built for arm64."
    return (
        "For an NVIDIA GPU: pip install xllamacpp --force-reinstall --index-url "
        "https://xorbitsai.github.io/xllamacpp/whl/cu128 (or end that in rocm-7.2.4 for AMD, vulkan for others)."
    )


def gpus_in_use(spec: ModelSpec, gpus: list[Gpu]) -> list[Gpu]:
    config = spec.config
    if not gpus:
        return []
    names = ", ".join(gpu.name for gpu in gpus)
    if config.main_gpu is not None and config.main_gpu >= len(gpus):
        raise ModelError(f"`main_gpu` is {config.main_gpu}, but the GPUs, counted from 0, are {names}.")
    if config.tensor_split:
        if len(config.tensor_split) > len(gpus):
            raise ModelError(f"`tensor_split` has {len(config.tensor_split)} shares, but the GPUs are {names}.")
        return [gpu for gpu, share in zip(gpus, config.tensor_split, strict=False) if share]
    return gpus if config.main_gpu is None else [gpus[config.main_gpu]]


def chat_template(spec: ModelSpec) -> str | None:
    """A configured template over `messages` goes to llama.cpp, which can then read tool calls and reasoning."""
    template = spec.config.template.chat
    if template is None or "messages" not in template.variables or spec.remote or spec.config.backend != "llama.cpp":
        return None
    # llama.cpp would drop a last line end.
    return template.source + "{{ '' }}"


def command(spec: ModelSpec, header: Header, sizes: Sizes, threads: int, process: Process) -> list[str]:
    settings = _settings(spec, header, sizes, threads, process)
    if spec.llama_server:
        return [spec.llama_server, *_flags(spec, settings, Path(process.folder)), *spec.config.llama_server_args]
    file = Path(process.folder, "settings.json")
    file.write_text(json.dumps(settings | spec.config.llama_cpp))
    return python_script("llama_child.py", str(file))


def _settings(spec: ModelSpec, header: Header, sizes: Sizes, threads: int, process: Process) -> dict[str, Any]:
    """In the names of llama.cpp's `common_params`."""
    config, address = spec.config, process.address
    settings: dict[str, Any] = {
        "model.path": str(spec.path),
        "hostnames": [address.socket or address.host],
        "port": address.port,
        "ui": False,
        "prefill_assistant": False,
        "cpuparams.n_threads": threads,
        "n_ctx": sizes.cache_tokens if sizes.context else 0,
        "n_parallel": sizes.slots,
        "kv_unified": sizes.shared,
        "cache_type_k": config.cache_type_k,
        "cache_type_v": config.cache_type_v,
        "cache_ram_mib": sizes.prompt_cache // MIB,
        # Otherwise each new request moves idle conversations out, and one larger than the prompt cache is lost.
        "cache_idle_slots": False,
        # Below this share of a new prompt, what a slot holds is saved in the prompt cache before it is overwritten.
        "slot_prompt_similarity": 0.95,
        "slot_save_path": process.folder + os.sep,
        "n_gpu_layers": -1 if sizes.layers_open else sizes.gpu_layers,
        "fit_params": sizes.context is None or sizes.crowded,
        # Devices and their buffers are logged only at this level.
        "verbosity": 4 if sizes.gpu_layers else 2,
    }
    if sizes.context is None:
        settings["fit_params_min_ctx"] = LEAST_CONTEXT
        if not sizes.gpu_layers:
            # llama.cpp measures against all of the machine's memory, less this margin.
            settings["fit_params_target"] = max(0, psutil.virtual_memory().total - sizes.budget)
    if sizes.video_margin:
        settings["fit_params_target"] = sizes.video_margin
    if config.embeddings:
        # Only an input that is pooled by its last token can be divided among batches.
        # So can that of a reranker which is a language model, but an older llama-server does not know that.
        divided = header.reranks and header.architecture.startswith("qwen") and not spec.llama_server
        batch = FULL_BATCH if divided or header.number("pooling_type") == PoolingType.LAST else sizes.context
        settings |= {"embedding": True, "n_batch": batch, "n_ubatch": batch, "cache_ram_mib": 0}
        if header.reranks or not header.number("pooling_type"):
            settings["pooling_type"] = "rank" if header.reranks else "mean"
        if spec.path and token_types.document_offset(header):
            settings["model.path"] = str(token_types.write_copy(spec.path, process.folder))
    elif spec.projector:
        settings |= {"mmproj.path": str(spec.projector), "mmproj_use_gpu": sizes.gpu_layers > 0, "n_batch": FULL_BATCH}
    elif not sizes.gpu_layers:
        settings["n_batch"] = min(FULL_BATCH, max(CPU_BATCH, SLOT_BATCH * sizes.slots))
    elif sizes.gpu_layers <= header.number("block_count") or sizes.cpu_experts or sizes.layers_open:
        settings["n_batch"] = FULL_BATCH
    settings |= speculation.settings(spec, header, sizes.slots, settings.get("n_batch", DEFAULT_BATCH))
    if template := chat_template(spec):
        settings["chat_template"] = template
    if sizes.gpu_layers:
        settings |= _placement(spec, sizes.cpu_experts)
    else:
        settings["no_op_offload"] = True
    return settings


def _placement(spec: ModelSpec, cpu_experts: int) -> dict[str, Any]:
    config = spec.config
    settings: dict[str, Any] = {}
    if config.tensor_split:
        settings["tensor_split"] = [*config.tensor_split, *[0.0] * (128 - len(config.tensor_split))]
    if config.main_gpu is not None:
        settings["main_gpu"] = config.main_gpu
        if not config.tensor_split:
            # With the default split by layers, llama.cpp would ignore main_gpu.
            settings["split_mode"] = "none"
    if cpu_experts:
        blocks = "|".join(map(str, range(cpu_experts)))
        settings["tensor_buft_overrides"] = rf"blk\.({blocks})\.ffn_(up|down|gate|gate_up)_(ch)?exps=CPU"
    return settings


_VALUE_FLAGS = {
    "model.path": "--model",
    "port": "--port",
    "cpuparams.n_threads": "--threads",
    "n_parallel": "--parallel",
    "cache_type_k": "--cache-type-k",
    "cache_type_v": "--cache-type-v",
    "cache_ram_mib": "--cache-ram",
    "slot_prompt_similarity": "--slot-prompt-similarity",
    "slot_save_path": "--slot-save-path",
    **speculation.FLAGS,
    "n_gpu_layers": "--gpu-layers",
    "verbosity": "--verbosity",
    "n_batch": "--batch-size",
    "n_ubatch": "--ubatch-size",
    "pooling_type": "--pooling",
    "mmproj.path": "--mmproj",
    "main_gpu": "--main-gpu",
    "split_mode": "--split-mode",
    "tensor_buft_overrides": "--override-tensor",
}
_SWITCHES = {
    ("ui", False): "--no-webui",
    ("prefill_assistant", False): "--no-prefill-assistant",
    ("kv_unified", True): "--kv-unified",
    ("cache_idle_slots", False): "--no-cache-idle-slots",
    ("embedding", True): "--embeddings",
    ("mmproj_use_gpu", False): "--no-mmproj-offload",
    ("no_op_offload", True): "--no-op-offload",
}


def _flags(spec: ModelSpec, settings: dict[str, Any], folder: Path) -> list[str]:
    flags = ["--host", settings["hostnames"][0], "--jinja", "--fit", "on" if settings["fit_params"] else "off"]
    flags += [word for name, flag in _VALUE_FLAGS.items() if name in settings for word in (flag, str(settings[name]))]
    flags += [flag for (name, value), flag in _SWITCHES.items() if settings.get(name) is value]
    # An explicit size of 0 would mean the model's whole context, fitting or not.
    if settings["n_ctx"]:
        flags += ["--ctx-size", str(settings["n_ctx"])]
    if "fit_params_target" in settings:
        flags += ["--fit-target", str(settings["fit_params_target"] // MIB)]
    if "tensor_split" in settings:
        flags += ["--tensor-split", ",".join(map(str, spec.config.tensor_split or ()))]
    if "speculative.types" in settings:
        flags += ["--spec-type", *settings["speculative.types"]]
    if "chat_template" in settings:
        (folder / "chat.jinja").write_text(settings["chat_template"], encoding="utf-8")
        flags += ["--chat-template-file", str(folder / "chat.jinja")]
    return flags
