"""`export`."""

import codecs
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import path_advice, say
from asgi_recorder._cli.source import Source
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.figures import counted
from asgi_recorder._exports.printable import printable
from asgi_recorder._exports.resend import is_base_url


@click.command()
@with_source()
@click.option("--run", metavar="ID", help="One whole run: its id, that of one of its calls, or last.")
@click.option("--format", type=click.Choice(list(FORMATS)), help="[default: by the extension of -o, or else jsonl]")
@click.option("-o", "--output", metavar="FILE", help="A file that only you can read.  [default: standard output]")
@click.option("--base-url", metavar="URL", help="The service's address in HAR and curl.  [default: that of --url]")
@click.option("--json", "as_json", is_flag=True, hidden=True)
def export(
    source: Source, run: str | None, format: str | None, output: str | None, base_url: str | None, as_json: bool
) -> None:
    """Write records to a file, to keep, share or play back.

    jsonl can be read again with --file. har opens in a browser's network panel. markdown and html are for reading.
    playback answers the same calls in a test. curl is a script that sends the requests again.

    \b
    Examples:
      asgi-recorder export --run last -o run.html
      asgi-recorder export --run last --format playback -o triage.json
    """
    if base_url and not is_base_url(base_url):
        raise click.UsageError("--base-url must be an http or https URL with no user, query or fragment.")
    by_extension = {f".{kind.extension}": name for name, kind in FORMATS.items() if not (as_json or kind.writer)}
    source.complete_ids(must_exist=True)
    run = None if run is None else source.run_id(run)
    chosen = format or by_extension.get(Path(output or "").suffix.lower())
    format = chosen or "jsonl"
    if output and output != "-":
        try:
            with _saving(Path(output)) as write:
                count = source.export(format, base_url, run, write)
        except OSError as error:
            is_input = error.filename in source.paths
            name = error.filename if is_input else output
            raise click.ClickException(f"{name}: {error.strerror}.{path_advice(error)}") from None
        if count:
            say(f"Wrote {counted(count, 'record')} to {output}{'' if chosen else ' as JSON lines; see --format'}.")
    elif sys.stdout.isatty():
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        count = source.export(
            format, base_url, run, lambda piece: sys.stdout.buffer.write(printable(decode(piece)).encode())
        )
    else:
        count = source.export(format, base_url, run, sys.stdout.buffer.write)
    if not count:
        source.say_none("record")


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
