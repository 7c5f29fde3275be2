"""GPU offload. The tests that need a device skip without one; the rest use a llama-server that claims to have two."""

import json
import sys

import pytest

from gguf_engine import ModelError, create_app
from gguf_engine._models.spec import Config, ModelSpec
from gguf_engine._runners import llama_cpp, sizing
from gguf_engine._runners.placement import Placement
from gguf_engine._runners.sizing import Gpu
from tests.engine.harness import FRANCE, engine, runners, text_of
from tests.support.models import demo_model
from tests.support.parts import program

PRETENDER = """#!{python}
import os, sys
arguments = sys.argv[1:]
if arguments == ["--list-devices"]:
    print("Available devices:\\n  CUDA0: Big (8192 MiB, 8000 MiB free)\\n  CUDA1: Small (x) (4096 MiB, 4000 MiB free)")
    sys.exit()
layers = int(arguments[arguments.index("--gpu-layers") + 1])
for name in {used}:
    print(f"llama_model_load: using device {{name}} (a card) (unknown id) - 1 MiB free", flush=True)
if layers > {room}:
    sys.exit("cudaMalloc failed: out of memory")
print(f"load_tensors: offloaded {{layers}}/2 layers to GPU", flush=True)
for name in ("CPU_Mapped", "CUDA_Host", *{holding}):
    print(f"load_tensors: {{name:>12}} model buffer size =     1.50 MiB")
print("llama_context: n_ctx         = 256", flush=True)
os.environ["GIVEN"] = " ".join(arguments)
os.execv({real!r}, [{real!r}, *arguments, "--split-mode", "layer", "--main-gpu", "0", "--gpu-layers", "0", "-lv", "1"])
"""


@pytest.fixture
def pretender(tmp_path):
    def make(room=2, used=("CUDA0", "CUDA1"), holding=None):
        path = tmp_path / "llama-server"
        facts = {"room": room, "used": used, "holding": used if holding is None else holding}
        path.write_text(PRETENDER.format(python=sys.executable, real=program("llama-server"), **facts))
        path.chmod(0o755)
        return path

    return make


@pytest.mark.parametrize("layers", ["auto", "all", 5])
def test_the_cpu_is_never_used_in_silence(model_file, caplog, monkeypatch, layers):
    monkeypatch.setattr(llama_cpp, "find_gpus", lambda spec: [])
    with engine(model_file, gpu_layers=layers, context_size=64) as served:
        settings = served.model()
    assert (settings["gpu_layers"], settings["devices"], settings["offloaded_layers"]) == (layers, ["CPU"], 0)
    assert "runs on the CPU" in settings["notice"]
    assert "pip install xllamacpp --force-reinstall" in settings["notice"]
    assert settings["notice"] in caplog.text


def test_choosing_the_cpu_needs_no_notice(scripted):
    assert "notice" not in scripted.model()


@pytest.mark.parametrize(
    ("options", "given", "devices"),
    [
        (
            {"gpu_layers": "auto", "tensor_split": "3,1"},
            ["layers 2", "--tensor-split 3.0,1.0"],
            ["CUDA0 (Big)", "CUDA1 (Small (x))"],
        ),
        (
            {"gpu_layers": 1, "main_gpu": 1},
            ["layers 1", "--main-gpu 1", "--split-mode none"],
            ["CUDA1 (Small (x))", "CPU"],
        ),
    ],
)
def test_placement_reaches_the_runner_and_its_report_comes_back(model_file, pretender, options, given, devices):
    with engine(model_file, llama_server=pretender(), context_size=64, **options) as served:
        arguments = runners(model_file)[0].environ()["GIVEN"]
        assert all(part in arguments for part in given), arguments
        assert (served.model()["devices"], served.model()["offloaded_layers"]) == (devices, int(given[0][-1]))


def test_a_long_line_of_the_runners_log_is_not_searched():
    placement = Placement()
    placement.read("load_tensors: offloaded 2/2 layers to GPU " + "x" * 8000)
    assert placement.layers is None


def test_layers_count_as_offloaded_only_if_a_gpu_holds_weights(model_file, pretender):
    with engine(model_file, llama_server=pretender(holding=()), context_size=64, gpu_layers="all") as served:
        assert (served.model()["devices"], served.model()["offloaded_layers"]) == (["CPU"], 0)
        assert "put none of its weights on a GPU" in served.model()["notice"]


