"""Whose TLS `run` reads, whom it trusts, whom it serves, and through which proxies it goes."""

import json
import re
import shlex
import ssl
from pathlib import Path

import certifi
import pytest

from tests.run.network import RUN, chat, curl
from tests.run.provider import COMPANY_PROXY, LOCAL, PROXY_LOGIN, UNTRUSTED, WANTS_CERTIFICATE
from tests.support.apis import said
from tests.support.parts import program

OPENAI, GATEWAY = "https://api.openai.com", "https://gateway.corp.example"
ROOTS = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
SCRIPT = f"""
import os, socket, ssl, sys, urllib.parse, base64
BODY = {chat("raw")!r}.encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\\r\\nhOsT: any\\r\\nContent-Length:  %d\\r\\n\\r\\n" % len(BODY) + BODY

def tunnel(address, has_login=True):
    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    login = base64.b64encode(f"{{proxy.username}}:{{proxy.password}}".encode())
    connection = socket.create_connection((proxy.hostname, proxy.port))
    line = b"Proxy-Authorization: Basic %b\\r\\n" % login if has_login else b""
    connection.sendall(b"CONNECT %b HTTP/1.1\\r\\n%b\\r\\n" % (address.encode(), line))
    assert connection.recv(999).startswith(b"HTTP/1.1 200")
    return connection

def secure(host, *protocols, **options):
    context = ssl.create_default_context()
    context.set_alpn_protocols(protocols)
    return context.wrap_socket(tunnel(host + ":443", **options), server_hostname=host)

def ask(connection, times=1):
    connection.sendall(REQUEST * times)
    reply = b""
    while reply.count(b"\\r\\n0\\r\\n\\r\\n") < times:
        reply += connection.recv(9999) or sys.exit("it closed")
    return "asgi-recorder" in str(connection.getpeercert()["issuer"]) if hasattr(connection, "getpeercert") else None
"""


def is_read(shell, *hosts, flags=()):
    """For each host, whether the certificate that the program saw was ours. Also what `run` said."""
    out, err = shell.run(*flags, "python", "-c", f"{SCRIPT}\nfor host in {hosts!r}: print(ask(secure(host)))")
    return [line == "True" for line in out.split()], err


def test_the_summary_names_the_calls_that_could_not_be_read(shell):
    _, err = shell.run("sh", "-c", f"{curl('hi')} && curl -sS {OPENAI}/v1/videos -d private")
    assert "the totals leave out 1 call that could not be read (1 to api.openai.com/v1/videos)" in err
    assert len(shell.records()) == 1 and shell.cli("runs")[0]["unread"]["count"] == 1


def test_each_such_call_from_python_is_counted_once_with_or_without_the_proxy(shell):
    script = f"""
import asyncio, aiohttp, httpx

async def without_proxy():
    async with aiohttp.ClientSession() as client:
        await client.post("{OPENAI}/v1/videos", data=b"private" * 100_000)

asyncio.run(without_proxy())
httpx.post("{OPENAI}/v1/videos", content=b"private")
"""
    _, err = shell.run("python", "-c", script)
    assert "2 calls that could not be read (2 to api.openai.com/v1/videos)" in err


def test_tls_is_read_only_to_providers_exported_base_urls_and_hosts_that_are_named(shell):
    hosts = ("api.openai.com", "gateway.corp.example", "files.corp.example", "github.com")
    read, said = is_read(shell, *hosts)
    assert read == [True, False, False, False] and len(shell.records()) == 1
    assert re.findall(r"--intercept (\S+)", said) == ["gateway.corp.example"]
    assert said.count("watching model calls to the known providers") == 1

    read, said = is_read(shell, *hosts, flags=("--intercept", "*.CORP.example", "--intercept", "other.example"))
    assert read == [True, True, True, False] and "add --intercept" not in said
    assert "watching model calls to *.CORP.example, other.example, the known providers" in said

    shell.env |= {"ANTHROPIC_BASE_URL": f"{GATEWAY}/anthropic", "JIRA_BASE_URL": "https://files.corp.example"}
    assert is_read(shell, *hosts)[0] == [True, True, False, False]


