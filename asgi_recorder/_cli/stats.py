"""`stats`."""

from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from asgi_recorder._apis.turns import as_text
from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import say
from asgi_recorder._cli.pricing import how_to_get_prices
from asgi_recorder._cli.printing import Printer, with_printer
from asgi_recorder._cli.rows import Column, Row, print_table
from asgi_recorder._cli.source import DEGRADED, Source
from asgi_recorder._cli.views import speed
from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import Json, duration
from asgi_recorder._exports.printable import one_line
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.times import zone_named

_PERIODS = ("hour", "day")
_GROUP_COLUMNS = ("CALLS", "FAILED", "IN", "CACHED", "OUT", "P50", "P95", "UNPRICED", "COST")
_FIRST_TO_GO = ("P50", "P95", "OUT", "CACHED", "UNPRICED", "IN", "FAILED")


@click.command()
@with_source()
@click.option("--by", "keys", multiple=True, metavar="KEY", help="Add up by model, api, state, upstream, direction, "
              "run_id, route, annotation.NAME, hour or day. Give up to four.")  # fmt: skip
@with_printer(fields=False)
def stats(source: Source, keys: tuple[str, ...], printer: Printer) -> None:
    """Add up calls, tokens, cost and latency.

    The totals are per model unless you give --by. P50 and P95 are percentiles of a call's whole duration.

    \b
    Examples:
      asgi-recorder stats --since 1h
      asgi-recorder stats --by annotation.tenant --by day --since 7d
    """
    try:
        Grouping(keys, zone_named("UTC"))
    except BadParameter as error:
        raise click.UsageError(f"--{error}.") from None
    source.complete_ids()
    zone = None
    if any(key in _PERIODS for key in keys):
        zone = dict(source.parameters).get("tz") or _local_zone()
        source.parameters.append(("tz", zone))
    result = source.stats(keys)
    in_zone = zone and f"Hours and days are in the time zone {zone}."
    printer.one(result, lambda out: _print_groups(out, result, in_zone) if keys else _print_models(out, result), True)
    if in_zone and printer.is_json:
        say(in_zone)
    if result.get("recorder", {}).get("degraded"):
        say(DEGRADED)


def _local_zone() -> str:
    """By its name, since a service needs its changes of the clocks too."""
    import tzlocal

    try:
        zone_named(name := str(tzlocal.get_localzone()))
    except (KeyError, ValueError):
        raise click.UsageError("The local time zone has no IANA name. Give --tz, such as --tz Europe/Oslo.") from None
    return name


def _print_groups(out: Console, stats: Json, in_zone: str | None) -> None:
    """Dearest first, but that periods are in order of time."""
    groups, total = sorted(stats["groups"], key=lambda group: group.get("since") or 0), stats["total"]
    if not groups:
        out.print("There are no records.")
        _print_what_is_left_out(out, stats)
        return
    keys = list(groups[0]["key"])
    rows = [_group_row({key: as_text(_or_none(value)) for key, value in one["key"].items()}, one) for one in groups]
    if len(rows) > 1:
        cells = _group_row(dict.fromkeys(keys, "") | {keys[0]: "all"}, total).cells
        rows.append(Row(cells, dict.fromkeys(cells, "bold")))
    columns = (*map(Column, keys), *(Column(name, is_number=True, is_optional=True) for name in _GROUP_COLUMNS))
    print_table(out, (*columns, Column("")), _FIRST_TO_GO, rows)
    if in_zone:
        out.print(in_zone)
    _print_what_is_left_out(out, stats)
    _print_recorder(out, stats)


def _or_none(value: Any) -> Any:
    return "(none)" if value is None else value


def _group_row(key: dict[str, str], group: Json) -> Row:
    tokens = {name: group[f"{name}_tokens"] for name in ("input", "cached", "output")}
    input, output = (figures.count(tokens, name) for name in ("input", "output"))
    times = group["duration_ms"] or {}
    cells = {
        "CALLS": f"{group['count']:,}",
        "FAILED": f"{group['failed']:,}" if group["failed"] else "",
        "IN": input and figures.total_in_cell(input, group["uncounted"]),
        "CACHED": figures.cached_share(tokens),
        "OUT": output and figures.total_in_cell(output, group["uncounted"]),
        "P50": duration(times.get("p50")),
        "P95": duration(times.get("p95")),
        "UNPRICED": f"{group['unpriced']:,}" if group["unpriced"] else "",
        "COST": figures.total_in_cell(figures.dollars(group["cost"]), group["unpriced"]),
        "": "",
    }
    return Row(key | cells, {"FAILED": "red"})


