"""What a user of one extra does. It runs in that user's environment, so it imports nothing from the checkout."""

import asyncio
import contextlib
import importlib
import json
import queue
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from asgi_recorder import Recorder, RecorderMiddleware, playback

BIN = Path(sys.executable).parent
ASKED = b'{"model": "m", "messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}'


async def host(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    body = b'data: {"choices":[{"delta":{"content":"Paris"}}]}\n\ndata: [DONE]\n\n'
    await send({"type": "http.response.body", "body": body})


async def call(app, method, path):
    sent, incoming = [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": ASKED})

    async def send(message):
        sent.append(message)

    headers = [(b"authorization", b"Bearer t")]
    await app(
        {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}, incoming.get, send
    )
    assert sent[0]["status"] == 200, sent
    return b"".join(message.get("body", b"") for message in sent).decode()


def record_and_get(route="", **options):
    app = RecorderMiddleware(host, recorder=Recorder(token="t", **options))
    asyncio.run(call(app, "POST", "/v1/chat/completions"))
    return asyncio.run(call(app, "GET", f"/engines/requests{route}"))


def run(*command):
    return subprocess.run([BIN / command[0], *command[1:]], capture_output=True, text=True)


@contextlib.contextmanager
def serving(ready, *command):
    with subprocess.Popen(
        [BIN / command[0], *command[1:]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            assert any(ready in line for line in process.stdout), "the server ended"
            yield
        finally:
            process.terminate()


def core(_):
    assert "Paris" in record_and_get() and "<title>" in record_and_get("/ui") and record_and_get("/ui/main.js")
    for command, extra in (("asgi-recorder", "cli"), ("gguf-engine", "engine")):
        result = run(command, "--help")
        assert result.returncode and result.stderr.count("\n") == 1 and f"[{extra}]" in result.stderr, result
    attempts = [
        ("client", lambda: importlib.import_module("asgi_recorder.client")),
        ("client", lambda: importlib.import_module("asgi_recorder.transport")),
        ("engine", lambda: importlib.import_module("gguf_engine").create_app("model.gguf")),
        ("redis", lambda: Recorder(redis_url="unix:///nonexistent")),
        ("postgres", lambda: Recorder(database="postgresql:///none?host=/nonexistent")),
        ("prometheus", lambda: Recorder(metrics=True)),
        ("otel", lambda: Recorder(otel=True)),
        ("cost", lambda: Recorder(cost=True)),
    ]
    for extra, attempt in attempts:
        try:
            attempt()
        except ImportError as error:
            assert f"asgi-recorder[{extra}]" in str(error) and "\n" not in str(error), error
        else:
            raise AssertionError(f"it worked without [{extra}]")


def client(given):
    import httpx2

    from asgi_recorder.client import Client
    from asgi_recorder.transport import RecordingTransport

    recorder = Recorder()
    with httpx2.Client(transport=RecordingTransport(recorder)) as http, Client(given["service"]) as feed:
        http.post(given["service"] + "/v1/chat/completions", content=ASKED)
        assert feed.records()[-1].request == asyncio.run(recorder.records())[0].request == ASKED.decode()


def post(port):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", ASKED, {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request) as reply:
        return reply.read().decode()


def cli(given):
    with serving(b"/ui", "asgi-recorder", "proxy", given["service"], "--port", given["port"]):
        assert "hello" in retrying(lambda: post(given["port"]))
        assert "capital of France" in run("asgi-recorder", "list", "--url", f"http://127.0.0.1:{given['port']}").stdout
    # Neither client uses the proxy, so only the wheel's hooks can see their calls.
    url = f"{given['service']}/v1/chat/completions"
    in_python = f"import httpx2; httpx2.post({url!r}, content={ASKED!r}, trust_env=False)"
    in_node = f"fetch({url!r}, {{method: 'POST', body: {ASKED.decode()!r}}}).then((reply) => reply.text())"
    for command in ((sys.executable, "-c", in_python), ("node", "-e", in_node)):
        assert ": 1 call; " in run("asgi-recorder", "run", "--database", "none", "--", *command).stderr


def engine(given, model="model", *flags):
    with serving(b"/ui", "gguf-engine", "serve", given[model], "--port", given["port"], "--threads", "1", *flags):
        assert "Paris" in retrying(lambda: post(given["port"]))


def ctransformers(given):
    engine(given, "old_model", "--backend", "ctransformers")


def redis(given):
    record_and_get(redis_url=given["redis"], redis_prefix=given["port"])
    assert json.loads(record_and_get(redis_url=given["redis"], redis_prefix=given["port"]))[0]["count"] == 2


def postgres(given):
    before = json.loads(record_and_get(database=given["postgres"]))[0]["count"]
    assert json.loads(record_and_get("/conversations", database=given["postgres"]))
    assert json.loads(record_and_get(database=given["postgres"]))[0]["count"] > before


def prometheus(_):
    assert 'state="completed"' in record_and_get("/metrics", metrics=True)


def otel(_):
    from opentelemetry import trace

    started = queue.Queue()

    class Tracer(trace.NoOpTracer):
        def start_span(self, name, *arguments, **options):
            started.put(name)
            return trace.INVALID_SPAN

    class Provider(trace.TracerProvider):
        def get_tracer(self, *arguments, **options):
            return Tracer()

    trace.set_tracer_provider(Provider())
    record_and_get(otel=True)
    assert started.get(timeout=60) == "chat m"


def cost(_):
    async def priced(scope, receive, send):
        reply = {"model": "gpt-4o", "choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    recorder = Recorder(cost=True)
    asyncio.run(call(RecorderMiddleware(priced, recorder=recorder), "POST", "/v1/chat/completions"))
    assert 0 < asyncio.run(recorder.records())[0].cost < 1


def cassettes(_):
    """This environment has no HTTP library to call with, so an error shows that the YAML is read."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chat.yaml")
        path.write_text("interactions:\n- request: {}\nversion: 1\n")
        try:
            with playback(path, "play"):
                raise AssertionError("the cassette was not read")
        except ValueError as error:
            assert "its interaction 1 cannot be read" in str(error)


def everything(given):
    for use in (client, cli, engine, redis, postgres, prometheus, otel, cost, cassettes):
        use(given)


def retrying(attempt):
    for _ in range(600):
        try:
            return attempt()
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.1)
    raise AssertionError("nothing listens")


if __name__ == "__main__":
    globals()[sys.argv[1]](json.loads(sys.argv[2]))
