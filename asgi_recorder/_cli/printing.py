"""`--json`, `--fields` and `--max-chars`: how much of an answer is printed, and in which form."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from asgi_recorder._apis.turns import as_text
from asgi_recorder._cli.cutting import LEAST_CHARS, Lines, shortened_screen
from asgi_recorder._cli.options import Command, json_option
from asgi_recorder._cli.output import console, say, wants_json, write_json
from asgi_recorder._cli.rows import Column, Row, print_table
from asgi_recorder._cli.views import print_facts
from asgi_recorder._exports.figures import Json

Draw = Callable[[Console], object]

_OPTIONAL_TOTALS = ("partial", "sampled", "sample_rate", "unread")
_QUALIFIERS = {
    "cost": ("cost_missing", "unpriced", "unread", "partial"),
    "tokens": ("uncounted", "unread", "partial"),
    "count": ("partial",),
}
"""By figure, the fields which say that it leaves something out."""


@dataclass
class Printer:
    is_json: bool
    fields: list[str]
    max_chars: int | None

    @property
    def top_fields(self) -> set[str]:
        return {field.partition(".")[0] for field in self.fields}

    def check_fields(self, known: Collection[str]) -> None:
        if unknown := sorted(self.top_fields - {*known}):
            raise click.UsageError(f"--fields has no {unknown[0]}. Choose from: {', '.join(known)}.")

    def check_fields_of_totals(self, totals: Json) -> None:
        self.check_fields(dict.fromkeys([*totals, *_OPTIONAL_TOTALS]))

    def one(self, value: Json, draw: Draw, is_ranked: bool = False) -> None:
        if self.is_json:
            with self.lines(is_ranked) as add:
                add(value)
        elif self.fields:
            self._say_what_figures_lack(self._hidden_qualifiers(value))
            facts = [(name, as_text(item)) for name, item in self._chosen(value).items()]
            self.text(lambda out: print_facts(out, facts, {}))
        else:
            self.text(draw)

    @contextlib.contextmanager
    def lines(self, is_ranked: bool) -> Iterator[Callable[[Json], None]]:
        """JSON lines, or a table of the chosen fields. With no limit, JSON is written as it comes."""
        held, rows, hidden = Lines(self.max_chars or 0, is_ranked), list[Json](), set[str]()
        ids: list[str] = []

        def add(value: Json) -> None:
            hidden.update(self._hidden_qualifiers(value))
            if not self.is_json:
                rows.append(self._chosen(value))
            elif self.max_chars:
                held.add(self._chosen(value))
                ids.append(value.get("id", ""))
            else:
                write_json(self._chosen(value))

        yield add
        if rows:
            self.text(lambda out: _print_fields(out, self.fields, rows))
        lines, losses = held.fitted()
        for line in lines:
            write_json(line)
        if len(lines) < held.count:
            older = "" if is_ranked else f" (--before {ids[-len(lines)]} lists the next)"
            losses.append(
                f"only the {'largest' if is_ranked else 'newest'} {len(lines):,} of {held.count:,} fit{older}"
            )
        if losses:
            self._say_cut("; ".join(losses))
        self._say_what_figures_lack(hidden)

    def text(self, draw: Draw) -> None:
        out = console()
        if not self.max_chars:
            draw(out)
            return
        with out.capture() as capture:
            draw(out)
        styled = capture.get()
        plain = Text.from_ansi(styled).plain.rstrip("\n") + "\n" if out.color_system else styled
        if len(plain) <= self.max_chars:
            out.file.write(styled)
        else:
            out.file.write(shortened_screen(plain, self.max_chars))
            out.file.flush()
            self._say_cut("the middle is left out")

    def _chosen(self, value: Json) -> Json:
        return {field: _at(value, field) for field in self.fields} if self.fields else value

    def _hidden_qualifiers(self, value: Json) -> set[str]:
        chosen = self.top_fields
        return {name for figure in chosen for name in _QUALIFIERS.get(figure, ()) if value.get(name)} - chosen

    def _say_what_figures_lack(self, hidden: set[str]) -> None:
        if hidden:
            say(f"Some of these figures leave something out. To see which, add {','.join(sorted(hidden))} to --fields.")

    def _say_cut(self, losses: str) -> None:
        say(f"The output was cut: {losses}. For the rest, raise --max-chars or ask for less.")


def with_printer(fields: bool = True) -> Callable[[Command], Command]:
    """Adds the options, and hands the command one `printer`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_one_printer(*source: Any, as_json: bool | None, max_chars: int | None, **rest: Any) -> Any:
            names = [name.strip() for given in rest.pop("fields", ()) for name in given.split(",")]
            if not all(names):
                raise click.UsageError("--fields must be names with commas between them, such as id,tokens.input.")
            printer = Printer(wants_json(as_json), list(dict.fromkeys(names)), max_chars)
            return command(*source, printer=printer, **rest)

        json_option(with_one_printer)
        about = "Print at most this many characters, and say what was cut."
        click.option("--max-chars", type=click.IntRange(LEAST_CHARS, 10**12), metavar="N", help=about)(with_one_printer)
        if fields:
            about = "Only these fields of the JSON, such as id,cost,tokens.input."
            click.option("--fields", multiple=True, metavar="A,B", help=about)(with_one_printer)
        return with_one_printer

    return decorate


def _at(value: Any, path: str) -> Any:
    """Of a list, each item's. A key may have dots of its own, as an annotation's can."""
    if isinstance(value, list):
        return [_at(item, path) for item in value]
    if not isinstance(value, dict):
        return None
    name, dot, rest = path.partition(".")
    return _at(value.get(name), rest) if dot and path not in value else value.get(path)


def _print_fields(out: Console, fields: list[str], lines: list[Json]) -> None:
    rows = [Row({name: as_text(item) for name, item in line.items()}, {}) for line in lines]
    print_table(out, tuple(map(Column, fields)), (), rows)
