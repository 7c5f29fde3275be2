"""The command that runs a model on ctransformers, for the older models and files that llama.cpp no longer reads."""

import importlib.util
import json
import re
import sys
from pathlib import Path

from asgi_recorder._common.extras import needs_extra
from gguf_engine._errors import ModelError
from gguf_engine._models.header import Header, is_old_format, read_header
from gguf_engine._models.spec import ModelSpec
from gguf_engine._runners.process import Process, python_script

PARAMETERS = frozenset(
    {"temperature", "top_k", "top_p", "repeat_penalty", "repeat_last_n", "seed", "logit_bias", "ignore_eos"}
)
DEFAULT_CONTEXT = 2048
LARGEST_AUTO_CONTEXT = 8192

_UNSUPPORTED = (
    *("main_gpu", "tensor_split", "n_cpu_moe", "mmproj", "embeddings"),
    *("cache_type_k", "cache_type_v", "llama_cpp", "llama_server_args"),
)
_TYPES = ("gpt2", "gptj", "gptneox", "starcoder", "dollyv2", "replit", "falcon", "llama", "mpt")
# For any other type it takes `gpu_layers`, and runs on the CPU.
_OFFLOADED_TYPES = {"CUDA": ("llama", "falcon", "mpt", "starcoder", "gptbigcode"), "Metal": ("llama",)}
_GPU_BUILDS = {
    "CUDA": "For an NVIDIA GPU: pip install 'ctransformers[cuda]'.",
    "Metal": "For a Mac's GPU: CT_METAL=1 pip install ctransformers --force-reinstall --no-binary ctransformers.",
}


def check(spec: ModelSpec) -> None:
    with needs_extra("ctransformers", "The ctransformers backend"):
        if importlib.util.find_spec("ctransformers") is None:
            raise ModuleNotFoundError(name="ctransformers")
    config = spec.config
    given = [name for name in _UNSUPPORTED if getattr(config, name) != type(config).model_fields[name].default]
    given += ["llama_server"] * bool(spec.llama_server) + ["parallel"] * (config.parallel not in ("auto", 1))
    given += ["speculate"] * (config.speculate is True)
    defaults = config.parameters.model_dump(exclude_none=True, exclude={"model", "max_tokens"})
    given += [f"parameters.{name}" for name in defaults if name not in PARAMETERS]
    if given:
        raise ModelError(f"{spec.name}: the ctransformers backend does not support `{given[0]}`.")


def read_model(spec: ModelSpec) -> Header | None:
    """The header of a file that ctransformers can run. Older formats have none that we read."""
    assert spec.path
    if is_old_format(spec.path):
        _old_type(spec)
        return None
    with spec.path.open("rb") as file:
        if file.read(8) == b"GGUF\1\0\0\0":
            return None
    header = read_header(spec.path)
    tokenizer = header.metadata.get("tokenizer.ggml.model")
    if (header.architecture, tokenizer) not in (("llama", "llama"), ("falcon", "gpt2")):
        raise ModelError(
            f"{spec.path.name} ({header.architecture} architecture, {tokenizer} tokenizer) is newer than "
            "ctransformers, which reads only Llama 2 and Falcon GGUF files: use the llama.cpp backend."
        )
    return header


def context_size(spec: ModelSpec, header: Header | None) -> int:
    trained = header.number("context_length", DEFAULT_CONTEXT) if header else DEFAULT_CONTEXT
    asked = spec.config.context_size
    if isinstance(asked, int):
        return min(asked, trained) if header else asked
    return trained if asked == "full" else min(trained, LARGEST_AUTO_CONTEXT)


def gpu_advice(spec: ModelSpec, header: Header | None) -> str:
    if _cannot_offload(spec, header):
        return "The llama.cpp backend offloads a GGUF file of any type."
    return _GPU_BUILDS[_gpu_kind()]


def command(spec: ModelSpec, header: Header | None, threads: int, process: Process) -> list[str]:
    assert spec.path
    layers = spec.config.gpu_layers
    settings = {
        "path": str(spec.path),
        "type": _old_type(spec) if is_old_format(spec.path) else None,
        "socket": process.address.socket,
        "port": process.address.port,
        "threads": threads,
        "context": context_size(spec, header),
        # ctransformers has no word for all of them, and takes a negative number for none.
        "gpu_layers": layers if isinstance(layers, int) else 1000,
        "gpu": _gpu_kind(),
        "gpu_error": _cannot_offload(spec, header),
        "control_tokens": header.control_tokens() if header else {},
        "add_bos": header.metadata.get("tokenizer.ggml.add_bos_token") if header else None,
        "bos_token": header.token("bos") if header else "",
        "eos_token": header.token("eos") if header else "",
    }
    file = Path(process.folder, "settings.json")
    file.write_text(json.dumps(settings))
    return python_script("ctransformers_child.py", str(file))


def _gpu_kind() -> str:
    return "Metal" if sys.platform == "darwin" else "CUDA"


def _cannot_offload(spec: ModelSpec, header: Header | None) -> str | None:
    assert spec.path
    kind = _old_type(spec) if is_old_format(spec.path) else header.architecture if header else "llama"
    if re.sub(r"[^a-z0-9]", "", kind.lower()) in _OFFLOADED_TYPES[_gpu_kind()]:
        return None
    return f"it has no {_gpu_kind()} code for {kind} models"


def _old_type(spec: ModelSpec) -> str:
    assert spec.path
    name = re.sub(r"[^a-z0-9]", "", spec.path.name.lower())
    if kind := spec.config.type or next((kind for kind in _TYPES if kind in name), None):
        return kind
    raise ModelError(
        f"{spec.path.name} does not say what it is: in a config, set `type` to one of {', '.join(_TYPES)}."
    )
