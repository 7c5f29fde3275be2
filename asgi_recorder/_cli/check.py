"""`check`: a gate on runs.

A limit is exceeded, or holds, or cannot be checked because a figure is only a lower bound or a prompt was not kept.
The third has its own exit code, so that a gate never succeeds on what it did not see.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import click
from rich.console import Console
from rich.text import Text

from asgi_recorder._cli.options import json_option, with_source
from asgi_recorder._cli.output import console, discard_output, say, wants_json, write_json
from asgi_recorder._cli.pricing import how_to_get_prices
from asgi_recorder._cli.source import DEGRADED, Source
from asgi_recorder._cli.views import print_facts
from asgi_recorder._conversations.findings import KINDS
from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import Json, counted
from asgi_recorder._exports.findings import Finding
from asgi_recorder._exports.printable import one_line

_EXCEEDED, _UNKNOWN = 3, 1
_RUN_KEYS = ("id", "title", "state", "count", "cost", "unpriced", "unread", "partial", "findings")


class Limits(NamedTuple):
    max_cost: float | None
    kinds: tuple[str, ...]

    @property
    def are_set(self) -> bool:
        return self.max_cost is not None or bool(self.kinds)

    def exceeded_by(self, run: Json) -> Iterator[str]:
        if self.max_cost is not None and (run["cost"] or 0) > self.max_cost:
            yield f"it cost ${run['cost']:.10g}, and --max-cost is ${self.max_cost:.10g}"
        for kind in self.kinds:
            if count := sum(finding["kind"] == kind for finding in run["findings"]):
                yield f"it has {counted(count, 'finding')} of the kind {kind}"

    def unknown_of(self, run: Json) -> Iterator[str]:
        """With `kinds`, it needs its `exchanges`."""
        if self.are_set and run["state"] == "in_flight":
            yield "it has not ended"
        if self.are_set and run["partial"]:
            yield "some of it is not stored"
        if self.are_set and (sample := figures.sample_in_words(run)):
            yield f"it is {sample}, so other runs were not stored"
        if self.max_cost is not None and run["unpriced"]:
            yield f"its cost is {figures.total_cost(run['cost'], run['unpriced'], 'call')}"
        if self.max_cost is not None and (unread := figures.unread_in_words(run)):
            yield f"its cost leaves out {unread}"
        needs_prompts = any(kind != "cut_off" for kind in self.kinds)
        if needs_prompts and (cut := sum(one["truncated"] or not one["request_bytes"] for one in run["exchanges"])):
            yield f"the bodies of {counted(cut, 'call')} were cut or not kept"


@click.command()
@with_source()
@click.option("--run", "id", metavar="ID", help="Only this run: its id, that of one of its calls, or last.")
@click.option("--max-cost", type=click.FloatRange(0), metavar="DOLLARS", help="Fail if any one run costs more.")
@click.option(
    "--fail-on", "kinds", type=click.Choice(KINDS), multiple=True, help="Fail on this finding. May be repeated."
)
@click.option("--allow-unknown", is_flag=True, help="Succeed even if a limit cannot be checked.")
@json_option
def check(
    source: Source,
    id: str | None,
    max_cost: float | None,
    kinds: tuple[str, ...],
    allow_unknown: bool,
    as_json: bool | None,
) -> None:
    """Print each run's findings, and fail if it exceeds a limit.

    The exit code is 3 if a run exceeds a limit. Otherwise it is 1 if a limit cannot be checked: there is no run, or a
    run is unfinished, partial, sampled, not fully priced, or lacks its bodies. With no limit, nothing fails.

    \b
    Example:
      asgi-recorder check --file calls.jsonl --max-cost 0.50 --fail-on loop
    """
    if max_cost is not None and not math.isfinite(max_cost):
        raise click.UsageError("--max-cost must be a number of dollars.")
    if id is not None and source.parameters:
        raise click.UsageError("Give --run or filters, not both.")
    limits, is_json, out = Limits(max_cost, tuple(dict.fromkeys(kinds))), wants_json(as_json), console()
    source.complete_ids(of_runs=True)
    ids = [run["id"] for run in source.runs(source.parameters)] if id is None else [source.run_id(id)]
    verdicts, has_cache_counts = [], False
    for one in ids:
        run = source.run(one, with_turns=bool(kinds))
        has_cache_counts = has_cache_counts or run["tokens"]["cached"] is not None
        reasons = {"exceeded": list(limits.exceeded_by(run)), "unknown": list(limits.unknown_of(run))}
        verdicts.append({key: run[key] for key in _RUN_KEYS if key in run} | reasons)

    remarks = [DEGRADED] * source.is_degraded
    if ids and "cache_miss" in kinds and not has_cache_counts:
        remarks.append("No call reports cached tokens, so no cache_miss could be found.")
    if max_cost is not None and any(one["unpriced"] and one["cost"] is None for one in verdicts):
        remarks.append(how_to_get_prices(is_service=not source.paths))
    may_lack_runs = source.is_degraded or source.is_indexing
    is_unknown = limits.are_set and (not ids or may_lack_runs or any(one["unknown"] for one in verdicts))
    code = _EXCEEDED if any(one["exceeded"] for one in verdicts) else _UNKNOWN * (is_unknown and not allow_unknown)
    remarks.append(_conclusion(verdicts, limits, source.has_filters, code, may_lack_runs))
    try:
        for verdict in verdicts:
            write_json(verdict) if is_json else _print_verdict(out, verdict)
        for remark in remarks:
            say(remark) if is_json else out.print(remark, soft_wrap=True)
    except BrokenPipeError:  # as after `| head`, which must not turn a failure into a success
        discard_output()
    click.get_current_context().exit(code)


def _conclusion(verdicts: list[Json], limits: Limits, has_filters: bool, code: int, may_lack_runs: bool) -> str:
    if not verdicts:
        words = f"{'No run matches' if has_filters else 'There are no runs'}, so nothing was checked."
    else:
        exceeded, unknown = (sum(bool(one[name]) for one in verdicts) for name in ("exceeded", "unknown"))
        words = f"{counted(len(verdicts), 'run')}, {counted(sum(len(one['findings']) for one in verdicts), 'finding')}."
        words += f" {counted(exceeded, 'run')} exceeded a limit." * bool(exceeded)
        words += f" {counted(unknown, 'run')} could not be checked in full." * bool(unknown)
        words += " Some calls may not have been seen." * may_lack_runs
        if not (exceeded or unknown or may_lack_runs):
            words += " All limits hold." if limits.are_set else " No limit was given."
    return words + " That fails the check, unless you give --allow-unknown." * (code == _UNKNOWN)


def _print_verdict(out: Console, verdict: Json) -> None:
    facts = [(one.kind, one.in_words) for one in map(Finding.of, verdict["findings"])]
    facts += [("FAILED", reason) for reason in verdict["exceeded"]]
    facts += [("UNKNOWN", reason) for reason in verdict["unknown"]]
    if facts:
        cost = figures.total_cost(verdict["cost"], verdict["unpriced"], "call")
        about = figures.listed(counted(verdict["count"], "call"), cost, verdict["partial"] and "partial")
        head = Text.assemble(
            (f"Run {one_line(verdict['id'])}", "bold"), f"  {about}  ", one_line(verdict["title"] or "")
        )
        out.print(head, soft_wrap=True)
        print_facts(out, facts, {"FAILED": "red", "UNKNOWN": "yellow"})
        out.print()
