"""OpenAI's Responses API. llama.cpp's own events for it lack the indexes by which the SDK assembles a stream."""

import time
from collections.abc import Sequence
from typing import Any

from gguf_engine._errors import RequestError
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Event, Finish
from gguf_engine._requests.responses import ResponsesRequest
from gguf_engine._writers.writer import Writer, named_frame, new_id

_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class ResponsesWriter(Writer):
    def __init__(self, request: ResponsesRequest, jobs: Sequence[Job]) -> None:
        super().__init__(jobs, per_prompt=1, streamed=request.stream)
        self._request = request
        self._id = new_id("resp_")
        self._sequence = 0
        self._output: list[dict[str, Any]] = []
        self._item: dict[str, Any] | None = None
        self._pieces: list[str] = []

    def note(self, event: Event) -> None:
        super().note(event)
        if not self.streamed and isinstance(event, Delta):
            self.delta(event)
        elif not self.streamed and isinstance(event, Finish):
            self.finish(event)

    def whole(self) -> dict[str, Any]:
        finish = self.choices[0].finish
        cut = finish is not None and finish.reason == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.choices[0].reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated,
        }
        return self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": usage,
            "timings": self.timings(),
        }

    def opening(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keepalive(0)

    def keepalive(self, index: int) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def delta(self, delta: Delta) -> bytes:
        data = b""
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                data += b"" if self._item and self._item["type"] == kind else self._open(kind)
                data += self._add(text)
        for piece in delta.calls:
            if piece.name:
                data += self._open("function_call", call_id=self.choices[0].calls[piece.number].id, name=piece.name)
            if piece.arguments:
                data += self._add(piece.arguments)
        return data

    def finish(self, finish: Finish) -> bytes:
        data = b"" if self._item or self._output else self._open("message")
        return data + self._close("incomplete" if finish.reason == "length" else "completed")

    def closing(self) -> bytes:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        data = self._close("incomplete")
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        return data + self._event("failed", response=failed)

    def _open(self, kind: str, **fields: str) -> bytes:
        data = self._close("completed")
        item = self._item = {"id": new_id(_ID_PREFIXES[kind]), "type": kind, "status": "in_progress", **fields}
        if kind == "function_call":
            return data + self._event(
                "output_item.added", output_index=len(self._output), item=item | {"arguments": ""}
            )
        empty: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        item |= empty
        data += self._event("output_item.added", output_index=len(self._output), item={**item, "content": []})
        return data + self._event("content_part.added", **self._place(), part=self._part(""))

    def _add(self, text: str) -> bytes:
        assert self._item
        self._pieces.append(text)
        return self._event(f"{_STREAMS[self._item['type']]}.delta", **self._place(), **self._logprobs(), delta=text)

    def _close(self, status: str) -> bytes:
        if (item := self._item) is None:
            return b""
        text, done = "".join(self._pieces), f"{_STREAMS[item['type']]}.done"
        if item["type"] == "function_call":
            data = self._event(done, **self._place(), name=item["name"], arguments=text)
            item |= {"status": status, "arguments": text}
        else:
            data = self._event(done, **self._place(), **self._logprobs(), text=text)
            data += self._event("content_part.done", **self._place(), part=self._part(text))
            item |= {"status": status, "content": [self._part(text)]}
        data += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces = None, []
        return data

    def _place(self) -> dict[str, Any]:
        assert self._item
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place if self._item["type"] == "function_call" else place | {"content_index": 0}

    def _logprobs(self) -> dict[str, Any]:
        return {"logprobs": []} if self._item and self._item["type"] == "message" else {}

    def _part(self, text: str) -> dict[str, Any]:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _event(self, name: str, /, **fields: Any) -> bytes:
        if not self.streamed:
            return b""
        self._sequence += 1
        return named_frame({"type": f"response.{name}", "sequence_number": self._sequence - 1, **fields})

    def _response(self, status: str) -> dict[str, Any]:
        request = self._request
        echoed = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata", "reasoning"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            **request.model_dump(include=echoed | {"tools", "tool_choice", "parallel_tool_calls"}),
        }
