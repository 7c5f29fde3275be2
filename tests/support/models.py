"""Model files for tests. Those with real weights are made once and kept in the example's cache folder."""

import json
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock
from huggingface_hub import hf_hub_download

from example_app.convert import read_safetensors
from example_app.demo_model import cache_folder, demo_model

__all__ = ["bert_writer", "demo_model", "embedding_model", "llama2_style_model", "reranking_model", "write_gguf"]


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _cached(name, make):
    target = cache_folder() / "tests" / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            write_gguf(make(target.with_suffix(".partial")))
            target.with_suffix(".partial").replace(target)
    return target


def llama2_style_model():
    """The demo model's weights in a file of 2023, which ctransformers reads: a SentencePiece vocabulary, and an
    output matrix of its own."""

    def make(path):
        source, writer = gguf.GGUFReader(demo_model()), gguf.GGUFWriter(path, "llama")
        for key, field in source.fields.items():
            if key.startswith(("llama.", "tokenizer.chat")) or key.endswith(("_token_id", "_bos_token")):
                writer.add_key_value(key, field.contents(), field.types[0])
        # Byte-level BPE shows each byte as a character: itself if that is printable, else one from U+0100 on.
        hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
        byte_of = {chr(256 + hidden.index(byte)) if byte in hidden else chr(byte): byte for byte in range(256)}
        pieces, kinds = [], source.fields["tokenizer.ggml.token_type"].contents()
        for number, token in enumerate(source.fields["tokenizer.ggml.tokens"].contents()):
            data = token.encode() if kinds[number] == gguf.TokenType.CONTROL else bytes(map(byte_of.get, token))
            if len(data) == 1 and not b" " <= data <= b"~":
                data, kinds[number] = b"<0x%02X>" % data[0], gguf.TokenType.BYTE
            pieces.append(data.replace(b" ", "▁".encode()))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_types(kinds)
        writer.add_token_scores(np.linspace(0, -len(pieces), len(pieces)).tolist())
        writer.add_unk_token_id(0)
        for tensor in source.tensors:
            for name in [tensor.name, *["output.weight"] * (tensor.name == "token_embd.weight")]:
                writer.add_tensor(name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
        return writer

    return _cached("llama2-style.gguf", make)


def embedding_model():
    """all-MiniLM-L6-v2, a BERT that only embeds."""

    def make(path):
        writer = bert_writer(path, "sentence-transformers/all-MiniLM-L6-v2", head={})
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        return writer

    return _cached("all-MiniLM-L6-v2.gguf", make)


def reranking_model():
    """ms-marco-MiniLM-L6-v2. Like most rerankers' files, it names no pooling."""
    head = {"pooler.dense": "cls", "classifier": "cls.output"}
    return _cached(
        "ms-marco-MiniLM-L6-v2.gguf", lambda path: bert_writer(path, "cross-encoder/ms-marco-MiniLM-L6-v2", head)
    )


def bert_writer(path, repository, head):
    """`head` names the tensors after the last layer that are kept."""
    files = ("config.json", "vocab.txt", "model.safetensors")
    config, words, weights = (Path(hf_hub_download(repository, f)) for f in files)
    config, words = json.loads(config.read_bytes()), words.read_text("utf-8").removesuffix("\n").split("\n")
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    special = {word for word in words if len(word) > 2 and word[0] + word[-1] == "[]"}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([w if w in special else w[2:] if w.startswith("##") else "▁" + w for w in words])
    writer.add_token_types([gguf.TokenType.CONTROL if w in special else gguf.TokenType.NORMAL for w in words])
    writer.add_token_type_count(config["type_vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for key, tensor in read_safetensors(weights):
        part, _, kind = key.removeprefix("bert.").rpartition(".")
        if part in head or part != "pooler.dense":
            writer.add_tensor(f"{head.get(part) or names.get_name(part)}.{kind}", tensor)
    return writer
