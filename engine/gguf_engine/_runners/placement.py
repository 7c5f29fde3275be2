"""Where llama.cpp put a model, from its log."""

import re
import threading

from gguf_engine._runners.sizing import MIB, Gpu, Shortfall

_DEVICE = re.compile(r"using device (\S+) \(")
_LAYERS = re.compile(r"offloaded (\d+)/\d+ layers to GPU")
_WEIGHTS = re.compile(r"(?<!\S)(\S+) model buffer size = +([\d.]+) MiB")
_AFTER_WEIGHTS = re.compile(r"n_ctx\w* += |(KV|compute|output) buffer size")
_IN_HOST_MEMORY = re.compile(r"CPU|AMX|BLAS|\w+_Host$")
_PROJECTED = re.compile(r"projected to use (\d+) MiB of device memory")
_MISSING = re.compile(r"need to (?:reduce device memory by|use) (\d+) MiB")
_DIVIDED = re.compile(r"- (\S+) .* layers \( *(\d+) overflowing\)")
_NO_FIT = "failed to fit params"
_LOG_DELAY = 2.0
_LONGEST_LINE = 300


class Placement:
    def __init__(self) -> None:
        self.layers: int | None = None
        """Only repeats what was asked for, even with no device. It holds if there are `holders`."""
        self.too_large = threading.Event()
        """Set when llama.cpp's fit has given up, after which it would load the model as it was told to."""
        self._projected = self._missing = 0
        self._divided: dict[str, int] = {}
        self._devices: set[str] = set()
        self._buffers: dict[str, float] = {}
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
            self._buffers = self._buffers | {weights[1]: self._buffers.get(weights[1], 0) + float(weights[2])}
        elif projected := _PROJECTED.search(line):
            self._projected = int(projected[1]) * MIB
        elif missing := _MISSING.search(line):
            self._missing = int(missing[1]) * MIB
        elif divided := _DIVIDED.search(line):
            self._divided = self._divided | {divided[1]: int(divided[2])}
        elif _NO_FIT in line and self._projected:
            self.too_large.set()
        elif self._buffers and _AFTER_WEIGHTS.search(line):
            self._complete.set()

    @property
    def device_bytes(self) -> int:
        """Of weights."""
        return int(MIB * sum(size for name, size in self._buffers.items() if not _IN_HOST_MEMORY.match(name)))

    @property
    def shortfall(self) -> Shortfall | None:
        return Shortfall(self._projected, self._missing) if self.too_large.is_set() else None

    @property
    def divided_layers(self) -> int:
        """Offloaded layers whose experts llama.cpp's fit has left on the CPU. Those of other GPUs go to the next."""
        return max(self._divided.values(), default=0)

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
