import json
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from gguf_engine import ModelError, create_app
from gguf_engine._runners import ctransformers, ctransformers_child, llama_cpp
from tests.engine.harness import CHAT, COMPLETIONS, FRANCE, HI, WEATHER, engine, reasons, text_of
from tests.engine.scripted import say, write_scripted
from tests.support.models import demo_model, llama2_style_model


@pytest.fixture(scope="module")
def old():
    with engine(llama2_style_model(), backend="ctransformers", context_size=256, gpu_layers=10) as served:
        yield served


def test_a_chat_on_real_weights_streams_with_its_template_usage_and_timings(old):
    chunks = old.chat(messages=FRANCE, max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert "Paris" in text_of(chunks)
    assert len(chunks) > 5
    usage, timings = chunks[-1]["usage"], chunks[-1]["timings"]
    assert usage["prompt_tokens"] == timings["prompt_n"] + timings["cache_n"] > 30
    assert usage["completion_tokens"] == timings["predicted_n"] <= 20
    assert timings["predicted_per_second"] > 0
    assert old.last_prompt().endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    assert old.answer("/tokenize", content=old.last_prompt())["tokens"].count(1) == 3

    again = old.anthropic.messages.create(
        model="m", messages=FRANCE, max_tokens=20, stop_sequences=["Paris"], extra_body={"temperature": 0}
    )
    assert (again.stop_reason, again.usage.input_tokens) == ("stop_sequence", 1)


def test_text_that_is_not_ascii_is_counted_and_does_not_crash_it(old):
    assert old.complete(prompt="你好😀" * 4, max_tokens=1)["usage"]["prompt_tokens"] > 12
    assert old.refusal(COMPLETIONS, prompt="你好😀" * 200)["code"] == "context_length_exceeded"
    tokens = old.answer("/tokenize", content="Grüße 😀")["tokens"]
    assert old.answer("/detokenize", tokens=tokens)["content"].strip() == "Grüße 😀"
    assert old.model()["restarts"] == 0


def test_a_seed_repeats_a_sample(old):
    first, second, other = (text_of(old.complete(temperature=1.5, seed=seed, max_tokens=8)) for seed in (1, 1, 2))
    assert first == second != other


def test_gpu_layers_reach_it_and_it_says_when_they_cannot_be_had(old):
    settings = old.model()
    assert settings["gpu_layers"] == 10
    if settings["devices"] == ["CPU"]:
        assert settings["offloaded_layers"] == 0
        assert "pip install 'ctransformers[cuda]'" in settings["notice"]
    else:
        assert settings["offloaded_layers"] in (10, None)


@pytest.mark.parametrize(
    "body",
    [
        {"min_p": 0.1},
        {"logprobs": True},
        {"grammar": 'root ::= "a"'},
        {"response_format": {"type": "json_object"}},
        {"tools": [WEATHER]},
    ],
    ids=lambda body: next(iter(body)),
)
def test_what_it_cannot_do_is_refused_by_name(old, body):
    assert old.refusal(CHAT, messages=HI, presence_penalty=0, **body)["param"] == next(iter(body))


def test_a_modern_file_is_refused_before_it_can_crash_it():
    with pytest.raises(ModelError, match=r"newer than ctransformers.*use the llama\.cpp backend"):
        create_app(demo_model(), backend="ctransformers")


def test_context_limits_emoji_and_overlapping_requests(tmp_path):
    path = write_scripted(tmp_path / "base.gguf", template=None)
    with engine(path, backend="ctransformers", context_size=64) as served, ThreadPoolExecutor() as pool:
        assert served.refusal(COMPLETIONS, prompt=[80] * 65, stream=True)["code"] == "context_length_exceeded"
        reply = served.complete(prompt=[80] * 60, max_tokens=20, logit_bias=say("forever"))
        assert (reply["usage"]["total_tokens"], reasons(reply)) == (64, ["length"])

        chunks = served.complete({"Extra-Usage": "1"}, logit_bias=say("emoji"), max_tokens=4, stream=True)
        assert (chunks[0]["choices"][0]["text"], chunks[-1]["usage"]["completion_tokens"]) == ("😀", 4)

        assert set(pool.map(lambda _: text_of(served.chat(stream=True)), range(6))) == {"Hello there, dear world"}
        assert served.last_prompt() == "User: Hi\n\nAssistant:"


class Fragile:
    """A model that notices being entered twice, and whose first evaluation lasts until it is told to end."""

    vocab_size = context_length = 100

    def __init__(self):
        self.inside, self.entered, self.proceed = threading.Lock(), threading.Event(), threading.Event()
        self.overlaps = self.batches = 0
        self.logits = [0.0] * 100

    def prepare_inputs_for_generation(self, tokens, reset):
        self.overlaps += self.inside.locked()
        return tokens

    def eval(self, tokens, batch_size=None):
        with self.inside:
            self.batches += 1
            self.entered.set()
            self.proceed.wait()

    def sample(self, **settings):
        return 0

    def is_eos_token(self, token):
        return True


def test_a_cancel_and_a_quick_retry_never_enter_the_model_together():
    llm = Fragile()
    settings = {"control_tokens": {}, "socket": None, "port": 0, "bos_token": "", "eos_token": ""}

    def send(server, tokens):
        connection, body = socket.create_connection(server.server_address), json.dumps({"prompt": [1] * tokens})
        head = f"POST /completion HTTP/1.1\r\nAuthorization: Bearer k\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    with ctransformers_child.Server(ctransformers_child.Model(llm, settings), "k", {}) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with send(server, 96):
            assert llm.entered.wait(30)
        with send(server, 1) as retry, retry.makefile("rb") as reply:
            threading.Timer(0.2, llm.proceed.set).start()
            assert b'"stop_type": "eos"' in reply.read()
        server.shutdown()
    assert (llm.overlaps, llm.batches) == (0, 2)


def write_ggml(path, width=32):
    """A GPT-2 of one layer in the format before GGUF, whose output bias makes it say `a` for ever."""
    tokens = [bytes([byte]) for byte in range(32, 127)]
    shapes = {"wpe": (64, width), "ln_f/g": (width,)}
    for name, inputs, outputs in [
        ("attn/c_attn", 1, 3),
        ("attn/c_proj", 1, 1),
        ("mlp/c_fc", 1, 4),
        ("mlp/c_proj", 4, 1),
    ]:
        shapes |= {f"h0/{name}/w": (outputs * width, inputs * width), f"h0/{name}/b": (outputs * width,)}
    shapes |= {f"h0/ln_{number}/{part}": (width,) for number in (1, 2) for part in "gb"}
    tensors = {name: np.zeros(shape, "<f4") for name, shape in shapes.items()}
    tensors |= {"wte": np.zeros((len(tokens), width), "<f4"), "ln_f/b": np.ones(width, "<f4")}
    tensors["wte"][tokens.index(b"a")] = 1
    data = b"lmgg" + struct.pack("<7i", len(tokens), 64, width, 4, 1, 0, len(tokens))
    data += b"".join(struct.pack("<i", 1) + token for token in tokens)
    for name, tensor in tensors.items():
        data += struct.pack(f"<{3 + tensor.ndim}i", tensor.ndim, len(name) + 6, 0, *tensor.shape[::-1])
        data += f"model/{name}".encode() + tensor.tobytes()
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("platform", "kind"), [("linux", "CUDA"), ("darwin", "Metal")])
def test_a_type_that_cannot_be_offloaded_is_said_to_run_on_the_cpu(tmp_path, monkeypatch, platform, kind):
    monkeypatch.setattr(ctransformers, "sys", SimpleNamespace(platform=platform))
    with engine(write_ggml(tmp_path / "gpt2.bin"), backend="ctransformers", gpu_layers="all") as served:
        model = served.model()
    assert (model["devices"], model["offloaded_layers"]) == (["CPU"], 0)
    assert f"no {kind} code for gpt2" in model["notice"] and "pip install" not in model["notice"]


@pytest.mark.parametrize("backend", ["ctransformers", "llama.cpp"])
def test_a_mac_is_not_told_to_install_cuda(model_file, monkeypatch, backend):
    for module in (ctransformers, llama_cpp):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(llama_cpp, "find_gpus", lambda spec: [])
    with engine(model_file, backend=backend, gpu_layers="all", context_size=64) as served:
        advice = served.model()["notice"].partition(". ")[2]
    assert "Mac" in advice and "NVIDIA" not in advice


def test_a_ggml_file_runs_once_its_type_is_known(tmp_path):
    with pytest.raises(ModelError, match="set `type` to one of gpt2"):
        create_app(write_ggml(tmp_path / "model.bin"), backend="ctransformers")
    with engine(write_ggml(tmp_path / "my-gpt-2.bin"), backend="ctransformers") as served:
        assert served.model()["context_size"] == 64
        reply = served.complete(prompt="Hi", max_tokens=3)
        assert (text_of(reply), reply["usage"]["prompt_tokens"]) == ("aaa", 2)
