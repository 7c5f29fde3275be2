"""What the module for one HTTP library is given, and what it must offer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from asgi_recorder._capture.call import Call, Captures, Head, begin
from asgi_recorder._runtime.own_work import is_own_work

_INHERITED = object()


class Hook:
    """The patches of one library, from when they are made until they are removed. It is not used again."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        """The recorders that are attached. With none, a wrapper that could not be removed only passes calls on."""
        self._patches: list[tuple[Any, str, Any, Any]] = []

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replaces a method of a class by `wrap(method)`."""
        original = inspect.getattr_static(owner, name)
        method = getattr(owner, name)
        wrapper = functools.wraps(method, updated=())(wrap(method))
        self._patches.append((owner, name, original if name in vars(owner) else _INHERITED, wrapper))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        """A patch that somebody has made over ours stays, and so does ours below it."""
        self.captures = ()
        while self._patches:
            owner, name, original, wrapper = self._patches.pop()
            if vars(owner).get(name) is not wrapper:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def wants(self, method: str, path: str) -> bool:
        """Whether `begin` is worth its cost. This is all that most requests pay. `path` is as in `Head`."""
        scope = {"method": method, "path": path}
        for capture in self.captures:
            if capture.may_select_outbound(scope):
                return not is_own_work.get()
        return False

    def begin(self, head: Head) -> Call | None:
        return begin(self.captures, head)

    def report(self, error: Exception) -> None:
        """For a fault of ours before there is a `Call`."""
        for capture in self.captures:
            capture.faults.report("internal", error)


class Library(NamedTuple):
    name: str
    """Of its top module, which has `__version__`."""
    oldest: tuple[int, int]
    too_new: tuple[int, int]
    install: Callable[[Any, Hook], None]
    """Given that module. If it raises, the patches that it has made are removed."""
