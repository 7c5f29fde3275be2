"""Lists what a user can rely on, one fact a line, by looking at and calling whichever code is importable.

To pin a release, unpack its `asgi_recorder/` and `engine/` in a folder, and add the output of this to
`released/surface.txt`: `PYTHONPATH=FOLDER:FOLDER/engine:. python -P -m tests.project.surface`.
"""

import asyncio
import importlib
import inspect
import json
import typing

import click

from asgi_recorder import DEFAULT_INCLUDE, Recorder, annotate
from asgi_recorder._cli.main import commands
from gguf_engine import create_app
from gguf_engine._cli import cli
from tests.support.asgi import FEED, call, get, host, listed, recorded, subscribe

PROGRAMS = {"asgi-recorder": commands, "gguf-engine": cli}
MODULES = ("asgi_recorder", "asgi_recorder.client", "asgi_recorder.transport", "gguf_engine")
PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__"}
FILTERS = {
    "id": "other",
    "model": "other",
    "api": "embeddings",
    "state": "failed",
    "direction": "outbound",
    "instance": "other",
    "correlation_id": "other",
    "trace_id": "other",
    "status": "5xx",
    "run_id": "other",
    "cause": "other",
    "conversation": "{id}",
    "q": "other",
    "since": "2200-01-01",
    "until": "2000-01-01",
    "before": "{id}",
    "annotation.user": "other",
    "limit": "1",
}
CHOICES = {
    "api": "chat completions responses messages gemini ollama bedrock embeddings rerank other",
    "state": "in_flight completed failed disconnected",
    "direction": "inbound outbound",
}
ROUTES_WITH_FIELDS = (
    *("", "/{id}", "/{id}?summary=true", "/stats", "/{id}/turns", "/{id}/turns?settings=true", "/{id}/changes"),
    *("/conversations", "/conversations/{id}", "/conversations/{id}?turns=true"),
)
FEED_ROUTES = (
    *ROUTES_WITH_FIELDS,
    *("?summary=true", "/metrics", "/ui", "/export", "/{id}/changes?against=none"),
    *(f"/export?format={name}" for name in ("jsonl", "har", "markdown", "html", "curl")),
    *(f"?{name}={value}" for name, values in CHOICES.items() for value in values.split()),
)
STREAM_FLAGS = ("include_existing", "live", "full", "summary", "updates")


