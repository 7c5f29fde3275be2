"""`proxy`."""

import asyncio
import logging
import os
import socket
import sys
from typing import Any

import click

from asgi_recorder._cli.output import say
from asgi_recorder._common.addresses import CannotListen, bind, is_loopback, origin_of
from asgi_recorder._common.extras import MissingExtra
from asgi_recorder._exports.resend import is_base_url
from asgi_recorder._recorder import Recorder


@click.command()
@click.argument("upstream")
@click.option("--host", default="127.0.0.1", show_default=True, help="Whoever can reach this can use the upstream.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--save", metavar="FILE", help="Also append finished records to this JSONL file.")
@click.option("--token", help="The feed's token.  [default: ASGI_RECORDER_TOKEN, or a generated one]")
def proxy(upstream: str, host: str, port: int, save: str | None, token: str | None) -> None:
    """Record a server that is not ASGI.

    Point your client at the proxy instead of at UPSTREAM, such as http://127.0.0.1:11434 for Ollama. The feed and
    the dashboard are on the same port. Every other setting comes from its ASGI_RECORDER_* variable.
    """
    from asgi_recorder._common.server import Server
    from asgi_recorder._serving.proxy import Proxy
    from asgi_recorder._serving.upstream import Upstream

    if not is_base_url(upstream):
        raise click.UsageError(
            "UPSTREAM must be an http or https URL with no user or query, such as http://host:11434."
        )
    target = Upstream(upstream)
    options: Any = {name: value for name, value in (("save_to", save), ("token", token)) if value is not None}
    if "ASGI_RECORDER_COST" not in os.environ:
        options["cost"] = True
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if target.port == port and (is_loopback(target.host) or target.host in (host, "0.0.0.0")):
            raise click.UsageError(f"UPSTREAM is the proxy's own address: choose another --port than {port}.")
        try:
            recorder = Recorder(**options)
        except (ValueError, TypeError, MissingExtra) as error:
            message = str(error).removeprefix("asgi-recorder: ")
            raise click.UsageError(message.replace("save_to", "--save", bool(save)).rstrip(".") + ".") from None

        origin = origin_of(listener)
        say(f"recording {upstream} at {origin}{target.prefix}")
        if not is_loopback(address):
            say(f"listening on {address}, so whoever can reach this port can use the upstream")
        _set_up_logging()
        server = Server(
            Proxy(target, recorder, is_loopback(address)),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,
        )
        try:
            server.run([listener])
        finally:
            recorder._flush()  # a second Ctrl-C skips the lifespan's own


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = bind(host, port)
    except CannotListen as error:
        raise click.ClickException(str(error)) from None
    listener.listen()  # the URL is shown before uvicorn starts
    return listener


def _set_up_logging() -> None:
    def is_worth_logging(record: logging.LogRecord) -> bool:
        """A reply that the upstream or Ctrl-C cut short is in the records, and is no fault of the proxy."""
        is_cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
        return not is_cancelled and not any(
            words in str(record.msg) for words in ("without completing", "WebSocket", "upgrade")
        )

    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stderr)
    logging.getLogger("uvicorn.error").addFilter(is_worth_logging)
