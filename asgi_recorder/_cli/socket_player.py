"""A recording as the player for clients at the other end of a socket, which no exception can reach."""

from collections.abc import Callable
from functools import partial

from asgi_recorder._apis.session import SocketReplies
from asgi_recorder._capture.call import Answer, Head
from asgi_recorder._playback.errors import PlaybackMiss
from asgi_recorder._playback.session import Session
from asgi_recorder._playback.sockets import refusal_for


class SocketPlayer:
    """A miss is a reply that every SDK shows, and none retries."""

    def __init__(self, session: Session, on_miss: Callable[[str], None]) -> None:
        self._session, self._on_miss = session, on_miss
        self.played = 0

    def may_answer(self, head: Head) -> bool:
        return self._session.may_answer(head)

    def answer(self, head: Head, body: bytes) -> Answer | None:
        return self._tell(partial(self._session.answer, head, body))

    def replies_for(self, handshake: Head) -> SocketReplies | None:
        return self._session.replies_for(handshake, self._tell)

    def _tell(self, step: Callable[[], Answer | None]) -> Answer | None:
        try:
            found = step()
        except PlaybackMiss as miss:
            self._session.misses.clear()
            self._on_miss(str(miss))
            return refusal_for(miss)
        self.played += found is not None
        return found
