"""Which requests are recorded."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from starlette.types import Scope

from asgi_recorder._dialects import default_include
from asgi_recorder._settings import Rule


def selector(include: Rule, exclude: Rule) -> Callable[[Scope], object]:
    """The cheapest test of a scope that the two rules allow. It runs on every request of the host."""
    included = include if callable(include) else _including(include)
    if not exclude:
        return included
    excluded = exclude if callable(exclude) else _matching(exclude)
    return lambda scope: included(scope) and not excluded(scope)


def is_below(path: str, base: str) -> bool:
    return path == base or path.startswith(base + "/")


def route_path(scope: Scope) -> str:
    """The path as the app's own routes see it: without `root_path`, where that is a true prefix."""
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return path[len(root) :] if root and is_below(path, root) else path


def _including(globs: tuple[str, ...]) -> Callable[[Scope], object]:
    """The default globs select POST alone, and any other glob every method."""
    defaults = default_include()
    suffixes = tuple(glob[1:] for glob in globs if glob in defaults)

    def is_inference(scope: Scope) -> object:
        return scope["method"] == "POST" and scope["path"].endswith(suffixes)

    if len(suffixes) == len(globs):
        return is_inference
    is_other = _matching(glob for glob in globs if glob not in defaults)
    return lambda scope: is_inference(scope) or is_other(scope)


def _matching(globs: Iterable[str]) -> Callable[[Scope], object]:
    match = re.compile("|".join(fnmatch.translate(glob) for glob in globs)).match
    return lambda scope: match(scope["path"]) or (scope.get("root_path") and match(route_path(scope)))
