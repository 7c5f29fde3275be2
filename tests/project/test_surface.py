"""The public names are promises, and imports run one way."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import sys

import pytest

import asgi_recorder
import gguf_engine
from asgi_recorder import Record, Recorder, client
from asgi_recorder._settings import Options, Settings
from tests.support.parts import ROOT

PUBLIC = {
    "asgi_recorder": "DEFAULT_INCLUDE Record Recorder RecorderMiddleware annotate",
    "asgi_recorder.client": "AsyncClient AsyncStream Client ClientError Stream StreamError",
    "asgi_recorder.transport": "AsyncRecordingTransport RecordingTransport",
    "gguf_engine": "ModelError create_app",
}
KEYWORDS = """path include exclude max_records max_records_per_model max_bytes max_age max_body_bytes max_subscribers
keepalive max_stream_seconds token allow_local authorize redact record_bodies sample_rate on_record save_to
save_max_bytes save_backups metrics metrics_token otel otel_content redis_url redis_prefix"""
ENGINE_KEYWORDS = """model gpu_layers context_size parallel threads main_gpu tensor_split n_cpu_moe backend llama_server
max_loaded idle_timeout api_key max_queue max_request_bytes"""
FIELDS = """id model method url request response error timestamp status_code user_agent origin api state direction
instance upstream headers query streamed truncated started_at duration_ms ttft_ms usage tokens_per_second finish_reason
annotations correlation_id trace_id abridged"""

# A module may import from its own layer and from those before it.
LAYERS = [
    "_json _sse _bodies _dialects _record _errors _headers _extras _printable _process _addresses",
    "_filters _stats _conversation _figures _resend _exports _reader _body _annotations _describe",
    "_log _loops _token _selection _settings _foreign _uvicorn",
    "_hub _exchange _store _sinks _core _query",
    "_integrations _web _capture",
    "_recorder _middleware __init__",
    "_outbound transport client",
    "_replay _proxy _cli __main__",
]
NEED_EXTRAS = ("_integrations", "_uvicorn", "_outbound", "transport", "client", "_replay", "_proxy", "_cli", "__main__")
OPTIONAL_CODINGS = {"brotli", "zstandard"}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def imports(file):
    """What a file imports when it runs."""
    pending = list(ast.parse(file.read_text()).body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split() and all(hasattr(module, name) for name in module.__all__)


def test_every_other_module_is_private():
    packages = (asgi_recorder, client, gguf_engine)
    found = [(package, module.name) for package in packages for module in pkgutil.iter_modules(package.__path__)]
    names = {f"{package.__name__}.{name}" for package, name in found if not name.startswith("_")}
    assert names == {name for name in PUBLIC if "." in name}


def test_the_keywords_fields_and_methods():
    assert set(Options.__annotations__) == {item.name for item in dataclasses.fields(Settings)} == set(KEYWORDS.split())
    assert public(Record) == {*FIELDS.split(), "to_dict", "from_dict"}
    assert public(Recorder()) == {"app", "records", "subscribe"}
    assert public(client.Client) == {"records", "record", "stats", "follow", "close"}
    assert public(client.AsyncClient) == {"records", "record", "stats", "follow", "aclose"}
    assert list(inspect.signature(gguf_engine.create_app).parameters) == ENGINE_KEYWORDS.split()


def test_the_recorders_imports_run_one_way_and_its_core_needs_three_packages():
    layer_of = {part: number for number, layer in enumerate(LAYERS) for part in layer.split()}
    allowed = {*sys.stdlib_module_names, "anyio", "orjson", "starlette", *OPTIONAL_CODINGS}
    for file in (ROOT / "asgi_recorder").rglob("*.py"):
        part = file.relative_to(ROOT / "asgi_recorder").parts[0].removesuffix(".py")
        for name in imports(file):
            package, _, rest = name.partition(".")
            assert package not in ("gguf_engine", "example_app", "tests"), (file, name)
            if package == "asgi_recorder":
                assert layer_of.get(rest.partition(".")[0], layer_of["__init__"]) <= layer_of[part], (file, name)
            else:
                assert package in allowed or part in NEED_EXTRAS, (file, name)


def test_the_engine_does_not_import_the_example():
    files = list((ROOT / "engine").rglob("*.py"))
    assert files and not [name for file in files for name in imports(file) if name.startswith(("example_app", "tests"))]
