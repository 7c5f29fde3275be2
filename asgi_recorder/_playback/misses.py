"""What is said of a call that the file does not have."""

from typing import Any

from asgi_recorder._build.credentials import find
from asgi_recorder._build.credentials.scrub import Scrubber
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.text_diff import changed_lines
from asgi_recorder._exports.differences import INCOMPLETE, carets, difference_from_json, sign_of
from asgi_recorder._exports.printable import one_line
from asgi_recorder._recordings.compare import ABSENT, Mismatch
from asgi_recorder._recordings.matching import Nearest
from asgi_recorder._recordings.recorded import Request


def why_not(request: Request, nearest: Nearest | None, secrets: list[str]) -> list[str]:
    if nearest is None:
        return ["It has no calls."]
    number, call, mismatch = nearest
    if mismatch:
        lines = [f"The nearest is call {number}. They first differ at {one_line(mismatch.pointer) or 'the top'}:"]
        lines += _difference(mismatch, secrets)
    elif call.request.endpoint == request.endpoint:
        return [f"Call {number} is the same, but has been played. It is now made more often than was recorded."]
    else:
        lines = [f"The nearest is call {number}. It has the same body, but is to {address_of(call.request)}."]
    return [*lines, call.note] if call.note else lines


def address_of(request: Request) -> str:
    query = "&".join(f"{name}={value}" for name, value in request.query.items())
    return one_line(f"{request.method} {request.path}{'?' if query else ''}{query}")


def _difference(mismatch: Mismatch, secrets: list[str]) -> list[str]:
    """It goes into a log, so keys are taken out of it."""
    texts = [_as_text(value) for value in (mismatch.recorded, mismatch.live)]
    scrubber = Scrubber([*secrets, *find.by_shape("\n".join(texts).encode(errors="replace"))])
    changed, is_complete = changed_lines(scrubber.text(texts[0]), scrubber.text(texts[1]))
    shown = difference_from_json({"lines": [line._asdict() for line in changed], "complete": is_complete})
    lines = ["  (- recorded, + this run)"]
    for line in shown.lines:
        lines.append(f"  {sign_of(line)} {''.join(text for text, _ in line.text)}")
        if marks := carets(line.text):
            lines.append(f"    {marks}")
    return lines if is_complete else [*lines, INCOMPLETE]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is ABSENT else jsonlib.dumps(value, indent=True).decode()