def test_the_hosts_of_cohere_and_writer_are_read(shell):
    assert is_read(shell, "api.cohere.com", "api.writer.com")[0] == [True, True]


def test_with_no_call_seen_any_host_that_is_not_well_known_is_named(shell):
    said = shell.both("sh", "-c", f"{curl('a', 'https://files.corp.example')}; {curl('b', 'https://github.com')}")
    assert "no model calls were seen" in said and re.findall(r"--intercept (\S+)", said) == ["files.corp.example"]


def test_no_base_url_is_set_or_changed_and_no_key_is_written(shell):
    shell.env["OPENAI_BASE_URL"] = f"{LOCAL}/v1"
    show = (
        f'{curl("a")} >/dev/null; env -0; cat "$(dirname "$SSL_CERT_FILE")"/*.* >files; cp "$SSL_CERT_FILE" roots.pem'
    )
    direct = dict(line.split("=", 1) for line in shell.direct("sh", "-c", "env -0")[0].split("\0")[:-1])
    authorities = set()
    for _ in range(2):
        env = dict(line.split("=", 1) for line in shell.run("sh", "-c", show)[0].split("\0")[:-1])
        assert {name for name in env | direct if env.get(name) != direct.get(name)} == {
            *("HTTPS_PROXY", "HTTP_PROXY", "http_proxy", *ROOTS, "DENO_CERT"),
            *("PYTHONPATH", "NODE_OPTIONS", "_ASGI_RECORDER_RUN"),
        }
        assert "PRIVATE" not in (shell.folder / "files").read_text() and not Path(env["SSL_CERT_FILE"]).parent.exists()
        roots = ssl.create_default_context(cafile=shell.folder / "roots.pem").get_ca_certs()
        names = {str(root["subject"]) for root in roots}
        assert [name for name in names if "the company" in name]
        ours = {name for name in names if "asgi-recorder" in name}
        assert ours and not ours & authorities
        authorities |= ours


def test_with_no_roots_of_the_users_the_public_ones_stay(shell):
    for name in ROOTS:
        del shell.env[name]
    shell.run("sh", "-c", 'cp "$SSL_CERT_FILE" a.pem; cp "$REQUESTS_CA_BUNDLE" b.pem')
    public = set(ssl.create_default_context(cafile=certifi.where()).get_ca_certs(True))
    for name in ("a.pem", "b.pem"):
        assert set(ssl.create_default_context(cafile=shell.folder / name).get_ca_certs(True)) > public


@pytest.mark.parametrize("form", ["folder", "crlf", "bom"])
def test_a_companys_ca_is_found_as_people_keep_it(shell, form):
    text = Path(shell.network.company_ca).read_text()
    for name in ROOTS:
        del shell.env[name]
    if form == "folder":
        (shell.folder / "company.pem").write_text(text)
        shell.direct(program("openssl"), "rehash", ".")
        shell.env["SSL_CERT_DIR"] = str(shell.folder)
    else:
        text = "# Büro\r\n" + text.replace("\n", "\r\n") if form == "crlf" else "\ufeff" + text
        shell.env["CURL_CA_BUNDLE"] = str(shell.folder / shell.write("company.crt", text))
    shell.both("sh", "-c", f"{curl('read')} && {curl('tunnelled', GATEWAY)}")
    assert shell.texts() == ["read"]


def test_a_server_is_accepted_by_exactly_the_clients_that_would_have_accepted_it(shell):
    """Only Python's requests has the company's CA here."""
    del shell.env["SSL_CERT_FILE"], shell.env["NODE_EXTRA_CA_CERTS"]
    post = f"import requests; print(requests.post('{OPENAI}/v1/chat/completions', {chat('requests')!r}).status_code)"
    shell.both("sh", "-c", f"python -I -c {shlex.quote(post)}; {curl('curl')}; echo $?")
    assert (shell.out, len(shell.seen), shell.texts()) == ("200\n60\n", 1, ["requests"])


