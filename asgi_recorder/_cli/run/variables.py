"""Which base-URL variables are pointed at the proxy, and where their calls go from there.

The rule: a call must reach the server that it would have reached without `run`. In doubt, a variable is left alone.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from asgi_recorder._exports.resend import is_base_url

_DEFAULTS = {
    # For a variable that is not set: the provider, and the variables that setting it would override in some clients.
    "OPENAI_BASE_URL": (
        "https://api.openai.com/v1",
        ("OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
    ),
    "ANTHROPIC_BASE_URL": ("https://api.anthropic.com", ("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")),
    "GOOGLE_GEMINI_BASE_URL": ("https://generativelanguage.googleapis.com", ("GEMINI_API_BASE",)),
    "OLLAMA_HOST": ("http://127.0.0.1:11434", ("OLLAMA_API_BASE", "OLLAMA_BASE_URL")),
}
_ONLY_IF_SET = (
    *("OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    *("ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "GEMINI_API_BASE", "CODE_ASSIST_ENDPOINT"),
    *("OLLAMA_API_BASE", "OLLAMA_BASE_URL"),
)
NAMES = (*_DEFAULTS, *_ONLY_IF_SET)

_SIGNED_HOST = re.compile(r"(bedrock|sagemaker|execute-api|aws-external).*\.(amazonaws\.com(\.cn)?|api\.aws)$")
_DOTENV_LINE = re.compile(r"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=", re.MULTILINE)
_GEMINI_SIGN_IN = re.compile(rb'^(?![ \t]*//).*"selectedType"\s*:\s*"\w', re.MULTILINE)
"""The file is JSON with comments."""


class Targets(NamedTuple):
    urls: dict[str, str]
    """By variable."""
    left_alone: dict[str, str]
    """By variable, the reason."""


def find_targets(environ: Mapping[str, str], command: tuple[str, ...]) -> Targets:
    found = Targets({}, {})
    elsewhere = _in_dotenv_files() | {name: "" for name, value in environ.items() if value.strip()}
    for name in NAMES:
        url = environ.get(name, "").strip()
        if not url and name not in _DEFAULTS:
            continue
        if not url:
            url, rivals = _DEFAULTS[name]
            if rival := next((one for one in (name, *rivals) if one in elsewhere), None):
                found.left_alone[name] = f"{'it' if rival == name else rival} is set{elsewhere[rival]}"
                continue
            if name == "GOOGLE_GEMINI_BASE_URL" and _would_stop_gemini_cli(environ, command):
                found.left_alone[name] = "Gemini CLI refuses it until a sign-in is saved: start gemini and choose one"
                continue
        url = _ollama_url(url) if name == "OLLAMA_HOST" else url
        if name == "OLLAMA_HOST" and re.search(r"\bollama (serve|start)\b", " ".join(command)):
            found.left_alone[name] = "Ollama's server would listen there"
        elif not is_base_url(url):
            found.left_alone[name] = "it is not an http or https URL with no user or query"
        elif _SIGNED_HOST.search(urlsplit(url).hostname or ""):
            found.left_alone[name] = "calls to AWS may be signed for its host"
        else:
            found.urls[name] = url
    return found


def bypassing_proxies(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep a program from asking the user's own proxy for ours."""
    if not any(value and name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name, value in environ.items()):
        return {}
    given = {name: environ.get(name) or environ.get(name.swapcase(), "") for name in ("NO_PROXY", "no_proxy")}
    return {name: f"{value},127.0.0.1".lstrip(",") for name, value in given.items() if value.strip() != "*"}


def names_program(command: tuple[str, ...], *programs: str) -> bool:
    """Also inside a shell's `-c`, and as a package with a version."""
    return any(word.rpartition("/")[2].partition("@")[0] in programs for part in command for word in part.split())


def _would_stop_gemini_cli(environ: Mapping[str, str], command: tuple[str, ...]) -> bool:
    """With no sign-in saved it infers one from the variables, and from a base URL it infers one that it then rejects.

    Any script may start it, so it is enough that it is installed.
    """
    if not (names_program(command, "gemini", "gemini-cli") or shutil.which("gemini", path=environ.get("PATH", ""))):
        return False
    settings = Path(environ.get("GEMINI_CLI_HOME") or os.path.expanduser("~"), ".gemini/settings.json")
    try:
        return not _GEMINI_SIGN_IN.search(settings.read_bytes())
    except OSError:
        return True


def _in_dotenv_files() -> dict[str, str]:
    """A program that loads such a file lets a variable that is already set win, and ours would be."""
    names: dict[str, str] = {}
    for file in sorted(Path().glob(".env*")):
        with contextlib.suppress(OSError):
            if file.is_file() and file.suffix not in (".example", ".sample", ".template"):
                for name in _DOTENV_LINE.findall(file.read_text("utf-8-sig", "replace")):
                    names.setdefault(name, f" in {file}")
    return names


def _ollama_url(value: str) -> str:
    """With no scheme it is http, at Ollama's own port unless it names one."""
    if "://" in value:
        return value
    address, slash, path = value.partition("/")
    address = "127.0.0.1" + address if re.fullmatch(r"(:\d+)?", address) else address
    port = "" if re.search(r":\d+$", address) else ":11434"
    return f"http://{address}{port}{slash}{path}"
