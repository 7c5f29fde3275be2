"""The process that has the recorder and the proxy.

It is not `run`'s own, which has to stop and die with the program. This one is in a session of its own, so the network
works whatever signals they get, and it stays for as long as a process that the program left behind may need it.

The two talk in lines of JSON. This one says that it is ready, or why not. `run` ends its half when the program has
ended, after `SUCCESS` if that was by itself and with 0, and this one answers with the summary.
"""

import asyncio
import atexit
import contextlib
import dataclasses
import json
import os
import resource
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._cli.run import remarks
from asgi_recorder._cli.run.program import release
from asgi_recorder._cli.run.recording import Playback, Recording
from asgi_recorder._cli.run.summary import HeldLog, Tally
from asgi_recorder._cli.run.watcher import Watcher
from asgi_recorder._cli.serving import checking_settings, keywords, take_port
from asgi_recorder._exports import figures
from asgi_recorder._exports.printable import one_line
from asgi_recorder._files.databases import default_database
from asgi_recorder._proxy.serving import FeedServer, run_loop
from asgi_recorder._record.filters import Filter
from asgi_recorder._recorder import Parts
from asgi_recorder._runtime.process import process
from asgi_recorder._runtime.token_file import read_token, shared_token
from asgi_recorder._settings import read_settings

SUCCESS = b"0"

_MAX_PARENT_BYTES = 64
"""A socket's whole path may have about 100."""


class Options(NamedTuple):
    port: int
    database: str | None
    save: str | None
    intercept: tuple[str, ...]
    command: tuple[str, ...]
    playback: Playback | None


def serve(options: Options, control: socket.socket) -> NoReturn:
    """For a process that has just been forked."""
    try:
        os.setsid()
        inherited = {int(name) for name in os.listdir("/dev/fd")}
        with contextlib.suppress(ValueError, OSError):  # it has two sockets for each of the program's
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        # A signal for all of a service's processes must leave the program its network while it shuts down.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        run_loop(_serve(options, control, inherited))
    except click.ClickException as error:
        _tell(control, error=error.format_message(), code=error.exit_code)
    except OSError as error:
        _tell(control, error=f"{error.filename or 'run cannot start'}: {error.strerror or error}.", code=1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


async def _serve(options: Options, control: socket.socket, inherited: set[int]) -> None:
    log, tally = HeldLog(), Tally()
    with take_port("127.0.0.1", options.port) as dashboard, contextlib.ExitStack() as cleanup:
        recorder = _make_recorder(options, tally)
        recording = options.playback and Recording(
            options.playback, recorder.capture, options.intercept, options.command
        )
        # The program alone has these two, so that the other end of a pipe learns when it closes them.
        release(0)
        if not (recorder.settings.save_to or "").startswith(("/dev/", "/proc/")):
            release(1, instead=2)
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_PARENT_BYTES else "/tmp"
        folder = Path(tempfile.mkdtemp(prefix="asgi-recorder-", dir=parent)).absolute()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        settings = recorder.settings
        sink = CaptureSink(recorder.capture, only_model_calls=True, command_id=f"run-{process.prefix}")
        watcher = Watcher(sink, recorder.faults, options.intercept, options.command, folder, recording)
        feed = FeedServer(recorder.feed if settings.path else None, settings.path, keeps_alive=True)
        async with feed.listening(dashboard), watcher.recording(settings.include):
            lines = [*log.take(), *remarks.at_start(settings, dashboard, watcher)]
            _tell(control, lines=lines, variables=watcher.variables | (recording.keys if recording else {}))
            has_succeeded = False
            with contextlib.suppress(OSError):
                has_succeeded = await asyncio.to_thread(control.recv, 1) == SUCCESS  # once the program has ended
        lines = await asyncio.to_thread(_finish, recorder, tally)
        lines += remarks.at_end(watcher, tally.calls, options.command)
        if recording:
            lines += await asyncio.to_thread(recording.finish, has_succeeded)
        if not (stays := watcher.is_needed):
            cleanup.close()
        lines, problems = (
            [*log.take(), *lines, *([remarks.STAYING] if stays else [])],
            recording.problems if recording else [],
        )
        _tell(control, lines=lines, problems=problems, stays=stays)
        if stays:
            for descriptor in inherited:
                release(descriptor)
            os.chdir("/")
            task = asyncio.create_task(watcher.serve_survivors())
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
            await asyncio.wait([task])
    os._exit(0)  # without waiting for a thread that is looking up a name


def _make_recorder(options: Options, tally: Tally) -> Parts:
    given: dict[str, Any] = keywords(save_to=options.save, database=options.database)
    if "ASGI_RECORDER_KEEP_MEDIA" not in os.environ:
        given["keep_media"] = True
    if options.database == "none":
        given["database"] = None
    if options.playback and options.playback.mode != "record" and options.database is None:
        given |= {"database": None, "redis_url": None}  # played calls would count as spent
    with checking_settings(save_to="--save", database="--database"):
        settings = read_settings(given)
        is_default = not ("database" in given or "ASGI_RECORDER_DATABASE" in os.environ or settings.redis_url)
        file = str(default_database()) if is_default else settings.database
        # With no database, not even a token file is made.
        token = settings.token or (shared_token() if file or settings.redis_url else read_token())
        on_record = (*settings.on_record, tally.add)
        settings = dataclasses.replace(
            settings, database=file, token=token or secrets.token_urlsafe(32), on_record=on_record, outbound=False
        )
        if file or settings.redis_url:  # these two would remove the records of other runs and services
            settings = dataclasses.replace(settings, max_age=None, max_records_per_model=None)
        recorder = Parts(settings)
        if not file or not (problem := recorder.store.problem):
            return recorder
    raise click.UsageError(f"The database {file} cannot be used: {problem}. Give --database another file, or none.")


def _finish(recorder: Parts, tally: Tally) -> list[str]:
    recorder.flush()
    lines = []
    if tally.calls or tally.tool_calls:
        reader, settings = recorder.reader(Filter()), recorder.settings
        lines = [tally.totals(reader), *tally.how_to_price(settings)]
        lines += [*tally.findings(reader, settings), *tally.how_to_open(settings)]
    own = recorder.reader(Filter({"instance": {process.name}}, since=tally.began_at))
    if unread := figures.unread_in_words(asyncio.run(own.unread())):
        lines.insert(1, f"the totals leave out {one_line(unread)}")
    recorder.flush()
    atexit._run_exitfuncs()  # such as a tracer provider's, since `os._exit` will not
    with contextlib.suppress(AttributeError, OSError):
        sys.stdout.flush()
    return lines


def _tell(control: socket.socket, **message: Any) -> None:
    with contextlib.suppress(OSError):  # `run` has been killed
        control.sendall(json.dumps(message).encode() + b"\n")
