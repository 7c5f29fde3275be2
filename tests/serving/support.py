"""The proxy as a process, and the bytes of replies."""

import contextlib
import subprocess
import sys

import httpx2

from asgi_recorder.client import Client
from tests.support.parts import program
from tests.support.servers import spawn, wait_until

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def whole(body=b"ok", *headers, status=b"200 OK"):
    return b"\r\n".join([b"HTTP/1.1 " + status, b"content-length: %d" % len(body), *headers, b"", body])


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextlib.contextmanager
def proxy_to(upstream, *flags, env=None):
    command = (sys.executable, "-m", "asgi_recorder", "proxy", upstream, "--port", "{port}", *flags)
    with (
        spawn(*command, env=env) as proxy,
        Client(proxy.url) as feed,
        httpx2.Client(base_url=proxy.url, trust_env=False, timeout=60) as http,
    ):
        wait_until(lambda: "dashboard" in proxy.output, 60)
        proxy.feed, proxy.http = feed, http
        proxy.last = lambda: wait_until(lambda: [r for r in feed.records(limit=1) if r.state != "in_flight"])[0]
        yield proxy


def self_signed(folder):
    """The files of a key and of its certificate for 127.0.0.1."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*make, *names], check=True, capture_output=True)
    return key, certificate
