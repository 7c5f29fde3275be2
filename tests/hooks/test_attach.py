"""How the hooks go on and come off, and what they leave alone."""

import asyncio
import contextlib
import gc
import itertools
import subprocess
import sys
import textwrap

import aiohttp
import httpx
import httpx2
import pytest
import urllib3
import vcr
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor, HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asgi_recorder import Recorder
from asgi_recorder.client import Client
from tests.support.asgi import chat_reply, question, recorded, text_of
from tests.support.parts import ROOT
from tests.support.scripted import hooked, scripted_server, whole
from tests.support.servers import serve, wait_until

OPTIONS = {"verify": False, "trust_env": False}


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_attached():
    gc.collect()  # of the recorders that other tests made with `outbound=True`
    assert not hasattr(httpx2.Client._send_single_request, "__wrapped__")


def post(url, library=httpx2):
    if library is urllib3:
        with urllib3.PoolManager() as pool:
            return pool.request("POST", url, body=question()).data
    if library is aiohttp:
        return asyncio.run(post_with_aiohttp(url))
    return library.post(url, content=question(), **OPTIONS).content


async def post_with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.post(url, data=question()) as response:
        return await response.read()


def methods():
    classes = [httpx2.Client, httpx2.AsyncClient, httpx.Client, httpx.AsyncClient, aiohttp.BaseConnector]
    classes += [urllib3.HTTPConnectionPool, urllib3.HTTPResponse]
    return [{name: value for name, value in vars(kind).items() if callable(value)} for kind in classes], [
        *sys.meta_path
    ]


def run(code, *arguments):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, arguments)]
    ended = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.strip()


def test_no_library_is_imported_and_one_that_is_imported_later_is_hooked(server):
    code = """
        import asyncio, importlib.resources, importlib.util, sys
        finders = list(sys.meta_path)
        from asgi_recorder import Recorder
        recorder, url = Recorder(), sys.argv[1]
        assert sys.meta_path == finders

        async def post():
            async with aiohttp.ClientSession() as session, session.post(url) as response:
                await response.read()

        with recorder.capture() as calls:
            assert importlib.util.find_spec("httpx").loader.is_package("httpx")
            assert not {"httpx2", "httpx", "aiohttp", "urllib3"} & set(sys.modules)
            import aiohttp, httpx, httpx2, urllib3.util
            assert type(httpx.__loader__) is type(httpx.__spec__.loader) is type(asyncio.__loader__)
            assert importlib.resources.files("httpx").joinpath("py.typed").is_file()
            httpx.post(url, verify=False, trust_env=False)
            httpx2.post(url, verify=False, trust_env=False)
            urllib3.PoolManager().request("POST", url)
            asyncio.run(post())
        print(len(calls))
    """
    server.play(*[whole()] * 4)
    assert run(code, server.url) == "4"


def test_httpx_as_an_alias_of_httpx2_and_a_fork_while_another_thread_attaches(server):
    code = """
        import os, signal, sys, threading, types, warnings
        from asgi_recorder import Recorder
        warnings.filterwarnings("ignore", ".*fork")

        with Recorder().capture() as calls:
            import httpx2
            httpx2.alias_httpx()
            import httpx
            is_attaching = threading.Event()

            class Stuck(types.ModuleType):
                @property
                def __version__(self):
                    is_attaching.set()
                    threading.Event().wait()

            sys.modules["aiohttp"] = Stuck("aiohttp")
            threading.Thread(target=Recorder, kwargs={"outbound": True}, daemon=True).start()
            is_attaching.wait()
            del sys.modules["aiohttp"]
            if not (child := os.fork()):
                signal.alarm(60)
                with Recorder().capture() as inner:
                    httpx.post(sys.argv[1], verify=False, trust_env=False)
                print(len(calls), len(inner), flush=True)
                os._exit(0)
            print(os.waitpid(child, 0)[1], len(calls), flush=True)
            os._exit(0)
    """
    server.play(whole())
    assert run(code, server.url) == "1 1\n0 0"


def test_hooks_nest_and_come_off_with_the_last(server):
    before, first, second = methods(), Recorder(), Recorder()
    blocks = [contextlib.ExitStack() for _ in range(3)]
    for block, recorder in zip(blocks, (first, second, first), strict=True):
        block.enter_context(recorder.capture())
    server.play(*[whole()] * 4)
    for block in blocks:
        assert methods() != before
        post(server.url)
        block.close()
    post(server.url)
    assert methods() == before
    assert [len(asyncio.run(recorder.records())) for recorder in (first, second)] == [3, 2]


def test_a_patch_over_ours_stays_and_ours_below_it_records_nothing(server, monkeypatch):
    monkeypatch.setattr(httpx2.Client, "_send_single_request", httpx2.Client._send_single_request)
    server.play(whole(), whole())
    calls = []
    with Recorder().capture() as first:
        ours = httpx2.Client._send_single_request
        theirs = httpx2.Client._send_single_request = lambda *arguments: calls.append(1) or ours(*arguments)
    post(server.url)
    with Recorder().capture() as second:
        post(server.url)
    assert (len(calls), len(first), len(second), httpx2.Client._send_single_request) == (2, 0, 1, theirs)


