"""An exchange, a conversation or a run as Markdown. Recorded text stands only in code, where it cannot be markup."""

import re

from asgi_recorder._exports import context
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.differences import INCOMPLETE, Difference, carets, sign_of
from asgi_recorder._exports.entries import Entries, Entry, Heading
from asgi_recorder._exports.figures import Facts, overview
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._exports.timeline import as_lines
from asgi_recorder._exports.transcript import Section, transcript
from asgi_recorder._record.record import Stored

_BACKTICKS = re.compile("`+")
_TIMELINE_COLUMNS = 100
_PLAIN_WORDS = re.compile(r"[a-z]+(?: [a-z0-9]+){0,2}")


def section(stored: Stored, cause: Stored | None, base_url: str) -> bytes:
    record = stored.to_record()
    blocks = [f"## Exchange {_span(record.id)}", _facts(overview(record, cause))]
    for heading, parts in transcript(record).items():
        blocks += [f"### {heading}", *map(_part, parts)]
    return _document(blocks)


def opening(outline: Outline) -> bytes:
    return _document([f"# Conversation {_span(outline.id)}", _facts(outline.facts() + outline.problems_in_words())])


def run_opening(outline: RunOutline) -> bytes:
    blocks = [f"# Run {_span(outline.id)}", _facts(outline.facts())]
    blocks += [block for request in outline.requests() for block in _heading(request)]
    if findings := outline.findings():
        blocks += ["## Findings", _facts([(finding.kind, finding.in_words) for finding in findings])]
    blocks += ["## Context", outline.context_in_words()]
    if shares := outline.context_shares():
        blocks.append(_code("\n".join(context.as_lines(shares)), "text"))
    lines = [line.text for line in as_lines(outline.timeline(), _TIMELINE_COLUMNS)]
    return _document([*blocks, "## Timeline", _code("\n".join(lines), "text")])


def exchange(outline: Entries, entry: Entry) -> bytes:
    level = "###" if isinstance(outline, RunOutline) else "##"
    blocks = _heading(entry.heading) if entry.heading else []
    blocks += [f"{level} {entry.title} {_span(entry.id)}", _facts(entry.facts)]
    if entry.difference:
        blocks.append(_difference(entry.difference))
    return _document([*blocks, *map(_part, entry.sections)])


def _heading(heading: Heading) -> list[str]:
    return [f"## {heading.title}" + (f" {_span(heading.id)}" if heading.id else ""), _facts(heading.facts)]


def _document(blocks: list[str]) -> bytes:
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()


def _facts(facts: Facts) -> str:
    return "\n".join(f"- {name}: {_span(value)}" for name, value in facts)


def _difference(difference: Difference) -> str:
    lines = []
    for line in difference.lines:
        lines.append(f"{sign_of(line)} {''.join(text for text, _ in line.text)}")
        if marks := carets(line.text):
            lines.append(f"? {marks}")
    return _code("\n".join(lines), "diff") + ("" if difference.is_complete else f"\n\n{INCOMPLETE}")


def _part(part: Section) -> str:
    role = part.role.capitalize() if _PLAIN_WORDS.fullmatch(part.role) else _span(part.role)
    detail = "".join(f" {_span(text)}" for text in (part.detail, part.place) if text)
    return f"**{role}**{detail}\n\n{_code(printable(part.text), 'json' if part.is_json else 'text')}"


def _code(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _span(text: str) -> str:
    text = one_line(text) or " "
    fence = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, max(map(len, _BACKTICKS.findall(text)), default=0) + 1)
