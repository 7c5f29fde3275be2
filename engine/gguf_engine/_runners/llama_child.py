"""llama.cpp's server, from the xllamacpp wheel, in a process of its own.

    python llama_child.py SETTINGS.json     serves until it is killed
    python llama_child.py --list-devices    prints the GPUs as llama-server does, and marks integrated ones

This file is a script that imports nothing of ours.
"""

import difflib
import enum
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import xllamacpp

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def main() -> None:
    if sys.argv[1] == "--list-devices":
        for device in xllamacpp.get_device_info():
            if device["type"].name.endswith("GPU"):
                total, free = device["memory_total"] >> 20, device["memory_free"] >> 20
                kind = " integrated" if device["type"].name.endswith("IGPU") else ""
                print(f"  {device['name']}: {device['description']} ({total} MiB, {free} MiB free){kind}")
        return
    params = xllamacpp.CommonParams()
    for name, value in json.loads(Path(sys.argv[1]).read_bytes()).items():
        try:
            assign(params, name, value)
        except Exception as error:
            sys.exit(f"runner error: the llama_cpp setting `{name}` {error}")
    params.api_keys = [os.environ["LLAMA_API_KEY"]]
    try:
        _server = xllamacpp.Server(params)
    except RuntimeError:
        # The cause is in llama.cpp's log, which another thread is still writing.
        threading.Event().wait(0.2)
        os._exit(1)
    threading.Event().wait()


def assign(params: Any, name: str, value: Any) -> None:
    *parents, last = name.split(".")
    for part in (*parents, last):
        known = [field for field in dir(params) if not field.startswith("_")]
        if part not in known:
            close = difflib.get_close_matches(part, known, 1)
            raise ValueError("does not exist" + (f" (did you mean `{close[0]}`?)" if close else ""))
        if part is not last:
            params = getattr(params, part)
    if name == "lora_adapters":
        scales = value if isinstance(value, dict) else dict.fromkeys([value] if isinstance(value, str) else value, 1)
        value = [xllamacpp.CommonAdapterLoraInfo(path, float(scale)) for path, scale in scales.items()]
    elif name == "fit_params_target":
        value = [int(item) for item in value] if isinstance(value, list) else [int(value)]
        value += value[-1:] * (len(params.fit_params_target) - len(value))
    else:
        value = _like(getattr(params, last), value)
    try:
        setattr(params, last, value)
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"cannot be {value!r}: {error}") from None


def _like(current: Any, value: Any) -> Any:
    """Reads text from a config as the type that the setting has."""
    if isinstance(current, list) and current:
        return [_like(current[0], item) for item in (value if isinstance(value, list) else [value])]
    if not isinstance(value, str):
        return value
    if isinstance(current, enum.Enum):
        members = {name.lower(): member for name, member in type(current).__members__.items()}
        # LLAMA_SPLIT_MODE_ROW is written `row`.
        while len({name.partition("_")[0] for name in members}) == 1 and len(members) > 1:
            members = {name.partition("_")[2]: member for name, member in members.items()}
        if (word := value.lower().replace("-", "_")) not in members:
            raise ValueError(f"must be one of {', '.join(members)}, not {value!r}")
        return members[word]
    try:
        if isinstance(current, bool):
            return _TRUTH[value.lower()]
        return type(current)(value) if isinstance(current, int | float) else value
    except (KeyError, ValueError):
        raise ValueError(f"must be of type {type(current).__name__}, not {value!r}") from None


if __name__ == "__main__":
    main()
