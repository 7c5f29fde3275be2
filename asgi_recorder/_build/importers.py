"""Records out of JSON that came from elsewhere: a feed, a file, or Docker Model Runner, which has fewer fields."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator
from typing import Any

from asgi_recorder._apis import dialect_for_exchange, dialect_for_path, dialect_named, facts, reported_error
from asgi_recorder._apis.bills import Cost, stated_cost
from asgi_recorder._apis.tokens import from_usage
from asgi_recorder._build.body_reader import BodyReader
from asgi_recorder._build.run_ids import plain_run_id
from asgi_recorder._common import jsonlib
from asgi_recorder._cost.billing import Charge
from asgi_recorder._record.record import JSONL_VERSION, Record, Stored

_BODIES = ("request", "response", "error")
_LARGEST = 2**53
_YEAR_5000 = 95_617_584_000
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", dict: "an object"}


def _kind(hint: Any) -> Any:
    hint = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
    return typing.get_origin(hint) or hint


_KINDS = {field.name: _kind(field.type) for field in dataclasses.fields(Record)}


class NotARecord(ValueError):
    pass


def unwrap(value: Any) -> Iterator[Any]:
    """What should be records, in a record, a group, a HAR file, or a list of these.

    Each carries its group's `config`. Of a HAR file they are its entries.
    """
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or "id" in item:
            yield item
        elif "records" in item and isinstance(item["records"], list | None):
            shared = {"model": item.get("model"), "config": item.get("config")}
            yield from (shared | one if isinstance(one, dict) else one for one in item["records"] or ())
        elif isinstance(entries := _at(item, "log", "entries"), list):
            yield from entries
        else:
            yield item


def read_record(fields: Any) -> Record:
    if isinstance(fields, dict) and "startedDateTime" in fields and "_record" in fields:
        fields = _from_har(fields)
    if not isinstance(fields, dict) or not fields.get("id") or not ("url" in fields or "request" in fields):
        raise NotARecord("it is JSON, but not a record, which has an id and a url")
    if fields.get("format_version") not in (None, JSONL_VERSION, str(JSONL_VERSION)):
        raise NotARecord(f"its format_version is not {JSONL_VERSION}, so it needs a newer asgi-recorder")
    known: dict[str, Any] = {}
    for name, value in fields.items():
        if (kind := _KINDS.get(name)) is type(value) and kind in (str, bool, dict):
            known[name] = jsonlib.fix_surrogates(value) if kind is str else value
        elif kind and value is not None and not (isinstance(value, float) and math.isnan(value)):
            known[name] = _converted(name, value)
    if "id" not in known:  # NaN
        raise NotARecord("its id must be text")
    record = Record(**known)
    record.started_at = record.started_at or record.timestamp
    # pandas writes times in milliseconds, and whole numbers with a point.
    if record.timestamp > _YEAR_5000:
        record.timestamp //= 1000
    if record.started_at > _YEAR_5000:
        record.started_at /= 1000
    record.usage = record.usage and {name: _whole(value) for name, value in record.usage.items()}
    is_current = "tokens" in fields and "api" in known
    request, reply = ({}, {}) if is_current else _parsed(record)
    if "api" not in known:
        answer = reply if record.response else jsonlib.loads_object(record.error or "")
        dialect = dialect_for_exchange(record.url, request, answer or record.response or None)
        record.api = dialect.name
        record.streamed = record.streamed or request.get("stream") is True
        found = facts(dialect, reply)
        record.usage, record.finish_reason = record.usage or found.usage, record.finish_reason or found.finish_reason
    if "tokens" not in fields:
        derived = _derived(record, request, reply)
        record = dataclasses.replace(record, **{name: derived[name] for name in derived.keys() - known.keys()})
    record.tokens = record.tokens and {name: _whole(value) for name, value in record.tokens.items()}
    if "state" not in known:
        if not record.error and (
            error := reported_error(dialect_named(record.api), jsonlib.loads_object(record.response or ""))
        ):
            record.error = jsonlib.dumps(error).decode()
        has_failed = record.error or record.status_code >= 400
        record.state = "failed" if has_failed else "completed" if record.status_code else "in_flight"
    return record


def upgraded(stored: Stored) -> Stored:
    """A record that an earlier release stored, with the fields that can be derived from its bodies."""
    if "tokens" in (fields := stored.fields()):
        return stored
    record = stored.to_record()
    fields |= _derived(record, *_parsed(record))
    return stored.with_fields(fields)


def _parsed(record: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    return jsonlib.loads_object(record.request), jsonlib.loads_object(record.response or "")


def _derived(record: Record, request: dict[str, Any], reply: dict[str, Any]) -> dict[str, Any]:
    """Its `usage` serves where its reply was cut or not kept."""
    dialect, reply = dialect_named(record.api), reply or _folded(record)
    tokens = facts(dialect, reply).tokens
    if tokens is None and type(record.usage) is dict:
        tokens = from_usage(record.usage, dialect.is_cache_apart)
    run_id = plain_run_id(record.annotations.get("run_id"))
    run_id = run_id or plain_run_id(dialect.run_id(request))
    return Charge(tokens, stated_cost(reply) or Cost(None)).fields() | {"reply_headers": {}, "run_id": run_id}


def _folded(record: Record) -> dict[str, Any]:
    """A release that did not know an API kept its stream as text."""
    data = (record.response or "").encode(errors="replace")
    reader = BodyReader(dialect_for_path(record.url), len(data), {}, record.status_code)
    reader.read([0.0, data])
    reply = reader.finish().value
    return reply if type(reply) is dict else {}


def _converted(name: str, value: Any) -> Any:
    kind = _KINDS[name]
    if name in _BODIES and isinstance(value, dict | list):  # as after jq's `fromjson`
        return jsonlib.dumps(value).decode()
    value = _whole(value) if kind is int else _number(value)
    if kind in (int, float) and type(value) in (int, kind) and abs(value) < _LARGEST:
        return value
    raise NotARecord(f"its {name} must be {_NAMES[kind]}")


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, float) or (isinstance(value, str) and _DECIMAL.fullmatch(value)) else value


def _whole(value: Any) -> Any:
    if value is None or type(value) is int:
        return value
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < _LARGEST else value


def _from_har(entry: Any) -> Any:
    if not isinstance(fields := entry["_record"], dict):
        raise NotARecord("its _record must be an object")
    status = _whole(fields.get("status_code"))
    reply = "error" if isinstance(status, int) and status >= 400 and "error" not in fields else "response"
    request, text = _at(entry, "request", "postData", "text"), _at(entry, "response", "content", "text")
    return {"request": request, reply: text, **fields}


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
