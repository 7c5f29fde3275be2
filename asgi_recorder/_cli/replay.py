"""`replay`."""

import asyncio
import os
import re
import sys
from contextlib import aclosing

import click

from asgi_recorder._cli.comparison import Totals, as_json, as_text
from asgi_recorder._cli.file_source import FileSource
from asgi_recorder._cli.options import json_option, with_source
from asgi_recorder._cli.output import console, say, wants_json, write_json
from asgi_recorder._cli.source import NoSuchRecord, Source
from asgi_recorder._common.postgres_url import hiding_password
from asgi_recorder._exports.resend import HEADER_NAME, is_base_url
from asgi_recorder._record.record import Record
from asgi_recorder._replay import Replayed, Replayer
from asgi_recorder.client import ClientError

_NO_TOOLS = "Calls to tool servers are not sent again, since a tool may change things."
_LOOKS_LIKE_A_FILE = re.compile(r"[/\\]|\.(?:jsonl?|ndjson|har|gz|txt|log|db|sqlite3?)(?:\.\d+)?$", re.IGNORECASE)


@click.command()
@with_source(files=False, model_flag="--only-model")
@click.argument("what", metavar="FILE-or-ID")
@click.option("--to", required=True, metavar="URL", help="The server, or its base URL, such as http://host:11434/v1.")
@click.option("--model", metavar="NAME", help="Ask for this model instead of the recorded one.")
@click.option("-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="Add a header, such as a key.")
@click.option("-c", "--concurrency", type=click.IntRange(1, 256), default=4, show_default=True, metavar="N",
              help="How many requests to send at once.")  # fmt: skip
@click.option("--timeout", type=click.FloatRange(0, 86400, min_open=True), default=600, show_default=True,
              metavar="SECONDS", help="How long to wait for a whole reply.")  # fmt: skip
@json_option
def replay(
    source: Source,
    what: str,
    to: str,
    model: str | None,
    headers: tuple[str, ...],
    concurrency: int,
    timeout: float,
    as_json: bool | None,
) -> None:
    """Send recorded requests again, and compare the replies.

    FILE-or-ID is a file of records, - for standard input, or the id of a record in the service (or `last`). The exit
    code is 1 if a request failed or could not be sent. A different reply is not a failure.

    \b
    Example:
      asgi-recorder replay last --to http://127.0.0.1:11434/v1 --model qwen3
    """
    if not is_base_url(to):
        raise click.UsageError("--to must be an http or https URL with no user or query, such as http://host:11434.")
    given = dict(map(_header, headers))
    what = hiding_password(what)
    if what == "-" or os.path.exists(what) or _LOOKS_LIKE_A_FILE.search(what):
        records: list[Record] = []
        (source := FileSource((what,), source.parameters)).complete_ids()
        source.records(source.parameters, records.append)
    else:
        source.complete_ids(("conversation", "before"), must_exist=True)
        source.complete_ids(("run_id", "cause", "id"))
        records = [source.record(what)]
    if not records:
        raise click.ClickException("No record matches." if source.parameters else f"{what} holds no records.")
    if any(record.tool for record in records):
        if not (records := [record for record in records if not record.tool]):
            raise click.ClickException(_NO_TOOLS)
        say(_NO_TOOLS)

    def whole_request(record: Record) -> str:
        try:
            return source.record_with_media(record.id).request
        except (NoSuchRecord, ClientError):  # it has gone meanwhile, and is refused for the media that it lacks
            return record.request

    replayer = Replayer(to, model, given, concurrency, timeout, whole_request)
    totals = asyncio.run(_run(replayer, records, wants_json(as_json)))
    if wants_json(as_json):
        say(totals.sentence())
    else:
        out = console()
        if medians := totals.medians():
            out.print(medians)
            out.print()
        out.print(totals.sentence())
    if totals.outcomes["failed"] or totals.outcomes["refused"]:
        click.get_current_context().exit(1)


async def _run(replayer: Replayer, records: list[Record], is_json: bool) -> Totals:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # On a terminal, results go through the bar's own console, which prints them above it.
    out, totals, is_shared = console(), Totals(), sys.stdout.isatty()
    progress = Progress(
        "Replaying",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=out if is_shared else console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
        disable=not sys.stderr.isatty() or (is_json and is_shared),
    )

    def report(result: Replayed) -> None:
        if is_json:
            write_json(as_json(result))
        else:
            out.print(as_text(result, out))

    with progress:
        task = progress.add_task("", total=len(records))
        async with aclosing(replayer.run(records, lambda: progress.advance(task))) as results:
            async for result in results:
                totals.add(result)
                # A slow comparison or a slow reader must not count in the timings of the requests under way.
                await asyncio.to_thread(report, result)
    return totals


def _header(line: str) -> tuple[str, str]:
    name, colon, value = line.partition(":")
    if not colon or not HEADER_NAME.fullmatch(name.strip()) or not value.strip().isprintable():
        raise click.UsageError("--header must be 'Name: value', on one line.")
    if name.strip().lower() in ("content-length", "transfer-encoding"):
        raise click.UsageError(f"--header cannot set {name.strip()}, which follows from the body.")
    return name.strip().lower(), value.strip()
