"""Fitting a model to the machine."""

import psutil
import pytest

from gguf_engine import ModelError
from gguf_engine._models.header import Header
from gguf_engine._models.spec import Config
from gguf_engine._runners import machine
from gguf_engine._runners.sizing import Gpu, cache_bytes_per_token, fit
from tests.engine.harness import engine, text_of
from tests.engine.scripted import write_scripted

GIB = 2**30
# The shape of Llama 3.1 8B: 128 KiB of cache a token, and 128k tokens of context.
SHAPE = {"block_count": 32, "context_length": 2**17, "embedding_length": 4096, "attention.head_count": 32}
METADATA = {"general.architecture": "llama"} | {
    f"llama.{k}": v for k, v in (SHAPE | {"attention.head_count_kv": 8}).items()
}
DENSE = Header(METADATA, {"weights": 5 * GIB})
EXPERTS = Header(METADATA, {"rest": 2 * GIB} | {f"blk.{n}.ffn_up_exps.weight": GIB // 2 for n in range(32)})


def gpu(gib):
    return [Gpu("CUDA0", "a card", gib * GIB)]


def test_the_cache_is_sized_by_its_types():
    assert cache_bytes_per_token(Config(), DENSE) == 128 * 1024
    assert cache_bytes_per_token(Config(cache_type_k="q8_0", cache_type_v="q8_0"), DENSE) == 68 * 1024


def test_auto_gives_the_whole_context_first_and_spends_what_is_left_on_slots():
    roomy, snug, tight = (fit(Config(), DENSE, gib * GIB, []) for gib in (512, 40, 16))
    assert (roomy.context, roomy.cache_tokens, roomy.slots, roomy.prompt_cache) == (2**17, 7 * 2**17, 7, 2 * GIB)
    assert (snug.context, snug.cache_tokens, snug.shared) == (2**17, 2**17, True)
    assert (tight.context, tight.budget, tight.prompt_cache) == (None, 10.5 * GIB, 11 * GIB // 8)


def test_given_sizes_are_kept_and_an_impossible_one_is_refused():
    sizes = fit(Config(context_size=1000, parallel=3), DENSE, 16 * GIB, [])
    assert (sizes.context, sizes.slots, sizes.cache_tokens, sizes.shared) == (1000, 3, 3072, False)
    with pytest.raises(ModelError, match="16,384 MiB, and 1,024 MiB are free: lower context_size"):
        fit(Config(context_size="full"), DENSE, GIB, [])


def test_auto_leaves_to_llama_cpp_all_that_is_not_sure_to_fit():
    roomy, snug, tight = (fit(Config(), DENSE, 64 * GIB, gpu(gib)) for gib in (80, 8, 6))
    assert [(sizes.context, sizes.layers_open) for sizes in (roomy, snug, tight)] == [
        (2**17, False),
        (None, False),
        (16384, True),
    ]
    assert [fit(Config(gpu_layers=n), DENSE, 64 * GIB, gpu(4)).gpu_layers for n in ("all", 7, 99)] == [33, 7, 33]
    assert [fit(Config(n_cpu_moe=n), EXPERTS, 64 * GIB, gpu(8)).layers_open for n in (0, 32)] == [True, False]


def test_a_gpu_that_shares_the_hosts_memory_gets_only_what_is_free():
    mac = [Gpu("MTL0", "Apple M3", 48 * GIB, shares_memory=True)]
    for free in (9, 20):
        sizes = fit(Config(), DENSE, free * GIB, mac)
        assert 5 * GIB + sizes.cache_tokens * 128 * 1024 < free * GIB
        assert (sizes.gpu_layers, sizes.layers_open, sizes.context is None) == (33, False, False)
    assert fit(Config(), DENSE, 4 * GIB, mac).video_margin == 45 * GIB


def test_with_little_memory_llama_cpp_measures_the_context_that_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 200 * 2**20)
    with engine(write_scripted(tmp_path / "long.gguf", context=2**20)) as served:
        assert 2**17 < served.model()["context_size"] == served.model()["cache_tokens"] <= 100 * 2**20 / 256
        assert served.model()["prompt_cache_mib"] == 24
        assert text_of(served.complete(max_tokens=1)) == "Hello"


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 16, 64 * GIB),
        (
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"},
            16,
            64 * GIB,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1, 64 * GIB),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
                "sys/fs/cgroup/pod/app/memory.max": str(4 * GIB),
                "sys/fs/cgroup/pod/app/memory.stat": f"anon {GIB}\nfile {2 * GIB}\n",
            },
            3,
            3 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GIB),
            },
            2,
            GIB,
        ),
    ],
    ids=["none", "unlimited", "half a core", "version 2", "version 1"],
)
def test_a_containers_limits_are_respected(tmp_path, monkeypatch, files, cores, memory):
    host = psutil.virtual_memory()._replace(available=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cores(tmp_path), machine.free_memory(tmp_path)) == (cores, memory)
