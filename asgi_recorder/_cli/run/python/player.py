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
