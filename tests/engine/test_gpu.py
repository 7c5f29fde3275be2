"""GPU offload. Mesa's software Vulkan device stands in for a card, or else a llama-server that claims to have two."""

import json
import os
import re
import subprocess
import sys

import pytest

from gguf_engine import ModelError, create_app
from gguf_engine._models.spec import Config, ModelSpec
from gguf_engine._runners import llama_cpp, sizing
from gguf_engine._runners.placement import Placement
from gguf_engine._runners.sizing import Gpu
from tests.engine import cards
from tests.engine.harness import engine, runners, text_of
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


# The software device takes no tensor over 128 MiB, which rules out a longer context for the sliding-window model.
@pytest.mark.parametrize("places", [True, False], ids=["llama.cpp places", "llama.cpp only measures"])
@pytest.mark.parametrize(
    ("write", "gib", "context", "offloaded", "notice"),
    [
        (cards.write_dense, 8, 16384, 33, ""),
        (cards.write_dense, 6, 16384, 28, "Only 28 of the 33 layers"),
        (cards.write_sliding_window, 22, 32000, 63, ""),
        (cards.write_sliding_window, 16, 32000, 52, "Only 52 of the 63 layers"),
        (cards.write_hybrid, 5, 120_064, 41, ""),
        (cards.write_experts, 12, 32768, 49, "The experts of 2"),
    ],
)
def test_auto_offloads_all_that_fits(tmp_path, places, write, gib, context, offloaded, notice):
    card = cards.write_card(tmp_path, gib, places=places)
    with engine(write(tmp_path / "m.gguf"), llama_server=card, gpu_layers="auto", context_size=context) as served:
        model = served.model()
    assert (model["offloaded_layers"], model["context_size"]) == (offloaded, context)
    assert model["devices"] == ["Vulkan0 (Stand-in)", *["CPU"] * bool(notice)]
    assert model.get("notice", "").startswith(notice) and ("notice" in model) == bool(notice)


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


def check_gpu(*arguments, **environment):
    command = [sys.executable, "-m", "gguf_engine", "check-gpu", "--threads", "1", "--tokens", "16", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_check_passes_on_software_vulkan():
    cards.software_vulkan_mib()
    done = check_gpu("--llama-server", program("llama-server"), **cards.SOFTWARE_VULKAN)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^ +(\d) of 4 +([\d.]+) MiB +\d+ of 16 +([\d.]+) +[\d,.]+ +[\d,.]+$", done.stdout, re.MULTILINE)
    layers, sizes, differences = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert (layers, sizes[0] < sizes[1] < sizes[2], max(differences) < 0.05) == ([0, 2, 4], True, True)
    assert "not a GPU" in done.stdout and "Offload works" in done.stdout


def test_the_check_passes_on_the_built_in_runner_or_says_that_there_is_no_gpu():
    done = check_gpu()
    if llama_cpp.find_gpus(ModelSpec(name="m", config=Config(), path=None)):
        assert done.returncode == 0, done.stdout + done.stderr
    else:
        assert (done.returncode, done.stdout, done.stderr.startswith("No GPU")) == (3, "", True)


def test_the_check_fails_where_layers_stay_on_the_cpu_and_answers_are_wrong(pretender):
    server = pretender(room=9, holding=())
    wrong = (
        '*["--rope-freq-base", "2", "--override-kv", "llama.attention.layer_norm_rms_epsilon=float:9"] * bool(layers)'
    )
    server.write_text(server.read_text().replace('"-lv", "1"', f'"-lv", "1", {wrong}'))
    done = check_gpu("--llama-server", server)
    assert done.returncode == 1
    assert "4 layers were to be offloaded, and llama.cpp put 0 on the device" in done.stderr
    assert "With 4 layers offloaded, the answer differs from the CPU's" in done.stderr
