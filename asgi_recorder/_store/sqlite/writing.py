"""Adds and removes records, and keeps the file within its limits. Every call blocks.

sqlite3 lets go of the GIL for each statement, in `executemany` too, and a busy event loop is slow to give it back. So a
batch takes few statements, each with many rows.
"""

import contextlib
import itertools
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

import orjson

from asgi_recorder._common import jsonlib
from asgi_recorder._record import pieces
from asgi_recorder._record.record import Stored, cause_id
from asgi_recorder._record.stats import as_cost, as_number, counts_of, is_unpriced, sample_rate_of
from asgi_recorder._runtime.log import logger
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.media import write_list
from asgi_recorder._store.sqlite import causes
from asgi_recorder._store.sqlite.file import DatabaseFile, transaction
from asgi_recorder._store.sqlite.problems import Cause
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.room import has_room
from asgi_recorder._store.sqlite.schema import MEDIA, PAGE_BYTES, SAMPLE_RATES, has_table, padding_for
from asgi_recorder._store.sqlite.seen_twice import OtherWriters

_FIELD_COLUMNS = (
    "id, started_at, model, api, state, status_code, run_id, cause_id, duration_ms, ttft_ms, tokens_per_second, "
    "input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens, cost, unpriced"
)
_CONTENT_COLUMNS = (
    "seq, padding, request_bytes, response_bytes, "
    "fields, config, preview, annotations, error, request, request_pieces, response, response_pieces"
)
_MANY_ROWS, _FEW_ROWS = 256, 48
"""In one statement. SQLite keeps each size compiled, so there are few large ones."""
_MAX_LOG_BYTES = 16 * 2**20
_SMALL_LOG_BYTES = 128 * PAGE_BYTES
"""Any transaction changes a few dozen pages, which is much of a log that is smaller than this."""
_LOG_INDEX_BYTES = 32 * 1024
"""The `-shm` file takes this for each 4,096 pages of the log."""
_MAX_REMOVED_AT_ONCE = 500
_LEAST_RECORD_BYTES = 2 * PAGE_BYTES
_MAX_SPARE_BYTES = 2**20

Column = str | bytes | None


