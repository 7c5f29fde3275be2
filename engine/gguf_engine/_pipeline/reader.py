"""Reads the runner's stream for one job as events. No I/O."""

from typing import Any

import orjson

from asgi_recorder._common.sse import Decoder
from gguf_engine._errors import UnparsedReply
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import CallPiece, Delta, Event, Finish, Progress, Reason, Step, Unscored
from gguf_engine._pipeline.forced_calls import CallReader
from gguf_engine._pipeline.stops import Stops
from gguf_engine._runners.runner import as_error


class Reader:
    def __init__(self, job: Job) -> None:
        self.finished = False
        self.cut_short = False
        """Whether we ended the generation, and the runner is still at it."""
        self._job = job
        self._decoder = Decoder()
        self._stops = Stops(job.stops) if job.stops and not job.forced_calls else None
        self._forced = CallReader() if job.forced_calls else None
        self.timings: dict[str, Any] = {}
        self._called = False
        self._has_text = False
        self._steps: list[Step] = []
        self._counted = 0

    def feed(self, data: bytes) -> list[Event]:
        events: list[Event] = []
        if data.startswith(b"data: {") and data.find(b"\n") == len(data) - 2 and not self._decoder.size:
            # Nearly every read is one whole frame.
            self._read(orjson.loads(data[6:]), events)
            return events
        for frame in self._decoder.feed(data):
            if frame and not self.finished and frame.data != b"[DONE]":
                self._read(orjson.loads(frame.data), events)
        return events

    def _read(self, chunk: dict[str, Any], events: list[Event]) -> None:
        if "prompt_progress" in chunk:
            events.append(Progress(self._job.index, chunk["prompt_progress"]["cache"]))
            return
        if "error" in chunk:
            error = as_error(chunk["error"], self._job.blame)
            if isinstance(error, UnparsedReply):
                error.after_text = self._has_text
            raise error
        self.timings = chunk.get("timings") or self.timings
        delta = Delta(self._job.index, self.timings.get("predicted_n", 0))
        reason = _read_chat(chunk, delta) if "choices" in chunk else _read_text(chunk, delta)
        if self._job.scores_drafts and "n_probs" in self._job.body and (delta.text or chunk.get("tokens")):
            self._note_step(chunk, delta)
        if self._forced:
            delta.calls, delta.text = self._forced.feed(delta.text), ""
        if delta.calls:
            self._called = True
            if self._job.single_call and delta.calls[-1].number:
                delta.calls = [piece for piece in delta.calls if not piece.number]
                reason, self.cut_short = "stop", True
        if stops := self._stops:
            delta.text, delta.logprobs = stops.feed(delta.text, delta.logprobs)
            if stops.found:
                reason, self.cut_short = "stop", True
            elif reason:
                text, logprobs = stops.flush()
                delta.text += text
                delta.logprobs += logprobs
        if delta.text or delta.reasoning or delta.calls or delta.logprobs:
            self._has_text = True
            events.append(delta)
        if reason:
            self.finished = True
            reason = "tool_calls" if self._called and reason == "stop" else reason
            events.append(Finish(delta.index, reason, self.timings, stops.found if stops else None))

    def _note_step(self, chunk: dict[str, Any], delta: Delta) -> None:
        named = chunk.get("tokens") or [entry.get("id") for entry in delta.logprobs] or [None]
        self._steps.append(Step(delta.text, delta.generated - self._counted, named[-1]))
        self._counted = delta.generated
        if delta.text and not delta.logprobs:
            delta.logprobs = [{"unscored": Unscored(self._job.body.get("prompt"), self._steps, len(self._steps) - 1)}]


def _read_chat(chunk: dict[str, Any], delta: Delta) -> Reason | None:
    if not chunk["choices"]:
        return None
    choice = chunk["choices"][0]
    change = choice["delta"]
    delta.text = change.get("content") or ""
    delta.reasoning = change.get("reasoning_content") or ""
    for call in change.get("tool_calls") or ():
        function = call.get("function", {})
        delta.calls.append(CallPiece(call["index"], function.get("arguments", ""), function.get("name", "")))
    # Those of reasoning would not line up with the content, which is what OpenAI's describe.
    if delta.text and (logprobs := choice.get("logprobs")):
        delta.logprobs = logprobs["content"]
    reason = choice["finish_reason"]
    return None if reason is None else "length" if reason == "length" else "stop"


def _read_text(chunk: dict[str, Any], delta: Delta) -> Reason | None:
    delta.text = chunk.get("content", "")
    if delta.text and "completion_probabilities" in chunk:
        delta.logprobs = chunk["completion_probabilities"]
    if not chunk.get("stop"):
        return None
    return "length" if chunk["stop_type"] == "limit" else "stop"
