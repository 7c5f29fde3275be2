"""A client gets through the proxy what it gets directly, and no POST is sent twice."""

import contextlib
import socket
import socketserver
import ssl
import struct
import threading
import time

import httpx2
import pytest

from tests.serving.support import STREAM, chunked, proxy_to, self_signed, whole
from tests.support.asgi import CHAT, question
from tests.support.servers import wait_until

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n"
BODY = chunked(b"ok") + chunked(b"")

ACCEPTED = {
    "bare LF": b"HTTP/1.1 200 OK\nx-note: a\ncontent-length: 2\n\nok",
    "mixed line ends": OK + b"x-note: a\ncontent-length: 2\r\n\nok",
    "bare LF before chunks": b"HTTP/1.1 200 OK\ntransfer-encoding: chunked\n\n" + BODY,
    "length twice": whole(b"ok", b"Content-Length: 2"),
    "length as a list": OK + b"content-length: 2, 2\r\n\r\nok",
    "length after chunked": CHUNKED + b"content-length: 99\r\n\r\n" + BODY,
    "length before chunked": OK + b"content-length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n" + BODY,
    "folded header": whole(b"ok", b"x-note: a", b"  b", b"\tc"),
    "space after a chunk's size": CHUNKED + b"\r\n1 \r\no\r\n1\t\r\nk\r\n0 \r\n\r\n",
    "bare LF in trailers": CHUNKED + b"\r\n2\r\nok\r\n0\r\nx: y\n\n",
    "control character in a header": whole(b"ok", b"x-other: a\x01b"),
    "bytes after the reply": whole() + b"\r\nmore",
    "odd interim reply": b"HTTP/1.1 100 Continue\n\n" + whole(),
}
REGULAR = {
    "no reason phrase": b"HTTP/1.1 200\r\ncontent-length: 2\r\n\r\nok",
    "chunk extension": CHUNKED + b"\r\n2;a=b\r\nok\r\n0\r\n\r\n",
    "header that is not ASCII": whole(b"ok", b"x-note: \xe9"),
    "304 with a length": b"HTTP/1.1 304 Not Modified\r\ncontent-length: 5\r\n\r\n",
}
REFUSED = {
    "two lengths": whole(b"ok", b"content-length: 1"),
    "length that is no number": OK + b"content-length: two\r\n\r\nok",
    "another coding": OK + b"transfer-encoding: gzip, chunked\r\n\r\n" + BODY,
    "space before a colon": whole(b"ok", b"x-note : a"),
    "half a head": OK + b"content-le",
    "less than its length": OK + b"content-length: 9\r\n\r\nok",
    "bad chunk size": CHUNKED + b"\r\nzz\r\nok\r\n0\r\n\r\n",
    "no last chunk": STREAM + chunked(b"ok"),
    "nothing": b"",
}


class Upstream(socketserver.StreamRequestHandler):
    """Reads the head of each request, and leaves the rest to `server.act`, which returns whether to go on."""

    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            while line := self.rfile.readline():
                headers = dict(header.lower().split(b": ", 1) for header in iter(self.rfile.readline, b"\r\n"))
                self.length = int(headers.get(b"content-length", 0))
                self.server.seen.append((line.split()[0].decode(), self.client_address))
                if not self.server.act(self):
                    return

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.finish()
        self.connection.close()


def answering(reply, stays=True, step=2**20):
    def act(handler):
        handler.rfile.read(handler.length)
        for start in range(0, len(reply), step):
            handler.wfile.write(reply[start : start + step])
        return stays

    return act


@contextlib.contextmanager
def running(tls=None, env=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Upstream) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.daemon_threads, server.seen = True, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        with proxy_to(server.url, env=env) as proxy:
            yield proxy, server
            assert proxy.output.count("\n") == 2, proxy.output
        server.shutdown()


@pytest.fixture(scope="module")
def pair():
    with running() as both:
        yield both


def result(url, body=b"{}"):
    try:
        reply = httpx2.post(url + CHAT, content=body, trust_env=False, timeout=60)
    except httpx2.TransportError:
        return "failed"
    return "failed" if reply.status_code == 502 else (reply.status_code, reply.headers.get("x-note"), reply.content)


