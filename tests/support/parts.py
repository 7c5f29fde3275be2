"""Real parts that tests need from outside Python. A missing one fails in CI and skips elsewhere."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

_DEBIAN = {
    **{name: name for name in ("chromium", "firefox-esr", "nginx", "pgbouncer", "jq", "sqlite3", "curl", "openssl")},
    "ip": "iproute2",
    "mount": "mount",
    "Mesa's software Vulkan device": "mesa-vulkan-drivers",
    "PostgreSQL": "postgresql",
}
_CONDA = {"valkey-server": "valkey-server", "llama-server": "llama.cpp", "node": "nodejs"}


def missing(what, advice=None):
    """pytest lists each reason at its end, so this says how to get the part."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI runs every test")
    if what in _DEBIAN:
        advice = f"On Debian: apt install {_DEBIAN[what]}"
    elif what in _CONDA:
        advice = f"Put it on PATH, as with: micromamba install -c conda-forge {_CONDA[what]}"
    pytest.skip(f"{what} is missing. {advice or 'On Debian, with micromamba and npm, .ci/run installs it'}")


def program(name):
    """The path of a program, from `.tools` (where `.ci/run` installs some) or from PATH."""
    folders = [
        str(ROOT / ".tools/bin"),
        str(ROOT / ".tools/agents/node_modules/.bin"),
        os.environ.get("PATH", ""),
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(folders)) or missing(name)


def shared(name):
    """A folder of data that is kept beside the repository."""
    folder = ROOT.parent / "shared" / name
    return (
        folder
        if folder.is_dir()
        else missing(f"../shared/{name}", "It is other projects' data, and is not in the repository")
    )
