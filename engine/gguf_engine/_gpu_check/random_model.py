"""A small model with random weights, for a machine that has no model and no network."""

from pathlib import Path

import gguf
import numpy as np

LAYERS = 3
WIDTH = 128
INNER = 256
HEADS = 2
SHARPNESS = 6
"""The spread of the logits. With a small one all tokens would be about as likely, and any two answers would agree."""


def write_random_model(path: Path) -> Path:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(2048)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    writer.add_token_scores([0.0] * len(tokens))

    def matrix(rows: int, columns: int, gain: float = 1) -> np.ndarray:
        return random.normal(0, gain / columns**0.5, (rows, columns)).astype(np.float32)

    output = matrix(len(tokens), WIDTH, SHARPNESS)
    # Only printable ASCII is left likely, since llama.cpp holds back a part of a character with its probabilities.
    output[: tokens.index("<0x21>")] = output[tokens.index("<0x7F>") :] = 0
    matrices = {"token_embd": matrix(len(tokens), WIDTH, WIDTH**0.5), "output": output}
    norms = ["output_norm"]
    for block in (f"blk.{number}" for number in range(LAYERS)):
        matrices |= {f"{block}.attn_{part}": matrix(WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        matrices |= {f"{block}.ffn_{part}": matrix(INNER, WIDTH) for part in ("gate", "up")}
        matrices[f"{block}.ffn_down"] = matrix(WIDTH, INNER)
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, weights in matrices.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
