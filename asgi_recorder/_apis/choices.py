"""What chat and text completions share: chunks that each carry a list of choices."""

import re
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.budget import Budget
from asgi_recorder._apis.folding.deltas import TEXT_KINDS, add_per_token, as_index, as_object, objects
from asgi_recorder._apis.folding.fold import Fold, Signals
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, only, without
from asgi_recorder._apis.folding.values import Fields, Table, is_empty

_FIRST_WINS = frozenset({"id", "created", "model"})
_SKIPPED = frozenset({"choices", "obfuscation"})
_WITHOUT_CHOICES = ("usage", "timings", "x_groq", "citations", "search_results", "prompt_filter_results", "cost")
_PER_TOKEN = ("token_ids", "output_ids")
_TIMES = ("timings", "time_info", "latency_checkpoint", INVOCATION_METRICS)
_AT_THE_END = ("usage", "cost", "moderation", "error", "base_resp", *_TIMES)
"""Every chunk has the other fields of a reply."""


class Choice:
    __slots__ = ("fields", "finish_reason", "had_delta", "index", "message")

    def __init__(self, budget: Budget, index: int) -> None:
        self.index = index
        self.message = Fields(budget)
        """What was generated."""
        self.fields = Fields(budget)
        self.finish_reason: str | None = None
        self.had_delta = False


class ChoicesFold(Fold):
    content_keys = ("choices",)
    counters = re.compile(rb',"(?:obfuscation|p)":"\w*"\}$')
    object_name: ClassVar[str]

    def __init__(self, budget: Budget, signals: Signals) -> None:
        super().__init__(budget, signals)
        self.choices = Table[int, Choice](budget, 40, 960)
        self._highest = -1
        self._one_after_another = True

    @abstractmethod
    def add_delta(self, choice: Choice, chunk: dict[str, Any]) -> None:
        """Takes the generated content out of one choice of a chunk."""

    @abstractmethod
    def content(self, choice: Choice) -> dict[str, Any]: ...

    def apply(self, event: dict[str, Any]) -> bool:
        chunks = event.get("choices")
        if type(chunks) is not list:
            if chunks is not None or not self._is_trailer(event):
                return False
            chunks = ()
        for chunk in chunks:
            if type(chunk) is not dict and chunk is not None:
                return False
        self._merge_head(event)
        for position, chunk in enumerate(chunks):
            if chunk:
                self._add_choice(chunk, position)
        return True

    def reply(self) -> dict[str, Any]:
        reply = self.head.value()
        reply["object"] = self.object_name
        choices = [self._value(self.choices[index]) for index in sorted(self.choices)]
        reply["choices"] = [_joined(choices) | {"index": 0}] if self._index_counts_pieces() else choices
        return self.with_usage(reply)

    def _is_trailer(self, event: dict[str, Any]) -> bool:
        """Whether an event without choices still describes the reply."""
        if "type" in event:
            return event["type"] == "usage" and "usage" in event
        if "id" in event and event["id"] == self.head.entries.get("id"):
            return True
        return "choices" in event or any(key in event for key in _WITHOUT_CHOICES)

    def _merge_head(self, event: dict[str, Any]) -> None:
        head, entries = self.head, self.head.entries
        for key, value in event.items():
            if (key in entries and entries[key] == value) or key in _SKIPPED or (key == "p" and type(value) is str):
                continue
            if key in _FIRST_WINS:
                if not entries.get(key):
                    head.set(key, value, force=True)
            elif key == "usage" and value:
                self.add_usage(value)
            else:
                head.merge(key, value, force=key in ("timings", "object"))
                if key == "x_groq" and type(value) is dict:
                    self.add_usage(value.get("usage"))
                if error := error_beside_choices({key: value}):
                    self.signals.fail({"error": error})

    def _add_choice(self, chunk: dict[str, Any], position: int) -> None:
        index = as_index(chunk.pop("index", None))
        index = position if index is None else index
        choice = self.choices.get(index) or self._open(index)
        if choice.index < self._highest and not chunk.get("finish_reason"):
            self._one_after_another = False
        self.add_delta(choice, chunk)
        if logprobs := chunk.pop("logprobs", None):
            add_per_token(choice.fields, "logprobs", logprobs)
        if chunk != {"finish_reason": None}:
            self._merge_choice(choice, chunk)

    def _open(self, index: int) -> Choice:
        if self._highest >= 0 and self.choices[self._highest].finish_reason:
            self._one_after_another = False
        choice = self.choices.open(index, lambda budget: Choice(budget, index), force=not self.choices)
        if index in self.choices:
            self._highest = max(self._highest, index)
        return choice

    def _merge_choice(self, choice: Choice, chunk: dict[str, Any]) -> None:
        if error := error_of_choice(chunk):
            self.signals.fail({"error": error})
        for key, value in chunk.items():
            if key == "finish_reason":
                if value and type(value) is str and value != "null":
                    choice.finish_reason = value[:64]
            elif key in _PER_TOKEN and value:
                add_per_token(choice.fields, key, value)
            elif key == "usage":
                self.add_usage(value)
            else:
                choice.fields.merge(key, value)

    def _value(self, choice: Choice) -> dict[str, Any]:
        value = {"index": choice.index, **self.content(choice), "logprobs": None, "finish_reason": choice.finish_reason}
        for key, extra in choice.fields.value().items():
            if value.get(key) is None:
                value[key] = extra
        return value

    def _index_counts_pieces(self) -> bool:
        """Some servers put the number of the token or block in `index`. Their "choices" follow one another and share
        one finish reason, where real ones have one each."""
        if not self._one_after_another or (len(self.choices) == 1 and 0 in self.choices):
            return False
        finished = [choice.index for choice in self.choices.values() if choice.finish_reason]
        return len(finished) == 1 and (self.signals.closed or (finished == [self._highest] and len(self.choices) > 3))


