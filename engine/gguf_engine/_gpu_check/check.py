"""Loads a model with none, half and all of its layers offloaded, and reports on each."""

import itertools
import re
from collections.abc import Callable, Iterator

from gguf_engine._errors import ModelError, RequestError
from gguf_engine._gpu_check.trial import COMPARED_TOKENS, Trial, run_trial
from gguf_engine._models.header import read_header
from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners import llama_cpp
from gguf_engine._runners.sizing import MIB

TOLERANCE = 0.1
"""Of `Trial.difference`. Rounding alone gives up to 0.04 on software Vulkan."""

_SOFTWARE = re.compile(r"llvmpipe|swiftshader", re.IGNORECASE)
_ROW = "{:>9}  {:>13}  {:>11}  {:>10}  {:>15}  {:>18}"


class NoDevice(Exception):
    pass


def check(spec: ModelSpec, timed_tokens: int, say: Callable[[str], None]) -> list[str]:
    """Returns the faults. Raises `NoDevice`, or `ModelError` for a model that cannot be tried."""
    if not (gpus := llama_cpp.find_gpus(spec)):
        raise NoDevice(
            f"No GPU: this build of llama.cpp finds none, so nothing was checked. {llama_cpp.gpu_advice(spec)}"
        )
    assert spec.path
    header = read_header(spec.path)
    if header.only_embeds:
        raise ModelError(f"{spec.path.name} generates no text, so there are no answers to compare.")
    layers = header.number("block_count") + 1
    for gpu in gpus:
        kind = ". This is software that runs on the CPU, not a GPU" if _SOFTWARE.search(gpu.description) else ""
        say(f"Device: {gpu.name} ({gpu.description}), {gpu.free // MIB:,} MiB free{kind}")
    say(f"Model: {spec.name}, {layers} layers, {sum(header.tensors.values()) / MIB:,.1f} MiB\n")
    say(_ROW.format("Offloaded", "On the device", "Same tokens", "Difference", "Prompt tokens/s", "Generated tokens/s"))
    trials: list[Trial] = []
    for asked in (0, layers // 2, layers):
        try:
            trials.append(trial := run_trial(spec, asked, trials[0].text if trials else None, timed_tokens))
        except (ModelError, RequestError) as error:
            return [*_faults(trials), f"With {asked} layers offloaded: {error}"]
        where = f"{trial.offloaded} of {layers}", f"{trial.device_bytes / MIB:,.1f} MiB"
        agreement = f"{trial.same_tokens(trials[0])} of {COMPARED_TOKENS}", f"{trial.difference(trials[0]):.3f}"
        say(_ROW.format(*where, *agreement, f"{trial.prompt_speed:,.1f}", f"{trial.generation_speed:,.1f}"))
    return list(_faults(trials))


def _faults(trials: list[Trial]) -> Iterator[str]:
    if trials and not any(trials[0].predictions):
        yield "On the CPU the model gave no probabilities, so there is nothing to compare."
    for fewer, trial in itertools.pairwise(trials):
        if trial.offloaded != trial.asked:
            yield f"{trial.asked} layers were to be offloaded, and llama.cpp put {trial.offloaded} on the device."
        elif trial.device_bytes <= fewer.device_bytes:
            yield f"With {trial.asked} layers offloaded, the device holds no more weights than with {fewer.asked}."
        if (difference := trial.difference(trials[0])) > TOLERANCE:
            yield (
                f"With {trial.asked} layers offloaded, the answer differs from the CPU's by {difference:.3f}, "
                f"and rounding explains at most {TOLERANCE}."
            )
