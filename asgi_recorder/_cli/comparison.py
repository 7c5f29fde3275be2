"""Two replies side by side, with the words that differ marked."""

import statistics
from collections.abc import Callable
from typing import Any

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from asgi_recorder._cli.views import speed
from asgi_recorder._conversations.text_diff import differences
from asgi_recorder._exports.figures import cached_share, cost_of, count, duration
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._record.record import Record, preview_of
from asgi_recorder._replay import Replayed, reply_text

OUTCOMES = {"same": "green", "different": "yellow", "failed": "red", "refused": "red"}

_MEASURES: tuple[tuple[str, str, Callable[[float | None], str]], ...] = (
    ("first token", "ttft_ms", duration),
    ("total", "duration_ms", duration),
    ("tokens/s", "tokens_per_second", speed),
)


def as_json(result: Replayed) -> dict[str, Any]:
    def side(record: Record) -> dict[str, Any]:
        names: tuple[str, ...] = ("model", "status_code", "state", "finish_reason", "usage", "tokens", "cost")
        names += ("cost_missing",) if record.cost_missing else ()
        names += tuple(name for _, name, _ in _MEASURES)
        return {"text": reply_text(record), **{name: getattr(record, name) for name in names}}

    return {
        "id": result.recorded.id,
        "outcome": result.outcome,
        "note": result.note,
        "recorded": side(result.recorded),
        "replayed": result.replayed and side(result.replayed),
    }


def as_text(result: Replayed, out: Console) -> Group:
    recorded, replayed = result.recorded, result.replayed
    head = Text.assemble((result.outcome, f"bold {OUTCOMES[result.outcome]}"), "  ", (one_line(recorded.id), "dim"))
    head.append("  " + one_line(preview_of(recorded.api, recorded.request)))
    head.truncate(out.width, overflow="ellipsis")
    blocks: list[Text | Table] = [head, *([Text(one_line(result.note))] if result.note else [])]
    if replayed and result.outcome != "failed":
        table = _table()
        _add(table, "model", one_line(recorded.model), one_line(replayed.model))
        if (recorded.status_code, replayed.status_code) != (200, 200):
            _add(table, "status", str(recorded.status_code), str(replayed.status_code))
        for title, name, show in _MEASURES:
            _add_measure(table, title, getattr(recorded, name), getattr(replayed, name), show)
        _add(table, "tokens in", count(recorded.tokens, "input"), count(replayed.tokens, "input"))
        _add(table, "cached", cached_share(recorded.tokens), cached_share(replayed.tokens))
        _add(table, "tokens out", count(recorded.tokens, "output"), count(replayed.tokens, "output"))
        _add(table, "cost", *(cost_of(one) if one.cost is not None else "" for one in (recorded, replayed)))
        _add(table, "finish", one_line(recorded.finish_reason or ""), one_line(replayed.finish_reason or ""))
        table.add_row("reply", *_marked(reply_text(recorded), reply_text(replayed), bool(out.color_system)))
        blocks.append(table)
    return Group(*blocks, Text())


class Totals:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self._pairs: dict[str, list[tuple[float, float]]] = {name: [] for _, name, _ in _MEASURES}

    def add(self, result: Replayed) -> None:
        self.outcomes[result.outcome] += 1
        if result.replayed and result.recorded.state == result.replayed.state == "completed":
            for name, pairs in self._pairs.items():
                pair = getattr(result.recorded, name), getattr(result.replayed, name)
                if None not in pair:
                    pairs.append(pair)

    def sentence(self) -> str:
        return ", ".join(f"{number} {outcome}" for outcome, number in self.outcomes.items() if number) + "."

    def medians(self) -> Table | None:
        table = _table("median")
        for title, name, show in _MEASURES:
            if len(pairs := self._pairs[name]) > 1:
                before, after = map(statistics.median, zip(*pairs, strict=True))
                _add_measure(table, title, before, after, show)
        return table if table.rows else None


def _table(title: str = "") -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="bold")
    table.add_column(title, style="dim", width=11, no_wrap=True)
    for side in ("recorded", "replayed"):
        table.add_column(side, ratio=1, overflow="fold")
    return table


def _add(table: Table, title: str, before: str, after: str) -> None:
    if before or after:
        table.add_row(title, Text(before), Text(after))


def _add_measure(
    table: Table, title: str, before: float | None, after: float | None, show: Callable[[float | None], str]
) -> None:
    change = f" ({after / before - 1:+.0%})" if before and after else ""
    _add(table, title, show(before), show(after) + change)


def _marked(before: str, after: str, has_styles: bool) -> tuple[Text, Text]:
    sides = Text(), Text()
    for pair in differences(printable(before), printable(after)):
        for side, text, style, marks in zip(sides, pair, ("red", "green"), ("[-{}-]", "{{+{}+}}"), strict=True):
            if pair[0] == pair[1]:
                side.append(text)
            elif text:
                side.append(text if has_styles else marks.format(text), f"underline {style}")
    return sides
