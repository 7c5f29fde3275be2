"""Embeddings and rerank, which take a batch of texts and generate nothing."""

import re
from typing import Any

from asgi_recorder._dialects.base import Dialect, Json
from asgi_recorder._dialects.content import Content, as_list, counted, first, full_length, member
from asgi_recorder._dialects.turns import Embedding, Part, Ranking, Turn, as_text
from asgi_recorder._folding.deltas import as_index

_FIRST_VALUES = 5
_FIRST_CHARS = 200
_BASE64 = re.compile(r"([A-Za-z0-9+/]*)={0,2}")
_VALUE_TYPE_KEYS = ("output_dtype", "embed_dtype", "embedding_type", "embedding_types")
_VALUE_BYTES = {"": 4, "float": 4, "float32": 4, "base64": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}


class _Batch(Dialect):
    output_keys = ("data", "results")

    def usage(self, reply: Json) -> dict[str, int | None] | None:
        """A lone total is the input."""
        usage = super().usage(reply)
        if usage and usage["input_tokens"] is None and not usage["output_tokens"]:
            usage["input_tokens"] = usage.get("total_tokens")
        return usage


class Embeddings(_Batch):
    name = operation = "embeddings"
    paths = ("/embeddings",)
    input_keys = ("input", "texts")

    def settings(self, request: Json) -> Json:
        return {"dimensions": request.get("dimensions"), "encoding_formats": request.get("encoding_format")}

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return content.batch("input", first(request, "input", "texts"))

    def claims_reply(self, reply: Json) -> bool:
        return any(member(item, "embedding") for item in _items(reply))

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        items, value_bytes = _items(reply), _VALUE_BYTES.get(as_text(first(request, *_VALUE_TYPE_KEYS)))
        parts = [part for item in items for part in _embedding(item, value_bytes) or content.parts([item])]
        return [Turn("assistant", parts, label=counted(items, "embedding"))]


class Rerank(_Batch):
    name = operation = "rerank"
    paths = ("/rerank",)
    input_keys = ("query", "documents", "texts")

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return content.turn("user", request.get("query"), "query") + content.batch("document", _documents(request))

    def claims_reply(self, reply: Json) -> bool:
        return any(isinstance(_score(item), int | float) for item in _items(reply))

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        documents = _documents(request)
        # Once a list is shortened, its positions are no longer the indexes.
        by_index = dict(enumerate(documents)) if full_length(documents) == len(documents) else {}
        parts = [part for item in _items(reply) for part in _ranking(item, by_index) or content.parts([item])]
        return [Turn("assistant", parts, label="ranking")]


def _items(reply: Json) -> list[Any]:
    return as_list(first(reply, "data", "results"))


def _documents(request: Json) -> list[Any]:
    return as_list(first(request, "documents", "texts"))


def _score(item: Any) -> Any:
    return first(item, "relevance_score", "score")


def _embedding(item: Any, value_bytes: int | None) -> list[Part]:
    index, vector = as_index(member(item, "index")), member(item, "embedding")
    if isinstance(vector, list):
        length, start = full_length(vector), [as_text(value)[:40] for value in vector[:_FIRST_VALUES]]
        return [Embedding(index, length, start, length, vector)]
    if isinstance(vector, str):
        return [Embedding(index, len(vector), vector[:_FIRST_CHARS], _dimensions(vector, value_bytes), vector)]
    return []


def _dimensions(encoded: str, value_bytes: int | None) -> int | None:
    if value_bytes is None or (found := _BASE64.fullmatch(encoded)) is None:
        return None
    count, left_over = divmod(found.end(1) * 3 // 4, value_bytes)
    return None if left_over else count


def _ranking(item: Any, documents: dict[int, Any]) -> list[Part]:
    if (score := _score(item)) is None:
        return []
    index = as_index(item.get("index"))
    document = item.get("document") or (None if index is None else documents.get(index))
    return [Ranking(index, as_text(score), as_text(member(document, "text") or document))]
