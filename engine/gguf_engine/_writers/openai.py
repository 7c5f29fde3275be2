"""Text completions and chat completions."""

import statistics
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from gguf_engine._errors import RequestError
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Finish, Logprob
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._requests.generation import Generation, StreamOptions
from gguf_engine._writers.errors import openai_error
from gguf_engine._writers.writer import Call, Choice, Writer, frame

DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0
"""OpenAI's figure for a token that had no chance."""


class _ChoicesWriter(Writer):
    whole_object: str
    chunk_object: str

    def __init__(self, request: Generation, jobs: Sequence[Job], per_prompt: int, id: str, extra_usage: bool) -> None:
        super().__init__(jobs, per_prompt=per_prompt, streamed=request.stream)
        options = request.stream_options or StreamOptions()
        self._extra_usage = extra_usage
        self._running_usage = options.continuous_usage_stats
        self._last_usage = options.include_usage or extra_usage or self._running_usage
        kind = self.chunk_object if request.stream else self.whole_object
        self._envelope = {"id": id, "object": kind, "created": self.created, "model": request.model}

    def whole(self) -> dict[str, Any]:
        return {**self._envelope, "choices": self._whole_choices(), "usage": self._usage(), "timings": self.timings()}

    def opening(self) -> bytes:
        return b""

    def keepalive(self, index: int) -> bytes:
        return self.delta(Delta(index, 0))

    def closing(self) -> bytes:
        if not self._last_usage:
            return DONE
        return frame({**self._envelope, "choices": [], "usage": self._usage(), "timings": self.timings()}) + DONE

    def failure(self, error: RequestError) -> bytes:
        return frame(openai_error(error)) + DONE

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        chunk = {**self._envelope, "choices": [choice]}
        if self._last_usage:
            chunk["usage"] = self._counts() if self._running_usage else None
        elif self.complete:
            chunk["timings"] = self.timings()
        return frame(chunk)

    def _counts(self) -> dict[str, Any]:
        prompt, generated = self.prompt_tokens, self.generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _usage(self) -> dict[str, Any]:
        usage = self._counts() | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
        if self._extra_usage:
            timings = self.timings()
            usage["timing_prompt_processing"] = float(timings["prompt_ms"])
            usage["timing_token_generation"] = float(timings["predicted_ms"])
        return usage

    @abstractmethod
    def _whole_choices(self) -> list[dict[str, Any]]: ...


class CompletionWriter(_ChoicesWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, jobs: Sequence[Job], id: str, extra_usage: bool) -> None:
        super().__init__(request, jobs, request.best_of, id, extra_usage)
        self._request = request
        self._jobs = jobs
        # As at OpenAI, offsets count from the start of the prompt, whether or not it is echoed.
        self._offsets = [0 if job.echo else len(job.prompt.given) for job in jobs]

    def delta(self, delta: Delta) -> bytes:
        logprobs = self._logprobs(delta.index, delta.logprobs) if delta.logprobs else None
        return self._chunk({"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": None})

    def finish(self, finish: Finish) -> bytes:
        return self._chunk({"index": finish.index, "text": "", "logprobs": None, "finish_reason": finish.reason})

    def _whole_choices(self) -> list[dict[str, Any]]:
        kept: list[int] = []
        for first in range(0, len(self.choices), self.per_prompt):
            candidates = list(range(first, first + self.per_prompt))
            if self.per_prompt > self._request.n:
                candidates.sort(key=self._merit, reverse=True)
            kept += candidates[: self._request.n]
        return [
            {
                "index": position,
                "text": "".join(choice.text),
                "logprobs": None if self._request.logprobs is None else self._logprobs(index, choice.logprobs),
                "finish_reason": choice.finish and choice.finish.reason,
            }
            for position, (index, choice) in enumerate((index, self.choices[index]) for index in kept)
        ]

    def _merit(self, index: int) -> float:
        """The mean log probability of a candidate's tokens."""
        job = self._jobs[index]
        entries = self.choices[index].logprobs[job.prompt.size if job.score_prompt else 0 :]
        return statistics.fmean(map(_logprob, entries)) if entries else LOWEST_LOGPROB

    def _logprobs(self, index: int, entries: list[Logprob]) -> dict[str, Any]:
        offsets, logprobs, tops = [], list[float | None](), list[dict[str, float] | None]()
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
            scored = entry["logprob"] is not None
            logprobs.append(_logprob(entry) if scored else None)
            top: dict[str, float] = {}
            for candidate in (*entry["top_logprobs"][: self._request.logprobs], entry) if scored else ():
                top.setdefault(candidate["token"], _logprob(candidate))
            tops.append(top if scored else None)
        tokens = [entry["token"] for entry in entries]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


class ChatWriter(_ChoicesWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, jobs: Sequence[Job], id: str, extra_usage: bool) -> None:
        super().__init__(request, jobs, request.n, id, extra_usage)
        self._request = request

    def opening(self) -> bytes:
        return b"".join(self._change(index, {"role": "assistant", "content": ""}) for index in range(len(self.choices)))

    def delta(self, delta: Delta) -> bytes:
        change: dict[str, Any] = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if delta.calls:
            calls, pieces = self.choices[delta.index].calls, list[dict[str, Any]]()
            for piece in delta.calls:
                start = _call(Call(piece.name, calls[piece.number].id, piece.arguments)) if piece.name else {}
                pieces.append({"index": piece.number, "function": {"arguments": piece.arguments}} | start)
            change |= self._calls(pieces)
        return self._change(delta.index, change, self._logprobs(delta.logprobs) if delta.logprobs else None)

    def finish(self, finish: Finish) -> bytes:
        return self._change(finish.index, {}, None, self._reason(finish))

    def _change(self, index: int, change: dict[str, Any], logprobs: Any = None, reason: str | None = None) -> bytes:
        return self._chunk({"index": index, "delta": change, "logprobs": logprobs, "finish_reason": reason})

    def _whole_choices(self) -> list[dict[str, Any]]:
        return [
            {
                "index": index,
                "message": self._message(choice),
                "logprobs": self._logprobs(choice.logprobs) if self._request.logprobs else None,
                "finish_reason": choice.finish and self._reason(choice.finish),
            }
            for index, choice in enumerate(self.choices)
        ]

    def _message(self, choice: Choice) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(choice.text)}
        if reasoning := "".join(choice.reasoning):
            message["reasoning_content"] = reasoning
        if choice.calls:
            message |= {"content": message["content"] or None} | self._calls(list(map(_call, choice.calls)))
        return message

    def _calls(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        """A request in the older form, with `functions`, is answered in it."""
        if not self._request.functions:
            return {"tool_calls": calls}
        arguments = "".join(call["function"]["arguments"] for call in calls)
        return {"function_call": calls[0]["function"] | {"arguments": arguments}}

    def _reason(self, finish: Finish) -> str:
        return "function_call" if finish.reason == "tool_calls" and self._request.functions else finish.reason

    def _logprobs(self, entries: list[Logprob]) -> dict[str, Any]:
        top = self._request.top_logprobs or 0
        content = [
            _token(entry) | {"top_logprobs": list(map(_token, entry["top_logprobs"][:top]))} for entry in entries
        ]
        return {"content": content, "refusal": None}


def _call(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _token(entry: Logprob) -> dict[str, Any]:
    return {"token": entry["token"], "logprob": _logprob(entry), "bytes": entry["bytes"]}


def _logprob(entry: Logprob) -> float:
    return float(max(entry["logprob"], LOWEST_LOGPROB))
