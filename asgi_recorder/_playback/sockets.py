"""Chooses what answers a WebSocket in playback."""

from asgi_recorder._apis import session_for
from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label
from asgi_recorder._apis.session import Reply, SocketReplies, error_in
from asgi_recorder._apis.unread import is_unread_socket
from asgi_recorder._capture.call import Answer, Head
from asgi_recorder._capture.socket_tap import query_of
from asgi_recorder._common import jsonlib
from asgi_recorder._playback.errors import PlaybackMiss

_HEADERS = [("content-type", "application/json"), ("x-should-retry", "false")]


class _NoReplies(SocketReplies):
    """For a model's socket that is not recorded."""

    def greeting(self) -> list[bytes]:
        return self._tell(b"", self._recording.refuse("Calls on this WebSocket are not recorded.")) or []

    def answer(self, message: bytes) -> list[bytes]:
        return []

    def messages(self, asked: bytes, reply: Reply) -> list[bytes]:
        self._close_with(as_label(member(error_in(reply), "message")))
        return []


def replies_class(handshake: Head) -> type[SocketReplies] | None:
    """`None` for a socket that is no model's."""
    if session := session_for(handshake.path, query_of(handshake)):
        return session.replies
    return _NoReplies if is_unread_socket(handshake.path) else None


def refusal_for(miss: PlaybackMiss) -> Answer:
    """For a client that no exception can reach: a reply that every SDK shows, and none retries."""
    # With a number for its code, Codex would not know it for an error, and would wait.
    error = {"type": "invalid_request_error", "code": "playback_miss", "message": str(miss)}
    return Answer(400, _HEADERS, [jsonlib.dumps({"type": "error", "message": str(miss), "error": error})])
