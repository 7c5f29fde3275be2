"""The providers in `genai-prices`, each of which builds its models when it is first asked for one.

The library has them in one module of 1.8 MB. Where no bytecode is cached, as after `uv pip install`, importing that
holds the GIL for a third of a second and takes 70 MB. So its source is cut into entries, which are run one at a time.
"""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from genai_prices import types

from asgi_recorder._runtime.process import no_fork

_SOURCE = Path(types.__file__).with_name("data.py")
_PROVIDER, _MODELS, _END_OF_MODELS = b"\n    Provider(", b"\n        models=[\n", b"\n        ],"
_BEFORE_MODEL = re.compile(rb"\n(?= {12}ModelInfo\()")


def read_providers() -> list[types.Provider]:
    head, *entries = _SOURCE.read_bytes().split(_PROVIDER) if _SOURCE.is_file() else [b""]
    if not entries or not all(_MODELS in entry for entry in entries):  # a frozen application has no source
        return list(importlib.import_module("genai_prices.data").providers)
    names: dict[str, Any] = {"__package__": "genai_prices"}
    exec(head + b"]", names)
    providers = []
    while entries:
        before, _, rest = entries.pop(0).partition(_MODELS)
        models, _, after = rest.partition(_END_OF_MODELS)
        providers += eval(b"[Provider(%b%b]" % (before, after.rstrip(b"]\n")), names)
        providers[-1].models = _Models(models, names)
    return providers


class _Models:
    def __init__(self, source: bytes, names: dict[str, Any]) -> None:
        self._source, self._names = source, names
        self._built: list[types.ModelInfo] = []

    def __iter__(self) -> Iterator[types.ModelInfo]:
        with no_fork:
            if self._source:
                entries = _BEFORE_MODEL.split(self._source)
                self._built = [model for entry in entries for model in eval(b"[%b]" % entry, self._names)]
                self._source = b""
        return iter(self._built)
