"""The command itself: it sets up the recorder, the proxy and the variables, and then runs the program."""

import contextlib
import dataclasses
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import click
from starlette.types import ASGIApp

from asgi_recorder._cli.databases import default_database
from asgi_recorder._cli.output import say
from asgi_recorder._cli.run import handover
from asgi_recorder._cli.run.inheritance import with_startup_folder
from asgi_recorder._cli.run.program import catching_signals, check_command, end_as, run_program
from asgi_recorder._cli.run.receiver import receiving
from asgi_recorder._cli.run.summary import HeldLog, Tally, why_none
from asgi_recorder._cli.run.variables import Targets, bypassing_proxies, find_targets
from asgi_recorder._cli.serving import checking_settings, keywords, take_port
from asgi_recorder._common.addresses import origin_of
from asgi_recorder._recorder import Recorder
from asgi_recorder._runtime.token_file import read_token, shared_token
from asgi_recorder._settings import Settings, read_settings

if TYPE_CHECKING:
    from asgi_recorder._serving.upstream import Upstream

_HOST = "127.0.0.1"
_GRACE_SECONDS = 0.3
"""The program has ended by then, so only an open dashboard is waited for."""
_STOP_SECONDS = 10.0


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The dashboard's.  [default: a free one]")
@click.option("--database", metavar="FILE", help="The SQLite file, or none.  [default: the one that view opens]")
@click.option("--save", metavar="FILE", help="Also append finished records to this JSONL file.")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def run_command(port: int, database: str | None, save: str | None, command: tuple[str, ...]) -> None:
    """Record the model calls of any program.

    A Python that can import asgi_recorder is hooked. For other programs, base-URL variables such as OPENAI_BASE_URL
    are pointed at a local proxy. It ends as COMMAND does. Every other setting comes from its ASGI_RECORDER_* variable.
    """
    if os.name != "posix":
        raise click.ClickException("run needs Linux or macOS. Use proxy, or Recorder(outbound=True).")
    check_command(command[0])
    log = HeldLog()
    try:
        with log.holding():
            code, remarks = _record(command, port, database, save, log)
    finally:
        _say_all(list(log.lines))
    _say_all(remarks)
    end_as(code)


def _record(
    command: tuple[str, ...], port: int, database: str | None, save: str | None, log: HeldLog
) -> tuple[int, list[str]]:
    from asgi_recorder._serving.gateway import Gateway

    tally, targets = Tally(), find_targets(os.environ, command)
    with contextlib.ExitStack() as opened:
        dashboard = opened.enter_context(_listening(port))
        recorder = _make_recorder(database, save, tally, log)
        settings = recorder._settings
        listeners, upstreams, changed = _open_proxies(targets, opened)
        changed |= bypassing_proxies(os.environ) | {"PYTHONPATH": with_startup_folder(os.environ.get("PYTHONPATH"))}
        gateway = Gateway(upstreams, recorder)

        _say_all([*log.lines, *_where(settings, dashboard)])
        log.lines.clear()
        with catching_signals() as signals:
            plan = _plan(settings, changed, list(upstreams))
            with receiving(recorder, plan) as folder, _serving(gateway, [dashboard, *listeners]):
                code = run_program(command, {**os.environ, **changed, handover.VARIABLE: folder}, signals)
            recorder._flush()
            if not tally.calls:
                return code, why_none(command, targets.left_alone, gateway.unrecorded)
            totals = tally.totals(recorder)
            recorder._flush()
    return code, [totals, *tally.how_to_open(settings, "ASGI_RECORDER_DATABASE" not in os.environ)]


def _listening(port: int) -> socket.socket:
    """At once, since the link is shown and the program begins while uvicorn is still starting."""
    listener = take_port(_HOST, port)
    listener.listen(socket.SOMAXCONN)
    return listener


def _make_recorder(database: str | None, save: str | None, tally: Tally, log: HeldLog) -> Recorder:
    options: dict[str, Any] = keywords(save_to=save, database=database)
    if database == "none":
        options["database"] = None
    with checking_settings(save_to="--save", database="--database"):
        settings = read_settings(options)
        is_default = not ("database" in options or "ASGI_RECORDER_DATABASE" in os.environ or settings.redis_url)
        file = str(default_database()) if is_default else settings.database
        # With no database, not even a token file is made.
        token = settings.token or (shared_token() if file or settings.redis_url else read_token())
        on_record = (*settings.on_record, tally.add)
        settings = dataclasses.replace(
            settings, database=file, token=token or secrets.token_urlsafe(32), on_record=on_record
        )
        recorder = Recorder._from_settings(settings)
        if not file or not (problem := recorder._store.figures()["database"]["problem"]):
            return recorder
    log.lines.clear()
    raise click.UsageError(f"The database {file} cannot be used: {problem}. Give --database another file, or none.")


def _open_proxies(
    targets: Targets, opened: contextlib.ExitStack
) -> tuple[list[socket.socket], "dict[int, Upstream]", dict[str, str]]:
    """A socket for each origin, the upstreams by its port, and the variables' new values, which keep their paths."""
    from asgi_recorder._serving.tunnel import upstream_for

    listeners: dict[str, socket.socket] = {}
    upstreams, changed = {}, {}
    for name, url in targets.urls.items():
        parts = urlsplit(url)
        if (origin := f"{parts.scheme}://{parts.netloc}") not in listeners:
            try:
                upstream = upstream_for(origin, os.environ)
            except ValueError as error:
                targets.left_alone[name] = str(error)
                continue
            listeners[origin] = opened.enter_context(_listening(0))
            upstreams[listeners[origin].getsockname()[1]] = upstream
        changed[name] = origin_of(listeners[origin]) + parts.path
    return list(listeners.values()), upstreams, changed


def _plan(settings: Settings, changed: dict[str, str], ports: list[int]) -> handover.Plan:
    names = [f"ASGI_RECORDER_{name.upper()}" for name in handover.SETTINGS]
    given = {name: os.environ[name] for name in names if name in os.environ}
    return {
        "version": handover.VERSION,
        "variables": {name: (os.environ.get(name), value) for name, value in changed.items()},
        "ports": ports,
        "settings": given | {"ASGI_RECORDER_TOKEN": settings.token or "none"},  # the digests in `run_id` depend on it
    }


def _where(settings: Settings, dashboard: socket.socket) -> Iterator[str]:
    if settings.database:
        yield f"recording to {settings.database}"
    if settings.path:
        is_given = settings.authorize or os.environ.get("ASGI_RECORDER_TOKEN", "none").strip().lower() != "none"
        fragment = "" if is_given else f"#token={quote(settings.token or '')}"
        yield f"the dashboard is at {origin_of(dashboard)}{settings.path}/ui{fragment}"


@contextlib.contextmanager
def _serving(app: ASGIApp, listeners: list[socket.socket]) -> Iterator[None]:
    """In a thread, where uvicorn leaves signals alone."""
    from asgi_recorder._common.server import Server

    quiet = {"log_config": None, "access_log": False, "proxy_headers": False, "server_header": False}
    server = Server(app, date_header=False, timeout_keep_alive=75, **quiet)
    server.config.timeout_graceful_shutdown = _GRACE_SECONDS  # type: ignore[assignment]
    server.config.load()
    thread = threading.Thread(target=server.run, args=([listener.dup() for listener in listeners],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_STOP_SECONDS)


def _say_all(lines: list[str]) -> None:
    """A terminal that has gone must not change the exit code."""
    try:
        for line in lines if sys.stderr else ():  # `print` would take standard output instead
            say(line)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
