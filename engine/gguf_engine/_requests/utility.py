"""Requests that generate nothing."""

from typing import Annotated, ClassVar, Literal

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


class TokenizeRequest(Request):
    model: str = Field(default="", max_length=1024)
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Request):
    model: str = Field(default="", max_length=1024)
    tokens: list[Count] = Field(max_length=MAX_DETOKENIZE)
