"""The group of commands, and how any of them ends: a mistake in one sentence, an interruption in silence."""

import re
import signal
import sys
from collections.abc import Iterable
from typing import Any

import click

from asgi_recorder._cli.check import check
from asgi_recorder._cli.context import context
from asgi_recorder._cli.conversations import conversations, diff, runs
from asgi_recorder._cli.copy import copy
from asgi_recorder._cli.delete import delete
from asgi_recorder._cli.export import export
from asgi_recorder._cli.listing import list_records, show
from asgi_recorder._cli.output import discard_output, path_advice, say
from asgi_recorder._cli.playback import playback
from asgi_recorder._cli.proxy import proxy
from asgi_recorder._cli.replay import replay
from asgi_recorder._cli.run.command import run_command
from asgi_recorder._cli.stats import stats
from asgi_recorder._cli.tail import tail
from asgi_recorder._cli.view import view
from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._files.problems import BadFile


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A command's options may also stand before its name."""
        index = 0
        while index < len(args) and args[index].startswith("-"):
            index += 2 if self._takes_value(*args[index : index + 2]) else 1
        if index < len(args):
            args = [args[index], *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args or ["--help"])

    def _takes_value(self, name: str, following: str = "") -> bool:
        """An option may have a value in one command and none in another. A command that follows it decides."""
        own = _options_named(name, [self.commands[following]]) if following in self.commands else []
        return any(not option.is_flag for option in own or _options_named(name, self.commands.values()))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Takes both before click does, which would print and exit with the code of a failure."""
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            discard_output()
            ctx.exit(0)
        return result


def _options_named(name: str, commands: Iterable[click.Command]) -> list[click.Option]:
    options = [item for command in commands for item in command.params if isinstance(item, click.Option)]
    return [option for option in options if name in option.opts]


@click.group(
    cls=_Group,
    commands=[
        *(list_records, show, runs, conversations, diff, context, check, tail, stats, export, delete, copy),
        *(view, replay, proxy, run_command, playback),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="asgi-recorder")
def commands() -> None:
    """Record the calls that programs make to language models, and look into them.

    Start with `run`, which records any program, and `view`, which opens the dashboard. Commands such as `list` and
    `runs` read a running service, or a file given with --file. A terminal gets text, and a pipe gets JSON lines.

    For short answers, try `runs --failed -n 3`, then `show ID --run --summary`. See also --fields and --max-chars.

    \b
    Examples:
      asgi-recorder run -- python agent.py
      asgi-recorder view
      asgi-recorder runs --file history.db --sort cost -n 10
      asgi-recorder show --help
    """


def run() -> None:
    try:
        sys.exit(commands.main(prog_name="asgi-recorder", standalone_mode=False))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.UsageError as error:
        message = error.format_message()
        if error.ctx:
            message += "." * (not message.endswith((".", "?", "?)"))) + f" See `{error.ctx.command_path} --help`."
        _fail(message, error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except BadFile as error:
        _fail(str(error))
    except OSError as error:
        discard_output()
        if ":/" in str(error.filename)[2:]:  # it may have a password
            _fail("A file's path is wanted, not a URL. To read a service, give --url.")
        _fail(f"{error.filename or 'The output failed'}: {error.strerror or error}.{path_advice(error)}")


def _fail(message: str, code: int = 1) -> None:
    # An error may quote any argument, as when a database's URL is given without --file.
    for url in re.findall(r"(?i)postgres[\w+]*://[^\0]*", "\0".join(sys.argv[1:])):
        message = message.replace(url, PostgresUrl(url)).replace(repr(url), repr(str(PostgresUrl(url))))
    say(message)
    sys.exit(code)
