"""Lets a BERT reranker tell the document from the query.

Such a model adds one vector to each token of the query and another to each token of the document. llama.cpp always
adds the first, which changes the scores and their order. So it loads a copy of the file with the vocabulary in it
twice. The embeddings of the second half have the difference of the two vectors added, and documents use that half.
"""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from gguf_engine._errors import ModelError
from gguf_engine._log import log
from gguf_engine._models.header import Header

_WORDS, _TYPES = "token_embd.weight", "token_types.weight"


def document_offset(header: Header) -> int:
    """What is added to each token of a document, or 0 for a model that needs no copy."""
    tokenizer = {name: header.metadata.get(f"tokenizer.ggml.{name}") for name in ("model", "token_type_count")}
    has_types = header.architecture == "bert" and tokenizer == {"model": "bert", "token_type_count": 2}
    whole = _TYPES in header.tensors and header.metadata.get("split.count", 1) <= 1
    return len(header.vocabulary) if header.reranks and has_types and whole else 0


def write_copy(path: Path, folder: str) -> Path:
    target = Path(folder, path.name)
    source, writer = gguf.GGUFReader(path), gguf.GGUFWriter(target, "bert")
    _copy_metadata(source, writer)
    tensors = {tensor.name: tensor for tensor in source.tensors}
    if "cls.weight" not in tensors:
        advice = "Convert it again with `pooler.dense` as `cls`."
        log().warning("%s lacks its pooler, so its scores are not the model's own. %s", path.name, advice)
    words, types = (gguf.dequantize(tensors[name].data, tensors[name].tensor_type) for name in (_WORDS, _TYPES))
    writer.add_tensor(_WORDS, np.concatenate([words, words + (types[1] - types[0])]))
    for tensor in source.tensors:
        if tensor.name != _WORDS:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    try:
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
    except OSError as error:
        target.unlink(missing_ok=True)
        raise ModelError(f"{path.name} needs a copy in the temporary folder, which failed: {error}.") from None
    return target


def _copy_metadata(source: gguf.GGUFReader, writer: gguf.GGUFWriter) -> None:
    for key, field in source.fields.items():
        if key.startswith("GGUF.") or key in ("general.architecture", "general.alignment", "bert.vocab_size"):
            continue
        value = field.contents()
        if key == "tokenizer.ggml.tokens":
            # Each needs a text of its own, and no word that is looked up has a space.
            value += [f"document {number}" for number in range(len(value))]
        elif key == "tokenizer.ggml.token_type":
            value += [int(gguf.TokenType.UNUSED)] * len(value)
        elif key == "tokenizer.ggml.scores":
            value *= 2
        if value != []:
            writer.add_key_value(key, value, field.types[0], field.types[1] if len(field.types) > 1 else None)
    # Only the route for embeddings takes tokens, and it returns this many values: here, the score.
    writer.add_uint32("bert.embedding_length_out", 1)