def signature(name, function, is_method=False):
    """A parameter may be added, but none may move, lose its name or default, or become required."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    required = []
    for position, item in enumerate(parameters):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{name} takes any {item.kind.description}"
            continue
        if item.kind != item.KEYWORD_ONLY:
            yield f"{name} takes {item.name} at {position}"
        if item.default is item.empty:
            required.append(item.name)
        if item.kind != item.POSITIONAL_ONLY:
            default = (
                "" if item.default is item.empty else "a function" if callable(item.default) else repr(item.default)
            )
            yield f"{name} takes {item.name}={default}"
    kind = "async" if inspect.iscoroutinefunction(function) else "plain"
    yield f"{name} is {kind} and requires ({', '.join(required)})"


def keywords():
    """Those that a type checker offers for `Recorder(...)`."""
    (options,) = typing.get_args(typing.get_type_hints(Recorder.__init__)["options"])
    return list(options.__annotations__)


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isfunction(thing):
                yield from signature(name, thing)
            elif inspect.isclass(thing):
                yield from members(name, thing)
    yield from (f"DEFAULT_INCLUDE has {glob}" for glob in DEFAULT_INCLUDE)
    yield from (f"Recorder takes {keyword}" for keyword in keywords())


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(MODULES)]
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1] if not base.__name__.startswith("_"))
    if inspect.isfunction(cls.__init__):
        yield from signature(name, cls.__init__, is_method=True)
    yield from (f"{name}.{member}" for base in cls.__mro__ for member in PROTOCOLS & set(vars(base)))
    for member in {member for base in ours for member in vars(base) if not member.startswith("_")}:
        yield f"{name}.{member}"
        if inspect.isroutine(method := getattr(cls, member)):
            yield from signature(f"{name}.{member}", method, is_method=inspect.isfunction(method))


def command_line(name, command):
    yield name
    parameters = command.get_params(click.Context(command, **command.context_settings))
    for item in parameters:
        for spelling in (*item.opts, *item.secondary_opts) if isinstance(item, click.Option) else ():
            yield f"{name} {spelling}" + ("" if item.is_flag else " VALUE")
            yield from (f"{name} {spelling} {choice}" for choice in getattr(item.type, "choices", ()))
            if item.multiple:
                yield f"{name} {spelling} repeats"
    for position, item in enumerate(item for item in parameters if isinstance(item, click.Argument)):
        yield f"{name} takes {'any number of arguments' if item.nargs < 0 else 'an argument'} at {position}"
    yield f"{name} requires {sum(item.required for item in parameters)}"
    for word, below in getattr(command, "commands", {}).items():
        yield from command_line(f"{name} {word}", below)


def keys(value, above=""):
    for item in value if isinstance(value, list) else [value]:
        for key, below in item.items() if isinstance(item, dict) else ():
            yield above + key
            yield from keys(below, f"{above}{key}.")


async def feed():
    async def annotating(scope, receive, send):
        annotate(user="u")
        await host()(scope, receive, send)

    recorder, app = recorded(annotating, metrics=True)
    await call(app)
    await call(app)
    first, _ = await recorder.records()
    facts = []
    for route in FEED_ROUTES:
        reply = await get(app, route.format(id=first.id))
        kind = reply.headers["content-type"].partition(";")[0]
        facts.append(f"feed GET {route or '/'} gives {reply.status} {kind}")
        if route in ROUTES_WITH_FIELDS:
            facts += [f"feed GET {route or '/'} has {key}" for key in keys(json.loads(reply.body))]
    for name, value in FILTERS.items():
        given = value.format(id=first.id)
        counts = len(await listed(app, f"?{name}={given}")), len(await recorder.records(**{name: given}))
        facts.append(f"filter {name}={value} leaves {counts[0]} of 2 in the feed, and {counts[1]} in records()")
    for flag in STREAM_FLAGS:
        # A flag that the route did not know would be ignored, whatever its value.
        facts.append(f"feed GET /stream?{flag}=maybe gives {await status_of_stream(app, f'?{flag}=maybe')}")
    async with subscribe(app, "?include_existing=true", connected=False) as subscriber:
        events = [await subscriber.next() for _ in range(3)]
        await call(app)
        events.append(await subscriber.next())
    facts += [f"feed event {event.name} has {key}" for event in events for key in keys(event.data) if "." not in key]
    facts.append(f"feed events come as {' '.join(event.name for event in events)}")
    facts.append(f"feed DELETE / gives {(await call(app, 'DELETE', FEED)).status} and leaves {len(await listed(app))}")
    return facts


async def status_of_stream(app, query):
    started = asyncio.Event()

    async def leave_at_once(_):
        started.set()

    return (await get(app, "/stream" + query, leave=started, on_send=leave_at_once)).status


async def engine():
    """The key is wrong, so a route that exists answers 401 or 405, and the model's server is never asked."""
    app = create_app("m", llama_server="http://127.0.0.1:0", api_key="key")
    facts = []
    for path in {route.path for route in app.routes} - {"/health"}:
        for method in ("GET", "POST", "DELETE"):
            if (await call(app, method, path.replace("{name:path}", "m"))).status == 401:
                facts.append(f"engine {method} {path}")
    # It needs no key, so a GET would ask that server.
    facts.append(f"engine /health allows {(await call(app, 'POST', '/health')).headers.get('allow')}")
    return facts


async def describe():
    commands_of_both = [fact for name, group in PROGRAMS.items() for fact in command_line(name, group)]
    return {*names(), *commands_of_both, *await feed(), *await engine()}


if __name__ == "__main__":
    print(*sorted(asyncio.run(describe())), sep="\n")
