"""Embeddings and rerank, which take a batch of texts and generate nothing."""

import re
from typing import Any, ClassVar

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, counted, first, full_length, member
from asgi_recorder._apis.folding.deltas import as_index, as_label, objects
from asgi_recorder._apis.gemini.parts import field, parts_of
from asgi_recorder._apis.paths import INVOKE_PATHS, Path, model_in
from asgi_recorder._apis.tokens import Usage, as_count, total
from asgi_recorder._apis.turns import Embedding, Part, Ranking, Turn, as_text

_GOOGLES_INPUTS = ("content", "requests", "instances")
_COHERES_PATHS = ("/v1/embed", "/v2/embed")
_COHERES_INPUTS = ("texts", "inputs", "images")
_FIRST_VALUES = 5
_FIRST_CHARS = 200
_BASE64 = re.compile(r"([A-Za-z0-9+/]*)={0,2}")
_VALUE_TYPE_KEYS = ("output_dtype", "embed_dtype", "embedding_type", "embedding_types")
_VALUE_BYTES = {"": 4, "float": 4, "float32": 4, "base64": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}


class _Batch(Dialect):
    output_keys: ClassVar[tuple[str, ...]] = ("data", "results")
    is_conversational = False

    def usage(self, reply: Json) -> Usage | None:
        """A lone total is the input."""
        usage = super().usage(reply)
        if usage and usage["input_tokens"] is None and not usage["output_tokens"]:
            usage["input_tokens"] = usage.get("total_tokens")
        return usage


class Embeddings(_Batch):
    name = operation = "embeddings"
    paths = (
        *map(Path, ("/embeddings", ":embedContent", ":batchEmbedContents")),
        Path("/publishers/*/models/*embedding*:predict"),
        INVOKE_PATHS[0],
        Path("/api/embed", is_common=True),
        *(Path(end, needs_shape=True) for end in _COHERES_PATHS),
    )
    input_keys = ("input", "texts", "inputText", *_GOOGLES_INPUTS)
    output_keys = (*_Batch.output_keys, "embedding", "embeddings", "embeddingsByType", "predictions")

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        if model := model_in(path):
            return "embed" in model or super().has_shape(path, request, reply)
        if path.endswith(_COHERES_PATHS):
            is_asked = "model" in request and any(map(request.get, _COHERES_INPUTS))
            is_named = as_label(member(reply, "response_type")).startswith("embeddings_")
            return is_named or (is_asked and (reply is None or super().has_shape(path, request, reply)))
        return "model" in request and (super().has_shape(path, request, reply) or type(member(reply, "error")) is str)

    def requested_model(self, path: str, request: Json) -> str:
        model = super().requested_model(path, request)
        return model.rpartition("models/")[2] if model_in(path) else model

    def preview(self, request: Json) -> str:
        batch = objects(first(request, "requests", "instances"))
        return super().preview(batch[0] if batch else request)

    def usage(self, reply: Json) -> Usage | None:
        """Vertex counts each text by itself."""
        statistics = [member(member(item, "embeddings"), "statistics") for item in as_list(reply.get("predictions"))]
        count = total(*(as_count(field(one, "tokenCount")) for one in statistics))
        return super().usage(reply) if count is None else {"input_tokens": count, "output_tokens": None}

    def settings(self, request: Json) -> Json:
        places = (request, request.get("parameters"), *as_list(request.get("requests"))[:1])
        asked = (
            first(request, "dimensions", "output_dimension"),
            *(field(place, "outputDimensionality") for place in places),
        )
        return {"dimensions": next(filter(None, asked), None), "encoding_formats": request.get("encoding_format")}

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        if (texts := first(request, "input", "texts", "inputText")) is not None:
            return content.batch("input", texts)
        if request.get("input_type") and (inputs := first(request, "inputs", "images")):
            return content.batch("input", [member(one, "content") or _as_image(one) for one in as_list(inputs)])
        items = (
            [request] if isinstance(request.get("content"), dict) else as_list(first(request, "requests", "instances"))
        )
        if not any(first(item, "content", "text") for item in items):
            return []
        turns = [Turn("user", parts_of(member(item, "content") or item, content), label="input") for item in items]
        for number, turn in enumerate(turns if len(turns) > 1 else ()):
            turn.label = f"input {number}"
        return turns

    def claims_reply(self, reply: Json) -> bool:
        return any(member(item, "embedding") for item in _vectors(reply))

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        items, value_bytes = _vectors(reply), _VALUE_BYTES.get(as_text(first(request, *_VALUE_TYPE_KEYS)))
        parts = [part for item in items for part in _embedding(item, value_bytes) or content.parts([item])]
        return [Turn("assistant", parts, label=counted(items, "embedding"))]


class Rerank(_Batch):
    name = operation = "rerank"
    paths = (Path("/rerank"),)
    input_keys = ("query", "documents", "texts")

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        return {"searches": as_count(member(member(reply.get("meta"), "billed_units"), "search_units"))}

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


def _as_image(url: Any) -> Json:
    return {"type": "image_url", "image_url": url}


def _items(reply: Json) -> list[Any]:
    return as_list(first(reply, "data", "results"))


def _vectors(reply: Json) -> list[Any]:
    """In OpenAI's shape, from those of Gemini, Vertex, Ollama, Titan and Cohere too."""
    many = first(reply, "embeddings", "predictions")
    if isinstance(many, dict):  # by the type of their values
        many = next(iter(many.values()), None)
    if not isinstance(many, list):
        many = [reply["embedding"]] if reply.get("embedding") else []
    found = []
    for index, item in enumerate(many):
        vector = first(item, "embeddings", "textEmbedding", "imageEmbedding", "embedding") or item
        vector = member(vector, "values") or vector
        found.append({"index": index, "embedding": vector} if isinstance(vector, list) else item)
    return found or _items(reply)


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
