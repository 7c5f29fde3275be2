"""A server that writes exactly the bytes it is given, and a comparison of a client with and without the hooks."""

import asyncio
import contextlib
import inspect
import logging
import re
import socket
import socketserver
import ssl
import threading
import time
import zlib
from dataclasses import dataclass
from unittest import mock

from asgi_recorder import Recorder
from tests.support.asgi import CHAT, call, chat_reply, chat_stream
from tests.support.servers import wait_until

EVENTS = chat_stream("one ", "two ", "three")
PAUSE = 0.15
HANG, CLOSE = "until the client closes the connection", "the connection"


def head(status=200, content_type="text/event-stream", **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\n{lines}\r\n".encode()


def whole(body=None, status=200, **headers):
    body = chat_reply("one two three") if body is None else body
    return [head(status, "application/json", Content_Length=len(body), **headers) + body]


def chunked(steps, **headers):
    """A last step that is `b""` ends the body."""
    framed = [b"%x\r\n%b\r\n" % (len(step), step) if isinstance(step, bytes) else step for step in steps]
    return [head(Transfer_Encoding="chunked", **headers), *framed]


def gzipped(chunks):
    packer = zlib.compressobj(wbits=31)
    return [*(packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks), packer.flush()]


REPLIES = {
    "whole": whole(),
    "gzip": whole(b"".join(gzipped([chat_reply("one two three")])), Content_Encoding="gzip"),
    "stream": chunked([*EVENTS[:2], 0.01, *EVENTS[2:], b""]),
    "gzip stream": chunked([*gzipped(EVENTS)[:2], 0.01, *gzipped(EVENTS)[2:], b""], Content_Encoding="gzip"),
    "until closed": [head(Connection="close"), *EVENTS[:2], 0.01, *EVENTS[2:], CLOSE],
}
"""Each says "one two three"."""
SLOW = {
    "chunked": chunked([EVENTS[0], PAUSE, EVENTS[1], PAUSE, *EVENTS[2:], b""]),
    "until closed": [head(Connection="close"), EVENTS[0], PAUSE, EVENTS[1], PAUSE, *EVENTS[2:], CLOSE],
}
UNFINISHED = chunked([b"".join(EVENTS[:2]), HANG])
BROKEN = {
    "before the head": [CLOSE],
    "between chunks": chunked([*EVENTS[:2], 0.01, CLOSE]),
    "short of its length": [whole()[0][:-9], 0.01, CLOSE],
}


def tunnel(key, certificate):
    """A proxy's reply to CONNECT, after which this server plays the provider."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return [b"HTTP/1.1 200 OK\r\n\r\n", context]


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    timeout = 20

    def handle(self):
        number = None
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            while request := self._read_request():
                if not number:  # connections are counted by their first whole request, whose order is fixed
                    number = self.server.connections = self.server.connections + 1
                self.server.requests.append((number, request))
                for step in self.server.replies.pop(0):
                    if step is HANG:
                        self.rfile.read()
                    if step in (HANG, CLOSE):
                        return
                    if isinstance(step, ssl.SSLContext):
                        self.finish()
                        self.request = stack.enter_context(step.wrap_socket(self.request, server_side=True))
                        self.setup()
                    else:
                        self.wfile.write(step) if isinstance(step, bytes) else time.sleep(step)

    def _read_request(self):
        request = b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b""))
        if length := re.search(rb"(?i)content-length: (\d+)", request):
            return request + self.rfile.read(int(length[1]))
        while b"transfer-encoding: chunked" in request.lower():
            size = int(line := self.rfile.readline(), 16)
            request += line + self.rfile.read(size + 2)
            if not size:
                break
        return request


class Server(socketserver.ThreadingTCPServer):
    """Answers each request with the next of `replies`.

    A reply's steps are bytes, seconds, `HANG`, `CLOSE`, or a context with which to start TLS.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.origin = f"http://{self.address}"
        self.url = self.origin + CHAT
        self.play()

    def play(self, *replies):
        self.replies, self.requests, self.connections = list(replies), [], 0


@contextlib.contextmanager
def scripted_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def refusing_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def counts(recorder):
    """The feed logs its link when it is first asked, which would disturb the tests that read the log."""
    with mock.patch.object(logging.getLogger("asgi_recorder"), "disabled", True):
        return asyncio.run(call(recorder.app, "GET", "/stats")).json()["recorder"]


@contextlib.contextmanager
def hooked(faults=0, **options):
    """Yields a list, which has the records, oldest first, after the block. All of them must have ended."""
    recorder, records = Recorder(allow_local=True, token="made-up", **options), []
    with recorder.capture():
        yield records
    wait_until(lambda: not counts(recorder)["in_flight"], 5)
    records += sorted(asyncio.run(recorder.records()), key=lambda record: record.started_at)
    assert sum(counts(recorder)["dropped"].values()) == faults, counts(recorder)


@dataclass
class Raised:
    kind: type
    message: str


def outcome(client, url):
    try:
        return asyncio.run(client(url)) if inspect.iscoroutinefunction(client) else client(url)
    except Exception as error:
        return Raised(type(error), re.sub(r"0x[0-9a-f]+", "", str(error)))


def compare(server, client, *replies, raises=None, **options):
    """Both ends must see the same with and without the hooks, connections included. Returns the records."""
    server.play(*replies)
    expected = outcome(client, server.url), server.requests
    assert isinstance(expected[0], Raised) == bool(raises), expected[0]
    assert not raises or issubclass(expected[0].kind, raises), expected[0]
    wait_until(lambda: not server.replies, 5)
    server.play(*replies)
    with hooked(**options) as records:
        seen = outcome(client, server.url), server.requests
        wait_until(lambda: not server.replies, 5)
    assert seen == expected, f"{seen}\n{expected}"
    return records
