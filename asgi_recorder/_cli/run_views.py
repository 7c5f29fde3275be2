"""Runs as a terminal shows them."""

from rich.console import Console
from rich.text import Text

from asgi_recorder._cli.conversation_views import (
    PROBLEM_STYLES,
    TOTALS_COLUMNS,
    print_entry,
    print_left_out,
    totals_row,
)
from asgi_recorder._cli.rows import Column, Row, print_table
from asgi_recorder._cli.views import STATE_STYLES, print_facts, print_title
from asgi_recorder._exports import context, figures
from asgi_recorder._exports.entries import Heading
from asgi_recorder._exports.figures import Facts, Json, counted
from asgi_recorder._exports.printable import one_line
from asgi_recorder._exports.run import CONTEXT_PARTS, RunOutline
from asgi_recorder._exports.timeline import as_lines

_COLUMNS = (
    Column("ID"),
    Column("TIME"),
    Column("STATE"),
    Column("REQUEST", is_optional=True),
    Column("LABELS", is_optional=True),
    Column("MODEL"),
    Column("TOTAL", is_number=True),
    *TOTALS_COLUMNS,
)
_FIRST_TO_GO = (
    *("OUT", "CACHED", "MODEL", "MISSES", "IN", "LABELS", "REQUEST"),
    *("TIME", "TOOL ERR", "ERRORS", "CALLS", "TOTAL", "COST"),
)


def print_runs(out: Console, runs: list[Json]) -> None:
    has_costs = any(run["cost"] is not None for run in runs)
    print_table(out, _COLUMNS, _FIRST_TO_GO, [_row(run, has_costs) for run in runs])
    print_left_out(out, runs, has_costs)
    if partial := sum(run["partial"] for run in runs):
        out.print(Text(f"Totals leave out what is not stored of {counted(partial, 'partial run')}.", "dim"))
    if unread := sum(run["unread"]["count"] for run in runs if "unread" in run):
        out.print(Text(f"Totals leave out {counted(unread, 'call')} that could not be read. See show --run.", "dim"))


def _row(run: Json, has_costs: bool) -> Row:
    row, request = totals_row(run, has_costs), run["request"] or {}
    cells = {
        "STATE": figures.listed(
            "running" if run["state"] == "in_flight" else run["state"], run["partial"] and "partial"
        ),
        "REQUEST": " ".join(str(request[name]) for name in ("method", "url", "status_code") if request.get(name)),
        "LABELS": " ".join(f"{key}={value}" for key, value in run["labels"].items()),
        "TOTAL": figures.long_duration(max(run["ended_at"] - run["started_at"], 0)),
    }
    return Row(row.cells | cells, row.styles | {"STATE": STATE_STYLES.get(run["state"], "")})


def print_run(out: Console, run: Json, ranked: Json | None) -> None:
    """It needs its `exchanges`. `ranked` is the same run with those and its steps in the order of a sort."""
    outline = RunOutline(run)
    print_totals(out, outline, run)
    for request in outline.requests():
        _print_heading(out, request)
    print_findings(out, outline)
    print_context(out, run["context"], CONTEXT_PARTS)
    print_title(out, "Timeline")
    with out:  # one write
        for line in as_lines(outline.timeline(ranked["steps"] if ranked else None), out.width):
            out.print(Text(line.text, "red" if line.has_failed else ""), soft_wrap=True)
    entries = {entry.id: entry for entry in map(outline.entry, run["exchanges"])}
    for entry in (entries[exchange["id"]] for exchange in (ranked or run)["exchanges"]):
        with out:
            if entry.heading and not ranked:
                _print_heading(out, entry.heading)
            print_entry(out, entry)


def print_totals(out: Console, outline: RunOutline, run: Json, instead: Facts | None = None) -> None:
    """`instead` are facts that take the place of those with their names."""
    styles = {"State": STATE_STYLES.get(run["state"], ""), "Partial": "yellow"}
    facts = {"Run": outline.id} | dict(outline.facts()) | dict(instead or ())
    print_facts(out, list(facts.items()), PROBLEM_STYLES | styles)


def print_findings(out: Console, outline: RunOutline) -> None:
    if findings := outline.findings():
        print_title(out, "Findings")
        print_facts(out, [(finding.kind, finding.in_words) for finding in findings], {})


def print_context(out: Console, found: Json, max_parts: int) -> None:
    print_title(out, "Context")
    print_parts(out, found, True, max_parts)


def print_parts(out: Console, found: Json, is_of_run: bool, max_parts: int | None = None) -> None:
    out.print(one_line(context.context_in_words(found, is_of_run)), soft_wrap=True)
    if shares := context.shares_of(found, max_parts):
        out.print()
        out.print("\n".join(context.as_lines(shares)), soft_wrap=True)


def _print_heading(out: Console, heading: Heading) -> None:
    print_title(out, heading.title, heading.id, line="═")
    print_facts(out, heading.facts, {"Exception": "red"})
