"""ms-marco-MiniLM-L6-v2 in numpy, from its published files: what a reranker's scores are checked against."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from example_app.convert import read_safetensors

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def _published():
    files = ("config.json", "tokenizer.json", "model.safetensors")
    config, tokenizer, weights = (Path(hf_hub_download(REPOSITORY, file)) for file in files)
    named = {key.removeprefix("bert."): tensor for key, tensor in read_safetensors(weights)}
    return json.loads(config.read_bytes()), Tokenizer.from_file(str(tokenizer)), named


def encode(query, document):
    return _published()[1].encode(query, document)


def score(query, document):
    config, _, weights = _published()
    pair = encode(query, document)

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalized(name, values):
        spread = np.sqrt(values.var(-1, keepdims=True) + config["layer_norm_eps"])
        standard = (values - values.mean(-1, keepdims=True)) / spread
        return standard * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def by_head(values):
        return values.reshape(len(pair), config["num_attention_heads"], -1).swapaxes(0, 1)

    rows = {"word": pair.ids, "position": range(len(pair)), "token_type": pair.type_ids}
    state = normalized("embeddings", sum(weights[f"embeddings.{k}_embeddings.weight"][v] for k, v in rows.items()))
    for number in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        asks, keys, values = (by_head(linear(f"{layer}.attention.self.{k}", state)) for k in ("query", "key", "value"))
        logits = asks @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[-1])
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(state.shape)
        state = normalized(f"{layer}.attention.output", state + linear(f"{layer}.attention.output.dense", mixed))
        inner = linear(f"{layer}.intermediate.dense", state)
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        state = normalized(f"{layer}.output", state + linear(f"{layer}.output.dense", inner))
    return float(linear("classifier", np.tanh(linear("pooler.dense", state[0])))[0])
