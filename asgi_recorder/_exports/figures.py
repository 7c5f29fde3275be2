"""A record's numbers, as people read them."""

import math
from datetime import UTC, datetime
from typing import Any

from asgi_recorder._apis.bills import measures_in
from asgi_recorder._build.errors import error_message, type_and_code
from asgi_recorder._record.record import Record, Stored, is_hidden_request
from asgi_recorder._record.stats import as_cost, counts_of, is_unpriced

Json = dict[str, Any]
Facts = list[tuple[str, str]]
"""Labels of our own, each with a value that may be recorded text."""

_LAST_MOMENT = 253_402_000_000  # the year 9999
_MAX_DECIMALS = 12
_UNREAD_PATHS = 5


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds if 0 <= seconds < _LAST_MOMENT else 0, UTC)


def utc_time(seconds: float) -> str:
    return f"{moment(seconds):%Y-%m-%d %H:%M:%S} UTC"


def start_of(record: Record) -> float:
    return record.started_at or record.timestamp


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.{2 if milliseconds < 10_000 else 1}f} s"
    return f"{milliseconds:.{1 if milliseconds < 10 else 0}f} ms"


def long_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return duration(seconds * 1000)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {plural(noun, number)}"


def count(tokens: Any, name: str) -> str:
    value = counts_of(tokens)[name]
    return "" if value is None else f"{value:,}"


def cached_share(tokens: Any) -> str:
    """Of the input. It is 0% or 100% only where that is exact."""
    counts = counts_of(tokens)
    cached, whole = counts["cached"], counts["input"]
    if cached is None or not whole:
        return ""
    if cached >= whole:
        return "100%"
    percent = min(round(100 * cached / whole), 99)
    return "<1%" if cached and not percent else f"{percent}%"


def dollars(cost: Any) -> str:
    """To the cent, or to three digits under a dollar. Empty where it is unknown."""
    if (cost := as_cost(cost)) is None:
        return ""
    decimals = min(2 - math.floor(math.log10(cost)), _MAX_DECIMALS) if 0 < cost < 1 else 2
    whole, _, fraction = f"{cost:,.{decimals}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def cost_of(record: Record, unknown: str = "unknown") -> str:
    """Empty where there is nothing to pay, or not yet."""
    known = _known_cost(record, "at least ")
    if known is None:
        return f"{unknown}, for lack of {record.cost_missing}" if record.cost_missing else unknown
    return f"{known}, leaving out {record.cost_missing}" if known and record.cost_missing else known


def cost_in_cell(record: Record) -> str:
    return "?" if (known := _known_cost(record, "≥ ")) is None else known


def _known_cost(record: Record, bound: str) -> str | None:
    fields = {"state": record.state, "cost": record.cost, "tokens": record.tokens, "cost_missing": record.cost_missing}
    if not is_unpriced(fields | {"api": record.api}):
        return dollars(record.cost)
    return bound + dollars(record.cost) if dollars(record.cost) else None


def total_cost(cost: Any, unpriced: int, noun: str) -> str:
    if not unpriced:
        return dollars(cost)
    if not dollars(cost):
        return f"unknown: {counted(unpriced, noun)} with no price"
    return f"at least {dollars(cost)}, with {counted(unpriced, noun)} not priced in full"


def unread_in_words(totals: Json) -> str:
    """The calls that these totals leave out since no dialect reads them, with the commonest paths."""
    if not (unread := totals.get("unread")):
        return ""
    if not unread["count"]:
        return "any earlier calls that could not be read, whose count is no longer kept"
    shown = unread["paths"][:_UNREAD_PATHS]
    paths = [f"{one['count']:,} to {str(one['upstream']).removesuffix(':443')}{one['path']}" for one in shown]
    rest = unread["count"] - sum(one["count"] for one in shown)
    calls = ("at least " if unread["partial"] else "") + counted(unread["count"], "call")
    return f"{calls} that could not be read ({listed(*paths, rest and f'{rest:,} more')})"


def total_in_cell(total: str, left_out: Any) -> str:
    return total if not left_out else f"≥ {total}" if total else "?"


def total_tokens(tokens: Any, uncounted: int, noun: str) -> str:
    words = tokens_in_words(tokens)
    return f"at least {words}, with {counted(uncounted, noun)} not counted in full" if words and uncounted else words