def unfold_choices(folded: Folded, object_name: str, unfold_choice: Callable[[Json], list[Json]]) -> Events:
    """`unfold_choice` gives a choice's entries in `choices`, of which the last has its finish reason."""
    reply = folded.reply
    head, end = without(reply, "choices", *_AT_THE_END) | {"object": object_name}, only(reply, *_AT_THE_END)
    if groq := as_object(reply.get("x_groq")):
        head["x_groq"], end["x_groq"] = without(groq, "usage", "error"), groq
    choices = [unfold_choice({"index": number} | choice) for number, choice in enumerate(objects(reply["choices"]))]
    # SDKs need the choices to begin in order.
    entries = [choice[0] for choice in choices] + [entry for choice in choices for entry in choice[1:]]
    chunks = [head | {"choices": [entry]} for entry in entries]
    # Only a program that asks for usage expects a chunk with no choices.
    is_asked = as_object(folded.request.get("stream_options")).get("include_usage")
    if not chunks or (is_asked and reply.get("usage")):
        chunks.append(head | {"choices": []})
    chunks[-1] |= end
    return Events(chunks, has_done_marker=True)


def error_beside_choices(chunk: dict[str, Any]) -> Any:
    """Groq's and MiniMax's, in a chunk or a whole reply."""
    groq, minimax = chunk.get("x_groq"), chunk.get("base_resp")
    return (type(groq) is dict and groq.get("error")) or (
        type(minimax) is dict and minimax.get("status_code") and minimax
    )


def error_of_choice(choice: dict[str, Any]) -> Any:
    has_failed = choice.get("finish_reason") == "error"
    return choice.get("error") or (has_failed and {"message": 'A choice ended with finish_reason "error".'})


def first_choice(event: dict[str, Any]) -> dict[str, Any] | None:
    """A chunk's first choice; empty if its list is; `None` if the event is not a chunk."""
    choices = event.get("choices")
    if type(choices) is not list:
        return None
    if not choices:
        return {}
    return choices[0] if type(choices[0]) is dict else None


def _joined(pieces: list[dict[str, Any]], depth: int = 2) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {}
    for piece in pieces:
        for key, value in piece.items():
            columns.setdefault(key, []).append(value)
    joined: dict[str, Any] = {}
    for key, column in columns.items():
        values = [value for value in column if not is_empty(value)] or column[:1]
        kinds = set(map(type, values))
        if kinds == {str} and key in TEXT_KINDS:
            joined[key] = "".join(values)
        elif kinds == {list}:
            joined[key] = [item for value in values for item in value]
        elif kinds == {dict} and depth:
            joined[key] = _joined(values, depth - 1)
        else:
            joined[key] = values[-1]
    return joined
