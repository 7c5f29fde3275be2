"""Which requests are recorded."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from starlette.types import Scope

from asgi_recorder._apis import default_include, known_marks, known_paths, own_headers
from asgi_recorder._apis.paths import WEBSOCKET, Path, matcher
from asgi_recorder._capture.call import SELECTED_AS
from asgi_recorder._capture.marks import mark_finder
from asgi_recorder._settings import Rule

_METHODS = ("POST", "GET", WEBSOCKET)


def selector(include: Rule, exclude: Rule, is_outbound: bool) -> Callable[[Scope], object]:
    """The cheapest test of a scope that the two rules allow. It runs on every request of the host."""
    included = include if callable(include) else _including(include, lambda path: is_outbound or path.needs_shape)
    if not exclude:
        return included
    excluded = excluder(exclude)
    return lambda scope: included(scope) and not excluded(scope)


def selector_at_once(include: Rule, exclude: Rule, is_outbound: bool) -> Callable[[Scope], object]:
    """As `selector`, but a request of an API that has no path is left to `mark_selector`, since it may be no call."""
    selects, has_own_header = selector(include, exclude, is_outbound), _own_header_finder()
    if not callable(include) and set(include).issubset(default_include()):
        return selects
    return lambda scope: selects(scope) and not has_own_header(scope)


def mark_selector(include: Rule, exclude: Rule) -> Callable[[Scope], object]:
    """A test of whether a request may be of an API that has no path. A narrower `include` has to name its path."""
    if not has_defaults(include):
        selects, has_own_header = selector(include, exclude, is_outbound=False), _own_header_finder()
        return lambda scope: has_own_header(scope) and selects(scope)
    has_mark, excluded = _finder(known_marks()), excluder(exclude)
    return lambda scope: has_mark(scope) and not excluded(scope)


def has_defaults(include: Rule) -> bool:
    return not callable(include) and set(include).issuperset(default_include())


def namer(include: tuple[str, ...]) -> Callable[[Scope], object]:
    """A test of whether a glob names a request. The defaults also select some paths that any app may have."""
    return _including(include, lambda path: False)


def excluder(exclude: Rule) -> Callable[[Scope], object]:
    return exclude if callable(exclude) else _matching(exclude) if exclude else lambda scope: False


def is_below(path: str, base: str) -> bool:
    return path == base or path.startswith(base + "/")


def route_path(scope: Scope) -> str:
    """The path as the app's own routes see it: without `root_path`, where that is a true prefix."""
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return path[len(root) :] if root and is_below(path, root) else path


def _own_header_finder() -> Callable[[Scope], bool]:
    return _finder((name, "") for name in own_headers())


def _finder(marks: Iterable[tuple[str, str]]) -> Callable[[Scope], bool]:
    has_mark = mark_finder(marks)
    # Reading another kind of iterable could use it up.
    return lambda scope: isinstance(headers := scope.get("headers"), (list, tuple)) and has_mark(headers)


def _including(globs: tuple[str, ...], is_taken: Callable[[Path], bool]) -> Callable[[Scope], object]:
    """A default glob selects its API's method alone, and any other glob every method.

    All the defaults together also select, of the paths that a host may use for itself, those that are taken.
    """
    defaults = default_include()
    has_all = has_defaults(globs)
    paths = [
        path for path in known_paths() if (f"*{path.end}" in globs if path.is_sure else has_all and is_taken(path))
    ]
    by_method = {method: matcher(path for path in paths if path.method == method) for method in _METHODS}

    def is_inference(scope: Scope) -> object:
        return (matches := by_method.get(scope.get(SELECTED_AS) or scope["method"])) and matches(scope["path"])

    if set(globs).issubset(defaults):
        return is_inference
    is_other = _matching(glob for glob in globs if glob not in defaults)
    return lambda scope: is_inference(scope) or is_other(scope)


def _matching(globs: Iterable[str]) -> Callable[[Scope], object]:
    match = re.compile("|".join(fnmatch.translate(glob) for glob in globs)).match
    return lambda scope: match(scope["path"]) or (scope.get("root_path") and match(route_path(scope)))
