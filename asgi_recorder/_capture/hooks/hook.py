"""What the module for one HTTP library is given, and what it must offer."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._runtime.own_work import is_own_work
from ..call import Call, Head, LocalPlayer, Player, Sinks, begin, is_claimed
from ..marks import AnyHeaders
from ..socket import Socket

OpenSocket = Callable[[Head, Callable[[], Sinks]], Socket | None]
"""Given a WebSocket's handshake, and what gives the recorders of the moment. `None` for one that is not recorded."""


class Hook:
    """The patches of one library, from when they are made until they are removed. It is not used again."""

    def __init__(self, sinks: Sinks, player: LocalPlayer | None = None, open_socket: OpenSocket | None = None) -> None:
        self.player, self.open_socket = player, open_socket
        self.sinks = sinks
        """The recorders that are attached. With none, a wrapper that could not be removed only passes calls on."""
        self._patches: list[tuple[Any, str, Any, Any]] = []

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replaces a method of a class by `wrap(method)`."""
        method = getattr(owner, name)
        wrapper = functools.wraps(method, updated=())(wrap(method))
        self._patches.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        """A patch that somebody has made over ours stays, and so does ours below it."""
        self.sinks, self.player = (), None
        while self._patches:
            owner, name, original, wrapper = self._patches.pop()
            if vars(owner).get(name) is not wrapper:
                continue
            if original is None:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def wants(self, method: str, path: str, host: str = "", headers: AnyHeaders = ()) -> bool:
        """Whether `begin` is worth its cost. This is all that most requests pay. `path` is as in `Head`."""
        for sink in self.sinks:
            if sink.may_select(method, path, host, headers):
                return not is_own_work.get()
        return False

    def begin(self, head: Head) -> Call | None:
        return begin(self.sinks, head)

    def player_for(self, head: Head) -> Player | None:
        """The one to ask before this request is sent.

        No step of playing is guarded: a fault there fails the call, which would otherwise go to the network.
        """
        player = self.player
        if player is None or is_claimed(player, head):
            return None
        if (b"upgrade", b"websocket") in head.headers and player.plays_socket(head):  # as httpx2 can open one
            player.stop_socket(head)
        return player if player.may_answer(head) else None

    def report(self, error: Exception) -> None:
        """For a fault of ours before there is a `Call`."""
        for sink in self.sinks:
            sink.report(error)


class Library(NamedTuple):
    name: str
    """Of the module to patch. Its top module has `__version__`."""
    oldest: tuple[int, int]
    too_new: tuple[int, int]
    install: Callable[[Any, Hook], None]
    """Given that module."""

    def hook(self, module: Any, hook: Hook) -> str | None:
        """If the library cannot be hooked, it is left as it was, and the result says so."""
        top = sys.modules[self.name.partition(".")[0]] if "." in self.name else module
        version, fault = str(getattr(top, "__version__", "of an unknown version")), ""
        if self.oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < self.too_new:
            try:
                return self.install(module, hook)
            except Exception as error:
                hook.remove()
                fault = f" ({type(error).__name__}: {error})"
        known = "Versions from {}.{} and below {}.{} are known.".format(*self.oldest, *self.too_new)
        return f"calls through {self.name} {version} are not recorded{fault}. {known}"
