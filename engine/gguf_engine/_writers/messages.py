"""Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from asgi_recorder._common.jsonlib import loads_object
from gguf_engine._errors import RequestError
from gguf_engine._pipeline.build import Job
from gguf_engine._pipeline.events import Delta, Finish
from gguf_engine._requests.messages import MessagesRequest
from gguf_engine._writers.errors import anthropic_error
from gguf_engine._writers.writer import Writer, named_frame, new_id

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter(Writer):
    def __init__(self, request: MessagesRequest, jobs: Sequence[Job]) -> None:
        super().__init__(jobs, per_prompt=1, streamed=request.stream)
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": request.model}
        self._blocks = 0
        self._open_type: str | None = None

    def whole(self) -> dict[str, Any]:
        choice = self.choices[0]
        content: list[dict[str, Any]] = []
        if thinking := "".join(choice.reasoning):
            content.append({"type": "thinking", "thinking": thinking, "signature": ""})
        if text := "".join(choice.text):
            content.append({"type": "text", "text": text})
        for call in choice.calls:
            content.append(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": loads_object(call.arguments)}
            )
        return {
            **self._envelope,
            "content": content,
            **self._ending(),
            "usage": self._usage(),
            "timings": self.timings(),
        }

    def opening(self) -> bytes:
        message = {**self._envelope, "content": [], **self._ending(), "usage": self._usage()}
        return named_frame({"type": "message_start", "message": message})

    def keepalive(self, index: int) -> bytes:
        return named_frame({"type": "ping"})

    def delta(self, delta: Delta) -> bytes:
        data = b""
        if delta.reasoning:
            data += b"" if self._open_type == "thinking" else self._open(type="thinking", thinking="", signature="")
            data += self._add(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            data += b"" if self._open_type == "text" else self._open(type="text", text="")
            data += self._add(type="text_delta", text=delta.text)
        for piece in delta.calls:
            if piece.name:
                data += self._open(
                    type="tool_use", id=self.choices[0].calls[piece.number].id, name=piece.name, input={}
                )
            if piece.arguments:
                data += self._add(type="input_json_delta", partial_json=piece.arguments)
        return data

    def finish(self, finish: Finish) -> bytes:
        return self._close()

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), "timings": self.timings()}
        return named_frame(ending) + named_frame({"type": "message_stop"})

    def failure(self, error: RequestError) -> bytes:
        return named_frame(anthropic_error(error))

    def _open(self, **block: Any) -> bytes:
        data = self._close()
        self._open_type = block["type"]
        return data + named_frame({"type": "content_block_start", "index": self._blocks, "content_block": block})

    def _add(self, **delta: str) -> bytes:
        return named_frame({"type": "content_block_delta", "index": self._blocks, "delta": delta})

    def _close(self) -> bytes:
        if self._open_type is None:
            return b""
        self._open_type = None
        self._blocks += 1
        return named_frame({"type": "content_block_stop", "index": self._blocks - 1})

    def _ending(self) -> dict[str, Any]:
        finish = self.choices[0].finish
        reason = finish and ("stop_sequence" if finish.stop else _REASONS[finish.reason])
        return {"stop_reason": reason, "stop_sequence": finish and finish.stop}

    def _usage(self) -> dict[str, int]:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
        }
