"""`list` and `show`."""

import dataclasses
from collections.abc import Callable

import click

from asgi_recorder._cli import conversation_views, run_views, views
from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import say
from asgi_recorder._cli.printing import Printer, with_printer
from asgi_recorder._cli.run_summary import print_summary, summary_of
from asgi_recorder._cli.source import Source
from asgi_recorder._common import jsonlib
from asgi_recorder._exports.figures import Json
from asgi_recorder._record.filters import SORTS
from asgi_recorder._record.record import Record, Stored
from asgi_recorder.client._service import largest_first

_NOT_IN_SUMMARY = ("request", "response", "error", "annotations")
_ONLY_IN_SUMMARY = ("preview", "request_bytes", "response_bytes")
_FIELDS = (*(field.name for field in dataclasses.fields(Record)), *_ONLY_IN_SUMMARY)


@click.command("list")
@with_source(sorts=True)
@click.option("--summary", "is_summary", is_flag=True, help="Print a preview and sizes in place of the bodies.")
@with_printer()
def list_records(source: Source, is_summary: bool, printer: Printer) -> None:
    """List recorded calls, oldest first.

    Different filters must all match. A filter that is given twice matches either value, except --search and --without.
    An ID may be a unique end of an id, or `last`.

    A pipe gets whole bodies, which can be large: shorten them with --summary, --fields or --max-chars.

    \b
    Examples:
      asgi-recorder list --status 5xx --since 1h
      asgi-recorder list --file history.db --sort cost -n 10
    """
    printer.check_fields(_FIELDS)
    source.complete_ids()
    first: list[str] = []
    if printer.is_json or printer.fields:
        with printer.lines(is_ranked=bool(source.sort)) as add:

            def take(value: Json) -> None:
                first[:] = first or [value["id"]]
                add(value)

            _take_each(source, printer, is_summary, take)
    elif rows := source.rows(source.parameters):
        first.append(rows[0][0].id)
        printer.text(lambda out: views.print_rows(out, rows))
    if not first and not printer.is_json:
        source.say_none("record")
    if first and source.has_older and source.sort:
        say("Smaller records match too. --limit lists more.")
    elif first and source.has_older:
        say(f"Older records match too. --before {first[0]} lists the next, --limit lists more, and export has all.")


@click.command()
@with_source(filters=False)
@click.argument("id")
@click.option("--conversation", "is_whole", is_flag=True, help="Show its whole conversation, each turn once.")
@click.option("--run", "is_run", is_flag=True, help="Show its whole run: findings, a waterfall, then each turn once.")
@click.option("--summary", "is_summary", is_flag=True, help="Leave out the turns, and keep figures and failures.")
@click.option("--sort", type=click.Choice(SORTS), help="Put the largest steps of a run or conversation first.")
@with_printer()
def show(
    source: Source, id: str, is_whole: bool, is_run: bool, is_summary: bool, sort: str | None, printer: Printer
) -> None:
    """Show one call, or its whole conversation or run.

    ID is a record's id, a unique end of that id, or `last`. With --run it may also be the id of a run or a request.

    \b
    Examples:
      asgi-recorder show last
      asgi-recorder show last --run --summary
    """
    if is_whole and is_run:
        raise click.UsageError("Give --conversation or --run, not both.")
    if is_run:
        _show_run(source, source.run_id(id), is_summary, sort, printer)
    elif is_whole:
        whole = source.conversation(source.whole_id(id))
        value = _in_order(whole, sort)
        value = {name: item for name, item in value.items() if not (is_summary and name == "exchanges")}
        printer.check_fields_of_totals(value)
        shown = [one["id"] for one in value.get("exchanges", ())]
        printer.one(value, lambda out: conversation_views.print_conversation(out, whole, shown), bool(sort))
    else:
        printer.check_fields(_FIELDS)
        record = source.record(id)
        printer.one(_as_json(record, printer, is_summary), lambda out: views.print_record(out, record, is_summary))


def _show_run(source: Source, id: str, is_summary: bool, sort: str | None, printer: Printer) -> None:
    run = source.run(id, with_turns=is_summary or not printer.fields or "exchanges" in printer.top_fields)
    ordered = _in_order(run, sort)
    if not is_summary:
        printer.check_fields_of_totals(run | {"exchanges": None})
        printer.one(ordered, lambda out: run_views.print_run(out, run, ordered if sort else None), bool(sort))
        return
    summary = summary_of(run, ordered["steps"] if sort else None)
    printer.check_fields_of_totals(summary)
    printer.one(summary, lambda out: print_summary(out, run, summary), is_ranked=True)
    chosen = printer.top_fields or summary.keys()
    if left_out := [f"{count:,} of {name}" for name, count in summary["left_out"].items() if name in chosen]:
        rest = "show --run --fields has all findings, context, steps and requests"
        say(f"The summary leaves out {', '.join(left_out)}. Without --summary, {rest}.")


def _in_order(whole: Json, sort: str | None) -> Json:
    return whole | {name: largest_first(whole[name], sort) for name in ("steps", "exchanges") if sort and name in whole}


def _take_each(source: Source, printer: Printer, is_summary: bool, take: Callable[[Json], None]) -> None:
    """Bodies are read only if they are printed."""
    if printer.top_fields.isdisjoint(_NOT_IN_SUMMARY) if printer.fields else is_summary:
        source.summaries(source.parameters, take)
    else:
        source.records(source.parameters, lambda record: take(_as_json(record, printer, is_summary)))


def _as_json(record: Record, printer: Printer, is_summary: bool) -> Json:
    """`--fields` chooses among those of both forms."""
    if not is_summary and printer.top_fields.isdisjoint(_ONLY_IN_SUMMARY):
        return record.to_dict()
    summary: Json = jsonlib.loads(Stored.from_record(record).to_summary())
    return summary | record.to_dict() if printer.fields else summary
