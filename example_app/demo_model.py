"""The model that the example runs when it is given none: downloaded from its publisher, converted once, cached."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import hf_hub_download

from example_app.convert import SOURCE_FILES, convert

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "SmolLM2-135M-Instruct"


class DownloadError(Exception):
    pass


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asgi-recorder"


def demo_model() -> Path:
    """The path of the cached GGUF. The file gets that name only once it is whole."""
    target = cache_folder() / f"{NAME}-Q8_0.gguf"
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            source = _download()
            print(f"Converting it to {target}", file=sys.stderr)
            partial = target.with_suffix(".partial")
            try:
                convert(source, partial, NAME)
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    return target


def demo_config() -> Path:
    """The path of a config that serves the demo model with a chat template that can hold tools."""
    model, template = demo_model(), Path(__file__).with_name("chat_template.jinja").read_text()
    config: dict[str, Any] = {"name": model.stem, "parameters": {"model": model.name}, "template": {"chat": template}}
    # One thread is enough for this model. Several spin while they wait for each other, and crawl beside a browser.
    config["threads"] = 1
    partial = model.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(config))
    return partial.replace(model.with_suffix(".yaml"))


def _download() -> Path:
    print(f"Downloading {REPOSITORY} (270 MB, once)", file=sys.stderr)
    try:
        folder = Path(hf_hub_download(REPOSITORY, SOURCE_FILES[0])).parent
        # The folder is named for a commit. Asking for that one keeps the four files in step.
        for file in SOURCE_FILES[1:]:
            hf_hub_download(REPOSITORY, file, revision=folder.name)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DownloadError(f"Cannot download {REPOSITORY}: {cause}. Pass --model to use a GGUF you have.") from error
    return folder
