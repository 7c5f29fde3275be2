"""Records the calls that hooks report: those that the proxy does not read. With a recording, it answers them too."""

import json
from typing import Any, NamedTuple

from asgi_recorder._capture.call import Call, Head, Sinks, begin
from asgi_recorder._capture.call_errors import error_named
from asgi_recorder._capture.socket import HandshakeRefused
from asgi_recorder._capture.socket_tap import open_tap
from asgi_recorder._cli.run import handover
from asgi_recorder._cli.run.recording import Recording
from asgi_recorder._common import jsonlib
from asgi_recorder._proxy.forward import ForwardProxy
from asgi_recorder._proxy.hosts import Hosts
from asgi_recorder._proxy.replies import Headers
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._runtime.log import logger


class _Reported(NamedTuple):
    head: Head
    origin: Origin
    is_proxied: bool


class Reports:
    def __init__(self, sinks: Sinks, hosts: Hosts, proxy: ForwardProxy | None, recording: Recording | None) -> None:
        self._sinks, self._hosts, self._proxy, self._recording = sinks, hosts, proxy, recording
        self.origins: set[Origin] = set()
        """Of the calls that passed a tunnel."""

    async def serve(self, hook: Stream) -> None:
        kind, content = await _read_event(hook)
        if kind == handover.LOG:
            logger.warning("%s", content.decode(errors="replace"))
        elif kind == handover.HEAD:
            await self._record(hook, self._read(*jsonlib.loads(content)))
        elif kind == handover.HANDSHAKE:
            await self._record_socket(hook, self._read(*jsonlib.loads(content)))
        elif kind == handover.ASK:
            await self._answer(hook, self._read(*jsonlib.loads(content)))
        elif kind == handover.REROUTE and self._proxy:
            await self._proxy.serve_for(hook, Origin(*jsonlib.loads(content)))
        elif kind == handover.UNPLAYED and self._recording:
            self._recording.note_unplayed(content.decode(errors="replace"))

    async def _record(self, hook: Stream, reported: _Reported | None) -> None:
        if reported is None or (call := begin(self._sinks, reported.head)) is None:
            return
        if reported.is_proxied:
            self.origins.add(reported.origin)
        try:
            while _write(call, *await _read_event(hook)):
                pass
        finally:
            call.end()

    async def _record_socket(self, hook: Stream, reported: _Reported | None) -> None:
        if reported is None or (socket := open_tap(reported.head, lambda: self._sinks)) is None:
            return
        if reported.is_proxied:
            self.origins.add(reported.origin)
        socket.may_read_aside = False
        adders = {handover.REQUEST: socket.from_client, handover.RESPONSE: socket.from_server}
        try:
            kind, content = await _read_event(hook)
            while add := adders.get(kind):
                add(content)
                socket.read()
                kind, content = await _read_event(hook)
            if kind == handover.STATUS:
                status, headers, body = jsonlib.loads(content)
                socket.close(HandshakeRefused(status, _headers(headers), body.encode("latin-1")))
            elif kind == handover.END and (error := jsonlib.loads(content)[1]):
                socket.close(error_named(*error))
        finally:
            socket.close()

    async def _answer(self, hook: Stream, reported: _Reported | None) -> None:
        kind, body = await _read_event(hook)
        if kind != handover.REQUEST_END or not self._recording:
            return
        player = self._recording.player
        found = player.answer(reported.head, body) if reported and player.may_answer(reported.head) else None
        hook.write(json.dumps(found, default=lambda chunk: chunk.decode("latin-1")).encode())

    def _read(
        self, method: str, scheme: str, host: str, port: int, path: str, query: str, headers: Any, is_proxied: bool
    ) -> _Reported | None:
        """`None` for a call that the proxy reads."""
        origin = Origin(scheme, host, port)
        if is_proxied and (scheme == "http" or self._hosts.is_watched(origin)):
            return None
        return _Reported(Head(method, *origin, path, query.encode("latin-1"), _headers(headers)), origin, is_proxied)


async def _read_event(hook: Stream) -> tuple[bytes, bytes]:
    """No letter means that the connection has ended."""
    data = bytearray()
    while len(data) < (size := 5 + int.from_bytes(data[1:5])):
        if not await hook.peek(bool):
            return b"", b""
        data += hook.take(size - len(data))
    return bytes(data[:1]), bytes(data[5:])


def _write(call: Call, kind: bytes, content: bytes) -> bool:
    """Returns whether the call goes on."""
    if kind in (handover.REQUEST, handover.REQUEST_END):
        call.request_data(content, kind == handover.REQUEST_END)
    elif kind == handover.REQUEST_CUT:
        call.request_cut()
    elif kind == handover.STATUS:
        status, headers = jsonlib.loads(content)
        call.response_start(status, _headers(headers))
    elif kind == handover.RESPONSE:
        call.response_data(content)
    elif kind == handover.END:
        is_complete, error = jsonlib.loads(content)
        call.end(error and error_named(*error), is_complete)
    elif kind == handover.DISCARD:
        call.discard()
    return kind not in (handover.END, handover.DISCARD, b"")


def _headers(pairs: Any) -> Headers:
    return [(name.lower().encode("latin-1", "replace"), value.encode("latin-1", "replace")) for name, value in pairs]
