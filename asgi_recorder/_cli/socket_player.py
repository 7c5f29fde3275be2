"""A recording as the player for clients at the other end of a socket, which no exception can reach."""

from collections.abc import Callable

from asgi_recorder._capture.call import Answer, Head
from asgi_recorder._common import jsonlib
from asgi_recorder._playback.errors import PlaybackMiss
from asgi_recorder._playback.session import Session

_HEADERS = [("content-type", "application/json"), ("x-should-retry", "false")]


class SocketPlayer:
    """A miss is a reply that every SDK shows, and none retries."""

    def __init__(self, session: Session, on_miss: Callable[[str], None]) -> None:
        self._session, self._on_miss = session, on_miss
        self.played = 0

    def may_answer(self, head: Head) -> bool:
        return self._session.may_answer(head)

    def answer(self, head: Head, body: bytes) -> Answer | None:
        try:
            found = self._session.answer(head, body)
        except PlaybackMiss as miss:
            self._session.misses.clear()
            self._on_miss(message := str(miss))
            # With a number for its code, Codex would not know it for an error, and would wait.
            error = {"type": "invalid_request_error", "code": "playback_miss", "message": message}
            return Answer(400, _HEADERS, [jsonlib.dumps({"type": "error", "message": message, "error": error})])
        self.played += found is not None
        return found
