"""An exchange as Markdown, for an issue or a note. Recorded text stands only inside code, where it cannot be markup."""

import re

from asgi_recorder._exports.figures import overview
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._exports.transcript import Section, transcript
from asgi_recorder._records.record import Stored

_BACKTICKS = re.compile("`+")
_PLAIN_WORDS = re.compile(r"[a-z]+(?: [a-z0-9]+){0,2}")


def section(stored: Stored, base_url: str) -> bytes:
    record = stored.to_record()
    facts = "\n".join(f"- {name}: {_span(value)}" for name, value in overview(record))
    blocks = [f"## Exchange {_span(record.id)}", facts]
    for heading, parts in zip(("Request", "Reply"), transcript(record), strict=True):
        if parts:
            blocks += [f"### {heading}", *map(_part, parts)]
    return ("\n\n".join(blocks) + "\n").encode()


def _part(part: Section) -> str:
    role = part.role.capitalize() if _PLAIN_WORDS.fullmatch(part.role) else _span(part.role)
    detail = f" {_span(part.detail)}" if part.detail else ""
    text = printable(part.text)
    fence = _fence(text, 3)
    return f"**{role}**{detail}\n\n{fence}{'json' if part.is_json else 'text'}\n{text}\n{fence}"


def _span(text: str) -> str:
    text = one_line(text) or " "
    fence, padding = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, max(map(len, _BACKTICKS.findall(text)), default=0) + 1)
