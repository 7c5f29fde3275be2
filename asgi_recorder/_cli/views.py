"""Records as a terminal shows them. Every recorded text passes `printable` or `one_line` on its way here."""

import time
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from asgi_recorder._exports.figures import count, duration, moment, overview
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._exports.transcript import Section, transcript
from asgi_recorder._records.errors import error_message
from asgi_recorder._records.record import Record

_STATE_STYLES = {"completed": "green", "failed": "red", "disconnected": "yellow", "in_flight": "cyan"}
_ROLE_STYLES = {"user": "blue", "assistant": "green", "system": "magenta", "tool": "yellow", "error": "red"}
_LEAST_PROMPT = 16
_ROWS_A_WRITE = 200
_GAP = "  "


class _Column(NamedTuple):
    title: str
    width: int
    """For `tail`, which cannot measure rows that have not come."""
    is_number: bool = False


_COLUMNS = (
    _Column("ID", 16),
    _Column("TIME", 8),
    _Column("WAY", 3),
    _Column("MODEL", 14),
    _Column("API", 11),
    _Column("STATUS", 8),
    _Column("IN", 5, True),
    _Column("OUT", 4, True),
    _Column("FIRST", 7, True),
    _Column("TOTAL", 7, True),
    _Column("TOK/S", 5, True),
)
_FIRST_TO_GO = ("API", "TOK/S", "IN", "FIRST", "WAY", "OUT", "TIME", "TOTAL")
_MAX_MODEL = 28