@pytest.mark.parametrize("step", [1, 2**20])
@pytest.mark.parametrize("name", ACCEPTED | REGULAR | REFUSED)
def test_both_ways_give_the_same(pair, name, step):
    proxy, upstream = pair
    upstream.act = answering((ACCEPTED | REGULAR | REFUSED)[name], name not in REFUSED, step)
    direct = result(upstream.url)
    assert result(proxy.url) == direct and (direct == "failed") == (name in REFUSED)
    assert proxy.last().state == ("failed" if name in REFUSED else "completed")


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_irregular_reply_is_sent_on_well_framed_and_its_connection_is_not_reused(pair, name):
    proxy, upstream = pair
    upstream.act = answering(ACCEPTED[name])
    for _ in range(2):
        headers = proxy.http.get("/").headers
        assert headers.get_list("content-length") + headers.get_list("transfer-encoding") in (["2"], ["chunked"])
    assert upstream.seen[-1] != upstream.seen[-2]


@pytest.mark.parametrize("ending", [lambda handler: None, Upstream.reset], ids=["close", "reset"])
def test_a_post_that_was_read_is_not_sent_again(ending):
    with running() as (proxy, upstream):
        for method, times in (("POST", 1), ("PATCH", 1), ("GET", 2)):
            upstream.act, upstream.seen = answering(whole()), []
            proxy.http.post(CHAT, content=b"{}")
            upstream.act = lambda handler: (handler.rfile.read(handler.length), ending(handler))[1]
            assert proxy.http.request(method, CHAT, content=question()).status_code == 502
            assert [name for name, _ in upstream.seen[1:]] == [method] * times
            assert upstream.seen[0][1] == upstream.seen[1][1]


def test_an_upstream_that_closes_after_each_reply_without_saying_so_loses_no_post(pair):
    proxy, upstream = pair
    upstream.act = answering(whole(), stays=False)
    assert result(proxy.url)[0] == 200
    time.sleep(0.3)
    assert {proxy.http.post(CHAT, content=b"{}").status_code for _ in range(100)} == {200}


def test_a_close_that_came_late_is_not_taken_for_an_idle_timeout():
    def closing_after(seconds):
        return lambda handler: (answering(whole())(handler), time.sleep(seconds))[1]

    with running() as (proxy, upstream):
        upstream.act = closing_after(0.08)
        assert result(proxy.url)[0] == 200
        time.sleep(0.4)
        upstream.act = closing_after(0.02)
        assert {proxy.http.post(CHAT, content=b"{}").status_code for _ in range(20)} == {200}


@pytest.mark.parametrize("is_tls", [False, True])
def test_a_refusal_that_comes_before_the_upload_is_read_reaches_the_client(is_tls, tmp_path):
    key, certificate = self_signed(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with running(tls if is_tls else None, {"SSL_CERT_FILE": str(certificate)}) as (proxy, upstream):
        upstream.act = lambda handler: not handler.wfile.write(whole(b"large", status=b"413 Too Large"))
        results = [result(proxy.url, question("word " * 380_000)) for _ in range(40)]
        assert results == [(413, None, b"large")] * 40
        assert (proxy.last().state, proxy.last().status_code) == ("failed", 413)
        upstream.act = lambda handler: handler.wfile.write(whole(handler.rfile.read(handler.length)))
        assert result(proxy.url, body := bytes(range(256)) * 9000) == (200, None, body)


def test_a_client_that_resets_while_the_upstream_reads_nothing_ends_the_exchange(pair):
    proxy, upstream = pair
    release = threading.Event()
    upstream.act = lambda handler: not release.wait(120)
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=1) as client:
        client.sendall(b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99000000\r\n\r\n" % CHAT.encode())
        with pytest.raises(TimeoutError):
            for _ in range(99):
                client.sendall(b"x " * 500_000)
        wait_until(lambda: proxy.feed.records(state="in_flight"))
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert (proxy.last().state, proxy.last().status_code) == ("disconnected", 408)
    release.set()
