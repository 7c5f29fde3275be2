"""Starts the runner of a model, learns what it can do, and says where the model ended up. Blocks until it is ready."""

import asyncio
import dataclasses
import re
import threading
import time
from pathlib import Path
from typing import Any

from gguf_engine._errors import ModelError, RequestError, RunnerLost
from gguf_engine._log import log
from gguf_engine._models.header import Header, read_header
from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners import ctransformers, llama_cpp, machine, sizing, watchdog
from gguf_engine._runners.abilities import discover
from gguf_engine._runners.http import Address
from gguf_engine._runners.process import Process, other_holders
from gguf_engine._runners.runner import Client, Runner
from gguf_engine._runners.slots import Slots

REMOTE_PATIENCE = 10.0
"""Seconds for which a llama-server URL may refuse connections. One that is loading its model is waited for."""

_OUT_OF_MEMORY = re.compile(r"out of (device )?memory|OutOfDeviceMemory|(failed|unable) to allocate", re.IGNORECASE)
# The lines of a runner's output that can name the cause of a failed load, the most telling first.
_CAUSES = [
    re.compile(pattern)
    for pattern in (
        r"runner error: (.+)",
        r"error loading model[^:]*: (.+)",
        r"(error while handling argument.+|invalid argument.+)",
        r"(?:^|\s)E (?:srv +)?(?:\w+: )?(.+)",
        r"(?i)(.*(?:error|failed).*)",
    )
]


class OutOfMemory(ModelError):
    pass


def launch(spec: ModelSpec, cancelled: threading.Event) -> Runner:
    log().info("Loading %s.", spec.name)
    if spec.remote:
        runner = _connect(spec, cancelled)
    elif spec.config.backend == "ctransformers":
        runner = _launch_ctransformers(spec, cancelled)
    else:
        runner = _launch_llama_cpp(spec, cancelled)
    _announce(spec, runner.settings)
    watchdog.start(runner)
    return runner


