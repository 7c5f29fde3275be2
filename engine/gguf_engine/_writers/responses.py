"""OpenAI's Responses API. llama.cpp's own events for it lack the indexes by which the SDK assembles a stream."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from gguf_engine._errors import RequestError
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Event, Finish
from gguf_engine._requests.response_tools import Toolbox
from gguf_engine._requests.responses import ResponsesRequest
from gguf_engine._writers.response_calls import InputReader, built_in_fields, opened_call
from gguf_engine._writers.writer import Writer, named_frame, new_id

_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_", "custom_tool_call": "ctc_"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
"""An item of another type has no deltas, and is sent when it is whole."""
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}

Keep = Callable[[dict[str, Any]], bool]


class ResponsesWriter(Writer):
    def __init__(self, request: ResponsesRequest, jobs: Sequence[Job], toolbox: Toolbox, keep: Keep | None) -> None:
        """`keep` stores the finished response before the client hears of it, and says whether it could."""
        super().__init__(jobs, per_prompt=1, streamed=request.stream)
        self._request = request
        self._toolbox = toolbox
        self._keep = keep
        self._id = f"resp_{secrets.token_hex(24)}"
        self._sequence = 0
        self._output: list[dict[str, Any]] = []
        self._item: dict[str, Any] | None = None
        self._pieces: list[str] = []
        self._input: InputReader | None = None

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
        response = self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": usage,
            "timings": self.timings(),
        }
        return response | {"store": bool(self._keep and self._keep(response))}

    def opening(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keepalive(0)

    def keepalive(self, index: int) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def delta(self, delta: Delta) -> bytes:
        data = b""
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                data += b"" if self._item and self._item["type"] == kind else self._open({"type": kind})
                data += self._add(text)
        for piece in delta.calls:
            if piece.name:
                call_id = self.choices[0].calls[piece.number].id
                data += self._open(opened_call(self._toolbox.identity_of(piece.name), call_id))
            if piece.arguments:
                data += self._add(self._input.feed(piece.arguments) if self._input else piece.arguments)
        return data

    def finish(self, finish: Finish) -> bytes:
        data = b"" if self._item or self._output else self._open({"type": "message"})
        return data + self._close("incomplete" if finish.reason == "length" else "completed")

    def closing(self) -> bytes:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        data = self._close("incomplete")
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        return data + self._event("failed", response=failed)

    def _open(self, fields: dict[str, Any]) -> bytes:
        data, kind = self._close("completed"), fields["type"]
        item = self._item = {"id": new_id(_ID_PREFIXES.get(kind, "item_")), "status": "in_progress", **fields}
        self._input = InputReader() if kind == "custom_tool_call" else None
        if kind in _CALL_TEXTS:
            return data + self._item_event("added", item | {_CALL_TEXTS[kind]: ""})
        if kind not in _STREAMS:
            return data
        empty: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        item |= empty
        data += self._item_event("added", {**item, "content": []})
        return data + self._event("content_part.added", **self._place(), part=self._part(""))

    def _add(self, text: str) -> bytes:
        assert self._item
        self._pieces.append(text)
        if not text or (stream := _STREAMS.get(self._item["type"])) is None:
            return b""
        return self._event(f"{stream}.delta", **self._place(), **self._logprobs(), delta=text)

    def _close(self, status: str) -> bytes:
        if (item := self._item) is None:
            return b""
        data = self._add(self._input.rest()) if self._input else b""
        kind, text = item["type"], "".join(self._pieces)
        if kind in _CALL_TEXTS:
            item[_CALL_TEXTS[kind]] = text
            data += self._event(
                f"{_STREAMS[kind]}.done", **self._place(), name=item["name"], **{_CALL_TEXTS[kind]: text}
            )
        elif kind in _STREAMS:
            item["content"] = [self._part(text)]
            data += self._event(f"{_STREAMS[kind]}.done", **self._place(), **self._logprobs(), text=text)
            data += self._event("content_part.done", **self._place(), part=self._part(text))
        else:
            item |= built_in_fields(kind, text)
            data += self._item_event("added", item)
        item["status"] = status
        data += self._item_event("done", item)
        self._output.append(item)
        self._item, self._pieces = None, []
        return data

    def _item_event(self, name: str, item: dict[str, Any]) -> bytes:
        return self._event(f"output_item.{name}", output_index=len(self._output), item=item)

    def _place(self) -> dict[str, Any]:
        assert self._item
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place if self._item["type"] in _CALL_TEXTS else place | {"content_index": 0}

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
            "store": self._keep is not None,
            "tools": request.sent_tools,
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            **request.model_dump(
                include=echoed | {"tool_choice", "parallel_tool_calls", "previous_response_id", "truncation"}
            ),
        }
