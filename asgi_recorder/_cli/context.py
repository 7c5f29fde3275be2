"""`context`."""

import click

from asgi_recorder._cli import run_views
from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import say
from asgi_recorder._cli.printing import Printer, with_printer
from asgi_recorder._cli.source import Source
from asgi_recorder._exports.context import context_in_words


@click.command()
@with_source(filters=False)
@click.argument("id")
@click.option("--run", "is_run", is_flag=True, help="Add up the prompts of all calls in its run.")
@with_printer(fields=False)
def context(source: Source, id: str, is_run: bool, printer: Printer) -> None:
    """Estimate what fills a prompt.

    It gives the tokens of the system prompt, tool definitions, history, tool results and media. ID is a record's id, a
    unique end of that id, or `last`.

    \b
    Example:
      asgi-recorder context last --run
    """
    found = (
        source.run(source.run_id(id), with_turns=False)["context"] if is_run else source.context(source.whole_id(id))
    )
    printer.one(found, lambda out: run_views.print_parts(out, found, is_run), is_ranked=True)
    if printer.is_json:
        say(context_in_words(found, is_run))
