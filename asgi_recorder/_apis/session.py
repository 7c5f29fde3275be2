"""A WebSocket as a row of calls, each told as the same call over HTTP would be."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Protocol

from asgi_recorder._apis.paths import Path
from asgi_recorder._common import jsonlib
from asgi_recorder._common.sse import Decoder

MAX_OPEN_CALLS = 1000
VOICE_SECONDS = 2.0
"""In playback, how long audio may wait for the client to end its turn, where a server would end it."""
NEEDS_VOICE_DETECTION = "The server is to tell from the audio when a turn ends, which cannot be played."

_MAX_REASON_BYTES = 123
_AUDIO_CHARS = 32_000


class CallWriter(Protocol):
    """Takes one call. Its request may come after its reply has begun."""

    def request_data(self, chunk: bytes, is_last: bool, /) -> None: ...

    def request_cut(self) -> None: ...

    def response_start(self, status: int, headers: Iterable[tuple[bytes, bytes]], /) -> None: ...

    def response_data(self, chunk: bytes, /) -> None: ...

    def note_generating(self, is_generating: bool, /) -> None:
        """The time after the model has stopped is no part of the call's duration, unless it goes on again."""

    def end(self, error: BaseException | None = None, complete: bool = False) -> None: ...


class Opened(NamedTuple):
    """What a session is told of its socket."""

    begin: Callable[[float | None], CallWriter]
    """Takes the seconds since the call was asked for, or `None` if the messages do not tell."""
    query: dict[str, str]
    id: str
    """The same for the client's recorder and the server's."""
    keeps_media: bool
    clock: Callable[[], float] = perf_counter


class OpenCall:
    """Writes a call's events as a stream over HTTP."""

    def __init__(self, writer: CallWriter) -> None:
        self.writer, self.has_reply = writer, False

    def add(self, event: bytes) -> None:
        if not self.has_reply:
            self.has_reply = True
            self.writer.response_start(200, [(b"content-type", b"text/event-stream")])
        self.writer.response_data(b"data: %b\n\n" % event.replace(b"\n", b" ").replace(b"\r", b" "))


class Reply(Protocol):
    """A recorded one, as it would come over HTTP."""

    @property
    def status(self) -> int: ...
    @property
    def chunks(self) -> list[bytes]: ...
    @property
    def failure(self) -> str | None: ...


class Recording(NamedTuple):
    """Each function gives `None` where the server is to be asked."""

    reply_to: Callable[[bytes], Reply | None]
    refuse: Callable[[str], Reply | None]
    """For what no recording can answer. It takes a sentence that says why."""


class SocketReplies(ABC):
    """The reverse of a `Session`: the server's side of one socket, whose calls are answered from a recording."""

    can_share_socket: ClassVar[bool] = False
    """Whether a server can answer some calls of a socket on which others were played. If not, it is never asked."""

    def __init__(self, recording: Recording, query: dict[str, str]) -> None:
        self._recording = recording
        self.is_over = False
        """Whether the socket is to end after the messages that were last given."""
        self.close_reason = ""
        """For a close frame that then tells of an error. With none, the connection just breaks."""
        self.deadline: float | None = None
        """By `time.monotonic`: when `give_up` is due."""

    def greeting(self) -> list[bytes]:
        return []

    @abstractmethod
    def answer(self, message: bytes) -> list[bytes] | None:
        """`None` if it is to go to the server."""

    @abstractmethod
    def messages(self, asked: bytes, reply: Reply) -> list[bytes]:
        """A reply as the messages that answer the client's message `asked`."""

    def for_server(self, message: bytes) -> bytes:
        """A client's message, for a server that has seen none of the calls that were answered here."""
        return message

    def give_up(self) -> list[bytes]:
        self.deadline = None
        return self._tell(b"", self._recording.refuse(NEEDS_VOICE_DETECTION)) or []

    def _close_with(self, reason: str) -> None:
        self.is_over = True
        self.close_reason = reason.encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore") or "An error."

    def _tell(self, asked: bytes, reply: Reply | None) -> list[bytes] | None:
        if reply is None:
            return None
        self.is_over |= bool(reply.failure)
        return self.messages(asked, reply)


class Session(ABC):
    """It is given whole messages, in the order in which they were sent. No message may make it raise."""

    paths: ClassVar[tuple[Path, ...]]
    replies: ClassVar[type[SocketReplies]]
    is_one_run: ClassVar[bool] = True
    """False where a client may use one socket for many conversations."""
    fallback_statuses: ClassVar[tuple[int, ...]] = ()
    """With these a server only says that it has no socket, and the client goes on over HTTP."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened

    @classmethod
    def fits(cls, query: dict[str, str]) -> bool:
        """Whether a socket on one of its common paths is this API's."""
        return True

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes that it holds for later calls."""

    @abstractmethod
    def shrink(self) -> None:
        """Memory is short, so it drops what is least needed. Called again it drops more, until its size is 0."""

    @abstractmethod
    def from_client(self, message: bytes) -> None: ...

    @abstractmethod
    def from_server(self, message: bytes) -> None: ...

    @abstractmethod
    def close(self, error: Exception | None = None) -> None:
        """Ends the calls that are under way: with `error` as failed, and without it as left by the client."""


def id_of(value: Any) -> str:
    """Ids are held, so one is cut to a length that no server's has."""
    return value[:256] if type(value) is str else ""


def audio_pieces(audio: str) -> list[str]:
    """Of base64. Each has whole samples."""
    return [audio[start : start + _AUDIO_CHARS] for start in range(0, len(audio), _AUDIO_CHARS)]


def events_in(reply: Reply) -> list[bytes]:
    body = b"".join(reply.chunks)
    return [event.data for event in Decoder(len(body)).feed(body) if event and event.data != b"[DONE]"]


def error_in(reply: Reply) -> Any:
    """Of one whose status is that of an error."""
    body = b"".join(reply.chunks)
    return jsonlib.loads_object(body).get("error") or {"message": body.decode(errors="replace")}
