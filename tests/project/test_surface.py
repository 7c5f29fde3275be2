"""The public names are promises."""

import importlib
import inspect
import pkgutil

import pytest

import asgi_recorder
import gguf_engine
from asgi_recorder import Record, Recorder, client
from tests.project.surface import keywords

PUBLIC = {
    "asgi_recorder": "DEFAULT_INCLUDE PlaybackMiss Record Recorder RecorderMiddleware annotate annotated playback",
    "asgi_recorder.client": "AsyncClient AsyncStream Client ClientError Stream StreamError",
    "asgi_recorder.transport": "AsyncRecordingTransport RecordingTransport",
    "gguf_engine": "ModelError create_app",
}
KEYWORDS = """path include exclude max_records max_records_per_model max_bytes max_age max_body_bytes max_subscribers
keepalive max_stream_seconds token read_token allow_local authorize redact redact_text record_bodies sample_rate
on_record save_to save_max_bytes save_backups metrics metrics_token otel otel_content redis_url redis_prefix cost prices
keep_media database database_max_bytes outbound labels"""
ENGINE_KEYWORDS = """model gpu_layers context_size parallel threads main_gpu tensor_split n_cpu_moe speculate backend
llama_server max_loaded idle_timeout api_key max_queue max_request_bytes max_stored_bytes"""
FIELDS = """id model method url request response error timestamp status_code user_agent origin api state direction
instance upstream headers query streamed truncated started_at duration_ms ttft_ms usage tokens_per_second finish_reason
annotations correlation_id trace_id abridged tokens cost reply_headers run_id signed cause transport
cost_missing key_header proxy_to labels run_index command_id retries sample_rate partial_run same_call purpose
tool called_by rates reply_id"""


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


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
    assert set(keywords()) == set(KEYWORDS.split())
    assert public(Record) == {*FIELDS.split(), "to_dict", "from_dict"}
    assert public(Recorder()) == {"app", "capture", "delete", "playback", "records", "subscribe"}
    methods = {"records", "record", "stats", "conversations", "conversation", "changes", "follow", "runs", "run"}
    methods |= {"context", "findings", "delete", "media", "list_media"}
    assert (public(client.Client), public(client.AsyncClient)) == (methods | {"close"}, methods | {"aclose"})
    assert list(inspect.signature(gguf_engine.create_app).parameters) == ENGINE_KEYWORDS.split()


@pytest.mark.parametrize("keyword", KEYWORDS.split())
def test_each_keyword_is_known_and_checks_its_value(keyword):
    with pytest.raises(ValueError, match=f"{keyword} must"):
        Recorder(**{keyword: object()})
