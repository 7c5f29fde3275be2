"""`playback`."""

import os
import sys

import click

from asgi_recorder._cli.output import say
from asgi_recorder._cli.serving import checking_settings, log_to_stderr, port_option, take_port
from asgi_recorder._cli.socket_player import SocketPlayer
from asgi_recorder._common.addresses import origin_of
from asgi_recorder._common.postgres_url import hiding_password, is_postgres_url
from asgi_recorder._exports.printable import one_line
from asgi_recorder._playback.session import Session
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import read_settings

_HOW_TO_UPDATE = "To update the file, run your program with: asgi-recorder run --playback FILE --mode update -- COMMAND"
_BASE_URLS = {"OPENAI_BASE_URL": "/v1", "ANTHROPIC_BASE_URL": "", "GOOGLE_GEMINI_BASE_URL": "", "OLLAMA_HOST": ""}

ignore_option = click.option(
    "--ignore",
    metavar="PATTERN",
    multiple=True,
    help="What may differ from the recording: a regular expression, or a JSON pointer. May be repeated.",
)


@click.command()
@click.argument("file")
@port_option
@ignore_option
def playback(file: str, port: int, ignore: tuple[str, ...]) -> None:
    """Serve recorded replies in place of a model.

    Point your client's base URL at this server, with any key. FILE is a playback file, an export or a database. A call
    that FILE lacks gets a 400, and no call is ever forwarded. A reply can be asked for any number of times.

    \b
    Example:
      asgi-recorder playback task.json --port 8000
    """
    from asgi_recorder._proxy.answering import serve_recording
    from asgi_recorder._proxy.serving import run_loop

    file = hiding_password(file)
    if not (is_postgres_url(file) or os.path.exists(os.path.expanduser(file))):
        raise click.UsageError(f"{file} does not exist. Record it with `run --playback FILE --mode record`.")
    with checking_settings(ignore="--ignore"):
        parts = Parts(read_settings(dict.fromkeys(("database", "redis_url", "save_to", "path")) | {"outbound": False}))
        session = Session(file, "play", ignore, parts.capture, _HOW_TO_UPDATE, repeats=True)
    with take_port("127.0.0.1", port) as listener:
        listener.listen()  # the URL is shown before the server starts
        say(f"playing {file} at {(url := origin_of(listener))}")
        say("use any key, and the variable that your SDK reads, or its base_url:")
        for name, path in _BASE_URLS.items():
            say(f"  export {name}={url}{path}")
        log_to_stderr()
        run_loop(serve_recording(SocketPlayer(session, say_lines), listener, parts.faults))


def say_lines(text: str) -> None:
    """A message of several lines, such as a miss."""
    first, *rest = text.split("\n")
    say(first)
    for line in rest:
        print(f"  {one_line(line)}", file=sys.stderr, flush=True)
