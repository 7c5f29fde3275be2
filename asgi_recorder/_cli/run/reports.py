"""Records the calls that hooks report: those that the proxy does not read."""

from typing import Any

from asgi_recorder._capture.call import Call, Head, Sinks, begin
from asgi_recorder._capture.call_errors import error_named
from asgi_recorder._cli.run import handover
from asgi_recorder._common import jsonlib
from asgi_recorder._proxy.hosts import Hosts
from asgi_recorder._proxy.replies import Headers
from asgi_recorder._proxy.requests import Origin
from asgi_recorder._proxy.stream import Stream
from asgi_recorder._runtime.log import logger


class Reports:
    def __init__(self, sinks: Sinks, hosts: Hosts) -> None:
        self._sinks, self._hosts = sinks, hosts
        self.origins: set[Origin] = set()
        """Of the calls that passed a tunnel."""

    async def serve(self, hook: Stream) -> None:
        kind, content = await _read_event(hook)
        if kind == handover.LOG:
            logger.warning("%s", content.decode(errors="replace"))
        if kind != handover.HEAD or (call := self._begin(*jsonlib.loads(content))) is None:
            return
        try:
            while _write(call, *await _read_event(hook)):
                pass
        finally:
            call.end()

    def _begin(
        self, method: str, scheme: str, host: str, port: int, path: str, query: str, headers: Any, is_proxied: bool
    ) -> Call | None:
        origin = Origin(scheme, host, port)
        if is_proxied and (scheme == "http" or self._hosts.is_watched(origin)):
            return None
        call = begin(self._sinks, Head(method, *origin, path, query.encode("latin-1"), _headers(headers)))
        if call and is_proxied:
            self.origins.add(origin)
        return call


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
