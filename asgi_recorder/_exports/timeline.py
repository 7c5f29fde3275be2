"""A run's requests, model calls and tools as the bars of a waterfall.

A bar has no prompt, arguments or error text, since a document has each of those once, in its turn.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import Json
from asgi_recorder._exports.printable import one_line
from asgi_recorder._record.record import Record

ROLES = {"subagent": "sub-agent", "side": "side call", "compaction": "compaction"}

_FILLS = {"request": "─", "model": "█", "tool": "▒"}
_LEAST_BAR_COLUMNS, _MOST_BAR_COLUMNS = 10, 40


class Bar(NamedTuple):
    kind: str
    """`request`, `model` or `tool`."""
    label: str
    """Words of our own."""
    number: int | None
    """Of the exchange that tells more."""
    name: str
    notes: list[str]
    depth: int
    has_failed: bool
    start: str
    duration: str
    cost: str
    offset: float
    share: float
    """This and `offset` are parts of the whole run's time."""


class Line(NamedTuple):
    text: str
    has_failed: bool = False


def bars_of(run: Json, numbers: dict[str, int]) -> list[Bar]:
    """In order of start, but that a sub-agent stands under the tool that started it."""
    requests = [one | {"kind": "request", "number": number} for number, one in enumerate(run["requests"], 1)]
    keys, children = {step["key"] for step in run["steps"]}, defaultdict[str | None, list[Json]](list)
    children[None] = [request for request in requests if request["started_at"] is not None]
    for step in run["steps"]:
        children[step["parent"] if step["parent"] in keys else None].append(step)
    bars, waiting = [], sorted(children[None], key=lambda item: item["started_at"])[::-1]
    while waiting:
        bars.append(bar_of(run, item := waiting.pop(), numbers))
        waiting += children[item["key"]][::-1] if "key" in item else []
    return bars


def route_of(request: Json) -> str:
    return " ".join(str(request[name]) for name in ("method", "url") if request[name])


def notes_of(step: Json, numbers: dict[str, int]) -> Iterator[str]:
    """What sets a model's step apart from the next turn of the main conversation."""
    if step["role"] in ROLES:
        yield ROLES[step["role"]]
    if step["retry_of"]:
        yield f"retry of exchange {numbers[step['retry_of']]}" if step["retry_of"] in numbers else "retry"
    if step["previous_model"]:
        yield f"model changed from {step['previous_model']}"


def as_lines(bars: list[Bar], columns: int) -> list[Line]:
    """The names come last, so that one of any length or script leaves the bars in line."""
    titles = "START", "TIME", "COST" if any(bar.cost for bar in bars) else ""
    rows = [titles, *((bar.start, bar.duration, bar.cost) for bar in bars)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    head, *cells = [
        "  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True) if width) for row in rows
    ]
    room = min(max(columns // 4, _LEAST_BAR_COLUMNS), _MOST_BAR_COLUMNS)
    lines = [Line(f"{head}  {' ' * room}  STEP")]
    for bar, numbers in zip(bars, cells, strict=True):
        length = max(round(bar.share * room), 1)
        drawn = " " * min(round(bar.offset * room), room - length) + _FILLS[bar.kind] * length
        name = f"{'  ' * bar.depth}{bar.label} {bar.name}" + (f" ({', '.join(bar.notes)})" if bar.notes else "")
        lines.append(Line(f"{numbers}  {drawn.ljust(room)}  {one_line(name)}", bar.has_failed))
    return lines


def bar_of(run: Json, item: Json, numbers: dict[str, int]) -> Bar:
    kind, cost, milliseconds = item["kind"], "", item["duration_ms"]
    if kind == "request":
        label, number, name = f"Request {item['number']}", None, route_of(item)
        notes = [figures.status_in_words(item["status_code"], item["state"])]
    elif kind == "tool":
        label, number, name = "Tool", numbers.get(item.get("id") or item["result_in"]), item["name"] or "(unnamed)"
        notes = ["run by the provider"] * item["by_provider"] + ["failed"] * item["failed"]
    else:
        label, number, name = f"Exchange {numbers[item['id']]}", numbers[item["id"]], item["name"]
        notes, cost = list(notes_of(item, numbers)), figures.cost_in_cell(Record.from_dict(item))
        notes += [figures.status_in_words(item["status_code"], item["state"])] * (item["state"] != "completed")
    whole = run["time"]["total_ms"] or 1
    start = max(item["started_at"] - run["started_at"], 0) * 1000
    offset = min(start / whole, 1)
    share = 1 - offset if milliseconds is None else min(max(milliseconds, 0) / whole, 1 - offset)
    has_failed = item["state"] == "failed" if kind == "request" else item["failed"]
    times = f"+{figures.long_duration(start / 1000)}", figures.duration(milliseconds)
    return Bar(kind, label, number, name, notes, item.get("depth", 0), has_failed, *times, cost, offset, share)
