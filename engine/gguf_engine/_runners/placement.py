"""Where llama.cpp put a model, from its log."""

import re
import threading

from gguf_engine._runners.sizing import Gpu

_DEVICE = re.compile(r"using device (\S+) \(")
_LAYERS = re.compile(r"offloaded (\d+)/\d+ layers to GPU")
_WEIGHTS = re.compile(r"(?<!\S)(\S+) model buffer size = +([\d.]+) MiB")
_AFTER_WEIGHTS = re.compile(r"n_ctx\w* += |(KV|compute|output) buffer size")
_IN_HOST_MEMORY = re.compile(r"CPU|AMX|BLAS|\w+_Host$")
_LOG_DELAY = 2.0
_LONGEST_LINE = 300


class Placement:
    def __init__(self) -> None:
        self.layers: int | None = None
        """Only repeats what was asked for, even with no device. It holds if there are `holders`."""
        self._devices: set[str] = set()
        self._buffers: set[str] = set()
        self._complete = threading.Event()

    def read(self, line: str) -> None:
        # A long line quotes a request, and would take the patterns seconds.
        if self._complete.is_set() or len(line) > _LONGEST_LINE:
            return
        if device := _DEVICE.search(line):
            self._devices = self._devices | {device[1]}
        elif layers := _LAYERS.search(line):
            self.layers = int(layers[1])
        elif (weights := _WEIGHTS.search(line)) and float(weights[2]):
            self._buffers = self._buffers | {weights[1]}
        elif self._buffers and _AFTER_WEIGHTS.search(line):
            self._complete.set()

    def wait(self) -> None:
        """The log is written by a thread of its own, and may be a moment behind a runner that is ready."""
        self._complete.wait(_LOG_DELAY)

    def chosen(self, gpus: list[Gpu]) -> list[Gpu]:
        """Those that llama.cpp said it would use. All, where it said nothing."""
        return [gpu for gpu in gpus if gpu.name in self._devices] or gpus

    def holders(self, gpus: list[Gpu]) -> list[Gpu]:
        """Those that have weights in their memory."""
        buffers = [name for name in self._buffers if not _IN_HOST_MEMORY.match(name)]
        named = [gpu for gpu in gpus if any(re.match(rf"{re.escape(gpu.name)}(?!\d)", name) for name in buffers)]
        # A buffer that is split over several devices bears the name of none, and a build may not log its buffers.
        return named or (self.chosen(gpus) if buffers or (self.layers and not self._buffers) else [])
