"""The proxy of one run and the socket of its hooks, from before the program starts until nothing needs them."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import click

from asgi_recorder._apis import known_marks, known_paths
from asgi_recorder._apis.unread import UNREAD_SOCKETS
from asgi_recorder._capture.call import Sink
from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._cli.run import environment, handover
from asgi_recorder._cli.run.processes import Processes
from asgi_recorder._cli.run.recording import Recording
from asgi_recorder._cli.run.reports import Reports
from asgi_recorder._cli.serving import take_port
from asgi_recorder._proxy.forward import ForwardProxy
from asgi_recorder._proxy.hosts import Hosts
from asgi_recorder._proxy.serving import Listener, until
from asgi_recorder._proxy.trust import Trust
from asgi_recorder._proxy.user_proxies import UserProxies
from asgi_recorder._runtime.log import Faults
from asgi_recorder._settings import Rule

_LAST_BYTES_SECONDS, _LAST_BYTES_BESIDE_SURVIVORS_SECONDS = 5.0, 0.3
_SURVIVOR_POLL_SECONDS = 0.5


class Watcher:
    def __init__(
        self,
        sink: CaptureSink,
        faults: Faults,
        intercept: tuple[str, ...],
        command: tuple[str, ...],
        folder: Path,
        recording: Recording | None,
    ) -> None:
        self._capture, self._faults, self._folder = sink.capture, faults, folder
        self.dotenv = environment.read_dotenv()
        self.exported = environment.base_urls(os.environ)
        named = [origin.address for origin in self.exported if origin.scheme == "https"]
        self.hosts = Hosts([*named, *intercept, *(recording.hosts if recording else ())])
        self.intercept = intercept
        self._recording = recording
        self.is_playing = bool(recording and recording.is_playing)
        self._sinks: list[Sink] = [sink, recording.sink] if recording else [sink]
        self.reports: Reports
        self.proxy: ForwardProxy | None = None
        self.why_no_proxy = ""
        self.variables = environment.for_hooks(os.environ, folder, command, is_playback=bool(recording))
        """Those that the program is to get."""
        self._processes: Processes | None = None
        self._clients: Listener

    @contextlib.asynccontextmanager
    async def recording(self, include: Rule) -> AsyncIterator[None]:
        """At its end, the records are whole, and the proxy only passes traffic on."""
        plan = handover.Plan(
            paths=_paths(include),
            model_paths=_paths(UNREAD_SOCKETS),
            sure_paths=_pattern([*(path.end for path in known_paths() if path.is_sure), *UNREAD_SOCKETS]),
            marks=known_marks(),
            read_hosts=f"^(?:{_pattern(self.hosts.globs)})",
            mode=self._recording.mode if self._recording else None,
            port=None,
            added={},
        )
        await self._start_proxy(plan)
        self.reports = Reports(self._sinks, self.hosts, self.proxy, self._recording)
        (self._folder / handover.PLAN).write_text(json.dumps(plan), "ascii")
        reports, address = Listener(self.reports.serve, self._faults), self._folder / handover.SOCKET
        (listening := socket.socket(socket.AF_UNIX)).bind(str(address))
        address.chmod(0o600)
        await reports.start(listening)
        self._folder.chmod(0o711)  # a process that changes its user still needs its roots
        try:
            yield
        finally:
            (self._folder / handover.PLAN).unlink(missing_ok=True)
            await self._end_calls(reports)

    def keep_token(self, token: str) -> Path:
        """In a file that goes with the run."""
        (file := self._folder / "token").touch(0o600)
        file.write_text(f"{token}\n")
        return file

    @property
    def is_needed(self) -> bool:
        return bool(self._processes and (self._processes.has_survivor() or self._clients.has_clients))

    async def serve_survivors(self) -> None:
        while self.is_needed:
            await asyncio.sleep(_SURVIVOR_POLL_SECONDS)

    async def _start_proxy(self, plan: handover.Plan) -> None:
        trust = Trust(os.environ)
        try:
            environment.check_dotenv(self.dotenv, os.environ)
            proxies = UserProxies(os.environ, trust)
        except ValueError as error:
            if self._recording:
                raise click.UsageError(
                    f"--playback needs the proxy of run, which cannot be set since {error}."
                ) from None
            self.why_no_proxy = str(error)
            return
        listening, password = take_port("127.0.0.1", 0), secrets.token_hex(16)
        plan["port"] = port = listening.getsockname()[1]
        self._processes = Processes(password, os.getppid())
        player = self._recording.player if self._recording and self.is_playing else None
        self.proxy = proxy = ForwardProxy(self._sinks, self.hosts, proxies, password, self._processes.has_port, player)
        roots = trust.write_files(self._folder)
        urls = proxy.url("http", port), proxy.url("https", port)
        self.variables |= roots | environment.for_proxy(os.environ, *urls, self.hosts.globs)
        plan["added"] = {name: file for name, file in roots.items() if not os.environ.get(name)}
        plan["added"] |= {} if proxies.by_scheme["http"] else {"http_proxy": f"127.0.0.1:{port}"}
        self._clients = Listener(proxy.serve, self._faults)
        await self._clients.start(listening)

    async def _end_calls(self, reports: Listener) -> None:
        """What the program sent last may not have been read yet."""
        exchanges = self._capture.exchanges
        await asyncio.sleep(0.01)
        if exchanges or reports.tasks:
            seconds = _LAST_BYTES_BESIDE_SURVIVORS_SECONDS if self.is_needed else _LAST_BYTES_SECONDS
            await until(lambda: not (exchanges or reports.tasks), seconds)
        await reports.close()
        self._sinks.clear()
        self._capture.end_all()


def _paths(include: Rule) -> str:
    """It may find more than `include` does, and must mean the same in JavaScript."""
    if callable(include) or any("[" in glob for glob in include):
        return ""
    return _pattern(dict.fromkeys([*(path.end for path in known_paths()), *(glob.lstrip("*") for glob in include)]))


def _pattern(globs: Iterable[str]) -> str:
    return "|".join(re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") + "$" for glob in globs)
