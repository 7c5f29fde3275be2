"""Whether an exchange succeeded, and how fast its model was."""

from typing import NamedTuple

from asgi_recorder._apis import dialect_for_reply, reported_error
from asgi_recorder._apis.base import Dialect
from asgi_recorder._apis.tokens import Usage
from asgi_recorder._build import errors
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured, Decoded


class Outcome(NamedTuple):
    state: str
    status: int
    error: bytes | None


def outcome_of(captured: Captured, response: Decoded, dialect: Dialect) -> Outcome:
    # A client that has every promised byte may hang up before the app sends its last, empty message.
    has_sent_its_length = captured.response_headers.get(b"content-length") == b"%d" % response.received
    has_sent_all = captured.is_complete or has_sent_its_length
    is_whole = has_sent_all or response.closed or _ends_at_its_reason(response, dialect)
    error: bytes | None
    if (status := captured.status) >= 400:
        is_plain = not response.data.lstrip().startswith(b"{")
        error = (captured.exception if is_plain else None) or errors.from_body(response.data, status)
    elif dialect.resumes_streams and response.has_event_id and not (response.closed or response.has_gap):
        error, is_whole = response.error, False  # the call goes on, and its result comes on another connection
    else:
        in_reply = reported_error(dialect, response.value)
        error = response.error or (in_reply and jsonlib.dumps(in_reply)) or (None if is_whole else captured.exception)
        if not error and has_sent_all and status == 200 and _is_cut_off(response, dialect):
            error = errors.STREAM_CUT_OFF
    if captured.end_time is None:
        return Outcome("in_flight", status, error)
    state = "failed" if error else "completed" if is_whole else "disconnected"
    return Outcome(state, status or (500 if error else 408), error)


def speed_of(response: Decoded, dialect: Dialect, usage: Usage | None, end_time: float) -> float | None:
    """Tokens after the first over the time after the first, or else what the server measured."""
    if type(reply := response.value) is not dict:
        return None
    dialect = dialect_for_reply(dialect, reply)
    # Until a stream is finished, its count may be the placeholder that it began with.
    if usage and response.is_gradual and response.first_token_at and (response.closed or dialect.is_finished(reply)):
        tokens, seconds = dialect.timed_tokens(reply, usage), end_time - response.first_token_at
        if tokens and tokens > 1 and seconds > 0:
            return round((tokens - 1) / seconds, 2)
    speed = dialect.reported_speed(reply)
    return round(float(speed), 2) if (type(speed) is int or isinstance(speed, float)) and 0 < speed < 2**63 else None


def _ends_at_its_reason(response: Decoded, dialect: Dialect) -> bool:
    if not response.streamed or type(reply := response.value) is not dict:
        return False
    dialect = dialect_for_reply(dialect, reply)
    return not dialect.has_closing_event and dialect.is_finished(reply)


def _is_cut_off(response: Decoded, dialect: Dialect) -> bool:
    """A stream whose frames are of no known shape, or were not all read, may have ended properly."""
    if not (dialect.folds and response.streamed) or response.closed or response.has_gap:
        return False
    if type(reply := response.value) is not dict:
        return not response.data
    return not dialect_for_reply(dialect, reply).is_finished(reply)
