"""What `proxy`, `run` and `view` share: their settings, their socket and their server."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import click
from starlette.types import ASGIApp

from asgi_recorder._common.addresses import CannotListen, bind
from asgi_recorder._common.extras import MissingExtra, needs_extra

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on, or 0 for any.",
)
token_option = click.option("--token", help="The feed's token.  [default: ASGI_RECORDER_TOKEN, or a generated one]")


def keywords(**given: str | None) -> dict[str, Any]:
    """Those that were given, and list prices unless their variable says otherwise."""
    found: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return found if "ASGI_RECORDER_COST" in os.environ else found | {"cost": True}


@contextlib.contextmanager
def checking_settings(**flags: str) -> Iterator[None]:
    """`flags` names the flag that gave a keyword, so that a mistake is told in the user's own words."""
    try:
        yield
    except (ValueError, TypeError, MissingExtra) as error:
        message = str(error).removeprefix("asgi-recorder: ")
        for keyword, flag in flags.items():
            if message.startswith((f"{keyword} must", f"{keyword} cannot", f"{keyword} has")):
                message = flag + message.removeprefix(keyword)
        raise click.UsageError(message.rstrip(".") + ".") from None


@contextlib.contextmanager
def needing_postgres() -> Iterator[None]:
    """Around the imports that need its extra."""
    with checking_settings(), needs_extra("postgres", "a postgresql:// database"):
        yield


def take_port(host: str, port: int) -> socket.socket:
    try:
        return bind(host, port)
    except CannotListen as error:
        raise click.ClickException(str(error)) from None


def serve(app: ASGIApp, listener: socket.socket) -> None:
    from asgi_recorder._common.server import Server

    log_to_stderr()
    Server(app, log_config=None, access_log=False, proxy_headers=False, server_header=False).run([listener])


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stderr)
    logging.getLogger("uvicorn.error").addFilter(is_worth_logging)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A reply that Ctrl-C cut short is no fault of ours."""
    is_cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not is_cancelled and not any(
        words in str(record.msg) for words in ("without completing", "WebSocket", "upgrade")
    )
