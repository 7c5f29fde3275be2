"""`run`'s proxy behind an HTTP proxy of the test's own, which connects only to the test's own server."""

import asyncio
import base64
import contextlib

import httpx2
import pytest

from asgi_recorder import Recorder
from asgi_recorder._serving.gateway import Gateway
from asgi_recorder._serving.tunnel import upstream_for
from asgi_recorder._serving.upstream import Upstream
from tests.serving.support import self_signed
from tests.support.asgi import CHAT, chat_reply, host, question
from tests.support.servers import free_port, serve

LOGIN = b"proxy-authorization: Basic " + base64.b64encode(b"me:p@ss")


@contextlib.asynccontextmanager
async def http_proxy(port):
    """Yields its address and the heads that it has read."""
    heads, tasks = [], []

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle(reader, writer):
        tasks.append(asyncio.current_task())
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        if LOGIN not in head:
            writer.write(b"HTTP/1.1 407 Who?\r\ncontent-length: 0\r\n\r\n")
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads
        await asyncio.gather(*tasks)


async def ask_twice(url, environ):
    upstreams, recorder = {}, Recorder(path=None)
    with serve(Gateway(upstreams, recorder)) as ours:
        upstreams[httpx2.URL(ours).port] = upstream_for(url, environ)
        async with httpx2.AsyncClient(trust_env=False) as client:
            return [await client.post(ours + CHAT, content=question()) for _ in range(2)], await recorder.records()


async def test_https_goes_through_one_tunnel_and_its_certificate_is_checked(tmp_path, monkeypatch):
    key, certificate = self_signed(tmp_path)
    with serve(host(), ssl_keyfile=key, ssl_certfile=certificate) as url:
        port, url = httpx2.URL(url).port, url.replace("http:", "https:")
        async with http_proxy(port) as (proxy, heads):
            environ = {"HTTPS_PROXY": f"http://me:p%40ss@{proxy}"}
            replies, _ = await ask_twice(url, environ)
            assert replies[0].status_code == 502 and "certificate" in replies[0].text
            replies, _ = await ask_twice(url, {"https_proxy": proxy})
            assert replies[0].status_code == 502 and "refused the tunnel: status 407" in replies[0].text

            heads.clear()
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            replies, records = await ask_twice(url, environ)
    assert [reply.content for reply in replies] == [chat_reply()] * 2
    assert [head.split()[:2] for head in heads] == [[b"CONNECT", f"127.0.0.1:{port}".encode()]]
    assert [record.upstream for record in records] == [f"127.0.0.1:{port}"] * 2


async def test_plain_http_is_asked_of_the_proxy_by_its_whole_url():
    with serve(host()) as url:
        async with http_proxy(httpx2.URL(url).port) as (proxy, heads):
            replies, _ = await ask_twice("http://model.invalid:81", {"http_proxy": f"me:p%40ss@{proxy}"})
    assert replies[1].content == chat_reply()
    assert heads[0].startswith(f"POST http://model.invalid:81{CHAT} HTTP/1.1\r\nhost: model.invalid:81\r\n".encode())


async def test_a_proxy_that_is_down_is_named_without_its_password():
    proxy = f"127.0.0.1:{free_port()}"
    replies, records = await ask_twice("https://model.invalid", {"ALL_PROXY": f"http://me:hunter2@{proxy}"})
    assert f"the proxy {proxy} cannot be reached: connection refused" in replies[0].text
    assert records[0].state == "failed" and "hunter2" not in replies[0].text


@pytest.mark.parametrize(
    ("url", "exceptions", "is_direct"),
    [
        ("https://api.model.invalid", "other.invalid", False),
        ("https://api.model.invalid", "other.invalid, .model.invalid", True),
        ("https://api.model.invalid", "*.model.invalid", True),
        ("https://api.model.invalid", "api.model.invalid:443", True),
        ("https://api.model.invalid", "*", True),
        ("https://192.0.2.7", "192.0.2.0/24", True),
        ("https://192.0.2.7", "192.0.2.128/25", False),
        ("http://localhost:11434", "", True),
    ],
)
def test_no_proxy(url, exceptions, is_direct):
    upstream = upstream_for(url, {"ALL_PROXY": "proxy.invalid:3128", "NO_PROXY": exceptions})
    assert (type(upstream) is Upstream) == is_direct


def test_a_proxy_of_another_kind_is_not_gone_around():
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY is not an http:// proxy$"):
        upstream_for("https://model.invalid", {"HTTPS_PROXY": "socks5://me:hunter2@proxy.invalid"})