def tokens_in_words(tokens: Any) -> str:
    """Each part stands in brackets after the count that includes it."""
    words = []
    if input := count(tokens, "input"):
        share = cached_share(tokens)
        words.append(f"{input} input ({share} cached)" if share else f"{input} input")
    if output := count(tokens, "output"):
        reasoning = counts_of(tokens)["reasoning"]
        words.append(f"{output} output ({reasoning:,} reasoning)" if reasoning else f"{output} output")
    return ", ".join(words)


def measures_in_words(usage: Any) -> str:
    found = measures_in(usage).items()
    return ", ".join(f"{name}: {round(amount, 1):,}" for name, amount in found)


def cache_in_words(tokens: Any) -> str:
    counts = {"read": count(tokens, "cached"), "written": count(tokens, "cache_write")}
    return ", ".join(f"{number} {verb}" for verb, number in counts.items() if number)


def outcome_in_words(record: Record) -> str:
    return listed(
        status_in_words(record.status_code, record.state),
        record.streamed and "streamed",
        record.finish_reason and f"finish reason {record.finish_reason}",
        (record.truncated or record.abridged) and "cut to fit a limit",
    )


def sample_in_words(totals: Json) -> str:
    """Empty unless they are of sampled traffic."""
    rate = totals.get("sample_rate")
    return f"from traffic of which {100 * rate:g}% was kept, and failures" if rate is not None and rate < 1 else ""


def status_in_words(status_code: int | None, state: str | None) -> str:
    return f"{status_code or ''} {(state or '').replace('_', ' ')}".strip()


def exception_in_words(error: str | None) -> str:
    """Of a request's `error`. Its type is all that `record_bodies=False` keeps."""
    if not error:
        return ""
    kind, message = str(type_and_code(error.encode()).get("type", "")), error_message(error)
    return ": ".join(filter(None, (kind, "" if kind and message == error else message)))


def cause_of(record: Record, request: Stored | None) -> Facts:
    """With how it ended, where the `request` is stored."""
    cause = record.cause if isinstance(record.cause, dict) else {}
    words = " ".join(str(cause[name]) for name in ("id", "method", "url") if name in cause)
    if request is None or is_hidden_request(request):
        return [("Cause", words)]
    found = request.to_record()
    ending = status_in_words(found.status_code, found.state), duration(found.duration_ms)
    return [("Cause", listed(words, *ending, exception_in_words(found.error)))]


def reply_headers(record: Record) -> Facts:
    return [("Reply header", pair) for pair in pairs(record.reply_headers)]


def overview(record: Record, request: Stored | None = None) -> Facts:
    """What is known of an exchange apart from its bodies."""
    timing = listed(
        record.duration_ms is not None and f"{duration(record.duration_ms)} in all",
        record.ttft_ms is not None and f"first token after {duration(record.ttft_ms)}",
        record.tokens_per_second is not None and f"{record.tokens_per_second:.1f} tokens/s",
    )
    rows = [
        ("Model", record.model),
        ("Tool", record.tool or ""),
        ("Called by", record.called_by or ""),
        ("Request", f"{record.method} {record.url}" + (f" to {record.upstream}" if record.upstream else "")),
        ("API", record.api),
        ("Outcome", outcome_in_words(record)),
        ("Started", utc_time(start_of(record))),
        ("Timing", timing),
        ("Tokens", tokens_in_words(record.tokens)),
        ("Cache", cache_in_words(record.tokens)),
        ("Usage", measures_in_words(record.usage)),
        ("Cost", cost_of(record)),
        ("Run", record.run_id or ""),
        *cause_of(record, request),
        ("Client", record.user_agent),
        ("Origin", record.origin),
        ("Instance", record.instance),
        ("Headers", "; ".join(pairs(record.headers))),
        ("Query", "; ".join(pairs(record.query))),
        ("Correlation", record.correlation_id or ""),
        ("Trace", record.trace_id or ""),
        *reply_headers(record),
    ]
    return known(rows)


def known(facts: Facts) -> Facts:
    return [(name, value) for name, value in facts if value]


def listed(*items: Any) -> str:
    return ", ".join(item for item in items if item)


def pairs(values: object) -> list[str]:
    return [f"{name}: {value}" for name, value in values.items()] if isinstance(values, dict) else []
