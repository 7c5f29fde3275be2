"""Under `run --playback`, asks `run` for the replies to the calls that do not pass its proxy."""

import _socket
import contextlib
import json
import re
import socket

from ...._capture.call import Answer, Head
from .. import handover
from .reporter import Reporter, event


class RemotePlayer:
    """`run` as the `Player` of this process."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._paths = reporter, re.compile(reporter.plan["model_paths"])

    def may_answer(self, head: Head) -> bool:
        return bool(self._paths.search(head.path)) or self._reporter.has_mark(head.headers)

    def answer(self, head: Head, body: bytes) -> Answer | None:
        question = event(handover.ASK, self._reporter.described(head)) + event(handover.REQUEST_END, body)
        try:
            with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as connection:
                self._open(connection, question)
                found = json.loads(b"".join(iter(lambda: connection.recv(2**20), b"")))
        except (OSError, ValueError):  # `run` has ended
            return Answer(0, [], [], "broken") if self._reporter.plan["mode"] == "play" else None
        if found is None:
            return None
        status, headers, chunks, failure = found
        return Answer(status, list(map(tuple, headers)), [chunk.encode("latin-1") for chunk in chunks], failure)

    def plays_socket(self, head: Head) -> bool:
        return self.may_answer(head)

    def stop_socket(self, head: Head) -> None:
        """One that goes through the proxy is played there."""
        plan = self._reporter.plan
        is_read = head.scheme == "http" or any(
            re.search(plan["read_hosts"], name) for name in (head.host, head.address)
        )
        is_played = is_read and head.proxy == ("127.0.0.1", plan["port"])
        if plan["mode"] == "play" and not is_played and re.search(plan["sure_paths"], head.path):
            with contextlib.suppress(OSError), contextlib.closing(_socket.socket(_socket.AF_UNIX)) as connection:
                self._open(connection, event(handover.UNPLAYED, head.address.encode()))
            raise ConnectionError("asgi-recorder cannot play this call, and has not sent it")

    def reroute(self, head: Head) -> socket.socket:
        """A connection that `run` serves in the place of the request's server."""
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            self._open(connection, event(handover.REROUTE, json.dumps([head.scheme, *head.server]).encode()))
            on_failure.pop_all()
        return connection

    def _open(self, connection: _socket.socket, first: bytes) -> None:
        connection.settimeout(None)
        connection.connect(self._reporter.address)
        connection.sendall(first, getattr(_socket, "MSG_NOSIGNAL", 0))
