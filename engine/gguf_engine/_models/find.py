"""Turns what the user named (a file, a folder, a config or a repository) into the models to serve."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from gguf_engine._errors import ModelError
from gguf_engine._models import hub
from gguf_engine._models.config import read_configs, read_text
from gguf_engine._models.header import SHARD, is_draft_head, read_kind, shards
from gguf_engine._models.spec import Config, ModelSpec, is_url

_CONFIG_SUFFIXES = (".yaml", ".yml")


def find_models(source: str | os.PathLike[str], options: dict[str, Any], llama_server: str | None) -> list[ModelSpec]:
    """`options` are the keywords that were given, which win over a config's keys."""
    text, remote = os.fspath(source), is_url(llama_server)
    path = Path(os.path.expanduser(text))
    if not text:
        raise ModelError("No model is named: give a GGUF file, a folder, a YAML config or owner/repo[:quant].")
    if os.path.isdir(path):
        found = _in_folder(path, remote)
    elif path.suffix.lower() in _CONFIG_SUFFIXES:
        found = [_from_config(config, path, remote) for config in read_configs(path)]
    else:
        weights, projector = _locate(text, Path(), remote)
        is_file = weights is not None and os.path.exists(path)
        name = _stem(path) if is_file or text.lower().endswith(".gguf") else text
        found = [ModelSpec(name=name, config=Config(), path=weights, projector=projector)]
    for name, count in Counter(spec.name for spec in found).items():
        if count > 1:
            raise ModelError(f"{text} has {count} models named {name}: give each its own `name`.")
    if remote and len(found) > 1:
        raise ModelError(f"A llama_server URL serves one model, but {text} has {len(found)}.")
    return [
        spec.configured(**options, embeddings=spec.config.embeddings or _kind(spec.path) == "embedder").model_copy(
            update={"llama_server": llama_server}
        )
        for spec in found
    ]


def _from_config(config: Config, file: Path, remote: bool) -> ModelSpec:
    reference = config.parameters.model or config.name
    if reference is None:
        raise ModelError(f"{file} names no weights: add `parameters:` with `model:` under it.")
    try:
        weights, projector = _locate(reference, file.parent, remote)
        if config.mmproj:
            projector, _ = _locate(config.mmproj, file.parent, remote)
    except ModelError as error:
        hint = "" if config.parameters.model else " Name the weights in `parameters.model`."
        raise ModelError(f"{file}: {error}{hint}") from None
    name = config.name or (_stem(weights) if weights else reference)
    return ModelSpec(name=name, config=config, path=weights, projector=projector)


def _locate(reference: str, folder: Path, remote: bool) -> tuple[Path | None, Path | None]:
    """The weights, and the projector that a download brought with them."""
    path = folder / os.path.expanduser(reference)
    if os.path.isfile(path):
        # Not resolved: in the hub's cache a shard is a link to a blob, and its siblings are beside the link.
        return shards(path.absolute())[0], None
    if remote:
        return None, None
    if os.path.isdir(path):
        raise ModelError(f"{path} is a folder, not a model file.")
    if repository := hub.parse_reference(reference):
        return hub.download(*repository)
    raise ModelError(f"{path} does not exist. Check the path, or give owner/repo[:quant] to download a model.")


def _in_folder(folder: Path, remote: bool) -> list[ModelSpec]:
    files = _visible_files(folder.absolute())
    specs = [
        _from_config(config, file, remote)
        for file in files
        if file.suffix.lower() in _CONFIG_SUFFIXES and re.search(r"""\bparameters["']?\s*:""", read_text(file))
        for config in read_configs(file)
    ]
    kinds = {file: _kind(file) for file in files if file.suffix.lower() == ".gguf" and shards(file)[0] == file}
    models = [file for file, kind in kinds.items() if kind in ("model", "embedder")]
    models = [file for file in models if not is_draft_head(file.name)] or models
    claimed = {os.path.realpath(spec.path) for spec in specs if spec.path}
    names = Counter([*map(_stem, models), *(spec.name for spec in specs)])
    for file in models:
        if os.path.realpath(file) in claimed:
            continue
        name = _stem(file)
        if names[name] > 1:
            name = (file.parent.relative_to(folder.absolute()) / name).as_posix()
        beside = [other for other in kinds if other.parent == file.parent and other != file]
        # A projector fits one model only, so it is paired where there can be no doubt.
        alone = not any(other in models for other in beside)
        projector = next((other for other in beside if alone and kinds[other] == "projector"), None)
        specs.append(ModelSpec(name=name, config=Config(), path=file, projector=projector))
    if not specs:
        hint = ": convert its safetensors to GGUF first" if any(f.suffix == ".safetensors" for f in files) else ""
        raise ModelError(f"{folder} holds no GGUF model{hint}.")
    return specs


def _visible_files(folder: Path) -> list[Path]:
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        seen.add(real)
    return files


def _kind(file: Path | None) -> str:
    if file is None:
        return "model"
    if "mmproj" in file.name.lower():
        return "projector"
    try:
        return read_kind(file)
    except ModelError:
        # One bad file does not stop the folder. Whoever asks for it is told what is wrong.
        return "model"


def _stem(path: Path) -> str:
    return Path(SHARD.sub("", path.name)).stem