class Limits(NamedTuple):
    max_bytes: int = 2**62
    max_age: float | None = None
    max_per_model: int | None = None

    @property
    def log_bytes(self) -> int:
        """The share of `max_bytes` that is kept for the write-ahead log."""
        return min(self.max_bytes // 3, _MAX_LOG_BYTES)

    @property
    def batch_bytes(self) -> int:
        """How much one transaction should add or remove."""
        return self.log_bytes // 8

    @property
    def pages(self) -> int:
        log_index = _LOG_INDEX_BYTES * (1 + self.log_bytes // PAGE_BYTES // 4000)
        return (self.max_bytes - self.log_bytes - log_index) // PAGE_BYTES


class Writer:
    def __init__(self, file: DatabaseFile, limits: Limits) -> None:
        self._file, self.limits = file, limits
        self._others = OtherWriters()
        self.may_be_too_large = True
        """Until `trim` finds nothing to do."""
        self._seen = "", 0

    def note_seen(self, epoch: str, records: int) -> None:
        """Of the file at each write and each look, while it is locked."""
        (epoch_before, records_before), self._seen = self._seen, (epoch, records)
        if epoch != epoch_before and records_before:
            message = "the database %s was moved, removed or replaced. The %d records that it had went with it."
            logger.warning(f"asgi-recorder: {message}", self._file.path, records_before)

    def add(self, records: Sequence[Stored], dropped: int = 0, requests: Sequence[Stored] = ()) -> None:
        """`dropped` is added to the file's count."""
        prepared = {stored.id: _Prepared(stored) for stored in records}
        size = sum(stored.size_with_media for stored in (*records, *requests))
        with self._file.writing() as db:
            if size > self.limits.batch_bytes or self.limits.log_bytes < _SMALL_LOG_BYTES:
                self._make_room(db, prepared.values())
            with transaction(db, "IMMEDIATE"):
                pages_before, last_seq, last_time, known = db.execute(
                    f"""SELECT (SELECT page_count FROM pragma_page_count), last_seq,
                    (SELECT stored_at FROM records ORDER BY seq DESC LIMIT 1),
                    (SELECT json_group_array(id) FROM records WHERE id {IN_LIST}) FROM store""",
                    [as_list(prepared)],
                ).fetchone()
                for id in orjson.loads(known):
                    del prepared[id]
                for stored in self._others.changed(db, last_seq, [one for one in records if one.id in prepared]):
                    prepared[stored.id] = _Prepared(stored)
                # It never goes back with the clock, so that records expire in the order of their numbers.
                _insert(db, list(prepared.values()), last_seq + 1, max(time.time(), last_time or 0))
                causes.write(db, requests)
                db.execute(
                    "UPDATE store SET last_seq = last_seq + ?1, records = records + ?1, dropped = dropped + ?2",
                    [len(prepared), dropped],
                )
                if self.limits.max_per_model:
                    self._keep_newest_of(db, {stored.model for stored in records})
                used, pages = _pages(db)
                room_to_make = 2 * size  # any more is left to `trim`
                while used > self.limits.pages and room_to_make > 0 and (freed := self._evict_for_room(db, used)):
                    room_to_make -= freed
                    used, pages = _pages(db)
                self._check_room(pages_before, pages)
            self.note_seen(*db.execute("SELECT epoch, records FROM store").fetchone())
            self.may_be_too_large |= used > self.limits.pages
            with contextlib.suppress(sqlite3.OperationalError):  # the records are written, whatever happens here
                if pages > self.limits.pages:
                    self._shrink(db, spare_bytes=0)

    def change(self, function: Callable[[Connection], object]) -> None:
        """Runs it in a transaction. What it adds counts towards the size limit."""
        with self._file.writing() as db:
            with transaction(db, "IMMEDIATE"):
                pages_before = _pages(db)[1]
                function(db)
                while self._evict_for_room(db, _pages(db)[0]):
                    pass
                self._check_room(pages_before, pages := _pages(db)[1])
            if pages > self.limits.pages:
                self._shrink(db, spare_bytes=0)

    def delete(self, ids: Collection[str]) -> None:
        has_more = True

        def delete_some(db: Connection) -> None:
            nonlocal has_more
            with transaction(db, "IMMEDIATE"):
                found = db.execute(f"SELECT json_group_array(seq) FROM records WHERE id {IN_LIST}", [as_list(ids)])
                seqs = sorted(orjson.loads(found.fetchone()[0]))
                has_more = self._remove_first(db, seqs, self.limits.batch_bytes) < len(seqs)
                db.execute("UPDATE store SET deletions = deletions + 1")
            self._shrink(db, spare_bytes=0)

        while has_more:
            self.remove_with(delete_some)

    def rewrite(self) -> None:
        """SQLite makes a copy in a temporary file, and writes that over the file through the log."""
        with self._file.writing() as db:
            db.executescript("PRAGMA temp_store = FILE; VACUUM")

    def trim(self) -> bool:
        """Removes some of the records that are too old, or over a limit that was lowered. False if there were none."""
        cutoff = time.time() - (self.limits.max_age or math.inf)

        def remove_some(db: Connection) -> None:
            with transaction(db, "IMMEDIATE"):
                if not self._evict(db, _oldest(db, cutoff), self.limits.batch_bytes):
                    self._evict_for_room(db, _pages(db)[0])
            self._shrink(db, spare_bytes=min(self.limits.batch_bytes, _MAX_SPARE_BYTES))

        with self._file.connection() as db:
            oldest = db.execute("SELECT stored_at FROM records ORDER BY seq LIMIT 1").fetchone()
            used, pages = _pages(db)
        has_surplus = bool(oldest) and (oldest[0] <= cutoff or used > self.limits.pages)
        if has_surplus or pages > max(used, self.limits.pages):
            self.remove_with(remove_some)
        self.may_be_too_large = has_surplus
        return has_surplus

    def remove_with(self, function: Callable[[Connection], None]) -> None:
        """A full disk has no room for the log, and removing records is the way to make some."""
        try:
            with self._file.writing() as db:
                function(db)
        except Unavailable as problem:
            if problem.cause not in (Cause.FULL, Cause.DISK_ERROR):
                raise
            with self._file.writing(in_place=True) as db:
                function(db)

    def _check_room(self, pages_before: int, pages: int) -> None:
        size, growth = pages * PAGE_BYTES, (pages - pages_before) * PAGE_BYTES
        if not has_room(self._file.path, size, growth, self._file.log_bytes):
            raise Unavailable(Cause.FULL)

    def _make_room(self, db: Connection, prepared: Collection["_Prepared"]) -> None:
        """Evicts beforehand, where the log has no room for both the new records and the zeros over the old."""
        while True:
            self._limit_log(db, share=0)
            with transaction(db, "IMMEDIATE"):
                if not self._evict_for_room(db, _pages(db)[0] + _pages_needed(db, prepared)):
                    return

    def _keep_newest_of(self, db: Connection, models: Iterable[str]) -> None:
        surplus = "SELECT seq FROM records WHERE model = ? ORDER BY started_at DESC, seq DESC LIMIT ? OFFSET ?"
        for model in models:
            found = db.execute(
                f"SELECT json_group_array(seq) FROM ({surplus})", [model, -1, self.limits.max_per_model]
            ).fetchone()
            self._evict(db, orjson.loads(found[0]), math.inf)

    def _evict_for_room(self, db: Connection, used: int) -> int:
        """Returns the bytes that it freed, and at least 1 if a record went."""
        excess = (used - self.limits.pages) * PAGE_BYTES
        if excess <= 0 or not self._evict(db, _oldest(db), min(excess, self.limits.batch_bytes)):
            return 0
        return max((used - _pages(db)[0]) * PAGE_BYTES, 1)

    def _evict(self, db: Connection, seqs: list[int], most_bytes: float) -> int:
        if count := self._remove_first(db, seqs, most_bytes):
            db.execute("UPDATE store SET evicted = evicted + ?", [count])
        return count

    def _remove_first(self, db: Connection, seqs: list[int], most_bytes: float) -> int:
        """As many as make up these bytes, were nothing in them shared. Returns how many of `seqs` that is."""
        if not seqs:
            return 0
        seqs = seqs[: 1 + int(min(most_bytes / _LEAST_RECORD_BYTES, len(seqs)))]
        media = "(SELECT bytes FROM media WHERE seq = value)" if has_table(db, "media") else "0"
        found = db.execute(
            f"""SELECT json_group_array(ifnull({media}, 0) + ifnull((
                SELECT request_bytes + ifnull(response_bytes, 0) + {_LEAST_RECORD_BYTES} FROM contents WHERE seq = value
            ), 0)) FROM json_each(?)""",
            [as_list(seqs)],
        )
        totals = itertools.accumulate(orjson.loads(found.fetchone()[0]))
        count = min(1 + sum(total < most_bytes for total in totals), len(seqs))
        db.execute(f"DELETE FROM records WHERE seq {IN_LIST}", [as_list(seqs[:count])])
        return count

    def _shrink(self, db: Connection, spare_bytes: int) -> None:
        """Gives free pages back to the system, but for some that new records will soon need."""
        used, pages = _pages(db)
        surplus = pages - max(min(used + spare_bytes // PAGE_BYTES, self.limits.pages), used)
        step = max(self.limits.batch_bytes // PAGE_BYTES, 1)
        for left in range(surplus, 0, -step):
            self._limit_log(db)
            db.executescript(f"PRAGMA incremental_vacuum({min(left, step)})")

    def _limit_log(self, db: Connection, share: float = 0.25) -> None:
        """Between the transactions of one write."""
        if self._file.log_bytes > self.limits.log_bytes * share:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()


def _insert_rows(db: Connection, into: str, rows: Sequence[Sequence[Any]]) -> None:
    """`into` is a table with its columns."""
    if not rows:
        return
    marks, start = f"({','.join('?' * len(rows[0]))})", 0
    most = db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0])
    while start < len(rows):
        some = rows[start : start + min(_MANY_ROWS if len(rows) - start >= _MANY_ROWS else _FEW_ROWS, most)]
        db.execute(f"INSERT INTO {into} VALUES {','.join([marks] * len(some))}", [*itertools.chain(*some)])
        start += len(some)


def _field_columns(fields: dict[str, Any]) -> tuple[Any, ...]:
    """The values of `_FIELD_COLUMNS`, whatever `redact` or a file put in the fields."""
    tokens = counts_of(fields.get("tokens"))
    return (
        fields["id"],
        fields["started_at"],
        fields["model"],
        _if_text(fields.get("api")),
        _if_text(fields.get("state")),
        as_number(fields.get("status_code")),
        _if_text(fields.get("run_id")),
        cause_id(fields),
        as_number(fields.get("duration_ms")),
        as_number(fields.get("ttft_ms")),
        as_number(fields.get("tokens_per_second")),
        tokens["input"],
        tokens["output"],
        tokens["cached"],
        tokens["cache_write"],
        tokens["reasoning"],
        as_cost(fields.get("cost")),
        int(is_unpriced(fields)),
    )


class _Prepared:
    """All the work on a record that needs no lock on the file."""

    def __init__(self, stored: Stored) -> None:
        fields = stored.fields()
        fields["started_at"] = as_number(fields["started_at"]) or 0
        self.columns, self.sample_rate = _field_columns(fields), sample_rate_of(fields)
        request, response = stored.request, stored.response
        self.sizes = len(request), None if response is None else len(response)
        self.pieces: dict[str, bytes] = {}
        parts = (stored.head, stored.config, str(jsonlib.loads(stored.preview)).encode(), stored.annotations)
        self._texts: list[Column] = [_as_column(part) for part in (*parts, stored.error)]
        self.text_bytes = sum(len(part) for part in (*parts, stored.error) if part)
        self._bodies = [self._body(request), self._body(response)]
        self.media, self.media_contents = write_list(stored.media) if stored.media else None, stored.contents

    @property
    def shared(self) -> list[tuple[str, bytes]]:
        """With their digests. One that is both a piece of a body and a content is used twice."""
        return [*self.pieces.items(), *self.media_contents.items()]

    def media_row(self, seq: int, piece_ids: dict[str, int]) -> list[Any]:
        ids, size = as_list(map(piece_ids.get, self.media_contents)), sum(map(len, self.media_contents.values()))
        return [seq, _as_column(self.media), ids, size]

    def contents(self, seq: int, piece_ids: dict[str, int]) -> list[Any]:
        texts, text_bytes = list(self._texts), self.text_bytes
        for body in self._bodies:
            if isinstance(body, list):
                ids = as_list(map(piece_ids.__getitem__, body))
                texts += None, ids
                text_bytes += len(ids)
            else:
                texts += body, None
        return [seq, padding_for(text_bytes), *self.sizes, *texts]

    def _body(self, body: bytes | None) -> Column | list[str]:
        """Its column, or the digests of its pieces."""
        column = _as_column(body)
        if body is None or isinstance(column, bytes) or len(body) < pieces.LEAST_CUT_BODY:
            self.text_bytes += len(body or b"")
            return column
        parts = pieces.cut(body)
        digests = list(map(pieces.digest_of, parts))
        self.pieces.update(zip(digests, parts, strict=True))
        return digests


def _insert(db: Connection, prepared: list[_Prepared], first_seq: int, now: float) -> None:
    piece_ids = _insert_pieces(db, prepared)
    numbered = list(enumerate(prepared, first_seq))
    _insert_rows(db, f"records (seq, stored_at, {_FIELD_COLUMNS})", [(seq, now, *one.columns) for seq, one in numbered])
    _insert_rows(db, f"contents ({_CONTENT_COLUMNS})", [one.contents(seq, piece_ids) for seq, one in numbered])
    rates = [(seq, one.sample_rate) for seq, one in numbered if one.sample_rate < 1]
    media = [one.media_row(seq, piece_ids) for seq, one in numbered if one.media]
    for table, statements, rows in (("sample_rates", SAMPLE_RATES, rates), ("media", MEDIA, media)):
        for statement in statements if rows and not has_table(db, table) else ():
            db.execute(statement)
        _insert_rows(db, table, rows)


def _insert_pieces(db: Connection, prepared: list[_Prepared]) -> dict[str, int]:
    """Returns the id of each piece by its digest."""
    texts = {digest: text for one in prepared for digest, text in one.shared}
    if not texts:
        return {}
    ids, last_id = _find_pieces(db, texts)
    new = dict(zip([digest for digest in texts if digest not in ids], itertools.count(last_id + 1)))
    rows = [(id, padding_for(len(texts[digest])), _as_column(texts[digest])) for digest, id in new.items()]
    _insert_rows(db, "pieces (id, padding, text)", rows)
    ids |= new
    uses = Counter(digest for one in prepared for digest, _ in one.shared)
    db.execute(
        """INSERT INTO piece_uses (id, digest, records)
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)
        WHERE true ON CONFLICT (id) DO UPDATE SET records = records + excluded.records""",
        [as_list((ids[digest], digest, count) for digest, count in uses.items())],
    )
    return ids


def _find_pieces(db: Connection, digests: Collection[str]) -> tuple[dict[str, int], int]:
    """The ids of those that the file has, by digest, and the highest id of any piece."""
    known, last_id = db.execute(
        f"""SELECT json_group_object(digest, id), (SELECT max(id) FROM piece_uses)
        FROM piece_uses WHERE digest {IN_LIST}""",
        [as_list(digests)],
    ).fetchone()
    return orjson.loads(known), last_id or 0


def _pages_needed(db: Connection, prepared: Collection[_Prepared]) -> int:
    """About as many as these records would add to the file."""
    sizes = {digest: len(text) for one in prepared for digest, text in one.shared}
    known, _ = _find_pieces(db, sizes)
    new = [size for digest, size in sizes.items() if digest not in known]
    return sum(size // PAGE_BYTES + 2 for size in new + [one.text_bytes for one in prepared])


def _oldest(db: Connection, stored_until: float = math.inf) -> list[int]:
    found = db.execute(
        f"""SELECT json_group_array(seq) FROM (SELECT seq, stored_at FROM records ORDER BY seq
        LIMIT {_MAX_REMOVED_AT_ONCE}) WHERE stored_at <= ?""",
        [stored_until],
    )
    return sorted(orjson.loads(found.fetchone()[0]))


def _pages(db: Connection) -> tuple[int, int]:
    """Those in use, and all."""
    pages = db.execute("PRAGMA page_count").fetchone()[0]
    return pages - db.execute("PRAGMA freelist_count").fetchone()[0], pages


def _as_column(data: bytes | None) -> Column:
    """Text, unless SQLite's functions for text would misread it."""
    if data is None or b"\0" in data:
        return data
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _if_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