@pytest.mark.parametrize(
    "change",
    [
        "httpx.__version__ = '1.0.dev3'",
        "httpx.__version__ = '0.9.5'",
        "del httpx.__version__",
        "del httpx.AsyncClient._send_single_request",
    ],
)
def test_a_version_that_is_not_known_is_left_alone_with_one_line(server, change):
    code = f"""
        import logging, sys, httpx, httpx2
        from asgi_recorder import Recorder
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        {change}
        for _ in range(2):
            with Recorder().capture() as calls:
                replies = [library.post(sys.argv[1], verify=False, trust_env=False) for library in (httpx, httpx2)]
            assert len(calls) == 1 and replies[0].content == replies[1].content
    """
    server.play(*[whole()] * 4)
    (line,) = run(code, server.url).splitlines()
    assert "calls through httpx " in line and "are not recorded" in line


def in_any_order(ours, theirs, call):
    """Makes a call after each step of the four orders. Yields whether we and they were on during it."""
    for starts, ends in itertools.product([(ours, theirs), (theirs, ours)], repeat=2):
        entered = {}
        try:
            for part in (*starts, *ends):
                if part in entered:
                    entered.pop(part).close()
                else:
                    entered[part] = contextlib.ExitStack()
                    entered[part].enter_context(part())
                call()
                yield ours in entered, theirs in entered
        finally:
            for stack in entered.values():
                stack.close()


@pytest.fixture(scope="module")
def instrumentors(tmp_path_factory):
    """Those for aiohttp and urllib3 pin an older OpenTelemetry than the lock has, so they are installed apart."""
    folder = tmp_path_factory.mktemp("instrumentations")
    pins = [f"opentelemetry-instrumentation-{name}==0.66b2" for name in ("aiohttp-client", "urllib3")]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--target", folder, *pins], check=True
    )
    sys.path.append(str(folder))
    from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
    from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor

    return {
        httpx2: HTTPX2ClientInstrumentor,
        httpx: HTTPXClientInstrumentor,
        aiohttp: AioHttpClientInstrumentor,
        urllib3: URLLib3Instrumentor,
    }


@pytest.mark.parametrize("library", [httpx2, httpx, aiohttp, urllib3], ids=lambda library: library.__name__)
def test_beside_opentelemetry_in_any_order(server, instrumentors, library):
    recorder, exporter, provider = Recorder(), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @contextlib.contextmanager
    def instrumented():
        instrumentors[library]().instrument(tracer_provider=provider)
        yield
        instrumentors[library]().uninstrument()

    server.play(*[whole(chat_reply())] * 16)
    records = spans = 0
    for we_are_on, they_are_on in in_any_order(recorder.capture, instrumented, lambda: post(server.url, library)):
        records, spans = records + we_are_on, spans + they_are_on
        assert [text_of(one) for one in asyncio.run(recorder.records())] == ["hello"] * records
        assert len(exporter.get_finished_spans()) == spans
        assert (b"traceparent" in server.requests[-1][1].lower()) == they_are_on
    assert (records, spans) == (8, 8)


@pytest.mark.parametrize("library", [httpx2, httpx], ids=lambda library: library.__name__)
def test_beside_vcrpy_in_any_order(server, library, tmp_path):
    def cassette():
        return vcr.use_cassette(tmp_path / "cassette.yaml", allow_playback_repeats=True)

    server.play(*[whole(chat_reply())] * 9)
    with hooked() as taped, cassette():
        assert post(server.url, library) == chat_reply()
    assert [text_of(one) for one in taped] == ["hello"]
    recorder, records, sent = Recorder(), 0, 1
    for we_are_on, they_are_on in in_any_order(recorder.capture, cassette, lambda: post(server.url, library)):
        records, sent = records + we_are_on, sent + (not they_are_on)
        assert [text_of(one) for one in asyncio.run(recorder.records())] == ["hello"] * records
        assert len(server.requests) == sent
    assert (records, sent) == (8, 9)


@pytest.mark.parametrize("kind", ["on_record", "async on_record", "redact"])
async def test_a_model_call_that_a_callback_makes_is_not_recorded(server, kind):
    def judge(record):
        post(server.url)
        return record

    async def judge_async(record):
        await post_with_aiohttp(server.url)

    server.play(whole(), whole())
    recorder = Recorder(**{kind.split()[-1]: judge_async if "async" in kind else judge})
    with recorder.capture() as calls:
        await post_with_aiohttp(server.url)
        await asyncio.to_thread(wait_until, lambda: len(server.requests) == 2 and len(calls))
        assert [one.state for one in await recorder.records()] == ["completed"]
    assert len(await recorder.records()) == 1


def test_a_wide_include_takes_neither_exported_spans_nor_the_feed(server):
    server.play(whole(b""), whole())
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{server.origin}/v1/traces")))
    with serve(recorded()[1]) as url, Client(url) as feed, hooked(include=["*"]) as records:
        provider.get_tracer("test").start_span("span").end()
        assert feed.records() == []
        post(f"{server.origin}/other")
    provider.shutdown()
    assert ([one.url for one in records], len(server.requests)) == (["/other"], 2)
