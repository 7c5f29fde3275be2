"""`delete`."""

import asyncio

import click

from asgi_recorder._cli.options import with_source
from asgi_recorder._cli.output import say
from asgi_recorder._cli.service_source import ServiceSource
from asgi_recorder._cli.serving import checking_settings
from asgi_recorder._exports.figures import counted
from asgi_recorder._files.databases import naming_problems
from asgi_recorder._reader.deletion import Deleted
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.strict_filters import filter_to_delete
from asgi_recorder._record.unreached import in_words
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import read_settings
from asgi_recorder._store.removal import CannotDelete

_NO_LIMIT = 2**52


@click.command()
@with_source(files=False)
@click.option(
    "--database", "--file", metavar="DATABASE", help="Remove them from this SQLite file or postgresql:// URL."
)
@click.option("--all", "is_all", is_flag=True, help="Remove every record. Without a filter, this is needed.")
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Only count them.")
def delete(source: ServiceSource, database: str | None, is_all: bool, is_dry_run: bool) -> None:
    """Erase the records that match, such as one user's.

    It prints how many it erased, and names the places that it cannot reach. This cannot be undone, so try --dry-run
    first. Ids must be given whole.

    \b
    Example:
      asgi-recorder delete --annotation user=u-42 --dry-run
    """
    if not (source.parameters or is_all):
        raise click.UsageError("Give a filter, or --all to remove every record.")
    if database is not None and source.url:
        raise click.UsageError("Give --url or --database, not both.")
    try:
        filter = filter_to_delete(source.parameters)
        if database is None:
            count, unreached = source.connection.delete(source.parameters, is_dry_run)
        else:
            count, unreached = _delete_from(database, filter, is_dry_run)
    except BadParameter as error:
        raise click.UsageError(f"--{error}.") from None
    except CannotDelete as error:
        raise click.ClickException(str(error)) from None
    click.echo(count)
    say(f"{'Would remove' if is_dry_run else 'Removed'} {counted(count, 'record')}.")
    for line in in_words(unreached):
        say(line)


def _delete_from(database: str, filter: Filter, is_dry_run: bool) -> Deleted:
    """With no limit, since the service's own is not known, and a lower one would evict other records."""
    with checking_settings(database="--database"):
        settings = read_settings({"database": database, "database_max_bytes": _NO_LIMIT}, {})
    with naming_problems(str(settings.database)), checking_settings(database="--database"):
        parts = Parts(settings, is_read_only=True)  # first, since a writer would make a missing database
    deleted = asyncio.run((parts if is_dry_run else Parts(settings)).deleter.delete(filter, is_dry_run))
    return deleted._replace(unreached=["outputs", *deleted.unreached])
