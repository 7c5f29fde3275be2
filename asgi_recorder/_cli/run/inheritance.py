"""Gives a hooked process its own variables back, while the programs that it starts still get those of `run`."""

import functools
import inspect
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from asgi_recorder._cli.run.handover import STARTUP_FOLDER, VARIABLE

Variables = dict[str, tuple[str | None, str]]


def restore(variables: Variables, folder: str) -> None:
    for name, (own, ours) in variables.items():
        now = os.environ.get(name)
        if name == "PYTHONPATH" and now not in (None, ours):  # a script in between has added to it
            own = os.pathsep.join(entry for entry in str(now).split(os.pathsep) if entry != STARTUP_FOLDER)
        elif now != ours:
            continue
        if own is None:
            del os.environ[name]
        else:
            os.environ[name] = own
        # Python reads its own copy. A child that is given no environment inherits the C library's.
        os.putenv(name, str(now))

    def for_child(env: Any) -> Any:
        """An environment that was not made from the process's own is meant to hold nothing else."""
        return _redirected(env, variables) if isinstance(env, Mapping) and env.get(VARIABLE) == folder else env

    place = list(inspect.signature(subprocess.Popen.__init__).parameters).index("env")
    _wrap(subprocess.Popen, "__init__", place, for_child)
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _wrap(os, name, 2, for_child)


def with_startup_folder(search_path: str | None) -> str:
    entries = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([STARTUP_FOLDER, *(entry for entry in entries if entry != STARTUP_FOLDER)])


def _redirected(env: Mapping[str, str], variables: Variables) -> dict[str, str]:
    """A variable that the program has changed stays as it is."""
    changed = {name: ours for name, (own, ours) in variables.items() if env.get(name) == own}
    search_path = env.get("PYTHONPATH")
    return {**env, **changed, "PYTHONPATH": with_startup_folder(search_path and os.fsdecode(search_path))}


def _wrap(owner: Any, name: str, place: int, for_child: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if "env" in keywords:
            keywords["env"] = for_child(keywords["env"])
        elif len(arguments) > place:
            arguments = (*arguments[:place], for_child(arguments[place]), *arguments[place + 1 :])
        return original(*arguments, **keywords)

    if original in os.supports_fd:
        os.supports_fd.add(wrapper)
    setattr(owner, name, wrapper)
