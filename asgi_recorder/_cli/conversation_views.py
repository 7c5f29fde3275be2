"""Conversations, and what changed in one, as a terminal shows them."""

from rich.console import Console
from rich.text import Text

from asgi_recorder._cli.rows import Column, Row, local_time, print_table
from asgi_recorder._cli.views import print_facts, print_sections, print_title
from asgi_recorder._exports import figures
from asgi_recorder._exports.changes import cache_in_words, difference_of, prompt_in_words
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.differences import INCOMPLETE, Difference, carets, sign_of
from asgi_recorder._exports.entries import Entry, Problem
from asgi_recorder._exports.figures import Facts, Json, counted

TOTALS_COLUMNS = (
    Column("CALLS", is_number=True),
    Column("ERRORS", is_number=True, is_optional=True),
    Column("TOOL ERR", is_number=True, is_optional=True),
    Column("MISSES", is_number=True, is_optional=True),
    Column("IN", is_number=True),
    Column("CACHED", is_number=True, is_optional=True),
    Column("OUT", is_number=True),
    Column("COST", is_number=True, is_optional=True),
    Column("TITLE"),
)
_COLUMNS = (Column("ID"), Column("TIME"), Column("RUN", is_optional=True), Column("MODEL"), *TOTALS_COLUMNS)
_FIRST_TO_GO = ("OUT", "RUN", "MODEL", "TIME", "MISSES", "IN", "TOOL ERR", "ERRORS", "CACHED", "COST")
PROBLEM_STYLES = {Problem.ERROR.value: "red", Problem.FAILED_TOOL.value: "red", Problem.CACHE_MISS.value: "yellow"}
_VERDICT_STYLES = {"hit": "green", "partial": "yellow", "miss": "yellow"}


def print_conversations(out: Console, conversations: list[Json]) -> None:
    has_costs = any(one["cost"] is not None for one in conversations)
    print_table(out, _COLUMNS, _FIRST_TO_GO, [totals_row(one, has_costs) for one in conversations])
    print_left_out(out, conversations, has_costs)


def print_left_out(out: Console, listed: list[Json], has_costs: bool) -> None:
    """Under a table of conversations or runs."""
    if sample := figures.sample_in_words(min(listed, key=lambda one: one.get("sample_rate", 1))):
        out.print(Text(f"Sampled: these are {sample}.", "dim"))
    if has_costs and (unpriced := sum(one["unpriced"] for one in listed)):
        out.print(Text(f"Costs with ≥ or ? leave out all or part of {counted(unpriced, 'exchange')}.", "dim"))


def totals_row(one: Json, has_costs: bool) -> Row:
    cost = figures.total_in_cell(figures.dollars(one["cost"]), has_costs and (one["unpriced"] or one.get("unread")))
    input, output = (figures.count(one["tokens"], name) for name in ("input", "output"))
    cells = {
        "ID": one["id"],
        "TIME": local_time(one["started_at"]),
        "RUN": one.get("run_id") or "",
        "MODEL": ", ".join(one["models"]),
        "CALLS": f"{one['count']:,}",
        "ERRORS": str(one["errors"] or ""),
        "TOOL ERR": str(one["tool_errors"] or ""),
        "MISSES": str(one["misses"] or ""),
        "IN": input and figures.total_in_cell(input, one["uncounted"]),
        "CACHED": figures.cached_share(one["tokens"]),
        "OUT": output and figures.total_in_cell(output, one["uncounted"]),
        "COST": cost,
        "TITLE": one["title"] or "",
    }
    return Row(cells, {"ID": "dim", "ERRORS": "red", "TOOL ERR": "red", "MISSES": "yellow"})


def print_conversation(out: Console, whole: Json, shown: list[str]) -> None:
    """`shown` are the ids of the exchanges to print, in order."""
    outline = Outline(whole)
    for exchange in whole["exchanges"]:
        outline.add(exchange)
    print_facts(out, [("Conversation", outline.id), *outline.facts(), *outline.problems_in_words()], PROBLEM_STYLES)
    entries = {entry.id: entry for entry in map(outline.entry, whole["exchanges"])}
    for id in shown:
        with out:  # one write
            print_entry(out, entries[id])


def print_entry(out: Console, entry: Entry) -> None:
    print_title(out, entry.title, entry.id)
    styles = {
        "Outcome": "red" if Problem.ERROR in entry.problems else "yellow",
        "Cache": "yellow" if Problem.CACHE_MISS in entry.problems else "",
    }
    print_facts(out, entry.facts, PROBLEM_STYLES | styles)
    if entry.difference:
        _print_difference(out, entry.difference)
    if entry.sections:
        out.print()
        print_sections(out, entry.sections)


def print_changes(out: Console, id: str, other: str | None, changes: Json) -> None:
    cache = changes["cache"]
    facts: Facts = [
        ("Exchange", id),
        ("Against", other) if other else ("Continues", changes["previous_id"] or "no stored exchange"),
        ("Added", _added_in_words(changes["added"])),
        ("Cache", cache_in_words(changes)),
        ("Reason", cache["reason"]),
        ("Prompt", prompt_in_words(changes)),
    ]
    print_facts(out, figures.known(facts), {"Cache": _VERDICT_STYLES.get(cache["verdict"], "")})
    if difference := difference_of(changes):
        _print_difference(out, difference)


def _added_in_words(added: Json) -> str:
    turns, tokens = counted(added["turns"], "turn"), added["tokens"]
    if tokens is None:
        return turns
    return (
        f"{turns}, {counted(tokens, 'token')}" if tokens >= 0 else f"{turns}, {counted(-tokens, 'token')} fewer in all"
    )


def _print_difference(out: Console, difference: Difference) -> None:
    """A line is cut, to fit, only before its first mark and after its last."""
    out.print()
    max_lead = out.width // 4
    for line in difference.lines:
        sign, stretches = sign_of(line), line.text
        colour = "red" if sign == "-" else "green"
        if len(stretches) > 1 and not stretches[0][1] and len(lead := stretches[0][0]) > max_lead:
            stretches = [("…" + lead[len(lead) - max_lead + 1 :], False), *stretches[1:]]
        shown, width = Text.assemble((f"{sign} ", f"bold {colour}")), out.width
        for text, is_marked in stretches:
            shown.append(text, f"bold reverse {colour}" if is_marked else None)
            width = max(width, shown.cell_len + 1) if is_marked else width
        shown.truncate(width, overflow="ellipsis")
        out.print(shown, soft_wrap=True)
        if not out.color_system and (marks := carets(stretches)):
            out.print(f"  {marks}", soft_wrap=True)
    if not difference.is_complete:
        out.print(Text(INCOMPLETE, "dim"))
