"""The places that a deletion cannot reach. A reply names them by these keys."""

import logging
from collections.abc import Collection

from asgi_recorder._runtime.log import logger

HEADER = "x-recorder-unreached"

_ALWAYS = {
    "process": "other processes. This one keeps its records in memory, so each worker has its own",
    "sqlite": "copies and backups of the SQLite file, and the disk's own spare blocks",
    "redis": "Redis's RDB and AOF files and backups, and the part of its memory that it has not used again yet",
    "postgres": "PostgreSQL's WAL and backups, and its dead rows until they are vacuumed and written over",
}
PLACES = _ALWAYS | {
    "sqlite_log": "the SQLite file and its -wal file, until another program ends the read that it has open",
    "sqlite_ids": "run ids in unused parts of the SQLite file, which could not be written anew. Run VACUUM on it",
    "outputs": "what the services that write to this database have sent elsewhere, as to a save_to file",
    "save_to": "the save_to file and its backups",
    "on_record": "whatever the on_record callbacks have done with the records",
    "otel": "the spans that were given to OpenTelemetry",
    "metrics": "the values of labels in the Prometheus counters, until the process ends",
    "not_labelled": "records that were stored without the annotation. With record_bodies=False, only labels are kept",
    "redacted": "records in which redact or redact_text has changed the annotation. Give the value that was stored",
}


def in_words(keys: Collection[str]) -> list[str]:
    """A later release may name a place that this one does not know."""
    return [f"Not reached: {PLACES.get(key, key)}." for key in keys]


def log_unreached(count: int, keys: Collection[str], is_dry_run: bool) -> None:
    """It is a warning only where the recorder's settings add to what holds for any store."""
    level = logging.INFO if _ALWAYS.keys() >= set(keys) else logging.WARNING
    verb = "would remove" if is_dry_run else "removed"
    logger.log(level, "asgi-recorder: delete %s %d record(s). %s", verb, count, " ".join(in_words(keys)))