def test_a_certificate_that_we_cannot_verify_is_left_to_the_program(shell):
    server = f"https://{UNTRUSTED}"
    said = shell.both("sh", "-c", f"{curl('refused', server)}; echo $?; {curl('accepted', server, '--insecure')}")
    assert shell.out.startswith("60\n{") and len(shell.seen) == 1 and shell.records() == []
    assert f"calls to {UNTRUSTED} were tunnelled and not recorded, since its certificate could not be verified" in said


def test_a_server_that_wants_a_clients_certificate_gets_it(shell):
    login = ("--cert", str(shell.network.folder / "client.pem"))
    said = shell.both("sh", "-c", curl("mutual", f"https://{WANTS_CERTIFICATE}", *login))
    assert "hello" in shell.out and "it asks for a client's certificate" in said


def test_a_client_that_speaks_only_http2_is_tunnelled(shell):
    out, said = shell.run(
        "python", "-c", f"{SCRIPT}\nprint(ask(secure('api.openai.com', 'h2')), ask(secure('api.openai.com')))"
    )
    assert out == "False True\n" and "speaks only HTTP/2" in said


def test_after_a_client_has_refused_our_certificate_its_host_is_tunnelled(shell):
    pinned = curl("pinned", OPENAI, "--cacert", shell.network.company_ca, "-o", "/dev/null")
    other = curl("other", "https://chatgpt.com", "-o", "/dev/null")
    out, said = shell.run("sh", "-c", f"{pinned}; echo $?; {pinned}; echo $?; {other}")
    assert (out, shell.texts()) == ("60\n0\n", ["other"])
    assert "calls to api.openai.com were tunnelled and not recorded, since a client refused the certificate" in said


def test_a_client_that_refuses_by_hanging_up_is_tunnelled_and_others_are_still_read(shell):
    script = f"""{SCRIPT}
secure("api.openai.com").close()
print(ask(secure("api.openai.com")), flush=True)
os.system({curl("curl", OPENAI, "-o", "/dev/null")!r})
"""
    out, said = shell.run("python", "-c", script)
    assert (out, shell.texts()) == ("False\n", ["curl"]) and "a client refused" in said


def test_pipelined_requests_plain_http_in_a_tunnel_and_a_client_with_no_login(shell):
    script = f"""{SCRIPT}
print(ask(secure("api.openai.com"), 3), ask(tunnel("127.0.0.1:11434")), ask(secure("chatgpt.com", has_login=False)))
"""
    assert shell.run("python", "-c", script)[0] == "True None True\n"
    assert [one["headers"][0] for one in shell.network.take_seen()] == [["hOsT", "any"]] * 5
    assert [record.upstream for record in shell.records()] == [
        *["api.openai.com:443"] * 3,
        *("127.0.0.1:11434", "chatgpt.com:443"),
    ]


def test_a_client_that_leaves_its_tls_to_the_proxy(shell):
    def through_proxy(host):
        return curl(host, "http://unused", "--request-target", f"https://{host}/v1/chat/completions", "-o", "/dev/null")

    out, _ = shell.run("sh", "-c", f"{through_proxy('api.openai.com')}; echo $?; {through_proxy(UNTRUSTED)}; echo $?")
    assert out == "0\n56\n" and [one["target"] for one in shell.network.take_seen()] == ["/v1/chat/completions"]


@pytest.mark.parametrize("server", [OPENAI, LOCAL])
def test_no_chunk_is_held_back(shell, server):
    with shell.started(*RUN, "sh", "-c", curl("slow", server, "--no-buffer", user="slow")) as process:
        assert "so far" in process.stdout.readline()
        (shell.network.folder / "go").touch()
        assert process.wait(60) == 0
    assert [said(record) for record in shell.records()] == ["so far and the rest"]


def test_a_stranger_is_not_served(shell):
    with shell.started(*RUN, "sh", "-c", 'echo "$HTTPS_PROXY"; read go') as process:
        address = process.stdout.readline().strip().rpartition("@")[2]
        assert address.startswith("127.0.0.1:")
        for server, login in ((OPENAI, ""), (LOCAL, ""), (OPENAI, "https:guess@")):
            flags = ("--proxy", f"http://{login}{address}", "-o", "/dev/null", "-w", "%{http_connect} %{http_code}")
            assert "407" in shell.direct("sh", "-c", curl("stranger", server, *flags) + "; true")[0]
        assert "the proxy refused 3 connections from outside this run" in process.communicate("\n", 60)[1]
    assert shell.network.take_seen() == shell.records() == []