def test_a_gpu_that_llama_cpp_leaves_idle_is_not_counted(model_file, pretender, monkeypatch):
    counted, fit = [], sizing.fit
    monkeypatch.setattr(sizing, "fit", lambda *given: counted.append([gpu.name for gpu in given[3]]) or fit(*given))
    with engine(model_file, llama_server=pretender(used=("CUDA1",)), context_size=64, gpu_layers="auto") as served:
        assert (counted[-1], served.model()["devices"]) == (["CUDA1"], ["CUDA1 (Small (x))"])
        assert len(runners(model_file)) == 1


def test_the_built_in_runner_counts_an_integrated_gpu_only_when_it_is_alone(tmp_path, monkeypatch):
    def find(*kinds):
        devices = [
            {"name": f"Vulkan{n}", "description": "", "memory_total": 2**33, "memory_free": 2**32} for n in range(2)
        ]
        (tmp_path / "xllamacpp.py").write_text(
            "from types import SimpleNamespace as Kind\n"
            f"get_device_info = lambda: [d | {{'type': Kind(name=k)}} for d, k in zip({devices}, {kinds})]"
        )
        found = llama_cpp.find_gpus(ModelSpec(name="m", config=Config(), path=None))
        return [(gpu.name, gpu.shares_memory) for gpu in found]

    monkeypatch.syspath_prepend(tmp_path)
    assert find("GGML_BACKEND_DEVICE_TYPE_IGPU", "GGML_BACKEND_DEVICE_TYPE_GPU") == [("Vulkan1", False)]
    assert find("GGML_BACKEND_DEVICE_TYPE_IGPU") == [("Vulkan0", True)]


def test_auto_takes_fewer_layers_when_video_memory_runs_out_and_says_so(model_file, pretender):
    with engine(model_file, llama_server=pretender(room=1), context_size=64, gpu_layers="auto") as served:
        assert served.model()["notice"].startswith("Only 1 of the 2 layers")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"gpu_layers": "all"}, "does not fit in memory"), ({"main_gpu": 2}, "counted from 0, are CUDA0, CUDA1")],
)
async def test_a_placement_that_cannot_be_had_stops_start_up(model_file, pretender, options, cause):
    app = create_app(model_file, llama_server=pretender(room=1), context_size=64, **options)
    with pytest.raises(ModelError, match=cause):
        async with app.router.lifespan_context(app):
            pass


def test_the_built_in_runner_accepts_every_placement_setting(model_file, monkeypatch):
    monkeypatch.setattr(llama_cpp, "find_gpus", lambda spec: [Gpu("CUDA0", "Big", 2**33)])
    placement = {"gpu_layers": 1, "main_gpu": 0, "tensor_split": [1], "n_cpu_moe": 2}
    with engine(model_file, context_size=64, **placement) as served, open(runners(model_file)[0].cmdline()[-1]) as file:
        given = json.load(file)
        assert text_of(served.complete(max_tokens=1)) == "Hello"
    assert (given["n_gpu_layers"], given["main_gpu"], given["tensor_split"][:2]) == (1, 0, [1, 0])
    assert given["tensor_buft_overrides"].startswith(r"blk\.(0|1)\.ffn_")


@pytest.mark.parametrize("runner", ["built-in", "llama-server"])
@pytest.mark.parametrize(("layers", "offloaded"), [("all", 31), (4, 4)])
def test_layers_are_offloaded_to_a_real_device(runner, layers, offloaded):
    binary = program("llama-server") if runner == "llama-server" else None
    if not llama_cpp.find_gpus(ModelSpec(name="m", config=Config(), path=None, llama_server=binary)):
        pytest.skip(f"the {runner} runner finds no GPU")
    with engine(demo_model(), gpu_layers=layers, llama_server=binary, context_size=256, parallel=1) as served:
        assert (served.model()["offloaded_layers"], served.model()["layers"]) == (offloaded, 31)
        assert served.model()["devices"][0] != "CPU"
        assert "Paris" in text_of(served.chat(messages=FRANCE, max_tokens=10))
