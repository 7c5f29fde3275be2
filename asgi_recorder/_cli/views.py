"""Records as a terminal shows them. Every recorded text passes `printable` or `one_line` on its way here."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from asgi_recorder._build.errors import error_message
from asgi_recorder._cli.rows import GAP, Column, Layout, Row, local_time, print_table
from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import duration
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._exports.transcript import Section, transcript
from asgi_recorder._record.record import Record, label, preview_of

STATE_STYLES = {"completed": "green", "failed": "red", "disconnected": "yellow", "in_flight": "cyan"}
_ROLE_STYLES = {"user": "blue", "assistant": "green", "system": "magenta", "tool": "yellow", "error": "red"}

_COLUMNS = (
    Column("ID", 16),
    Column("TIME", 8),
    Column("WAY", 3, is_optional=True),
    Column("MODEL", 14),
    Column("API", 11),
    Column("STATUS", 8),
    Column("IN", 7, True),
    Column("CACHED", 6, True, is_optional=True),
    Column("OUT", 5, True),
    Column("COST", 8, True, is_optional=True),
    Column("FIRST", 7, True),
    Column("TOTAL", 7, True),
    Column("TOK/S", 5, True),
    Column("PROMPT"),
)
_FIRST_TO_GO = ("API", "TOK/S", "FIRST", "WAY", "OUT", "TIME", "TOTAL", "IN", "CACHED", "COST")
# `tail` cannot know whether any record will have a cost or a cached share, so these give way sooner.
_FIRST_TO_GO_IN_TAIL = ("API", "TOK/S", "WAY", "FIRST", "CACHED", "OUT", "COST", "IN", "TIME", "TOTAL")


def tail_layout(out: Console) -> Layout:
    return Layout(out, _COLUMNS, _FIRST_TO_GO_IN_TAIL)


def print_rows(out: Console, records: list[tuple[Record, str]]) -> None:
    rows = [record_row(record, prompt) for record, prompt in records]
    # A column that has only its usual value is emptied, and so left out.
    for name, usual in (("WAY", "in"), ("COST", "?")):
        if all(row.cells[name] in (usual, "") for row in rows):
            for row in rows:
                row.cells[name] = ""
    print_table(out, _COLUMNS, _FIRST_TO_GO, rows)


def record_row(record: Record, prompt: str, shows_error: bool = False) -> Row:
    styles = {"ID": "dim", "STATUS": STATE_STYLES.get(record.state, "")}
    if shows_error and record.error:
        prompt, styles["PROMPT"] = " ".join(error_message(record.error)[:400].split()), "red"
    status = {"in_flight": "running", "disconnected": "hung up"}.get(record.state, str(record.status_code))
    cells = {
        "ID": record.id,
        "TIME": local_time(figures.start_of(record)),
        "WAY": "out" if record.direction == "outbound" else "in",
        "MODEL": "(tool)" if record.tool else record.model,
        "API": record.api,
        "STATUS": "failed" if record.state == "failed" and record.status_code < 400 else status,
        "IN": figures.count(record.tokens, "input"),
        "CACHED": figures.cached_share(record.tokens),
        "OUT": figures.count(record.tokens, "output"),
        "COST": figures.cost_in_cell(record),
        "FIRST": duration(record.ttft_ms),
        "TOTAL": duration(record.duration_ms),
        "TOK/S": speed(record.tokens_per_second),
        "PROMPT": prompt,
    }
    return Row(cells, styles)


def speed(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value < 100 else 0}f}"


def print_record(out: Console, record: Record, is_summary: bool) -> None:
    print_facts(out, [("Id", record.id), *figures.overview(record)], {"Outcome": STATE_STYLES.get(record.state, "")})
    if is_summary:
        error = label(error_message(record.error)) if record.error else ""
        out.print()
        print_facts(out, figures.known([("Prompt", preview_of(record.api, record.request)), ("Error", error)]), {})
        return
    for heading, parts in transcript(record).items():
        print_title(out, heading)
        print_sections(out, parts)


def print_title(out: Console, title: str, id: str = "", line: str = "─") -> None:
    out.print()
    text = Text.assemble((title, "bold"), (id and GAP + one_line(id), "dim"))
    out.rule(text, characters=line, style="dim", align="left")


def print_facts(out: Console, facts: figures.Facts, styles: dict[str, str]) -> None:
    width = max((len(name) for name, _ in facts), default=0)
    for name, value in facts:
        line = Text.assemble((name.ljust(width), "dim"), GAP, (one_line(value), styles.get(name, "")))
        out.print(line, soft_wrap=True)


def print_sections(out: Console, parts: Iterable[Section]) -> None:
    for number, part in enumerate(parts):
        if number:
            out.print()
        _print_part(out, part)


def _print_part(out: Console, part: Section) -> None:
    colour = _ROLE_STYLES.get(part.role.partition(" ")[0] if part.role != "tool definition" else "", "")
    detail = one_line(part.title[len(part.role) :]), "red" if part.has_failed else ""
    place = part.place and GAP + one_line(part.place), "dim"
    out.print(Text.assemble((one_line(part.role), f"bold {colour}"), detail, place))
    # Indented, so that no line of a prompt can pass for a heading. The terminal wraps, so that it copies as it was.
    text = GAP + printable(part.text).replace("\n", "\n" + GAP)
    out.out(text, style="dim italic" if part.detail == "reasoning" else None, highlight=False)
