"""`runs`, `conversations` and `diff`."""

import click

from asgi_recorder._cli import conversation_views, run_views
from asgi_recorder._cli.options import json_option, with_source
from asgi_recorder._cli.output import console, say, wants_json, write_json
from asgi_recorder._cli.source import Source


@click.command()
@with_source()
@json_option
def runs(source: Source, as_json: bool | None) -> None:
    """List runs, oldest first: the calls of one request, or of one session of an agent.

    With filters, those in which anything matches, so --correlation-id finds the run of a ticket. --limit counts runs,
    and --before takes a run's id too.
    """
    source.complete_ids(("conversation", "id"))
    source.parameters = [(name, source.run_id(one) if name == "before" else one) for name, one in source.parameters]
    found = source.runs(source.parameters)
    if wants_json(as_json):
        for run in found:
            write_json(run)
    elif found:
        run_views.print_runs(console(), found)
    else:
        say("No run matches." if source.parameters else "There are no runs yet.")


@click.command()
@with_source()
@json_option
def conversations(source: Source, as_json: bool | None) -> None:
    """List conversations, oldest first.

    With filters, those in which any exchange matches. --limit counts conversations.
    """
    source.complete_ids()
    found = source.conversations()
    if wants_json(as_json):
        for conversation in found:
            write_json(conversation)
    elif found:
        conversation_views.print_conversations(console(), found)
    else:
        say("No conversation matches." if source.parameters else "There are no conversations yet.")


@click.command()
@with_source(filters=False)
@click.argument("id")
@click.argument("other", required=False)
@json_option
def diff(source: Source, id: str, other: str | None, as_json: bool | None) -> None:
    """Say what changed in a prompt, and how the cache did.

    The exchange ID is compared with the one that it continues, or with OTHER. Each is a record's id, an end of it that
    no other has, or `last`.
    """
    id = source.whole_id(id)
    if other is not None:
        other = source.whole_id(other)
    changes = source.changes(id, other)
    if wants_json(as_json):
        write_json(changes)
    else:
        conversation_views.print_changes(console(), id, other, changes)
