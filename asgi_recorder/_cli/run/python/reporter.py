"""Sends `run` the events of each call as they happen. Nothing waits in a queue, so no way of ending loses a call."""

import _socket
import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import Any

from ...._capture.call import Head, Sinks
from ...._capture.call_errors import for_record
from ...._capture.marks import AnyHeaders, mark_finder
from ...._capture.socket import HandshakeRefused, Socket
from .. import handover

_SEND_SECONDS = 2.0


class Reporter:
    """`run` as the `Sink` of this process."""

    def __init__(self, folder: str) -> None:
        """Raises `OSError` where `run` has ended, or a sandbox keeps it out of reach."""
        with open(os.path.join(folder, handover.PLAN), "rb") as file:
            self.plan: handover.Plan = json.load(file)
        self.address, self._paths = os.path.join(folder, handover.SOCKET), re.compile(self.plan["paths"])
        self.has_mark, self._hosts = mark_finder(self.plan["marks"]), re.compile(self.plan["read_hosts"])
        _Report(self).close()

    def may_select(self, method: str, path: str, host: str, headers: AnyHeaders) -> object:
        """Any POST to a provider is reported, so that `run` may count one that passes no proxy."""
        return self._paths.search(path) or (method == "POST" and (self.has_mark(headers) or self._hosts.match(host)))

    def begin(self, head: Head) -> "_Report | None":
        try:
            report = _Report(self)
        except OSError:
            return None
        report.send(handover.HEAD, self.described(head))
        return report

    def open_socket(self, head: Head, sinks: Callable[[], Sinks]) -> Socket | None:
        """`run` itself records one that it serves. It is told of one on another path only so that it may count it."""
        if head.is_rerouted:
            return None
        try:
            report = _Report(self)
        except OSError:
            return None
        report.send(handover.HANDSHAKE, self.described(head))
        if self._paths.search(head.path):
            return _SocketReport(report)
        report.close()
        return None

    def described(self, head: Head) -> bytes:
        is_proxied = head.proxy == ("127.0.0.1", self.plan["port"])
        place = head.method, head.scheme, *head.server, head.path, head.query.decode("latin-1")
        return json.dumps([*place, _as_text(head.headers), is_proxied]).encode()

    def report(self, error: Exception) -> None:
        self.log(f"a record was lost in a Python process: {type(error).__name__}")

    def log(self, text: str) -> None:
        with contextlib.suppress(OSError), contextlib.closing(_Report(self)) as report:
            report.send(handover.LOG, text.encode(errors="replace"))


class _Report:
    """The `Exchange` of one call."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._pid = reporter, os.getpid()
        # Not `socket.socket`, which gevent and test tools replace.
        self._socket = _socket.socket(_socket.AF_UNIX)
        try:
            self._socket.settimeout(_SEND_SECONDS)
            self._socket.connect(reporter.address)
        except OSError:
            self.close()
            raise

    def send(self, kind: bytes, content: bytes = b"") -> None:
        try:
            if os.getpid() == self._pid:  # a call that was under way at a fork is the parent's
                self._socket.sendall(event(kind, content), getattr(_socket, "MSG_NOSIGNAL", 0))
        except OSError:
            self.close()

    def send_json(self, kind: bytes, *values: Any) -> None:
        self.send(kind, json.dumps(values).encode())

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def close(self) -> None:
        self._socket.close()

    def request_data(self, chunk: bytes, is_last: bool) -> None:
        self.send(handover.REQUEST_END if is_last else handover.REQUEST, chunk)

    def annotate(self, values: dict[str, Any], is_cut: bool = False) -> None:
        if is_cut:
            self.send(handover.REQUEST_CUT)

    def response_start(self, status: int, headers: Any) -> None:
        self.send_json(handover.STATUS, status, _as_text(headers))

    def response_data(self, chunk: bytes) -> bool:
        self.send(handover.RESPONSE, chunk)
        return False

    def drain(self) -> None:
        pass

    def end(self, is_complete: bool = False, error: BaseException | None = None) -> None:
        self.send_json(handover.END, is_complete, error and (type(error).__name__, str(error)))
        self.close()

    def discard(self) -> None:
        self.send(handover.DISCARD)
        self.close()

    def abandon(self, error: Exception) -> None:
        self.discard()
        self._reporter.report(error)

    __del__ = close


class _SocketReport(Socket):
    def __init__(self, report: _Report) -> None:
        super().__init__()
        self._report = report

    def _read_client(self, message: bytes) -> None:
        self._send(handover.REQUEST, message)

    def _read_server(self, message: bytes) -> None:
        self._send(handover.RESPONSE, message)

    def _send(self, kind: bytes, message: bytes) -> None:
        self._report.send(kind, message)
        self.is_open &= self._report.is_open  # `run` closes it where its proxy reads the socket

    def _end(self, error: Exception | None) -> None:
        if isinstance(error, HandshakeRefused):
            self._report.send_json(handover.STATUS, error.status, _as_text(error.headers), error.body.decode("latin-1"))
        self._report.end(error=error and for_record(error))

    def _fail(self, error: Exception) -> None:
        self._report.abandon(error)


def event(kind: bytes, content: bytes) -> bytes:
    return kind + len(content).to_bytes(4) + content


def _as_text(headers: Any) -> list[tuple[str, str]]:
    return [(bytes(name).decode("latin-1"), bytes(value).decode("latin-1")) for name, value in headers]
