"""A record's numbers, as people read them."""

from datetime import UTC, datetime

from asgi_recorder._records.record import Record

_LAST_MOMENT = 253_402_000_000  # the year 9999
_COUNTS = ("input", "cached", "cache_write", "output", "reasoning", "total")


def moment(record: Record) -> datetime:
    seconds = record.started_at or record.timestamp
    return datetime.fromtimestamp(seconds if 0 <= seconds < _LAST_MOMENT else 0, UTC)


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.{2 if milliseconds < 10_000 else 1}f} s"
    return f"{milliseconds:.{1 if milliseconds < 10 else 0}f} ms"


def count(record: Record, name: str) -> str:
    value = (record.usage or {}).get(name)
    return str(value) if isinstance(value, int) else ""


def overview(record: Record) -> list[tuple[str, str]]:
    """What is known of an exchange apart from its bodies, as labels and values."""
    tokens = [(count(record, f"{name}_tokens"), name.replace("_", " ")) for name in _COUNTS]
    timing = [
        record.duration_ms is not None and f"{duration(record.duration_ms)} in all",
        record.ttft_ms is not None and f"first token after {duration(record.ttft_ms)}",
        record.tokens_per_second is not None and f"{record.tokens_per_second:.1f} tokens/s",
    ]
    outcome = [
        f"{record.status_code or ''} {record.state.replace('_', ' ')}".strip(),
        record.streamed and "streamed",
        record.finish_reason and f"finish reason {record.finish_reason}",
        (record.truncated or record.abridged) and "cut to fit a limit",
    ]
    rows = [
        ("Model", record.model),
        ("Request", f"{record.method} {record.url}" + (f" to {record.upstream}" if record.upstream else "")),
        ("API", record.api),
        ("Outcome", ", ".join(item for item in outcome if item)),
        ("Started", f"{moment(record):%Y-%m-%d %H:%M:%S} UTC"),
        ("Timing", ", ".join(item for item in timing if item)),
        ("Tokens", ", ".join(f"{number} {name}" for number, name in tokens if number)),
        ("Client", record.user_agent),
        ("Origin", record.origin),
        ("Instance", record.instance),
        ("Headers", _pairs(record.headers)),
        ("Query", _pairs(record.query)),
        ("Correlation", record.correlation_id or ""),
        ("Trace", record.trace_id or ""),
    ]
    return [(name, value) for name, value in rows if value]


def _pairs(values: object) -> str:
    return "; ".join(f"{name}: {value}" for name, value in values.items()) if isinstance(values, dict) else ""
