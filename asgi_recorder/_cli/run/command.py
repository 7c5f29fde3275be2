"""The command itself: it starts the background process, and then runs the program."""

import contextlib
import json
import os
import re
import socket
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import click

from asgi_recorder._cli.output import say
from asgi_recorder._cli.playback import ignore_option, say_lines
from asgi_recorder._common.postgres_url import hiding_password

_HOST_GLOB = re.compile(r"[\w.*?\[\]:!-]+", re.ASCII)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--intercept",
    metavar="HOST",
    multiple=True,
    help="Also read TLS to this host, such as a company's gateway. A glob; may be repeated.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The dashboard's port.  [default: a free one]")
@click.option(
    "--database",
    metavar="FILE",
    help="Keep the records in this SQLite file or postgresql:// URL, or with `none` only in memory.  "
    "[default: ASGI_RECORDER_DATABASE, or $XDG_STATE_HOME/asgi-recorder/records.db; none when playing back]",
)
@click.option("--save", metavar="FILE", help="Also append finished records to this JSONL file.")
@click.option("--playback", metavar="FILE", help="Answer the model calls from this recording.")
@click.option(
    "--mode",
    type=click.Choice(["play", "update", "record"]),
    help="With --playback: play sends no call, update sends those that FILE lacks, and record sends all. "
    "update and record then write FILE.  [default: play]",
)
@ignore_option
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def run_command(
    intercept: tuple[str, ...],
    port: int,
    database: str | None,
    save: str | None,
    playback: str | None,
    mode: str | None,
    ignore: tuple[str, ...],
    command: tuple[str, ...],
) -> None:
    """Record the model calls of any program.

    COMMAND gets a local proxy, which records its model calls and passes all traffic on unchanged. The totals are
    printed when COMMAND ends, and the exit code is COMMAND's. Open the records later with `view`. Other settings come
    from ASGI_RECORDER_* variables.

    \b
    Examples:
      asgi-recorder run -- python agent.py
      asgi-recorder run --playback task.json --mode record -- python agent.py
      asgi-recorder run --playback task.json -- python agent.py
    """
    for glob in intercept:
        if not _HOST_GLOB.fullmatch(glob):
            raise click.UsageError(f"--intercept takes a host or a glob, such as '*.corp.example', not {glob!r}.")
    if playback is None and (mode or ignore):
        raise click.UsageError(f"{'--mode' if mode else '--ignore'} needs --playback FILE.")
    if os.name != "posix":
        raise click.ClickException("run needs Linux or macOS. Use proxy, or Recorder(outbound=True).")
    from asgi_recorder._cli.run import background, program, recording

    program.check_command(command[0])
    control, theirs = socket.socketpair()
    if not (pid := os.fork()):
        control.close()
        given = None if playback is None else recording.Playback(hiding_password(playback), mode or "play", ignore)
        background.serve(background.Options(port, database, save, intercept, command, given), theirs)
    theirs.close()
    with control, control.makefile("rb") as messages:
        ready = _next_message(messages)
        if "variables" not in ready:
            os.waitpid(pid, 0)
            error = click.ClickException(ready.get("error", "The recorder could not be started."))
            error.exit_code = ready.get("code", 1)  # type: ignore[misc]
            raise error
        _say_all(ready["lines"])
        with program.catching_signals() as signals:
            try:
                ending = program.run_program(command, program.own_environment() | ready["variables"], signals)
                if not (ending.code or ending.was_interrupted):
                    with contextlib.suppress(OSError):
                        control.sendall(background.SUCCESS)
            finally:
                with contextlib.suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
                summary = _next_message(messages)
    if not summary.get("stays"):
        os.waitpid(pid, 0)
    _say_all(summary.get("lines", ["the recorder's process ended early, and the program's network with it"]))
    _say_all(summary.get("problems", []), say_lines)
    # With no summary, nothing says that every call was played.
    program.end_as(ending.code or int(playback is not None and summary.get("problems") != []))


def _next_message(messages: BinaryIO) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(messages.readline() or "{}")
    return message


def _say_all(lines: list[str], say: Callable[[str], None] = say) -> None:
    """A terminal that has gone must not change the exit code."""
    try:
        for line in lines if sys.stderr else ():  # `print` would take standard output instead
            say(line)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
