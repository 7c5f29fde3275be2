from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import texts_or_tokens
from gguf_engine._requests.generation import Generation

MAX_GENERATIONS = 2048


class CompletionRequest(Generation):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Generation.refused,
        **dict.fromkeys(("messages", "tools", "functions"), ([],)),
        **dict.fromkeys(("max_completion_tokens", "top_logprobs"), ()),
    }

    prompt: Annotated[list[str | list[int]], PlainValidator(texts_or_tokens)]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=5)
    best_of: int = Field(default=0, ge=0, le=20)

    def check(self) -> None:
        super().check()
        if 0 < self.best_of < self.n:
            raise invalid("best_of", f"`best_of` ({self.best_of}) must be at least `n` ({self.n}).")
        if self.best_of > self.n and self.stream:
            raise invalid("best_of", "`best_of` above `n` cannot be streamed: the best is known only at the end.")
        self.best_of = max(self.best_of, self.n)
        if (count := len(self.prompt) * self.best_of) > MAX_GENERATIONS:
            raise invalid("prompt", f"This asks for {count} completions, and the limit is {MAX_GENERATIONS}.")
        if self.suffix and self.echo:
            raise invalid("suffix", "`suffix` cannot be combined with `echo`.")
        if self.suffix and not isinstance(self.prompt[0], str):
            raise unsupported("suffix", "it needs a prompt that is text")