def _print_models(out: Console, stats: dict[str, Any]) -> None:
    models, total = stats["models"], stats["total"]
    models = [*models, {**stats["tools"], "model": "(tool calls)"}] if "tools" in stats else models
    rows = [*models, {**total, "model": "all"}] if len(models) > 1 else models
    counts = _table("REQUESTS", "FAILED", "HUNG UP", "RUNNING", "TOKENS IN", "TOKENS OUT")
    costs = _table("CACHE READ", "OF INPUT", "CACHE WRITE", "COST", "UNPRICED")
    timings = _table("", "P50", "P90", "P95", "P99")
    timings.columns[1].justify = "left"
    for row in rows:
        name = Text(one_line(row["model"]), "bold" if row is rows[-1] and len(rows) > 1 else "")
        keys = ("count", "failed", "disconnected", "in_flight")
        tokens = ("" if row[key] is None else f"{row[key]:,}" for key in ("input_tokens", "output_tokens"))
        marked = (text and figures.total_in_cell(text, row["uncounted"]) for text in tokens)
        counts.add_row(name, *(f"{row[key]:,}" for key in keys), *marked)
        costs.add_row(name, *_cost_cells(row))
        for key, title in (("duration_ms", "total"), ("ttft_ms", "first token"), ("tokens_per_second", "tokens/s")):
            if row[key]:
                timings.add_row(name, title, *map(duration if key.endswith("_ms") else speed, row[key].values()))
                name = Text()
    out.print(counts if rows else "There are no records.")
    if any(row[key] is not None for row in rows for key in ("cached_tokens", "cost")):
        out.print()
        out.print(costs)
    _print_what_is_left_out(out, stats)
    if timings.rows:
        out.print()
        out.print(timings)
    _print_recorder(out, stats)


def _print_what_is_left_out(out: Console, stats: Json) -> None:
    total, lines = stats["total"], []
    if sample := figures.sample_in_words(total):
        lines.append(f"Sampled: all figures are {sample}.")
    if uncounted := total["uncounted"]:
        lines.append(f"Tokens leave out all or part of {figures.counted(uncounted, 'record')}.")
    if unpriced := total["unpriced"]:
        lines.append(f"Total cost: {figures.total_cost(total['cost'], unpriced, 'record')}.")
    if unread := figures.unread_in_words(total):
        lines.append(f"All figures leave out {one_line(unread)}.")
    if any(row["unpriced"] and row["cost"] is None and row["input_tokens"] for row in stats["models"]):
        lines.append(how_to_get_prices(is_service="recorder" in stats))
    if lines:
        out.print(Text("\n".join(["", *lines])), soft_wrap=True)


def _print_recorder(out: Console, stats: Json) -> None:
    if recorder := stats.get("recorder"):
        out.print()
        out.print(Text(one_line(_about(recorder)), "dim"))


def _cost_cells(row: dict[str, Any]) -> tuple[str, ...]:
    tokens = {name: row[f"{name}_tokens"] for name in ("input", "cached", "cache_write")}
    cache = figures.count(tokens, "cached"), figures.cached_share(tokens), figures.count(tokens, "cache_write")
    return *cache, figures.total_in_cell(figures.dollars(row["cost"]), row["unpriced"]), f"{row['unpriced']:,}"


def _about(recorder: dict[str, Any]) -> str:
    view = "Shared by all workers" if recorder["scope"] == "shared" else f"One process's view ({recorder['instance']})"
    if recorder.get("confined"):
        return f"{view}: the stored records that this caller may see. Any that were evicted or dropped are left out."
    dropped = ", ".join(f"{number:,} ({cause})" for cause, number in recorder["dropped"].items() if number)
    if database := recorder.get("database"):
        held, limit = f"{recorder['records']:,} records in a database", database["max_bytes"]
        size = database["bytes"]
    else:
        held, limit = f"{recorder['records']:,} of {recorder['max_records']:,} records", recorder["max_bytes"]
        size = recorder["bytes"]
    room = f"{size / 2**20:,.1f}" + (f" of {limit / 2**20:,.1f}" if limit else "")
    return f"{view}: {held}, {room} MiB, {recorder['evicted']:,} evicted, {dropped or 'none'} dropped."


def _table(*titles: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("MODEL", overflow="fold")
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table
