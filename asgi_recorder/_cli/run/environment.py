"""What `run` reads from the user's variables, and what it changes in the program's. It changes no base URL."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from asgi_recorder._apis.providers import BASE_URL_VARIABLE
from asgi_recorder._cli.run import handover
from asgi_recorder._proxy import trust
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.user_proxies import covers, entries_of

_STARTUP = Path(__file__).absolute().with_name("startup")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_NODE_PERMISSIONS = re.compile(r"--(experimental-)?permission(?![\w-])")
"""With this flag, Node may not read our file, and would not start."""
_DOTENV_LINE = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"'#]+)""", re.MULTILINE)


def base_urls(variables: Mapping[str, str]) -> list[Origin]:
    found = []
    for name, value in variables.items():
        with contextlib.suppress(ValueError):
            if BASE_URL_VARIABLE.fullmatch(name):
                found.append(Origin.of(value.strip()))
    return list(dict.fromkeys(found))


def read_dotenv() -> dict[str, str]:
    """The variables that a program may load from the working folder."""
    variables: dict[str, str] = {}
    for name in (".env", ".env.local"):
        with contextlib.suppress(OSError):
            if Path(name).is_file():  # a password manager may make it a pipe
                variables |= _DOTENV_LINE.findall(Path(name).read_text("utf-8-sig", "replace"))
    return variables


def check_dotenv(dotenv: Mapping[str, str], environ: Mapping[str, str]) -> None:
    """Raises `ValueError` if it has a proxy or roots. Its loader lets a variable that is set win, and ours would be."""
    for name in dotenv:
        if (name.lower() in _PROXIES or name in trust.VARIABLES) and not (
            name in environ or name.swapcase() in environ
        ):
            raise ValueError(f"{name} is set in .env, and the value of `run` would win over it: export it")


def for_hooks(environ: Mapping[str, str], folder: Path, command: tuple[str, ...], is_playback: bool) -> dict[str, str]:
    search_path = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(_STARTUP)]
    script = _STARTUP / ("playback.cjs" if is_playback else "preload.cjs")
    preload = f"--require {json.dumps(str(script), ensure_ascii=False)}"
    variables = {
        handover.VARIABLE: str(folder),
        "PYTHONPATH": os.pathsep.join([str(_STARTUP), *(search_path if any(search_path) else [])]),
    }
    options = environ.get("NODE_OPTIONS", "")
    if not _NODE_PERMISSIONS.search(" ".join([options, *command])):
        variables["NODE_OPTIONS"] = f"{options} {preload}".strip()
    return variables


def for_proxy(environ: Mapping[str, str], http: str, https: str, globs: Iterable[str]) -> dict[str, str]:
    """`globs` are the hosts to read. `NO_PROXY` loses the entries that would hide them, and we obey those ourselves."""
    # Lower case wins in most clients, so `https_proxy` would override an `HTTPS_PROXY` that the program sets itself.
    changed = {"http_proxy": http, "HTTP_PROXY": http, "HTTPS_PROXY": https}
    changed |= {"https_proxy": https} if "https_proxy" in environ else {}
    for name in environ.keys() & {"no_proxy", "NO_PROXY"}:
        kept = [entry for entry in entries_of(environ[name]) if not _hides(entry, [*globs, *_LOOPBACK])]
        changed[name] = ",".join(kept)
    return changed


def _hides(entry: str, globs: list[str]) -> bool:
    for glob in globs:
        with contextlib.suppress(ValueError):
            example = Origin.of(f"https://{glob.replace('*', 'x').replace('?', 'x')}")
            without_port = re.sub(r"(?<=[^:]):\d+$", "", entry)
            if covers(without_port, example) or fnmatchcase(without_port.lower(), glob):
                return True
    return False
