"""The options that commands share, and the `Source` that they add up to."""

import functools
from collections.abc import Callable
from typing import Any

import click

from asgi_recorder._apis import api_names
from asgi_recorder._cli.file_source import FileSource
from asgi_recorder._cli.service_source import ServiceSource, with_advice
from asgi_recorder._record.filters import SORTS, BadParameter, Filter
from asgi_recorder._record.record import DIRECTIONS, STATES
from asgi_recorder._record.times import in_local_zone
from asgi_recorder.client import ClientError

Command = Callable[..., Any]

_FILTERS = {
    "model": ("NAME", "Only this model."),
    "api": ("API", f"Only this API: {', '.join(api_names()[:-1])} or other."),
    "state": ("STATE", f"Only {', '.join(STATES[:-1])} or {STATES[-1]}."),
    "direction": ("WAY", f"Only {' or '.join(DIRECTIONS)}."),
    "status": ("CODE", "Only a status such as 404, or a class such as 5xx."),
    "q": ("TEXT", "Only with this text in either body, in any case."),
    "since": ("TIME", "Only since this time: an age such as 15m, a date, an ISO time, yesterday, or Unix seconds."),
    "until": ("TIME", "Only until this time, given as for --since. A date includes that day."),
    "before": ("ID", "Only older than this record. With --limit, it pages backwards."),
    "annotation": ("KEY=VALUE", "Only with this annotation."),
    "id": ("ID", "Only this record."),
    "conversation": ("ID", "Only the conversation of this record."),
    "run_id": ("ID", "Only the calls with this run id."),
    "cause": ("ID", "Only the calls that were made during this inbound request."),
    "correlation_id": ("ID", "Only with this X-Correlation-ID or X-Request-ID."),
    "trace_id": ("ID", "Only from this trace."),
    "instance": ("HOST:PID", "Only from this process."),
    "route": ("PATH", "Only the calls that a request to this path made."),
    "upstream": ("HOST", "Only the calls to this upstream."),
    "without": ("KEY", "Only records that lack this: route, upstream, run_id or annotation.NAME."),
    "tz": ("ZONE", "The time zone of dates, and of the hours and days of stats.  [default: the local one]"),
    "limit": ("N", "Only the newest N."),
    "sort": ("FIGURE", f"Sort by {', '.join(SORTS[:-1])} or {SORTS[-1]}, largest first. --limit keeps the largest."),
}
_FLAGS = {name: ("--" + name.replace("_", "-"),) for name in _FILTERS} | {
    "q": ("--search", "-q", "--q"),
    "limit": ("--limit", "-n"),
}

json_option = click.option(
    "--json/--text", "as_json", default=None, help="JSON lines, or text to read.  [default: JSON unless on a terminal]"
)


def with_source(
    files: bool = True, filters: bool = True, sorts: bool = False, model_flag: str = "--model"
) -> Callable[[Command], Command]:
    """Adds the options that say which records to read, and hands the command one `source`."""
    flags = _FLAGS | {"model": (model_flag,)}
    options = [
        click.option(
            "--url", metavar="URL", help="The service's address.  [default: ASGI_RECORDER_URL or http://127.0.0.1:8000]"
        ),
        click.option(
            "--token", help="The service's token.  [default: ASGI_RECORDER_TOKEN or, on loopback, the generated one]"
        ),
    ]
    if files:
        about = "Read this file, postgresql:// URL, or - for standard input, instead of a service. May be repeated."
        options.append(click.option("--file", "paths", multiple=True, metavar="FILE", help=about))
    for name, (metavar, about) in _FILTERS.items() if filters else ():
        if sorts or name != "sort":
            options.append(click.option(*flags[name], f"only_{name}", multiple=True, metavar=metavar, help=about))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_one_source(url: str | None, token: str | None, paths: tuple[str, ...] = (), **rest: Any) -> Any:
            if url and paths:
                raise click.UsageError("Give --url or --file, not both.")
            given = [(name, value) for name in _FILTERS for value in rest.pop(f"only_{name}", ())]
            parameters = [_parameter(name, value, has_zone="tz" in dict(given)) for name, value in given]
            try:
                if empty := next((name for name, value in parameters if not value), None):
                    raise BadParameter(empty, "is empty")
                Filter.parse(parameters)
            except BadParameter as error:
                flag = flags.get(error.name, ("--annotation",))[0]
                raise click.UsageError(f"{flag}{str(error).removeprefix(error.name)}.") from None
            source = FileSource(paths, parameters) if paths else ServiceSource(url, token, parameters)
            try:
                return command(source, **rest)
            except ClientError as error:
                raise click.ClickException(with_advice(error, takes_files=files)) from None

        # click lists options in the reverse of this list, and the command's own should come first.
        own = with_one_source.__dict__.pop("__click_params__", [])
        for option in reversed(options):
            option(with_one_source)
        with_one_source.__dict__["__click_params__"] += own
        return with_one_source

    return decorate


def _parameter(name: str, value: str, has_zone: bool) -> tuple[str, str]:
    if name in ("since", "until") and not has_zone:
        return name, in_local_zone(value, is_end=name == "until")
    return _annotation(value) if name == "annotation" else (name, value)


def _annotation(value: str) -> tuple[str, str]:
    key, equals, wanted = value.partition("=")
    if not key or not equals:
        raise click.UsageError("--annotation must be KEY=VALUE.")
    return f"annotation.{key}", wanted