def _launch_llama_cpp(spec: ModelSpec, cancelled: threading.Event) -> Runner:
    assert spec.path
    header = read_header(spec.path)
    spec = spec.configured(embeddings=True) if header.reranks else spec
    config = spec.config
    threads = config.threads or machine.cores()
    gpus = llama_cpp.gpus_in_use(spec, llama_cpp.find_gpus(spec)) if config.gpu_layers != 0 else []
    projector = sum(read_header(spec.projector).tensors.values()) if spec.projector else 0
    sizes = sizing.fit(config, header, machine.free_memory(), gpus, projector)
    while True:
        process, runner = Process(), None
        placement = process.placement
        # With `auto`, a load ends as soon as llama.cpp has measured that it would not fit.
        too_large = placement.too_large if config.gpu_layers == "auto" and sizes.gpu_layers else threading.Event()
        try:
            command = llama_cpp.command(spec, header, sizes, threads, process)
            runner = _start(spec, header, process, command, sizes.context, cancelled, too_large)
            if sizes.gpu_layers:
                placement.wait()
        except ModelError as error:
            can_retry = placement.chosen(gpus) != gpus or (config.gpu_layers == "auto" and sizes.gpu_layers)
            if not (too_large.is_set() or (isinstance(error, OutOfMemory) and can_retry)):
                raise
        if (chosen := placement.chosen(gpus)) != gpus:
            # A llama-server's list does not say which GPUs are integrated, or one card seen by two backends.
            gpus, sizes = chosen, sizing.fit(config, header, machine.free_memory(), chosen, projector)
            log().info("llama.cpp uses only %s, so %s is sized again.", ", ".join(gpu.name for gpu in gpus), spec.name)
        elif runner and not too_large.is_set():
            break
        else:
            sizes = sizing.fit_again(sizes, placement.shortfall, config, header, machine.free_memory(), gpus, projector)
            log().info("%s does not fit in video memory. Trying %s.", spec.name, sizes.describe())
        if runner:
            process.close()
    if sizes.shared:
        cache_tokens = sizes.cache_tokens if sizes.context else runner.abilities.context
        runner.slots = Slots(runner.slots.count, cache_tokens, ours=True)
    holders = process.placement.holders(gpus)
    offloaded = process.placement.layers if holders else 0
    layers = header.number("block_count") + 1
    experts_on_cpu = sizes.cpu_experts or placement.divided_layers
    devices = [f"{gpu.name} ({gpu.description})" for gpu in holders]
    runner.settings |= {
        "cache_tokens": runner.slots.tokens,
        "cache_type_k": config.cache_type_k,
        "cache_type_v": config.cache_type_v,
        "prompt_cache_mib": int(str(config.llama_cpp.get("cache_ram_mib", sizes.prompt_cache // sizing.MIB))),
        "threads": threads,
        "devices": devices + (["CPU"] if offloaded != layers or experts_on_cpu else []),
        "layers": layers,
        "offloaded_layers": offloaded,
        "speculate": runner.abilities.speculates,
    }
    if not any(re.search("slot[-_]save", name) for name in (*config.llama_cpp, *config.llama_server_args)):
        per_token = max(1, sizing.cache_bytes_per_token(config, header))
        runner.slots.longest_copy = runner.settings["prompt_cache_mib"] * sizing.MIB // per_token
    if sizes.gpu_layers and not holders:
        _note_cpu(spec, runner, "llama.cpp put none of its weights on a GPU", "Its output is logged at DEBUG.")
    elif config.gpu_layers != 0 and not gpus:
        advice = llama_cpp.gpu_advice(spec)
        _note_cpu(spec, runner, "this build of llama.cpp finds no GPU", advice)
    elif config.gpu_layers == "auto" and offloaded is not None and offloaded < layers:
        runner.settings["notice"] = (
            f"Only {offloaded} of the {layers} layers of {spec.name} fit in video memory, and the rest run on the CPU. "
            "A smaller context_size, parallel or quant makes room."
        )
    elif holders and experts_on_cpu > config.n_cpu_moe:
        runner.settings["notice"] = (
            f"The experts of {experts_on_cpu} layers of {spec.name} do not fit in video memory, and run on the CPU."
        )
    return runner


def _launch_ctransformers(spec: ModelSpec, cancelled: threading.Event) -> Runner:
    header = ctransformers.read_model(spec)
    threads = spec.config.threads or machine.cores()
    process = Process()
    context = ctransformers.context_size(spec, header)
    runner = _start(spec, header, process, ctransformers.command(spec, header, threads, process), context, cancelled)
    props = asyncio.run(runner.client.call("/props"))
    runner.abilities = dataclasses.replace(runner.abilities, parameters=ctransformers.PARAMETERS)
    offloaded = process.placement.layers if props["gpu"] else 0
    layers = header.number("block_count") + 1 if header else None
    asked = offloaded or spec.config.gpu_layers
    in_part = props["gpu"] == "CUDA" and isinstance(asked, int) and asked < (layers or 0)
    runner.settings |= {
        "threads": threads,
        "devices": [props["gpu"] or "CPU", *["CPU"] * in_part],
        "layers": layers,
        "offloaded_layers": offloaded,
    }
    if spec.config.gpu_layers != 0 and not props["gpu"]:
        advice = ctransformers.gpu_advice(spec, header)
        _note_cpu(spec, runner, f"ctransformers cannot use a GPU ({props['gpu_error']})", advice)
    return runner


def _connect(spec: ModelSpec, cancelled: threading.Event) -> Runner:
    assert spec.llama_server
    client = Client(Address.from_url(spec.llama_server))
    where = f"The llama-server at {client.address.authority}"
    header = read_header(spec.path) if spec.path else None
    limit = spec.config.context_size
    try:
        if not asyncio.run(_wait_until_ready(client, cancelled, patience=REMOTE_PATIENCE)):
            raise RunnerLost
        return asyncio.run(_meet(spec, header, client, limit if isinstance(limit, int) else None, None))
    except RunnerLost:
        raise ModelError(f"{where} does not answer.") from None
    except RequestError as error:
        if error.code == "runner_key_refused":
            raise ModelError(f"{where} wants its API key: set LLAMA_API_KEY, or put it in the URL.") from None
        raise ModelError(f"{where} does not answer as one: {error.message}") from None


def _start(
    spec: ModelSpec,
    header: Header | None,
    process: Process,
    command: list[str],
    context: int | None,
    *stops: threading.Event,
) -> Runner:
    assert spec.path
    client = Client(process.address)
    try:
        process.start(command, spec.path)
        if not asyncio.run(_wait_until_ready(client, *stops, process.ended)):
            raise RunnerLost
        return asyncio.run(_meet(spec, header, client, context, process))
    except RunnerLost:
        raise _failure(spec.path, process) from None
    except BaseException:
        process.close()
        raise


async def _wait_until_ready(client: Client, *stops: threading.Event, patience: float = float("inf")) -> bool:
    deadline = time.monotonic() + patience
    while not any(stop.is_set() for stop in stops) and time.monotonic() < deadline:
        try:
            async with asyncio.timeout(5):
                await client.call("/health")
            return True
        except TimeoutError:
            pass
        except RunnerLost as lost:
            if lost.__cause__ is None:
                deadline = time.monotonic() + patience
        await asyncio.sleep(0.03)
    return False


async def _meet(
    spec: ModelSpec, header: Header | None, client: Client, context: int | None, process: Process | None
) -> Runner:
    props = await client.call("/props")
    abilities = await discover(spec, header, client, props, context)
    slots = Slots(props["total_slots"], props["total_slots"] * abilities.context, ours=process is not None)
    settings = {
        "backend": spec.config.backend,
        "runner": "remote" if spec.remote else "llama-server" if spec.llama_server else "built-in",
        "context_size": abilities.context,
        "parallel": slots.count,
    }
    if not spec.remote:
        settings["gpu_layers"] = spec.config.gpu_layers
    return Runner(client, abilities, slots, settings, process, process.ended if process else threading.Event())


def _failure(path: Path, process: Process) -> ModelError:
    ending = process.close()
    if any(_OUT_OF_MEMORY.search(line) for line in process.tail):
        return OutOfMemory(f"{path.name} does not fit in memory: lower context_size, parallel or gpu_layers.")
    found = (match[1] for pattern in _CAUSES for line in process.tail if (match := pattern.search(line)))
    cause = next(found, f"its runner {ending}").replace(str(path), path.name)
    return ModelError(f"{path.name} cannot be loaded: {cause.strip().rstrip('.')}.")


def _note_cpu(spec: ModelSpec, runner: Runner, cause: str, advice: str) -> None:
    runner.settings["notice"] = (
        f"{spec.name} runs on the CPU: gpu_layers is {spec.config.gpu_layers}, but {cause}. {advice} "
        "Set gpu_layers to 0 if the CPU is what you want."
    )


def _announce(spec: ModelSpec, settings: dict[str, Any]) -> None:
    sizes = f"context {settings['context_size']}, parallel {settings['parallel']}"
    if spec.path is None or spec.remote:
        log().info("%s is served by a remote llama-server: %s.", spec.name, sizes)
    else:
        offloaded, layers = ("?" if settings[key] is None else settings[key] for key in ("offloaded_layers", "layers"))
        placement = f"on {', '.join(settings['devices'])}, with {offloaded} of {layers} layers offloaded to a GPU"
        log().info("Loaded %s %s: %s, threads %d.", spec.name, placement, sizes, settings["threads"])
        if holders := other_holders(spec.path):
            log().warning(
                "%s is also loaded by process %s, and each worker's copy takes its own cache and video memory. To "
                "share one, run llama-server once and give every worker its URL as llama_server.",
                spec.name,
                ", ".join(map(str, holders)),
            )
    if "notice" in settings:
        log().warning("%s", settings["notice"])
    asked = spec.config.context_size
    if isinstance(asked, int) and asked > settings["context_size"]:
        log().warning("context_size is %d, but %s takes at most %d.", asked, spec.name, settings["context_size"])
