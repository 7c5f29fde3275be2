"""Reads what a GGUF file says about itself, and says in one sentence what is wrong with a bad one.

`gguf.GGUFReader` makes numpy views of every token, which takes seconds for each model. This takes a tenth of one.
"""

import itertools
import math
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, PoolingType, TokenType

from gguf_engine._errors import ModelError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

# Capitals in mid-name, as in `Model-MTP-Q4_K_M`, are a whole model that has such a head.
_DRAFT_HEAD = re.compile(r"^(?i:mtp|eagle3|dflash|dspark)-|[-._](mtp|eagle3|dflash|dspark)-")
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Many files label these as mere added tokens, though they open and close turns.
_TURN_MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, int]
    """Bytes by name, over all shards."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def number(self, key: str, default: int = 0) -> int:
        """A figure of the architecture; the largest where each layer has its own."""
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        value = max(value, default=default) if isinstance(value, list) else value
        return value if isinstance(value, int) else default

    @property
    def only_embeds(self) -> bool:
        return self.number("pooling_type") > 0 or not self.number("attention.causal", 1)

    @property
    def reranks(self) -> bool:
        """Most rerankers name no pooling, and are known by a classifier with one output. Jina's is in `cls` alone."""
        head = "cls.weight" if self.architecture == "jina-bert-v2" else "cls.output.weight"
        labels = self.metadata.get(f"{self.architecture}.classifier.output_labels", [])
        scores = self.only_embeds and head in self.tensors and len(labels) <= 1
        return scores or self.number("pooling_type") == PoolingType.RANK

    @property
    def vocabulary(self) -> list[str]:
        return self.metadata.get("tokenizer.ggml.tokens") or []

    def token(self, role: str) -> str:
        """The text of the token with a role such as `bos` or `fim_pre`, or nothing."""
        number = self.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return self.vocabulary[number] if isinstance(number, int) and 0 <= number < len(self.vocabulary) else ""

    def control_tokens(self) -> dict[str, int]:
        kinds = self.metadata.get("tokenizer.ggml.token_type") or []
        pairs = enumerate(zip(self.vocabulary, kinds, strict=False))
        return {
            text: number
            for number, (text, kind) in pairs
            if text and (kind == TokenType.CONTROL or (kind == TokenType.USER_DEFINED and _TURN_MARKER.fullmatch(text)))
        }


def read_header(path: Path) -> Header:
    metadata, tensors = _read_file(path)
    if metadata.get("split.count", 1) != 1:
        for shard in shards(path)[1:]:
            tensors |= _read_file(shard)[1]
    if not tensors:
        raise ModelError(f"{path.name} holds no weights, only metadata.")
    return Header(metadata, tensors)


def shards(path: Path) -> list[Path]:
    """Every file of a split model, from any one of them."""
    if not (found := SHARD.search(path.name)):
        return [path]
    count = int(found[2])
    return [path.with_name(SHARD.sub(f"-{n:05}-of-{count:05}", path.name)) for n in range(1, count + 1)] or [path]


def read_kind(path: Path) -> str:
    """`model`, `embedder`, `projector`, `adapter` or `imatrix`, from the keys that come before the vocabulary."""
    with _opened(path) as reader:
        early = dict(itertools.takewhile(lambda pair: not pair[0].startswith("tokenizer."), reader.metadata()))
    header, kind = Header(early, {}), early.get("general.type")
    if header.architecture == "clip" or kind == "mmproj":
        return "projector"
    return kind if kind in ("adapter", "imatrix") else "embedder" if header.only_embeds else "model"


def is_draft_head(file: str) -> bool:
    """A file for speculation that is published beside its model, and cannot run alone."""
    return bool(_DRAFT_HEAD.search(file.rpartition("/")[2]))


def is_old_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _OLD_MAGICS


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    with _opened(path) as reader:
        metadata = dict(reader.metadata())
        tensors, extent = reader.tensors()
        alignment = metadata.get("general.alignment", 32)
        needed, size = -(-reader.position // alignment) * alignment + extent, len(reader.data)
    if tensors and size < needed:
        raise ModelError(f"{path.name} is cut short, at {size:,} of {needed:,} bytes: download it again.")
    return metadata, tensors


@contextmanager
def _opened(path: Path) -> Iterator["_Reader"]:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield _Reader(data)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}.") from None
    except (struct.error, KeyError, ValueError, TypeError, ArithmeticError):
        raise ModelError(f"{path.name} has a damaged or incomplete GGUF header: download it again.") from None


def _check_magic(path: Path, head: bytes) -> None:
    if head.startswith((b"GGUF\2\0\0\0", b"GGUF\3\0\0\0")):
        return
    if not head:
        cause = "is empty"
    elif head.startswith(_OLD_MAGICS) or head.startswith(b"GGUF\1\0\0\0"):
        cause = "is in a format that llama.cpp no longer reads: use the ctransformers backend"
    elif head.startswith(b"GGUF"):
        cause = "has a damaged GGUF header, or one of an unknown version"
    elif head.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the model: run `git lfs pull`"
    elif head.lstrip().startswith(b"<"):
        cause = "is a web page, not a GGUF file: download the raw file"
    else:
        cause = "is not a GGUF file"
    raise ModelError(f"{path.name} {cause}.")


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 8
        self._tensor_count, self._key_count = self._numbers("Q", 2)

    def metadata(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self._key_count):
            (key,) = self._strings(1)
            (kind,) = self._numbers("I", 1)
            if kind == _ARRAY:
                (kind,), (count,) = self._numbers("I", 1), self._numbers("Q", 1)
                yield key, self._values(kind, count)
            else:
                yield key, self._values(kind, 1)[0]

    def tensors(self) -> tuple[dict[str, int], int]:
        """The size of each tensor, and where the last one ends."""
        sizes, extent = {}, 0
        for _ in range(self._tensor_count):
            (name,) = self._strings(1)
            (rank,) = self._numbers("I", 1)
            if not name or rank > 4:
                raise ValueError(name)
            elements = math.prod(self._numbers("Q", rank))
            (kind,), (offset,) = self._numbers("I", 1), self._numbers("Q", 1)
            # A type newer than the `gguf` package takes at least a bit for each element.
            per_block, block_bytes = _BLOCKS.get(kind, (8, 1))
            sizes[name] = elements // per_block * block_bytes
            extent = max(extent, offset + sizes[name])
        return sizes, extent

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > 2**24:
            raise ValueError(count)
        return self._strings(count) if kind == _STRING else self._numbers(_SCALARS[kind], count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        values = struct.unpack_from(layout, self.data, self.position)
        self.position += struct.calcsize(layout)
        return list(values)

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self.data, self.position, []
        for _ in range(count):
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end - start > 2**26:
                raise ValueError(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings
