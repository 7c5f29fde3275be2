"""`list`, `show`, `stats` and `export`."""

import codecs
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from asgi_recorder._cli import conversation_views, run_views, views
from asgi_recorder._cli.options import json_option, with_source
from asgi_recorder._cli.output import console, say, wants_json, write_json
from asgi_recorder._cli.source import Source
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.figures import counted
from asgi_recorder._exports.printable import printable
from asgi_recorder._exports.resend import is_base_url
from asgi_recorder._record.record import Record

_DEGRADED = "The service cannot reach its shared store, so records may be missing."


@click.command("list")
@with_source()
@json_option
def list_records(source: Source, as_json: bool | None) -> None:
    """List records, oldest first."""
    source.complete_ids()
    oldest: list[str] = []

    def write(record: Record) -> None:
        oldest[:] = oldest or [record.id]
        write_json(record.to_dict())

    if wants_json(as_json):
        source.records(source.parameters, write)
    elif rows := source.rows(source.parameters):
        oldest.append(rows[0][0].id)
        views.print_rows(console(), rows)
    else:
        _say_none(source)
    if oldest and source.has_older:
        say(f"Older records match too. --before {oldest[0]} lists the next, --limit lists more, and export has all.")


@click.command()
@with_source(filters=False)
@click.argument("id")
@click.option("--conversation", "is_whole", is_flag=True, help="Show its whole conversation, each turn once.")
@click.option("--run", "is_run", is_flag=True, help="Show its whole run: a waterfall, then each turn once.")
@json_option
def show(source: Source, id: str, is_whole: bool, is_run: bool, as_json: bool | None) -> None:
    """Show one exchange, or its whole conversation or run.

    ID is a record's id, an end of it that no other has, or `last`. With --run it may also be a run's or a request's.
    """
    if is_whole and is_run:
        raise click.UsageError("Give --conversation or --run, not both.")
    if is_run:
        run = source.run(source.run_id(id), with_turns=True)
        if wants_json(as_json):
            write_json(run)
        else:
            run_views.print_run(console(), run)
    elif is_whole:
        conversation = source.conversation(source.whole_id(id))
        if wants_json(as_json):
            write_json(conversation)
        else:
            conversation_views.print_conversation(console(), conversation)
    elif wants_json(as_json):
        write_json(source.record(id).to_dict())
    else:
        views.print_record(console(), source.record(id))


@click.command()
@with_source()
@json_option
def stats(source: Source, as_json: bool | None) -> None:
    """Count requests and tokens, and time them, per model."""
    source.complete_ids()
    result = source.stats()
    if wants_json(as_json):
        write_json(result)
    else:
        views.print_stats(console(), result)
    if result.get("recorder", {}).get("degraded"):
        say(_DEGRADED)


@click.command()
@with_source()
@click.option("--run", metavar="ID", help="One whole run, by any id that `show --run` takes.")
@click.option("--format", type=click.Choice(list(FORMATS)), help="[default: by the name of FILE, or else jsonl]")
@click.option("-o", "--output", metavar="FILE", help="Write to this file, which only you can then read.")
@click.option("--base-url", metavar="URL", help="The service's address in HAR and curl.  [default: that of --url]")
@click.option("--json", "as_json", is_flag=True, hidden=True)
def export(
    source: Source, run: str | None, format: str | None, output: str | None, base_url: str | None, as_json: bool
) -> None:
    """Write records as JSON lines, HAR, Markdown, HTML or curl commands.

    HTML, and Markdown with --conversation or --run, have each turn once.
    """
    if base_url and not is_base_url(base_url):
        raise click.UsageError("--base-url must be an http or https URL with no user, query or fragment.")
    by_extension = {f".{kind.extension}": name for name, kind in FORMATS.items() if not as_json}
    source.complete_ids(must_exist=True)
    run = None if run is None else source.run_id(run)
    format = format or by_extension.get(Path(output or "").suffix.lower(), "jsonl")
    if output and output != "-":
        try:
            with _saving(Path(output)) as write:
                count = source.export(format, base_url, run, write)
        except OSError as error:
            is_input = error.filename in source.paths
            raise click.ClickException(f"{error.filename if is_input else output}: {error.strerror}.") from None
        if count:
            say(f"Wrote {counted(count, 'record')} to {output}.")
    elif sys.stdout.isatty():
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        count = source.export(
            format, base_url, run, lambda piece: sys.stdout.buffer.write(printable(decode(piece)).encode())
        )
    else:
        count = source.export(format, base_url, run, sys.stdout.buffer.write)
    if not count:
        _say_none(source)


def _say_none(source: Source) -> None:
    say("No record matches." if source.parameters else "There are no records yet.")


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[Callable[[bytes], object]]:
    """An export that fails halfway leaves the file that was there, and no half of its own."""
    if path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/"))):
        with path.open("ab") as device:
            yield device.write
        return
    path = path.resolve()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:64]}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file.write
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
