"""One model and how to run it. The keys are LocalAI's, and the same rules check a YAML config and keywords."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator

from gguf_engine._models.templates import Template

EMBEDDING_CONTEXT = 2048

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]


def _count_or_word(minimum: int, *words: str, negative: str | None = None) -> PlainValidator:
    def check(value: Any) -> int | str:
        text = str(value).strip().lower()
        if text in words:
            return text
        if re.fullmatch(r"[-+]?\d{1,12}(_\d{3})*", text):
            if int(text) < 0 and negative:
                return negative
            if minimum <= int(text) < 2**31:
                return int(text)
        raise ValueError(f"must be {', '.join(map(repr, words))} or a whole number from {minimum} up, not {value!r}")

    return PlainValidator(check)


def _switch(value: Any) -> bool | str:
    try:
        return "auto" if _lower(value) == "auto" else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f"must be 'auto', true or false, not {value!r}") from None


def _shares(value: Any) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split("[,/]", value) if isinstance(value, str) else value))
    except (TypeError, ValueError):
        shares = ()
    if not (0 < len(shares) <= 16 and all(0 <= share < math.inf for share in shares) and any(shares)):
        raise ValueError("must give each GPU's share, such as 3,1")
    return shares


def _template(value: Any) -> Template:
    if not isinstance(value, str):
        raise ValueError("must be text: put a template that starts with `{` in quotes")
    return Template(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _backend(value: Any) -> Any:
    return "llama.cpp" if _lower(value) in ("llama", "llama-cpp") else _lower(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Parameters(Section):
    """The weights, and defaults for what a request leaves out."""

    model: Text | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    typical_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    repeat_penalty: float | None = Field(default=None, ge=0, le=2)
    repeat_last_n: int | None = Field(default=None, ge=0, lt=2**31)
    seed: int | None = None
    ignore_eos: bool | None = None
    max_tokens: int = Field(default=0, ge=-1)
    """Zero or less is no limit, as in LocalAI."""


class Templates(Section):
    completion: Annotated[Template, PlainValidator(_template)] | None = None
    chat: Annotated[Template, PlainValidator(_template)] | None = None


class Options(Section):
    """What both a config and `create_app` can set."""

    backend: Annotated[Literal["llama.cpp", "ctransformers"], BeforeValidator(_backend)] = "llama.cpp"
    gpu_layers: Annotated[int | Literal["auto", "all"], _count_or_word(0, "auto", "all", negative="all")] = "auto"
    context_size: Annotated[int | Literal["auto", "full"], _count_or_word(8, "auto", "full", negative="full")] = "auto"
    parallel: Annotated[int | Literal["auto"], _count_or_word(1, "auto")] = "auto"
    threads: int | None = Field(default=None, ge=1, le=512)
    main_gpu: int | None = Field(default=None, ge=0, lt=16)
    tensor_split: Annotated[tuple[float, ...], PlainValidator(_shares)] | None = None
    n_cpu_moe: int = Field(default=0, ge=0, le=1000)
    speculate: Annotated[bool | Literal["auto"], PlainValidator(_switch)] = "auto"


class Config(Options):
    """One entry of a YAML config."""

    name: Text | None = None
    description: str = ""
    parameters: Parameters = Parameters()
    stopwords: Texts = []
    system_prompt: str = ""
    template: Templates = Templates()
    mmproj: Text | None = None
    embeddings: bool = False
    cache_type_k: Annotated[CacheType, BeforeValidator(_lower)] = "f16"
    cache_type_v: Annotated[CacheType, BeforeValidator(_lower)] = "f16"
    type: Text | None = None
    """For ctransformers, the architecture of a GGML file, which does not say."""
    llama_cpp: dict[str, str | list[str] | dict[str, str]] = {}
    llama_server_args: Texts = []


class ModelSpec(BaseModel):
    """A config whose files have been found."""

    model_config = ConfigDict(frozen=True)

    name: str
    config: Config
    path: Path | None
    """`None` for a model that only a remote llama-server has."""
    projector: Path | None = None
    llama_server: str | None = None

    @property
    def remote(self) -> bool:
        return is_url(self.llama_server)

    @property
    def generates_locally(self) -> bool:
        return not self.remote and not self.config.embeddings and self.config.backend == "llama.cpp"

    def as_embedder(self) -> "ModelSpec":
        """A chat model's settings for embedding, where an input must fit in one batch and so cannot be long."""
        size = self.config.context_size
        short = isinstance(size, int) and size < EMBEDDING_CONTEXT
        return self.configured(
            embeddings=True, speculate=False, parallel="auto", context_size=size if short else "auto"
        )

    def configured(self, **settings: Any) -> "ModelSpec":
        return self.model_copy(update={"config": self.config.model_copy(update=settings)})


def is_url(llama_server: str | None) -> bool:
    return (llama_server or "").lower().startswith(("http://", "https://"))
