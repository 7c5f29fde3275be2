"""A loaded model as the pipeline sees it. Every kind of runner speaks llama-server's protocol, or a part of it."""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import orjson

from gguf_engine._errors import ContextOverflow, RequestError, RunnerLost, UnparsedReply
from gguf_engine._fitting.fixes import Fix
from gguf_engine._models.templates import Template
from gguf_engine._runners import http
from gguf_engine._runners.control_tokens import ControlTokens
from gguf_engine._runners.http import Connection
from gguf_engine._runners.process import Process
from gguf_engine._runners.slots import Slots

MAX_VERIFIED = 1000

Result = TypeVar("Result")


@dataclass(frozen=True)
class Abilities:
    context: int
    vocabulary_size: int
    bos_token: str
    eos_token: str
    control_tokens: ControlTokens
    chat_template: Template | None = None
    """Set where the engine renders chats itself, and the runner only completes text."""
    tools: bool = False
    reasoning: bool = False
    modalities: frozenset[str] = frozenset()
    infill: tuple[str, ...] = ()
    """The prefix, suffix and middle tokens of a model that fills in the middle."""
    only_embeds: bool = False
    reranks: bool = False
    document_offset: int = 0
    """What is added to each token of a document to rerank, as `token_types.py` explains."""
    parameters: frozenset[str] | None = None
    """The settings of a generation that the runner honours, if not all of llama.cpp's."""
    speculates: bool = False


class Client:
    def __init__(self, address: http.Address) -> None:
        self.address = address
        self._lock = threading.Lock()
        self._connections = weakref.WeakSet[Connection]()

    async def open(self, path: str, body: dict[str, Any] | None) -> Connection:
        connection = await http.send(self.address, path, None if body is None else orjson.dumps(body))
        with self._lock:
            self._connections.add(connection)
        return connection

    def abandon(self) -> None:
        """Fails the requests under way, for a runner that we cannot end. May be called from any thread."""
        with self._lock:
            for connection in list(self._connections):
                connection.close_from_thread()

    async def call(self, path: str, body: dict[str, Any] | None = None, *, blame: str | None = None) -> Any:
        """A JSON exchange. If the runner finds the request bad, `blame` is the parameter that the error names."""
        response = await self.open(path, body)
        try:
            data = await response.read_all()
        finally:
            response.close()
        return parse_reply(response, data, blame)

    async def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return list((await self.call("/tokenize", body))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.call("/detokenize", {"tokens": tokens}))["content"])


@dataclass(eq=False)
class Runner:
    client: Client
    abilities: Abilities
    slots: Slots
    settings: dict[str, Any]
    """What `/health` and the recorder are told."""
    process: Process | None
    ended: threading.Event = field(default_factory=threading.Event)
    """Set when the process has ended, or should."""
    stuck: str = ""
    """Why the watchdog gave up on it."""
    fixes: dict[bool, frozenset[Fix]] = field(default_factory=dict)
    """What its template needs, without tools and with them. Found by the first chat."""
    verified: dict[bytes, object] = field(default_factory=dict)
    """Results of checks that need not be made again, by a digest of what was checked."""

    async def check_once(self, subject: Any, check: Callable[[], Awaitable[Result]]) -> Result:
        key = hashlib.sha256(orjson.dumps(subject)).digest()
        with contextlib.suppress(KeyError):
            return cast(Result, self.verified[key])
        if len(self.verified) >= MAX_VERIFIED:
            self.verified.clear()
        result = self.verified[key] = await check()
        return result

    def close(self) -> str:
        """Ends the runner, and says how it ended."""
        if self.process is None:
            return self.stuck or "stopped answering"
        ending = self.process.close()
        cause = self.stuck or ending
        return f"{cause}, after the output {self.process.tail[-1]!r}" if self.process.tail else cause


def parse_reply(response: Connection, data: bytes, blame: str | None) -> Any:
    status = response.status
    try:
        reply = orjson.loads(data)
    except orjson.JSONDecodeError:
        if status in (0, 200):
            raise RunnerLost(unread=response.went_unread) from None
        reply = {}
    if status != 200:
        error = reply.get("error") if isinstance(reply, dict) else None
        raise as_error(error if isinstance(error, dict) else {"code": status, "message": f"status {status}"}, blame)
    return reply


def as_error(error: dict[str, Any], blame: str | None) -> RequestError:
    status, message = error.get("code"), str(error.get("message", "")).strip()
    if error.get("type") == "exceed_context_size_error":
        return context_overflow(error.get("n_prompt_tokens", 0), error.get("n_ctx", 0), blame)
    if status == 400 or message.startswith("JSON schema error"):
        return RequestError(400, "invalid_value", f"The model's runner refused the request: {message}", blame)
    if message.startswith(("The model produced output that does not match", "Failed to parse input at pos")):
        return UnparsedReply()
    if status == 503:
        return RunnerLost()
    code = {401: "runner_key_refused", 404: "runner_lacks_route", 501: "runner_lacks_route"}.get(status or 0)
    return RequestError(502, code or "runner_error", f"The model's runner failed: {message}")


def context_overflow(tokens: int, context: int, param: str | None, *, at_least: bool = False) -> RequestError:
    message = (
        f"The prompt is too long: {'at least ' if at_least else ''}{tokens} tokens, and the maximum context length "
        f"is {context} tokens, any reply included. Shorten it, or raise context_size (--context-size)."
    )
    return ContextOverflow(message, param, tokens, context, at_least=at_least)
