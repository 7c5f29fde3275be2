"""Requests that generate nothing."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from gguf_engine._errors import invalid
from gguf_engine._requests.base import Count, Positive, Request, texts_or_tokens

MAX_INPUTS = 2048
MAX_DETOKENIZE = 2**20


class EmbeddingRequest(Request):
    harmless: ClassVar[frozenset[str]] = frozenset({"user"})

    input: Annotated[list[str | list[int]], PlainValidator(texts_or_tokens)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def check(self) -> None:
        if len(self.input) > MAX_INPUTS:
            raise invalid("input", f"`input` has {len(self.input)} items, and the limit is {MAX_INPUTS}.")
        if not all(self.input):
            raise invalid("input", "`input` must not be or hold an empty string.")


def _documents(value: Any) -> list[str]:
    """Jina's and Cohere's clients may send each as an object."""
    items = value if isinstance(value, list) else []
    texts = [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in items]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError("must be a list of at least one string, or of objects that have only a `text`")
    return texts


class RerankRequest(Request):
    harmless: ClassVar[frozenset[str]] = frozenset({"user"})
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("max_tokens_per_doc", "max_chunks_per_doc", "truncate_prompt_tokens", "instruction"), ()),
        "rank_fields": (["text"],),
    }

    model: str = Field(default="", max_length=1024)
    query: str
    documents: Annotated[list[str], PlainValidator(_documents)]
    top_n: Positive | None = None
    return_documents: bool = False

    def check(self) -> None:
        if len(self.documents) > MAX_INPUTS:
            raise invalid("documents", f"`documents` has {len(self.documents)} items, and the limit is {MAX_INPUTS}.")


class TokenizeRequest(Request):
    model: str = Field(default="", max_length=1024)
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Request):
    model: str = Field(default="", max_length=1024)
    tokens: list[Count] = Field(max_length=MAX_DETOKENIZE)
