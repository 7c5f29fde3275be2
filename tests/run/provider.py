"""A mock of the providers, as a program. It runs in a network of its own, and so can have their names and ports.

python -m tests.run.provider FOLDER

It writes each request that it gets, as it was sent, to FOLDER/seen.jsonl. Offered a shell, it calls that once, and
then says "hello".
"""

import asyncio
import contextlib
import json
import ssl
import sys
from pathlib import Path

import h11
import trustme
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from tests.run import replies
from tests.sockets.models import voice_model

PROVIDERS = (
    *("api.openai.com", "api.anthropic.com", "generativelanguage.googleapis.com", "chatgpt.com"),
    *("bedrock-runtime.us-east-1.amazonaws.com", "api.cohere.com", "api.writer.com"),
)
OTHERS = ("gateway.corp.example", "files.corp.example", "github.com")
UNTRUSTED, WANTS_CERTIFICATE = "api.mistral.ai", "api.groq.com"
HOSTS = dict.fromkeys((*PROVIDERS, *OTHERS), "127.0.0.2") | {UNTRUSTED: "127.0.0.3", WANTS_CERTIFICATE: "127.0.0.4"}
LOCAL = "http://127.0.0.1:11434"
COMPANY_PROXY, PROXY_LOGIN = "127.0.0.1:3128", b"Basic bWU6cEBzcw=="  # me:p@ss

folder = Path()


def note(**seen):
    with (folder / "seen.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)


async def serve_http(reader, writer):
    connection = h11.Connection(h11.SERVER, 2**20)

    async def next_event():
        while (event := connection.next_event()) is h11.NEED_DATA:
            if connection.they_are_waiting_for_100_continue:
                writer.write(connection.send(h11.InformationalResponse(status_code=100, headers=[])))
            connection.receive_data(await reader.read(2**16))
        return event

    with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
        while isinstance(request := await next_event(), h11.Request):
            body = b""
            while isinstance(event := await next_event(), h11.Data):
                body += event.data
            headers = [(name.decode(), value.decode()) for name, value in request.headers.raw_items()]
            target, host = request.target.decode(), dict(request.headers)[b"host"].decode()
            note(host=host, method=request.method.decode(), target=target, headers=headers, body=body.decode("latin-1"))
            if dict(request.headers).get(b"upgrade", b"").lower() == b"websocket":
                return await serve_websocket(reader, writer, host, target, headers)
            status, kind, chunks = replies.to(target, dict(request.headers), body)
            reply = h11.Response(status_code=status, headers=[("Content-Type", kind), ("X-Mixed-Case", "kept")])
            writer.write(connection.send(reply))
            for chunk in chunks:
                if chunk is replies.BREAK:
                    return None
                if chunk is replies.WAIT:
                    while not (folder / "go").exists():
                        await asyncio.sleep(0.01)
                else:
                    writer.write(connection.send(h11.Data(chunk)))
                    await asyncio.sleep(0.002)
            writer.write(connection.send(h11.EndOfMessage()))
            if connection.our_state is h11.MUST_CLOSE:
                break
            connection.start_next_cycle()
    return None


async def serve_websocket(reader, writer, host, target, headers):
    protocol = ServerProtocol(extensions=[ServerPerMessageDeflateFactory()], max_size=None)
    protocol.receive_data("\r\n".join([f"GET {target} HTTP/1.1", *map(": ".join, headers), "", ""]).encode())
    protocol.send_response(protocol.accept(protocol.events_received()[0]))
    message, count, voice = b"", 0, voice_model(*target.partition("?")[::2])
    for event in voice.greet() if voice else ():
        protocol.send_text(json.dumps(event).encode())
    while b"" not in (pieces := protocol.data_to_send()):
        writer.write(b"".join(pieces))
        if not (data := await reader.read(2**16)):
            return
        protocol.receive_data(data)
        for frame in protocol.events_received():
            message += frame.data if frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT) else b""
            if frame.fin and message:
                facts = [("is-compressed", str(bool(protocol.extensions)))]
                note(host=host, method="MESSAGE", target=target, headers=facts, body=message.decode("latin-1"))
                asked, count = json.loads(message), count + 1
                for event in voice.take(asked) if voice else replies.socket_events(headers, asked, count):
                    protocol.send_text(json.dumps(event).encode())
                message = b""
    writer.write(b"".join(pieces))


async def serve_company_proxy(reader, writer):
    async def pipe(source, sink):
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(2**16):
                sink.write(data)

    head = await reader.readuntil(b"\r\n\r\n")
    method, target, _ = head.decode().split(" ", 2)
    note(host="company proxy", method=method, target=target, headers=[], body=head.decode())
    if PROXY_LOGIN not in head:
        writer.write(b"HTTP/1.1 407 Who?\r\ncontent-length: 0\r\n\r\n")
        return writer.close()
    address = target.split("/")[2] if "/" in target else target
    host, _, port = address.partition(":")
    try:
        far_reader, far_writer = await asyncio.open_connection(host, int(port or 80))
    except OSError:
        return writer.close()
    if method == "CONNECT":
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:
        far_writer.write(head.replace(f"http://{address}".encode(), b"", 1))
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
    return None


def tls(authority, *names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    return context


async def main():
    company = trustme.CA(organization_name="the company")
    company.cert_pem.write_to_path(folder / "company.pem")
    company.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    usual, mutual = tls(company, *PROVIDERS, *OTHERS, "127.0.0.2"), tls(company, WANTS_CERTIFICATE)
    mutual.verify_mode = ssl.CERT_REQUIRED
    company.configure_trust(mutual)
    servers = [
        await asyncio.start_server(serve_http, "127.0.0.2", 443, ssl=usual),
        await asyncio.start_server(serve_http, "127.0.0.3", 443, ssl=tls(trustme.CA(), UNTRUSTED)),
        await asyncio.start_server(serve_http, "127.0.0.4", 443, ssl=mutual),
        await asyncio.start_server(serve_http, "127.0.0.2", 80),
        await asyncio.start_server(serve_http, "127.0.0.1", 11434),
        await asyncio.start_server(serve_company_proxy, "127.0.0.1", 3128),
        await asyncio.start_server(serve_company_proxy, "127.0.0.2", 3129, ssl=usual),
    ]
    print(len(servers), "servers are ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    asyncio.run(main())
