"""`view`. One database that needs no prices is served where it is. Anything else is copied to a temporary one."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_recorder._capture.selection import is_below
from asgi_recorder._cli.output import say
from asgi_recorder._cli.postgres_input import open_postgres
from asgi_recorder._cli.pricing import file_pricing, how_to_get_prices, lacks_prices, needs_prices
from asgi_recorder._cli.progress import Progress
from asgi_recorder._cli.serving import checking_settings, keywords, port_option, serve, take_port, token_option
from asgi_recorder._cli.spool import Spool
from asgi_recorder._common.addresses import origin_of
from asgi_recorder._common.postgres_url import PostgresUrl, hiding_password
from asgi_recorder._cost.late_prices import Pricing
from asgi_recorder._exports.figures import counted
from asgi_recorder._files.databases import NewInDatabase, default_database, is_database, naming_problems
from asgi_recorder._files.problems import cannot_copy
from asgi_recorder._files.records import name_of, read_records
from asgi_recorder._files.temporary import temporary_folder
from asgi_recorder._record.record import Stored
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import Settings, read_settings
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.media import ALL
from asgi_recorder._store.sqlite.backend import load
from asgi_recorder._web.feed import Feed
from asgi_recorder._web.replies import Refusal
from asgi_recorder.client._service import FEED_PATH

_NOT_RECORDING = {"redis_url": None, "save_to": None, "on_record": None, "otel": False, "include": ()}
_FOLLOW_SECONDS = 0.2
_MAX_NAMED = 4


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@port_option
@token_option
def view(files: tuple[str, ...], host: str, port: int, token: str | None) -> None:
    """Open recorded calls in the dashboard.

    FILE is a SQLite database, a postgresql:// URL, a JSONL or HAR file, Docker Model Runner's JSON, or - for standard
    input. With no FILE it opens ASGI_RECORDER_DATABASE, or else the database that `run` writes. No record is changed,
    and a database's new records appear live.

    \b
    Examples:
      asgi-recorder view
      asgi-recorder view history.jsonl --port 8001
    """
    with checking_settings(token="--token"):
        settings = read_settings(keywords(token=token) | _NOT_RECORDING)
    files = tuple(map(hiding_password, files)) or (_default(settings),)
    with take_port(host, port) as listener, contextlib.ExitStack() as opened:
        url = files[0] if len(files) == 1 and isinstance(files[0], PostgresUrl) else None
        is_in_place = url or (len(files) == 1 and is_database(files[0]) and not needs_prices(files[0]))
        database = files[0] if is_in_place else opened.enter_context(_copied(files, file_pricing()))
        path = settings.path or FEED_PATH
        settings = dataclasses.replace(settings, database=database, path=path, cost=False)
        with naming_problems(database), checking_settings():
            backend = open_postgres(url, settings, ends_at_a_problem=False) if url else None
            recorder = Parts(settings, is_read_only=True, backend=backend)
        more = f" and {counted(len(files) - _MAX_NAMED, 'more file')}" if len(files) > _MAX_NAMED else ""
        what = ", ".join(map(name_of, files[:_MAX_NAMED])) + more
        try:
            listener.listen()
        except OSError as error:  # another program took the port while the files were read
            raise click.ClickException(f"Cannot listen on {host} port {port}: {error.strerror}.") from None
        say(f"showing {counted(recorder.store.state.records, 'record')} of {what} at {origin_of(listener)}")
        if not url and lacks_prices(database):
            say(how_to_get_prices(is_service=False))
        recorder.feed.file_name = ", ".join(os.path.basename(name_of(file)) for file in files[:_MAX_NAMED]) + more
        serve(viewer(recorder.feed, path), listener)


def _default(settings: Settings) -> str:
    path = settings.database or str(default_database())
    if not (isinstance(path, PostgresUrl) or os.path.exists(path)):
        raise click.ClickException(f"There is no database at {path}. Name a FILE, or record a program with `run`.")
    return path


@contextlib.contextmanager
def _copied(files: tuple[str, ...], pricing: Pricing) -> Iterator[str]:
    """Yields the path of the copy. Files may be in any order, and the feed numbers its records oldest first."""
    for file in files:  # before the wait for any other
        if file != "-" and not isinstance(file, PostgresUrl):
            os.stat(file)
    followed = [NewInDatabase(file) for file in files if is_database(file)]
    with temporary_folder() as folder:
        copy, unread = folder / "records.db", list[Stored]()
        with contextlib.closing(Spool(map(pricing.priced, _read(files, unread.append)), ())) as spool:
            try:
                load(str(copy), _oldest_first(spool), unread)
            except Unavailable as problem:
                raise cannot_copy(problem) from None
        with _following(followed, copy, pricing):
            yield str(copy)


def _read(files: tuple[str, ...], on_unread: Callable[[Stored], None]) -> Iterator[Stored]:
    for file in files:
        with Progress(f"reading {name_of(file)}") as progress:
            for stored in read_records(file, say, progress.set_share, on_unread):
                yield stored
                progress.count_record()


def _oldest_first(spool: Spool) -> Iterator[Stored]:
    with Progress("indexing") as progress:
        for seq in range(1, spool.count + 1):
            progress.set_share(seq / spool.count)
            progress.count_record()
            for stored in filter(None, spool.read([seq]).values()):
                stored.cause_request = spool.requests([cause]).get(cause) if (cause := stored.cause_id) else None
                yield stored.with_media(spool.media(seq, ALL))


@contextlib.contextmanager
def _following(databases: list[NewInDatabase], copy: Path, pricing: Pricing) -> Iterator[None]:
    stop = threading.Event()

    def follow() -> None:
        problems: dict[NewInDatabase, str] = {}
        while databases and not stop.wait(_FOLLOW_SECONDS):
            for database in databases:
                try:
                    database.give_to(lambda records: load(str(copy), map(pricing.priced, records)))
                except Unavailable as problem:
                    if problems.get(database) != str(problem):
                        say(f"New records of {database.path} cannot be shown: {problem}.")
                    problems[database] = str(problem)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def viewer(feed: Feed, path: str) -> ASGIApp:
    """The feed at its path, and nothing else."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await feed(scope, receive, send)
        elif is_below(scope["path"], path):
            await feed.serve(scope["path"].removeprefix(path), scope, receive, send)
        elif scope["path"] == "/":
            await RedirectResponse(f"{path}/ui")(scope, receive, send)
        else:
            await Refusal(404, f"This only shows records, at {path}/ui.").response(scope, receive, send)

    return app
