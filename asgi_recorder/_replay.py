"""Sends a recorded request again, and captures the new exchange as any other is captured."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import httpx2

from asgi_recorder._apis import known_paths
from asgi_recorder._apis.paths import model_in, model_span
from asgi_recorder._apis.turns import Embedding, Turn
from asgi_recorder._build.errors import error_message
from asgi_recorder._capture import outbound
from asgi_recorder._capture.call import Sinks, begin
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._common import jsonlib
from asgi_recorder._common.addresses import is_loopback
from asgi_recorder._common.failures import cause
from asgi_recorder._exports import resend
from asgi_recorder._exports.transcript import sections
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Record
from asgi_recorder._record.turns import turns_of
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import Settings
from asgi_recorder._wire.rewrite import rewritten

_VERSION = re.compile(r"/v\d[a-z0-9]*(?=/|$)")
_CALL_ID = re.compile(r" \(.*\)$", re.DOTALL)
_AHEAD = 16
_MEDIA_ADVICE = "A service or a database with keep_media has all of it, if it fits."
_SIGNED_ADVICE = "Give a Bedrock API key instead, with -H 'Authorization: Bearer KEY'."


@dataclass
class Replayed:
    recorded: Record
    outcome: str
    """`same`, `different`, `failed` or `refused`."""
    replayed: Record | None = None
    note: str | None = None


def destination(record: Record, to: str) -> str:
    """`to` is a server, a prefix of one, an SDK's base URL (it has a `/v1`), or the very endpoint."""
    to, target = to.rstrip("/"), resend.target_of(record)
    path, mark, query = target.partition("?")
    base = urlsplit(to).path
    if _endpoint(base) or model_in(base):
        return to + mark + query
    if path.startswith(base + "/"):
        return to + target.removeprefix(base)
    if _VERSION.search(base):
        return to + (_endpoint(path) or _VERSION.split(path)[-1]) + mark + query
    return to + target


def _endpoint(path: str) -> str:
    """The end of a path that names an API, as an SDK puts it after its base URL."""
    ends = [_VERSION.sub("", known.end) for known in known_paths() if known.end.startswith("/")]
    return next(filter(path.endswith, ends), "")


def reply_text(record: Record) -> str:
    """What a reply says, without what differs every time: its ids, times and counts."""
    lines = []
    for section in (section for turn in _reply(record) for section in sections(turn)):
        text = section.text
        if section.role == "error":
            text = error_message(record.error or "")
        elif section.is_json and (value := jsonlib.loads_object(text, keeps_digits=True)):
            text = _on_one_line(value)
        title = _CALL_ID.sub("", section.title).removeprefix("assistant").lstrip(": ")
        lines.append(f"[{title}] {text}" if title else text)
    return "\n".join(lines)


def _on_one_line(value: Any) -> str:
    """With sorted keys, and a space after each colon and comma. orjson writes spaces only when it indents."""
    indented = jsonlib.dumps(value, indent=True, sort_keys=True).decode()
    return re.sub(r"\n *", "", indented.replace(",\n", ", \n"))


def _reply(record: Record) -> list[Turn]:
    return [turn for turn in turns_of(record) if turn.source == "response"]


def _vectors(record: Record) -> list[Any]:
    return [part.vector for turn in _reply(record) for part in turn.parts if isinstance(part, Embedding)]


