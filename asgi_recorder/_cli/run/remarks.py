"""What `run` says it is watching, and what it could not."""

import os
import shlex
import socket
import sys
from collections.abc import Iterator

from asgi_recorder._cli.run.environment import base_urls
from asgi_recorder._cli.run.watcher import Watcher
from asgi_recorder._common.addresses import origin_of
from asgi_recorder._exports.figures import counted
from asgi_recorder._runtime.token_file import read_token
from asgi_recorder._settings import Settings
from asgi_recorder._web.link import is_terminal, link_line

STAYING = "a process of the program is still running: it keeps its network until it ends, but is no longer recorded"
_MAX_SUSPECTS = 5


def at_start(settings: Settings, dashboard: socket.socket, watcher: Watcher) -> Iterator[str]:
    if settings.database:
        yield f"recording to {settings.database}"
    if settings.path:
        is_given = settings.authorize or os.environ.get("ASGI_RECORDER_TOKEN", "none").strip().lower() != "none"
        url, token = f"{origin_of(dashboard)}{settings.path}/ui", None if is_given else settings.token
        if token and not is_terminal(sys.stderr) and token != read_token():
            yield f"{link_line(url, None, False)} (its token is in {watcher.keep_token(token)})"
        else:
            yield link_line(url, token, is_terminal(sys.stderr))
    if watcher.proxy:
        named = dict.fromkeys([*(origin.name for origin in watcher.exported), *watcher.intercept])
        yield f"watching model calls to {', '.join([*named, 'the known providers'])} and any server on plain HTTP"
    else:
        yield f"watching model calls from Python and Node alone, since {watcher.why_no_proxy}"


def at_end(watcher: Watcher, calls: int, command: tuple[str, ...]) -> Iterator[str]:
    hosts = watcher.hosts
    if not calls:
        yield "no model calls were seen"
    if watcher.why_no_proxy:
        yield f"only Python and Node were watched, since {watcher.why_no_proxy}"
    for origin, reason in hosts.unread.items():
        fate = "could not be played" if watcher.is_playing else "were tunnelled and not recorded"
        yield f"calls to {origin.name} {fate}, since {reason}"
    for origin, reason in hosts.unreached.items():
        yield f"{origin.name} could not be reached: {reason}"
    known = [origin for origin in (*base_urls(watcher.dotenv), *watcher.reports.origins) if origin in hosts.tunnelled]
    for origin in list(dict.fromkeys([*known, *hosts.suspects(is_any_host_suspect=not calls)]))[:_MAX_SUSPECTS]:
        flag = f"--intercept {shlex.quote(origin.host)}"
        if origin in watcher.reports.origins:
            yield f"calls to {origin.name} were recorded from Python and Node alone. For other programs, add {flag}"
        else:
            yield f"{origin.name} may serve models, and its traffic was not read. To record it, add {flag}"
    if watcher.proxy and watcher.proxy.strangers:
        yield f"the proxy refused {counted(watcher.proxy.strangers, 'connection')} from outside this run"
    if not calls and os.path.basename(command[0]) == "ollama":
        yield "ollama uses no proxy for loopback: set OLLAMA_HOST=ollama.localhost, which leads to the same server"
    elif not calls and not (hosts.unread or hosts.unreached):
        yield "if there were any, their client may ignore HTTPS_PROXY and http_proxy: see asgi-recorder proxy --help"
