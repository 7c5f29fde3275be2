"""What playback does differently for the APIs that have no path, whose servers have sessions and housekeeping."""

from asgi_recorder._apis import DIALECTS
from asgi_recorder._apis.stand_in import MadeUp
from asgi_recorder._capture.call import Answer, Head
from asgi_recorder._common import jsonlib
from asgi_recorder._recordings.recorded import Recorded

TOOL_POINTERS = {f"/{key}" for dialect in DIALECTS.values() for key in dialect.tool_keys}
"""Where a request to a model describes its tools."""


def as_answer(made_up: MadeUp, headers: dict[str, str]) -> Answer:
    chunks = [] if made_up.body is None else [jsonlib.dumps(made_up.body)]
    return Answer(made_up.status, [("content-type", "application/json"), *headers.items()], chunks)


def session_reply(head: Head) -> MadeUp | None:
    stand_ins = [dialect.stand_in for dialect in DIALECTS.values() if dialect.stand_in]
    return next(filter(None, (one.session_reply(head.method, dict(head.headers)) for one in stand_ins)), None)


def worth_keeping(calls: list[Recorded]) -> list[Recorded]:
    """A redirect or a sign-in leads to addresses that are not played, so only the try after it is kept."""
    return [call for number, call in enumerate(calls) if not (call.request.api and _is_left_out(calls, number))]


def _is_left_out(calls: list[Recorded], number: int) -> bool:
    request, status = calls[number].request, calls[number].reply.status
    if (stand_in := request.dialect.stand_in) and stand_in.fixed_reply(request.sent):
        return True
    return status in (307, 308, 401, 403) and any(later.request.body == request.body for later in calls[number + 1 :])
