"""Downloads `owner/repo[:quant]` from the Hugging Face hub into its usual cache."""

import re
from pathlib import Path, PurePosixPath

from gguf_engine._errors import ModelError
from gguf_engine._log import log
from gguf_engine._models.header import SHARD, is_draft_head, shards

_NAME = r"\w[\w.-]*"
_REFERENCE = re.compile(rf"(?:hf\.co/)?({_NAME}/{_NAME})(?::([\w./-]+))?")
_FILE_LINK = re.compile(
    rf"(?:huggingface://|hf://|https://huggingface\.co/)({_NAME}/{_NAME})(?:/(?:(?:resolve|blob)/main/)?([^?]+))?(?:\?.*)?"
)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:XX[SL]|[A-Z0-9]{1,2}))*|B?FP?(?:16|32)|(?:MX|NV)FP\d(?:_MOE)?)(?![A-Z0-9])"
)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "MXFP4", "F16", "BF16")
_LOCAL_SUFFIXES = (".gguf", ".bin", ".yaml", ".yml")


def parse_reference(text: str) -> tuple[str, str | None] | None:
    """The repository and the quant or file that `text` asks for, if it is not meant as a path."""
    found = _FILE_LINK.fullmatch(text) or _REFERENCE.fullmatch(text)
    if not found or found[1].lower().endswith(_LOCAL_SUFFIXES):
        return None
    return found[1], found[2]


def download(repository: str, wanted: str | None) -> tuple[Path, Path | None]:
    """The model's first file, and its projector if the repository has one."""
    files, snapshot = _list_files(repository)
    files = sorted(file for file in files if file.lower().endswith(".gguf"))
    projectors = [file for file in files if "mmproj" in file.lower()]
    models = [file for file in files if file not in projectors and _is_first(file) and "imatrix.gguf" not in file]
    models = [file for file in models if not is_draft_head(file) or file == wanted] or models
    if wanted in projectors:
        return _fetch(repository, wanted, snapshot), None
    chosen = PurePosixPath(_choose(repository, models, wanted))
    paths = [_fetch(repository, str(chosen.with_name(part.name)), snapshot) for part in shards(Path(chosen))]
    projector = min(projectors, key=lambda file: _quant(file) != "F16", default=None)
    return paths[0], _fetch(repository, projector, snapshot) if projector else None


def _list_files(repository: str) -> tuple[list[str], Path | None]:
    """The repository's files. When the hub cannot be asked, those in the cache, with their folder."""
    import huggingface_hub
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        # Not `list_repo_files`, which retries for half a minute on a machine that is offline.
        return [file.rfilename for file in huggingface_hub.model_info(repository, timeout=10).siblings or ()], None
    except Exception as error:
        cached = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
        if (cached / "refs" / "main").is_file():
            snapshot = cached / "snapshots" / (cached / "refs" / "main").read_text().strip()
            log().info("Hugging Face cannot be asked for %s, so the cached files are used.", repository)
            return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")], snapshot
        if isinstance(error, RepositoryNotFoundError):
            cause = "Hugging Face has no such repository (a private one needs HF_TOKEN)"
        else:
            cause = f"Hugging Face cannot be asked for it: {_first_line(error)}"
        raise ModelError(f"{repository} is not a file or folder here, and {cause}.") from None


def _choose(repository: str, models: list[str], wanted: str | None) -> str:
    if not models:
        raise ModelError(f"{repository} has no GGUF model: look for a repository whose name ends in -GGUF.")
    for quant in [wanted.upper()] if wanted else _PREFERRED:
        for spelling in (quant, f"UD-{quant}", f"{quant}_MOE"):
            if matches := [file for file in models if spelling in (file.upper(), _quant(file))]:
                return min(matches, key=len)
    # New quants appear all the time, so any whole word of a file's name will do.
    word = re.compile(rf"(?<![^-./]){re.escape(wanted or '')}(?![^-./])", re.IGNORECASE)
    if wanted and (matches := [file for file in models if word.search(file)]):
        return min(matches, key=len)
    if not wanted and len(models) == 1:
        return models[0]
    offered = ", ".join(dict.fromkeys(_quant(file) or file for file in models))
    problem = f"has no {wanted}" if wanted else "has several models"
    raise ModelError(f"{repository} {problem}: name one of {offered} after a colon.")


def _fetch(repository: str, file: str, snapshot: Path | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    if snapshot:
        return snapshot / file
    try:
        return Path(hf_hub_download(repository, file))
    except GatedRepoError:
        raise ModelError(f"{repository} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from None
    except Exception as error:
        raise ModelError(f"{file} cannot be downloaded from {repository}: {_first_line(error)}.") from None


def _is_first(file: str) -> bool:
    shard = SHARD.search(file)
    return not shard or int(shard[1]) == 1


def _quant(file: str) -> str:
    return str(["", *_QUANT.findall(file.upper())][-1])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
