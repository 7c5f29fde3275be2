"""Tables of one line a row, for `list`, `tail` and `conversations`."""

import time
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from asgi_recorder._exports.figures import moment
from asgi_recorder._exports.printable import one_line

GAP = "  "

_LEAST_LAST = 12
_MAX_MODEL = 28
_ROWS_A_WRITE = 200


class Column(NamedTuple):
    title: str
    width: int = 0
    """For `tail`, which cannot measure rows that have not come."""
    is_number: bool = False
    is_optional: bool = False
    """Whether it is left out where no row has a value."""


class Row(NamedTuple):
    cells: dict[str, str]
    styles: dict[str, str]


class Layout:
    """The last column takes the rest of the line. A narrow terminal loses the least useful others, never an id.

    A table of figures ends with an empty column that has no title.
    """

    def __init__(
        self, out: Console, columns: tuple[Column, ...], first_to_go: tuple[str, ...], rows: list[Row] | None = None
    ) -> None:
        self._out, self._last = out, columns[-1].title
        self._columns = [
            column
            for column in columns[:-1]
            if not (rows and column.is_optional) or any(row.cells[column.title] for row in rows)
        ]
        self._widths = {
            name: max(len(name), *(cell_len(one_line(row.cells[name])) for row in rows)) if rows else width
            for name, width, *_ in self._columns
        }
        if rows and "MODEL" in self._widths:
            self._widths["MODEL"] = min(self._widths["MODEL"], _MAX_MODEL, max(out.width // 5 - 2, 5))
        least_last = _LEAST_LAST if self._last else 0
        for name in first_to_go:
            if sum(width + len(GAP) for width in self._widths.values()) + least_last > out.width:
                self._widths.pop(name, None)

    def print_head(self) -> None:
        titles = [*self._widths, self._last]
        self.print_row(Row({name: name for name in titles}, dict.fromkeys(titles, "bold")))

    def print_row(self, row: Row) -> None:
        """As bare segments, since rich's layout of a `Text` takes several times as long."""
        line, room = [], self._out.width
        for column in self._columns:
            if (width := self._widths.get(name := column.title)) is not None:
                text = one_line(row.cells[name])
                if name == "MODEL":  # names of models differ at the end, so it is the start that is cut
                    text = _clipped(text[::-1], width)[::-1]
                width = self._widths[name] = max(width, length := cell_len(text))
                padding = " " * (width - length)
                line.append((name, (padding + text if column.is_number else text + padding) + GAP))
                room -= width + len(GAP)
        if not self._last:
            line[-1] = line[-1][0], line[-1][1].rstrip()
        line.append((self._last, _clipped(one_line(row.cells[self._last]), max(room, 1)) + "\n"))
        segments = [Segment(text, Style.parse(row.styles[name]) if name in row.styles else None) for name, text in line]
        self._out.print(Segments(segments), crop=False)


def print_table(out: Console, columns: tuple[Column, ...], first_to_go: tuple[str, ...], rows: list[Row]) -> None:
    layout = Layout(out, columns, first_to_go, rows)
    layout.print_head()
    for start in range(0, len(rows), _ROWS_A_WRITE):
        with out:
            for row in rows[start : start + _ROWS_A_WRITE]:
                layout.print_row(row)


def local_time(seconds: float) -> str:
    started = time.localtime(moment(seconds).timestamp())
    return time.strftime("%H:%M:%S" if started[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", started)


def _clipped(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"