class Rows:
    """One line a record. A narrow terminal loses the least useful columns, never a part of an id."""

    def __init__(self, out: Console, records: list[Record] | None = None) -> None:
        self._out = out
        self._widths = {column.title: column.width for column in _COLUMNS}
        if records:
            rows = [_cells(record) for record in records]
            self._widths = {name: max(len(name), *(cell_len(row[name]) for row in rows)) for name in self._widths}
            self._widths["MODEL"] = min(self._widths["MODEL"], _MAX_MODEL, max(out.width // 5, 5))
            if all(record.direction == "inbound" for record in records):
                del self._widths["WAY"]
        for name in _FIRST_TO_GO:
            if sum(width + len(_GAP) for width in self._widths.values()) + _LEAST_PROMPT > out.width:
                self._widths.pop(name, None)

    def print_head(self) -> None:
        self._print({name: name for name in self._widths}, dict.fromkeys([*self._widths, "PROMPT"], "bold"), "PROMPT")

    def print_row(self, record: Record, prompt: str, shows_error: bool = False) -> None:
        styles = {"ID": "dim", "STATUS": _STATE_STYLES.get(record.state, "")}
        if shows_error and record.error:
            prompt, styles["PROMPT"] = " ".join(error_message(record.error)[:400].split()), "red"
        self._print(_cells(record), styles, one_line(prompt))

    def _print(self, cells: dict[str, str], styles: dict[str, str], last: str) -> None:
        """As bare segments, since rich's layout of a `Text` takes several times as long."""
        line, room = [], self._out.width
        for column in _COLUMNS:
            if (width := self._widths.get(name := column.title)) is not None:
                # Names of models differ at the end, so it is the start that is cut.
                text = _clipped(cells[name][::-1], width)[::-1] if name == "MODEL" else cells[name]
                width = self._widths[name] = max(width, length := cell_len(text))
                padding = " " * (width - length)
                line.append((name, (padding + text if column.is_number else text + padding) + _GAP))
                room -= width + len(_GAP)
        line.append(("PROMPT", _clipped(last, max(room, 1)) + "\n"))
        segments = [Segment(text, Style.parse(styles[name]) if name in styles else None) for name, text in line]
        self._out.print(Segments(segments), crop=False)


def print_rows(out: Console, rows: list[tuple[Record, str]]) -> None:
    layout = Rows(out, [record for record, _ in rows])
    layout.print_head()
    for start in range(0, len(rows), _ROWS_A_WRITE):
        with out:
            for row in rows[start : start + _ROWS_A_WRITE]:
                layout.print_row(*row)


def _clipped(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _cells(record: Record) -> dict[str, str]:
    started = time.localtime(moment(record).timestamp())
    status = {"in_flight": "running", "disconnected": "hung up"}.get(record.state, str(record.status_code))
    return {
        "ID": one_line(record.id),
        "TIME": time.strftime("%H:%M:%S" if started[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", started),
        "WAY": "out" if record.direction == "outbound" else "in",
        "MODEL": one_line(record.model),
        "API": one_line(record.api),
        "STATUS": "failed" if record.state == "failed" and record.status_code < 400 else status,
        "IN": count(record, "input_tokens"),
        "OUT": count(record, "output_tokens"),
        "FIRST": duration(record.ttft_ms),
        "TOTAL": duration(record.duration_ms),
        "TOK/S": speed(record.tokens_per_second),
    }


def speed(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value < 100 else 0}f}"


def print_record(out: Console, record: Record) -> None:
    facts = [("Id", record.id), *overview(record)]
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        style = _STATE_STYLES.get(record.state, "") if name == "Outcome" else ""
        out.print(Text.assemble((name.ljust(width), "dim"), _GAP, (one_line(value), style)), soft_wrap=True)
    for heading, parts in zip(("Request", "Reply"), transcript(record), strict=True):
        if parts:
            out.print()
            out.rule(Text(heading, "bold"), style="dim", align="left")
            for number, part in enumerate(parts):
                out.print("\n" * bool(number), end="")
                _print_part(out, part)


def _print_part(out: Console, part: Section) -> None:
    colour = _ROLE_STYLES.get(part.role.partition(" ")[0] if part.role != "tool definition" else "", "")
    out.print(Text.assemble((one_line(part.role), f"bold {colour}"), one_line(part.title[len(part.role) :])))
    # Indented, so that no line of a prompt can pass for a heading. The terminal wraps, so that it copies as it was.
    text = _GAP + printable(part.text).replace("\n", "\n" + _GAP)
    out.out(text, style="dim italic" if part.detail == "reasoning" else None, highlight=False)


def print_stats(out: Console, stats: dict[str, Any]) -> None:
    models = stats["models"]
    rows = [*models, {**stats["total"], "model": "all"}] if len(models) > 1 else models
    counts = _table("REQUESTS", "FAILED", "HUNG UP", "RUNNING", "TOKENS IN", "TOKENS OUT")
    timings = _table("", "P50", "P90", "P95", "P99")
    timings.columns[1].justify = "left"
    for row in rows:
        name = Text(one_line(row["model"]), "bold" if row is rows[-1] and len(rows) > 1 else "")
        keys = ("count", "failed", "disconnected", "in_flight", "input_tokens", "output_tokens")
        counts.add_row(name, *("" if row[key] is None else f"{row[key]:,}" for key in keys))
        for key, title in (("duration_ms", "total"), ("ttft_ms", "first token"), ("tokens_per_second", "tokens/s")):
            if row[key]:
                timings.add_row(name, title, *map(duration if key.endswith("_ms") else speed, row[key].values()))
                name = Text()
    out.print(counts if rows else "There are no records.")
    if timings.rows:
        out.print()
        out.print(timings)
    if recorder := stats.get("recorder"):
        out.print()
        out.print(Text(one_line(_about(recorder)), "dim"))


def _about(recorder: dict[str, Any]) -> str:
    view = "Shared by all workers" if recorder["scope"] == "shared" else f"One process's view ({recorder['instance']})"
    dropped = ", ".join(f"{number:,} ({cause})" for cause, number in recorder["dropped"].items() if number)
    return (
        f"{view}: {recorder['records']:,} of {recorder['max_records']:,} records, "
        f"{recorder['bytes'] / 2**20:.1f} of {recorder['max_bytes'] / 2**20:.1f} MiB, "
        f"{recorder['evicted']:,} evicted, {dropped or 'none'} dropped."
    )


def _table(*titles: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("MODEL", overflow="fold")
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table
