"""Finding models, and loading and unloading them."""

import asyncio
import gc
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from gguf_engine import ModelError, create_app
from gguf_engine._models.find import find_models
from gguf_engine._models.header import read_header
from tests.engine.harness import COMPLETIONS, engine, is_gone, runners, text_of
from tests.engine.scripted import write_projector, write_scripted
from tests.support.models import write_gguf
from tests.support.servers import wait_until

SMALL = {"context_size": 64, "threads": 1, "gpu_layers": 0}


@pytest.fixture
def folder(tmp_path):
    write_scripted(tmp_path / "a.gguf")
    write_scripted(tmp_path / "b.gguf", scripts=("emoji",))
    write_scripted(tmp_path / "c.gguf")
    return tmp_path


def test_a_folder_offers_its_models_and_nothing_else(tmp_path):
    write_scripted(tmp_path / "plain.GGUF")
    write_scripted(tmp_path / "big" / "split.gguf", shard_tensors=5, scripts=("emoji",))
    write_scripted(tmp_path / "seeing" / "same.gguf")
    write_projector(tmp_path / "seeing" / "eyes.gguf")
    write_scripted(tmp_path / "other" / "same.gguf")
    write_scripted(tmp_path / ".trash" / "old.gguf")
    write_scripted(tmp_path / "claimed.gguf")
    (tmp_path / "mmproj-f16.gguf").write_bytes(b"")
    (tmp_path / "broken.gguf").write_bytes(b"junk")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "compose.yaml").write_text("services: {}")
    (tmp_path / "mine.yaml").write_text("name: mine\nparameters: {model: claimed.gguf}")

    found = {spec.name: spec.projector and spec.projector.name for spec in find_models(tmp_path, {}, None)}
    assert found == dict.fromkeys(["mine", "broken", "plain", "split", "other/same"]) | {"seeing/same": "eyes.gguf"}
    with engine(tmp_path, **SMALL) as served:
        error = served.refusal(COMPLETIONS, 503, model="broken", prompt="Hi")
        assert (error["code"], error["message"]) == ("model_load_failed", "broken.gguf is not a GGUF file.")
        assert text_of(served.complete(model="split")) == "😀"
        assert (served.health()["status"], served.states()["broken"]) == ("ok", "failed")


def test_the_header_is_read_as_the_gguf_package_reads_it(model_file):
    header, reference = read_header(model_file), gguf.GGUFReader(model_file)
    assert header.tensors == {tensor.name: tensor.n_bytes for tensor in reference.tensors}
    assert header.metadata == {k: f.contents() for k, f in reference.fields.items() if not k.startswith("GGUF.")}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"PK\3\4" + data, "is not a GGUF file"),
        (lambda data: b"<!doctype html>", "is a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"tjgg" + data[4:], "use the ctransformers backend"),
        (lambda data: data[:8] + b"\xff" * 200, "damaged or incomplete GGUF header"),
        (lambda data: data[:8] + struct.pack("<QQ", 2**60, 0) + bytes(10**6), "damaged or incomplete GGUF header"),
        (lambda data: data[:1000], "damaged or incomplete GGUF header"),
        (lambda data: data[:-1000], "is cut short"),
    ],
)
def test_a_bad_file_gives_one_sentence_with_the_cause(model_file, spoil, cause):
    model_file.write_bytes(spoil(model_file.read_bytes()))
    with pytest.raises(ModelError, match=rf"^tiny\.gguf [^\n]*{cause}[^\n]*\.$"):
        create_app(model_file)


def test_what_is_missing_or_no_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="holds no GGUF model"):
        create_app(tmp_path)
    write_gguf(gguf.GGUFWriter(tmp_path / "hollow.gguf", "llama"))
    write_scripted(tmp_path / "split.gguf", shard_tensors=5)
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    for path, cause in [
        ("models/absent.gguf", "models/absent.gguf does not exist"),
        (tmp_path / "hollow.gguf", "holds no weights"),
        (tmp_path / "split-00003-of-00003.gguf", "split-00002-of-00003.gguf cannot be read"),
        (write_projector(tmp_path / "eyes.gguf"), "projector file, not a model"),
    ]:
        with pytest.raises(ModelError, match=cause):
            create_app(path)


async def test_a_model_that_llama_cpp_refuses_stops_start_up_with_its_reason(tmp_path):
    app = create_app(write_scripted(tmp_path / "new.gguf", architecture="llama9"), **SMALL)
    with pytest.raises(ModelError, match=r"^new\.gguf cannot be loaded: unknown model architecture: 'llama9'\.$"):
        async with app.router.lifespan_context(app):
            pass


def test_models_load_on_demand_and_the_least_recently_used_makes_room(folder):
    with engine(folder, max_loaded=2, **SMALL) as served:
        assert set(served.states().values()) == {"unloaded"}
        assert [text_of(served.complete(model=name, max_tokens=4))[:1] for name in "abac"] == list("H😀HH")
        assert served.states() == {"a": "ready", "b": "unloaded", "c": "ready"}
        assert runners(folder / "b.gguf") == []


def test_a_model_in_use_stays_and_others_wait_their_turn(folder):
    with engine(folder, threads=1, parallel=2, idle_timeout=0.05) as served, ThreadPoolExecutor() as pool:
        with served.endless(model="a") as lines:
            other = pool.submit(served.complete, model="b")
            served.wait_for_queue(waiting=1, running=1)
            # A later request for the loaded model must not overtake, or `b` could wait for ever.
            later = pool.submit(served.complete, model="a")
            served.wait_for_queue(waiting=2, running=1)
            assert all("error" not in next(lines) for _ in range(2000))
            assert served.states() == {"a": "ready", "b": "unloaded", "c": "unloaded"}
        assert (text_of(other.result()), text_of(later.result())[:5]) == ("😀", "Hello")
        wait_until(lambda: set(served.states().values()) == {"unloaded"})
        assert runners(folder / "a.gguf") == []


def test_requests_for_several_models_at_once_all_get_their_own_answers(folder):
    with engine(folder, **SMALL) as served, ThreadPoolExecutor(18) as pool:
        texts = pool.map(lambda name: text_of(served.complete(model=name))[0], "abc" * 6)
        assert "".join(texts) == "H😀H" * 6


def test_a_mounted_engine_needs_no_lifespan_and_no_one_event_loop(model_file):
    host = Starlette()
    host.mount("/llm", create_app(model_file, **SMALL))
    client = TestClient(host)
    assert runners(model_file) == []
    assert client.get("/llm/health").json()["models"][0]["state"] == "ready"
    for _ in range(2):
        reply = client.post("/llm/v1/completions", json={"model": "m", "prompt": "Hi", "temperature": 0})
        assert text_of(reply.json()) == "Hello there, dear world"
    [runner] = runners(model_file)
    del host, client, reply
    wait_until(lambda: gc.collect() >= 0 and is_gone(runner))


async def test_shutdown_ends_the_runner(model_file):
    app = create_app(model_file, **SMALL)
    async with app.router.lifespan_context(app):
        [runner] = await asyncio.to_thread(runners, model_file)
    assert is_gone(runner)
