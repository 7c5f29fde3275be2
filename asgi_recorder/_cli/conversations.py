"""`runs`, `conversations` and `diff`."""

from collections.abc import Callable

import click
from rich.console import Console

from asgi_recorder._cli import conversation_views, run_views
from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import say
from asgi_recorder._cli.printing import Printer, with_printer
from asgi_recorder._cli.source import Source
from asgi_recorder._exports.figures import Json

_OTHER_RUNS = 100
"""Among the newest that `--failed` tries first. To list all runs may take seconds."""


@click.command()
@with_source(sorts=True)
@click.option("--failed", "is_failed", is_flag=True, help="Only runs that failed, not those that got over a failure.")
@with_printer()
def runs(source: Source, is_failed: bool, printer: Printer) -> None:
    """List runs: all calls of one request or agent session.

    The oldest is first. With filters, it lists the runs in which anything matches. --limit counts runs, and --before
    also takes a run's id.

    \b
    Examples:
      asgi-recorder runs --failed -n 3
      asgi-recorder runs --correlation-id 7f3a
    """
    source.complete_ids(of_runs=True)
    found = _failed_runs(source) if is_failed else source.runs(source.parameters)
    if found:
        _print(source, printer, found, run_views.print_runs)
    elif is_failed:
        say("No run that matches has failed." if source.has_filters else "No run has failed.")
    elif not printer.is_json:
        source.say_none("run")


@click.command()
@with_source(sorts=True)
@with_printer()
def conversations(source: Source, printer: Printer) -> None:
    """List conversations: calls that continue each other.

    The oldest is first. With filters, it lists those in which any call matches. --limit counts conversations.

    \b
    Example:
      asgi-recorder conversations --sort tokens -n 5
    """
    source.complete_ids()
    if found := source.conversations():
        _print(source, printer, found, conversation_views.print_conversations)
    elif not printer.is_json:
        source.say_none("conversation")


def _failed_runs(source: Source) -> list[Json]:
    """The filter `state` is about calls and requests, so it only narrows the runs down."""
    limit = int(dict(source.parameters).get("limit", 0))
    parameters = [pair for pair in source.parameters if pair[0] != "limit"]
    if dict(parameters).keys() <= {"before", "sort", "tz"}:  # it would have to hold for the same call as any other
        parameters.append(("state", "failed"))

    def failed_among(*newest: tuple[str, str]) -> list[Json]:
        return [run for run in source.runs([*parameters, *newest]) if run["state"] == "failed"]

    if source.sort or not limit:
        return failed_among()[: limit or None]
    found = failed_among(("limit", str(limit + _OTHER_RUNS)))
    return (found if len(found) >= limit else failed_among())[-limit:]


def _print(source: Source, printer: Printer, found: list[Json], draw: Callable[[Console, list[Json]], None]) -> None:
    printer.check_fields_of_totals(found[0])
    if not (printer.is_json or printer.fields):
        printer.text(lambda out: draw(out, found))
        return
    with printer.lines(is_ranked=bool(source.sort)) as add:
        for totals in found:
            add(totals)


@click.command()
@with_source(filters=False)
@click.argument("id")
@click.argument("other", required=False)
@with_printer(fields=False)
def diff(source: Source, id: str, other: str | None, printer: Printer) -> None:
    """Show what changed in a prompt, and why the cache missed.

    The call ID is compared with the previous call of its conversation, or with the call OTHER. Each is a record's id, a
    unique end of that id, or `last`. The exit code is 0 whether or not anything changed.

    \b
    Example:
      asgi-recorder diff last
    """
    id = source.whole_id(id)
    if other is not None:
        other = source.whole_id(other)
    changes = source.changes(id, other)
    printer.one(changes, lambda out: conversation_views.print_changes(out, id, other, changes))
