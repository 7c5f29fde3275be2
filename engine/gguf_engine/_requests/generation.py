"""The fields and rules that completions and chats have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field

from gguf_engine._constraints.grammars import check_grammar
from gguf_engine._constraints.schemas import Schemas
from gguf_engine._errors import invalid, unsupported
from gguf_engine._requests.base import INT32_MAX, Count, Part, Request, blaming, read_json, required

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_BIASES = 2**18

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0, le=2)]
Window = Annotated[int, Field(ge=0, le=INT32_MAX)]
Figure = Annotated[float, Field(ge=-1e6, le=1e6)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TopK = Annotated[int, Field(ge=-1, le=INT32_MAX)]
Effort = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v), Field(max_length=100)]


class Sampling(Part):
    """Sampler settings, in llama.cpp's names."""

    temperature: Factor | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    typical_p: Share | None = None
    top_n_sigma: Figure | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repeat_penalty: Factor | None = None
    repeat_last_n: Window | None = None
    mirostat: Annotated[int, Field(ge=0, le=2)] | None = None
    mirostat_tau: Figure | None = None
    mirostat_eta: Figure | None = None
    dynatemp_range: Figure | None = None
    dynatemp_exponent: Figure | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    dry_multiplier: Figure | None = None
    dry_base: Annotated[float, Field(ge=1, le=1e6)] | None = None
    dry_allowed_length: Window | None = None
    dry_penalty_last_n: Annotated[int, Field(ge=0, le=2**20)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(Part):
    name: str
    description: str = ""
    definition: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] = Field(default={}, alias="schema")
    """llama.cpp's own way to give `json_object` a schema."""


class Generation(Sampling, Request):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("regex", "lora_path", "guided_json", "guided_regex", "guided_grammar"), ()),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "chat_template", "samplers"), ()),
        **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "guided_choice", "lora"), ([],)),
        **dict.fromkeys(("session_params", "structured_outputs"), ({},)),
        **dict.fromkeys(("no_stop_trim", "include_stop_str_in_output", "return_hidden_states"), (False,)),
        **dict.fromkeys(("use_beam_search", "post_sampling_probs", "n_probs", "n_indent", "top_a"), (False,)),
        **dict.fromkeys(("skip_special_tokens", "length_penalty", "tfs_z", "tfz"), (1,)),
        **dict.fromkeys(("n_predict", "t_max_predict_ms", "adaptive_target"), (-1,)),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"user", "rid", "store", "service_tier", "safety_identifier", "prediction", "timings_per_token"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )

    n: int = Field(default=1, ge=1, le=128)
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: Annotated[list[Stop], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        [], max_length=MAX_STOPS
    )
    stream: bool = False
    stream_options: StreamOptions | None = None
    repetition_penalty: Factor | None = None
    sampling_seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    logit_bias: dict[str, Figure] = Field(default_factory=dict, max_length=MAX_BIASES)
    response_format: ResponseFormat | None = None
    json_schema: Annotated[dict[str, Any], BeforeValidator(lambda v: _schema_text(v))] | None = None
    grammar: str = ""
    ebnf: str = ""
    reasoning_effort: Effort | None = None
    metadata: dict[str, str] = Field(default_factory=dict)

    _subschemas: int = 0
    _described_format: str = ""

    def check(self) -> None:
        if self.repetition_penalty is not None:
            self.repeat_penalty = self.repetition_penalty
        if self.seed is None:
            self.seed = self.sampling_seed
        if self.stream_options is not None and not self.stream:
            raise invalid("stream_options", "`stream_options` is allowed only when `stream` is true.")
        if self.min_tokens and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid("min_tokens", f"`min_tokens` ({self.min_tokens}) is above the maximum ({self.max_tokens}).")
        if len(constraints := self._constraints()) > 1:
            raise invalid(constraints[1], f"Only one constraint can be given, not {' and '.join(constraints)}.")
        if self.response_format and self.response_format.type == "json_schema":
            required("response_format.json_schema", self.response_format.json_schema)
            if self.response_format.json_schema and not self.response_format.json_schema.name:
                raise invalid("response_format.json_schema.name", "The schema's `name` must not be empty.")
        if self.grammar.startswith("%llguidance") or self.ebnf.startswith("%llguidance"):
            raise unsupported(self.constraint or "grammar", "grammars are written in GBNF")
        self._check_constraint()
        if not all(token.isascii() and token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise invalid("logit_bias", "The keys of `logit_bias` must be token ids, which /tokenize gives.")
        if self.min_tokens:
            raise unsupported("min_tokens", "llama.cpp has no minimum; `ignore_eos` runs on to `max_tokens`")

    @property
    def constraint(self) -> str | None:
        """The name of the parameter that constrains the output."""
        return next(iter(self._constraints()), None)

    @property
    def described_format(self) -> str:
        """The answer's schema as it was sent, if it has descriptions. A grammar cannot tell the model of those."""
        return self._described_format

    @property
    def subschemas(self) -> int:
        """Of the answer and the tools together."""
        return self._subschemas

    @property
    def output_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            schema = self.json_schema
        else:
            schema = wanted.json_schema.definition if wanted.json_schema else wanted.definition
        return {"type": "object"} if schema == {} else schema

    def _check_constraint(self) -> None:
        if not (param := self.constraint):
            return
        if (schema := self.output_schema) is None:
            with blaming(param, "The grammar"):
                return check_grammar(self.grammar or self.ebnf)
        named = self.response_format.json_schema if self.response_format else None
        written, about = orjson.dumps(schema).decode(), named.description if named else ""
        if about or '"description":"' in written:
            self._described_format = f"{written}\n{about}".strip()
        with blaming(param, "The schema"):
            (schemas := Schemas()).check(schema, strict=bool(named and named.strict), whole_reply=True)
        self._subschemas += schemas.subschemas
        return None

    def _constraints(self) -> list[str]:
        given = {
            "response_format": self.response_format is not None and self.response_format.type != "text",
            "json_schema": self.json_schema is not None,
            "grammar": self.grammar,
            "ebnf": self.ebnf,
            "regex": "regex" in (self.model_extra or ()),
        }
        return [name for name, value in given.items() if value]


def _schema_text(value: Any) -> Any:
    return read_json(value, "json_schema") if isinstance(value, str) else value
