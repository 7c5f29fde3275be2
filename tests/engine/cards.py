"""Graphics cards of any size, and models of any size, with neither the memory nor the disk for them.

A model is a true header before a hole. A card is Mesa's software Vulkan device, with llama.cpp told to leave so much
or so little of it free that the rest is the card's size. llama.cpp then measures and places the model as it would on
that card. Before it loads the model it is stopped, and the scripted model answers in its place.
"""

import math
import os
import re
import subprocess
import sys

import gguf
import numpy as np

from tests.engine.scripted import write_scripted
from tests.support.parts import missing, program

SOFTWARE_VULKAN = {"GGML_VK_VISIBLE_DEVICES": "0", "VK_LOADER_DRIVERS_SELECT": "lvp_icd*"}
"""llama.cpp passes over a software device unless it is named."""

_CARD = """#!{python}
import os, re, subprocess, sys
arguments, real, environment = sys.argv[1:], {real!r}, os.environ | {vulkan!r}
if arguments == ["--list-devices"]:
    sys.exit(print("  Vulkan0: Stand-in ({mib} MiB, {mib} MiB free)"))
if arguments[arguments.index("--gpu-layers") + 1] == "0":
    sys.exit("runner error: this would load the whole model on the CPU")
more = ["--fit-target", "{margin}", "--host", f"{{os.path.dirname(arguments[1])}}/measuring.sock"]
if not {places} and "--override-tensor" not in arguments:
    more += ["--override-tensor", "no-such-tensor=CPU"]
more += ["--fit", "on"]
with subprocess.Popen([real, *arguments, *more], env=environment, stderr=subprocess.PIPE, text=True) as server:
    for line in server.stderr:
        print(line, end="", flush=True)
        if placed := re.search(r"(?:offloaded |\\): +)(\\d+)(?:/\\d+)? layers", line):
            layers = placed[1]
        if re.search("(failed to|successfully) fit params", line):
            server.kill()
            break
    else:
        sys.exit("runner error: the fit gave no verdict")
print(f"offloaded {{layers}}/0 layers to GPU\\nVulkan0 model buffer size = 1.00 MiB\\nn_ctx = 0", flush=True)
os.environ["GIVEN"] = " ".join(arguments)
os.execv(real, [real, *arguments, "--model", {scripted!r}, "--gpu-layers", "0", "--fit", "off", "--verbosity", "1"])
"""


def software_vulkan_mib():
    command = [program("llama-server"), "--list-devices"]
    listing = subprocess.run(command, env=os.environ | SOFTWARE_VULKAN, capture_output=True, text=True).stdout
    found = re.search(r"llvmpipe.* (\d+) MiB free", listing)
    return int(found[1]) if found else missing("Mesa's software Vulkan device")


def write_card(folder, gib, *, places=True):
    """A llama-server. Unless it `places` layers, its fit only measures and gives up, as xllamacpp's does."""
    path, mib = folder / "llama-server", gib * 1024
    facts = {"mib": mib, "margin": 1024 + software_vulkan_mib() - mib, "places": places, "vulkan": SOFTWARE_VULKAN}
    scripted = str(write_scripted(folder / "scripted.gguf"))
    path.write_text(_CARD.format(python=sys.executable, real=program("llama-server"), scripted=scripted, **facts))
    path.chmod(0o755)
    return path


def write_dense(path):
    """Llama 3.1 8B."""
    layer = _attention(4096, 32, 8, 128) | _feed_forward(4096, 14336)
    keys = {"attention.head_count": 32, "attention.head_count_kv": 8, "feed_forward_length": 14336}
    return _write(path, "llama", 4096, 128256, [layer] * 32, keys, tied=False)


def write_sliding_window(path):
    """Gemma 3 27B, five of whose every six layers see only the last 1,024 tokens."""
    norms = dict.fromkeys(("post_attention_norm.weight", "post_ffw_norm.weight"), (5376,))
    layer = _attention(5376, 32, 16, 128) | _head_norms(128) | _feed_forward(5376, 21504) | norms
    keys = {"attention.head_count": 32, "attention.head_count_kv": 16, "feed_forward_length": 21504}
    return _write(path, "gemma3", 5376, 262208, [layer] * 62, keys | _heads(128) | {"attention.sliding_window": 1024})


def write_hybrid(path):
    """Granite 4.0 H Micro, of whose 40 layers four attend and the rest keep a state of fixed size."""
    state = {
        "attn_norm.weight": (2048,),
        "ssm_in.weight": (8512, 2048),
        "ssm_conv1d.weight": (4352, 4),
        "ssm_conv1d.bias": (4352,),
        "ssm_dt.bias": (64,),
        "ssm_a": (64, 1),
        "ssm_d": (64, 1),
        "ssm_norm.weight": (1, 4096),
        "ssm_out.weight": (2048, 4096),
    }
    heads = [8 * (number % 10 == 5) for number in range(40)]
    layers = [(_attention(2048, 32, 8, 64) if count else state) | _feed_forward(2048, 8192) for count in heads]
    sizes = {"conv_kernel": 4, "inner_size": 4096, "state_size": 128, "time_step_rank": 64, "group_count": 1}
    keys = {"attention.head_count": 32, "attention.head_count_kv": heads, "feed_forward_length": 8192}
    return _write(path, "granitehybrid", 2048, 100352, layers, keys | {f"ssm.{k}": v for k, v in sizes.items()})


def write_experts(path):
    """Qwen3 30B A3B."""
    experts = {f"ffn_{part}_exps.weight": (128, 768, 2048) for part in ("gate", "up")}
    experts |= {
        "ffn_down_exps.weight": (128, 2048, 768),
        "ffn_gate_inp.weight": (128, 2048),
        "ffn_norm.weight": (2048,),
    }
    layer = _attention(2048, 32, 4, 128) | _head_norms(128) | experts
    keys = {"attention.head_count": 32, "attention.head_count_kv": 4, "feed_forward_length": 6144}
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return _write(path, "qwen3moe", 2048, 151936, [layer] * 48, keys | _heads(128), tied=False)


def _attention(width, heads, key_heads, size):
    shapes = {"q": (heads * size, width), "k": (key_heads * size, width), "v": (key_heads * size, width)}
    shapes |= {"output": (width, heads * size), "norm": (width,)}
    return {f"attn_{name}.weight": shape for name, shape in shapes.items()}


def _head_norms(size):
    return {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}


def _heads(size):
    return {"attention.key_length": size, "attention.value_length": size}


def _feed_forward(width, inner):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner), "norm": (width,)}
    return {f"ffn_{name}.weight": shape for name, shape in shapes.items()}


def _write(path, architecture, width, vocabulary, layers, keys, *, tied=True):
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": len(layers), "context_length": 2**17, "embedding_length": width, "vocab_size": vocabulary}
    for key, value in (sizes | keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    shapes = dict.fromkeys(["token_embd.weight", *["output.weight"] * (not tied)], (vocabulary, width))
    shapes |= {"output_norm.weight": (width,)}
    shapes |= {f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()}
    total = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if len(shape) > 1 and min(shape[-2:]) > 128 else "F32"]
        elements, block = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // elements * block
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        total += size + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total + 32)
    return path