@dataclass
class Replayer:
    to: str
    model: str | None
    headers: dict[str, str]
    concurrency: int
    timeout: float
    whole_request: Callable[[Record], str]
    """Gives a request with its media. It blocks."""

    async def run(self, records: Iterable[Record], on_done: Callable[[], object]) -> AsyncGenerator[Replayed, None]:
        """The results in the records' order."""
        slots = asyncio.Semaphore(self.concurrency)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        is_remote = not is_loopback(urlsplit(self.to).hostname or "")
        tasks: deque[asyncio.Task[Replayed]] = deque()

        async def replay(record: Record) -> Replayed:
            async with slots:
                result = await self._replay(http, record)
            on_done()
            return result

        async with httpx2.AsyncClient(timeout=None, limits=limits, trust_env=is_remote) as http:
            try:
                for record in records:
                    tasks.append(asyncio.create_task(replay(record)))
                    if len(tasks) > _AHEAD * self.concurrency:
                        yield await tasks.popleft()
                while tasks:
                    yield await tasks.popleft()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _replay(self, http: httpx2.AsyncClient, record: Record) -> Replayed:
        whole = record
        if resend.lacks_media(record.request):
            whole = replace(record, request=await asyncio.to_thread(self.whole_request, record))
        if missing := resend.what_is_missing(whole):
            advice = f" {_MEDIA_ADVICE}" * resend.lacks_media(whole.request)
            return Replayed(record, "refused", note=f"The request was not sent, as {missing}.{advice}")
        if record.signed and "authorization" not in self.headers:
            return Replayed(record, "refused", note=f"The request was not sent, as {resend.SIGNED}. {_SIGNED_ADVICE}")
        if (body := self._body(whole)) is None:
            return Replayed(record, "refused", note="The request is not a JSON object, so its model cannot be set.")
        body = resend.body_of(record, body)
        # As the timings are compared, compression must not hold a stream back.
        given = {"accept-encoding": "identity", **resend.headers_of(record), **self.headers}
        headers = [(name.encode(), value.encode()) for name, value in given.items()]
        try:
            request = http.build_request(
                resend.method_of(record), destination(self._for_model(record), self.to), content=body, headers=headers
            )
        except httpx2.InvalidURL as error:
            return Replayed(record, "refused", note=f"Its URL cannot be used: {error}.")
        # The ASGI_RECORDER_* variables were meant for the service.
        recorder = Parts(Settings(include=("*",), max_bytes=2**30, max_body_bytes=16 * 2**20))
        problem = await self._send(http, request, [CaptureSink(recorder.capture)])
        if not (replayed := await recorder.records(Filter())):
            return Replayed(record, "failed", note="The new exchange could not be captured.")
        return _compare(record, replayed[0], problem)

    async def _send(self, http: httpx2.AsyncClient, request: httpx2.Request, sinks: Sinks) -> str | None:
        if (call := begin(sinks, outbound.head_of(request))) is None:
            return None
        call.request_data(request.content, True)
        try:
            async with asyncio.timeout(self.timeout), aclosing(await http.send(request, stream=True)) as response:
                call.response_start(response.status_code, response.headers.raw)
                async for chunk in response.aiter_raw():
                    call.response_data(chunk)
                call.end(complete=True)
        except (httpx2.HTTPError, TimeoutError) as error:
            call.end(error)
            if isinstance(error, TimeoutError):
                return f"No whole reply came within {self.timeout:g} s (--timeout)."
            return f"The connection to {request.url.netloc.decode()} failed: {cause(error)}."
        return None

    def _for_model(self, record: Record) -> Record:
        start, end = model_span(record.url)
        return replace(record, url=record.url[:start] + self.model + record.url[end:]) if self.model and end else record

    def _body(self, record: Record) -> bytes | None:
        body, value = record.request.encode(), jsonlib.loads_object(record.request, keeps_digits=True)
        is_in_path_alone = model_in(record.url) and "model" not in value
        if self.model is None or is_in_path_alone or not body:
            return body
        is_object = value or "".join(record.request.split()) == "{}"
        return rewritten(body, value | {"model": self.model}) if is_object else None


def _compare(recorded: Record, replayed: Record, problem: str | None) -> Replayed:
    has_failed_alike = recorded.state == "failed" and recorded.status_code == replayed.status_code
    if problem or replayed.status_code in range(300, 400) or (replayed.state != "completed" and not has_failed_alike):
        reason = error_message(replayed.error or "")[:400] or "no reply"
        return Replayed(
            recorded, "failed", replayed, problem or f"The server answered {replayed.status_code}: {reason}"
        )
    note = None
    if recorded.truncated or recorded.abridged or replayed.truncated:
        note = "A record was cut to fit a limit, so the replies may differ for that alone."
    elif recorded.state in ("disconnected", "in_flight"):
        note = "The recorded reply had not ended, so the replies may differ for that alone."
    # Of embeddings, the text holds only the first few values.
    is_same = reply_text(recorded) == reply_text(replayed) and _vectors(recorded) == _vectors(replayed)
    return Replayed(recorded, "same" if is_same else "different", replayed, note)