@pytest.mark.parametrize("proxy", [f"http://me:p%40ss@{COMPANY_PROXY}", "https://me:p%40ss@127.0.0.2:3129"])
def test_the_users_own_proxy_is_used_with_its_login_but_for_its_exceptions(shell, proxy):
    shell.env |= {
        "HTTPS_PROXY": proxy,
        "http_proxy": proxy,
        "NO_PROXY": "localhost, 127.0.0.0/24,.chatgpt.com,github.com",
    }
    servers = (OPENAI, GATEWAY, "http://files.corp.example", "https://chatgpt.com", "https://github.com", LOCAL)
    shell.both(
        "sh", "-c", " && ".join(curl(server, server, "--proxy-cacert", shell.network.company_ca) for server in servers)
    )
    through = [one for one in shell.seen if one["host"] == "company proxy"]
    plain = "http://files.corp.example/v1/chat/completions"
    assert [one["target"] for one in through] == ["api.openai.com:443", "gateway.corp.example:443", plain]
    assert all(PROXY_LOGIN.decode() in one["body"] for one in through)
    assert shell.texts() == sorted([OPENAI, "http://files.corp.example", "https://chatgpt.com", LOCAL])
    assert shell.run("sh", "-c", "echo $NO_PROXY")[0] == "github.com\n"


def test_a_proxy_that_refuses_or_is_down_is_named_without_its_password(shell):
    for proxy, words in ((COMPANY_PROXY, "with status 407"), ("127.0.0.1:9", "connection refused")):
        shell.env["HTTPS_PROXY"] = f"http://me:hunter2@{proxy}"
        said = shell.run("sh", "-c", curl("a"), code=56)[1]
        assert re.search(f"api.openai.com could not be reached: .*{words}", said) and "hunter2" not in said


@pytest.mark.parametrize(
    ("env", "dotenv", "words"),
    [
        ({"ALL_PROXY": "socks5://me:hunter2@127.0.0.1:9"}, "", "ALL_PROXY is not an http:// or https:// proxy"),
        ({}, f"\ufeffexport HTTPS_PROXY='http://{COMPANY_PROXY}'\r\n", "HTTPS_PROXY is set in .env"),
    ],
)
def test_a_proxy_that_ours_would_displace_is_left_alone(shell, env, dotenv, words):
    shell.env |= env
    shell.write(".env", dotenv)
    post = f"import urllib3; urllib3.request('POST', '{OPENAI}/v1/chat/completions', body={chat('hooked')!r})"
    said = shell.both("sh", "-c", f"env | grep -i -e _proxy -e _cert | sort; python -c {shlex.quote(post)}")
    assert said.count(words) == 2 and "hunter2" not in said and shell.texts() == ["hooked"]


def test_proxy_records_a_websocket_too(shell):
    script = f"""
import json, subprocess, sys
from websockets.sync.client import connect
command = [sys.executable, "-m", "asgi_recorder", "proxy", "{LOCAL}", "--port", "0", "--save", "saved.jsonl"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
    with connect(proxy.stderr.readline().split()[-1].replace("http", "ws") + "/v1/responses") as socket:
        for _ in range(2):
            socket.send(json.dumps({{"type": "response.create", "model": "m", "input": "hi"}}))
            while json.loads(socket.recv())["type"] != "response.completed":
                pass
    proxy.terminate()
"""
    shell.direct("python", "-c", script)
    records = [json.loads(line) for line in (shell.folder / "saved.jsonl").read_text().splitlines()]
    assert [(one["transport"], one["direction"], one["state"]) for one in records] == [
        ("websocket", "inbound", "completed")
    ] * 2
    assert shell.network.take_seen()[-1]["headers"] == [["is-compressed", "True"]]
