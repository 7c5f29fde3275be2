"""`tail`."""

import contextlib
import os
import select
import stat
import sys
import threading
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from asgi_recorder._apis import turns
from asgi_recorder._cli.options import json_option, with_source
from asgi_recorder._cli.output import console, say, wants_json, write_json
from asgi_recorder._cli.service_source import ServiceSource
from asgi_recorder._cli.views import record_row, tail_layout
from asgi_recorder._exports.figures import counted
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._record.record import Record, preview_of
from asgi_recorder._record.turns import turns_of
from asgi_recorder.client._follower import Notice

_MAX_UNDER_WAY = 10_000


@click.command()
@with_source(files=False)
@click.option("--include-existing", is_flag=True, help="Begin with the records that are there already.")
@click.option("--live", is_flag=True, help="Also show requests as they start, and text as it is generated.")
@json_option
def tail(source: ServiceSource, include_existing: bool, live: bool, as_json: bool | None) -> None:
    """Print calls as they finish, until Ctrl-C.

    It reconnects by itself, and says if it has missed any. --limit N begins with the newest N stored records.

    \b
    Example:
      asgi-recorder tail --live
    """
    include_existing = include_existing or any(name == "limit" for name, _ in source.parameters)
    source.complete_ids(("conversation", "before"), must_exist=True)
    # A run that has not begun may have an id that is also the end of an older one's.
    given = source.parameters.copy()
    source.complete_ids(("run_id", "cause", "id"))
    source.parameters = list(dict.fromkeys([*given, *source.parameters]))
    view = _Lines() if wants_json(as_json) else _Screen(console())
    _exit_when_pipe_closes()
    was_lost = False
    with contextlib.closing(source.connection.notices(source.parameters, include_existing, live)) as notices:
        for notice in notices:
            if notice.kind in ("record", "started", "delta"):
                view.show(notice)
            elif remark := _remark(notice, was_lost):
                view.pause()
                say(remark)
            elif notice.kind == "connected":
                view.begin()
            was_lost = was_lost or notice.kind == "lost"


def _remark(notice: Notice, was_lost: bool) -> str:
    if notice.kind == "gap" and notice.value is None:
        return "Records may have been missed, as after a restart of the service."
    if notice.kind == "gap":
        return f"Missed {counted(notice.value, 'record')}, which the service no longer has."
    if notice.kind == "lost":
        return f"{notice.value} Trying again."
    if notice.kind == "degraded":
        return "The service's shared store is " + ("out of reach, so records may be late." if notice.value else "back.")
    return "Connected again." if was_lost else ""


def _exit_when_pipe_closes() -> None:
    """Otherwise `tail | head -1` would learn that `head` has gone only with the next record, which may never come."""

    def watch() -> None:
        poll = select.poll()
        poll.register(sys.stdout.fileno(), 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll()):
            os._exit(0)

    with contextlib.suppress(OSError, ValueError):
        if hasattr(select, "poll") and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
            threading.Thread(target=watch, daemon=True).start()


class _Lines:
    def begin(self) -> None:
        pass

    def pause(self) -> None:
        pass

    def show(self, notice: Notice) -> None:
        write_json({"event": "delta", **notice.value} if notice.kind == "delta" else notice.value.to_dict())


class _Screen:
    """Rows, and between them the text of the replies under way, each run of it under its record's id."""

    def __init__(self, out: Console) -> None:
        self._out = out
        self._rows = tail_layout(out)
        self._has_begun = False
        self._speaker: tuple[Any, ...] | None = None
        self._said = ""
        self._shown: dict[str, int] = {}
        """For each exchange under way, how much of its speech and reasoning has been printed."""

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._rows.print_head()

    def pause(self) -> None:
        if self._speaker:
            self._speaker = None
            self._out.print()

    def show(self, notice: Notice) -> None:
        self.begin()
        if notice.kind == "delta":
            return self._speak(notice.value)
        record: Record = notice.value
        if notice.kind == "record":
            if record.id in self._shown:
                self._catch_up(record)
                del self._shown[record.id]
            return self._row(record)
        if record.id not in self._shown:
            if len(self._shown) >= _MAX_UNDER_WAY:
                del self._shown[next(iter(self._shown))]
            self._shown[record.id] = 0
            self._row(record)
        return self._catch_up(record)

    def _row(self, record: Record) -> None:
        self.pause()
        self._rows.print_row(record_row(record, preview_of(record.api, record.request), shows_error=True))

    def _catch_up(self, record: Record) -> None:
        """Prints what came with no deltas: before this connection, or in a reply that was not streamed."""
        skip = self._shown[record.id]
        for part in (part for turn in turns_of(record) if turn.source == "response" for part in turn.parts):
            if isinstance(part, turns.Text | turns.Reasoning):
                if text := part.text[skip:]:
                    self._speak({"id": record.id, "text": text, "kind": part.type, "choice": 0})
                skip = max(0, skip - len(part.text))

    def _speak(self, delta: dict[str, Any]) -> None:
        id, kind, text = delta["id"], delta.get("kind"), delta["text"]
        if id in self._shown and kind in ("text", "reasoning"):
            self._shown[id] += len(text)
        speaker = (id, kind, delta.get("choice"), delta.get("index") if kind == "tool" else 0)
        if speaker != self._speaker:
            self.pause()
            self._speaker, self._said = speaker, ""
            what = f" calls {delta['name']}" if delta.get("name") else "" if kind == "text" else f" {kind}"
            self._out.print(Text(f"  {one_line(id.rpartition('-')[2] + what)}> ", "cyan"), end="", soft_wrap=True)
        before, self._said = self._said, (self._said + text)[-2:]
        text = printable(f"[...]{text}" if delta.get("gap") else text, before).replace("\n", "\n    ")
        self._out.out(text, end="", style="dim italic" if kind == "reasoning" else None, highlight=False)
