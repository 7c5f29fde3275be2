"""The file's tables. Users' files outlive our releases: a change here needs a new version, and a reader for the old.

A new field of a record needs no change, since it goes into `contents.fields`. Nor does a new table, if a trigger keeps
it true when an older release removes a record. SQLite keeps the comments, so `.schema` shows them.
"""

from sqlite3 import Connection

APPLICATION_ID = int.from_bytes(b"ASGR")
VERSION = 1
PAGE_BYTES = 1024
"""Small, since `padding` fills a row up to whole pages."""

_LEAST_IN_LEAF = (PAGE_BYTES - 12) * 32 // 255 - 23
_OVERFLOW_PAGE_BYTES = PAGE_BYTES - 4
_MAX_NUMBER_BYTES = 16

TABLES = (
    """CREATE TABLE store (  -- one row
    epoch TEXT NOT NULL,  -- names this file in the feed's event ids
    last_seq INTEGER NOT NULL DEFAULT 0,
    records INTEGER NOT NULL DEFAULT 0,
    evicted INTEGER NOT NULL DEFAULT 0,  -- records that left for a limit
    deletions INTEGER NOT NULL DEFAULT 0,  -- goes up with each DELETE request
    dropped INTEGER NOT NULL DEFAULT 0  -- records that could not be written
)""",
    """CREATE TABLE records (  -- copies of the fields that lists and totals need
    seq INTEGER PRIMARY KEY,  -- in the order of writing, and never used again
    id TEXT NOT NULL UNIQUE,
    stored_at REAL NOT NULL,  -- Unix seconds
    started_at REAL NOT NULL,
    model TEXT NOT NULL,
    api TEXT,
    state TEXT,
    status_code INTEGER,
    run_id TEXT,
    cause_id TEXT,  -- of the inbound request during which an outbound call was made
    duration_ms REAL,
    ttft_ms REAL,
    tokens_per_second REAL,
    input_tokens INTEGER,
    output_tokens INTEGER,
    cached_tokens INTEGER,
    cache_write_tokens INTEGER,
    reasoning_tokens INTEGER,
    cost REAL,
    unpriced INTEGER NOT NULL  -- 1 if a total of costs leaves it out
)""",
    "CREATE INDEX records_by_time ON records (started_at)",
    "CREATE INDEX records_by_model ON records (model, started_at)",
    "CREATE INDEX records_by_run ON records (run_id, started_at) WHERE run_id IS NOT NULL",
    "CREATE INDEX records_by_cause ON records (cause_id, started_at) WHERE cause_id IS NOT NULL",
    """CREATE TABLE contents (
    seq INTEGER PRIMARY KEY,
    padding BLOB,  -- zeros, which keep the text out of the part of a row that SQLite may leave copies of
    fields TEXT NOT NULL,  -- the record's JSON, less its annotations and bodies
    config TEXT,
    preview TEXT NOT NULL,
    request_bytes INTEGER NOT NULL,
    response_bytes INTEGER,
    request_pieces TEXT,  -- of a long body, in place of its text: a JSON list of ids in `pieces`
    response_pieces TEXT,
    annotations TEXT NOT NULL,
    error TEXT,  -- a body that is not UTF-8, or has a NUL, is a BLOB
    response TEXT,
    request TEXT
)""",
    """CREATE TABLE pieces (  -- text that several bodies may share
    id INTEGER PRIMARY KEY,
    padding BLOB,
    text TEXT NOT NULL
)""",
    """CREATE TABLE piece_uses (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,  -- the first half of the text's SHA-256, in hexadecimal
    records INTEGER NOT NULL  -- how many have it
)""",
    """CREATE TRIGGER record_deleted AFTER DELETE ON records BEGIN
    DELETE FROM contents WHERE seq = old.seq;
    UPDATE store SET records = records - 1;
END""",
    """CREATE TRIGGER contents_deleted AFTER DELETE ON contents
WHEN old.request_pieces IS NOT NULL OR old.response_pieces IS NOT NULL BEGIN
    UPDATE piece_uses SET records = records - 1 WHERE id IN (
        SELECT value FROM json_each(old.request_pieces) UNION ALL SELECT value FROM json_each(old.response_pieces));
END""",
    """CREATE TRIGGER piece_unused AFTER UPDATE ON piece_uses WHEN new.records = 0 BEGIN
    DELETE FROM pieces WHERE id = new.id;
    DELETE FROM piece_uses WHERE id = new.id;
END""",
    """CREATE VIEW exchanges AS  -- whole records
SELECT records.*, fields, annotations, config, preview, request_bytes, response_bytes, error,
    coalesce(request, (SELECT group_concat((SELECT text FROM pieces WHERE pieces.id = part.value), '')
                       FROM json_each(request_pieces) AS part)) AS request,
    coalesce(response, (SELECT group_concat((SELECT text FROM pieces WHERE pieces.id = part.value), '')
                        FROM json_each(response_pieces) AS part)) AS response
FROM records JOIN contents USING (seq)""",
)

REQUESTS = (
    """CREATE TABLE requests (  -- inbound requests that are the `cause_id` of a record, and are not records themselves
    id TEXT NOT NULL UNIQUE,
    started_at REAL NOT NULL,
    state TEXT NOT NULL,
    correlation INTEGER,  -- the hash of its correlation id
    padding BLOB,
    fields TEXT NOT NULL,
    annotations TEXT NOT NULL,
    error TEXT
)""",
    "CREATE INDEX requests_by_time ON requests (started_at, id)",
    "CREATE INDEX requests_by_correlation ON requests (correlation, started_at) WHERE correlation IS NOT NULL",
    """CREATE TRIGGER last_call_deleted AFTER DELETE ON records
WHEN old.cause_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM records WHERE cause_id = old.cause_id) BEGIN
    DELETE FROM requests WHERE id = old.cause_id;
END""",
)
SAMPLE_RATES = (
    "CREATE TABLE sample_rates (seq INTEGER PRIMARY KEY, rate REAL NOT NULL /* of a record that was sampled */)",
    """CREATE TRIGGER sampled_record_deleted AFTER DELETE ON records BEGIN
    DELETE FROM sample_rates WHERE seq = old.seq;
END""",
)
MEDIA = (
    """CREATE TABLE media (  -- of a record whose inline images, audio or documents were kept
    seq INTEGER PRIMARY KEY,
    list TEXT NOT NULL,  -- JSON, with an entry for each marker: a `digest` in `piece_uses`, or why it is `missing`
    pieces TEXT NOT NULL,  -- a JSON list of ids in `pieces`. Each has one whole content, as a BLOB unless it is text
    bytes INTEGER NOT NULL  -- of those contents
)""",
    """CREATE TRIGGER record_with_media_deleted AFTER DELETE ON records BEGIN
    UPDATE piece_uses SET records = records - 1
    WHERE id IN (SELECT value FROM json_each((SELECT pieces FROM media WHERE seq = old.seq)));
    DELETE FROM media WHERE seq = old.seq;
END""",
)


def has_table(db: Connection, name: str) -> bool:
    """`TABLES` are in every file. Any other is made when it is first needed."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())


def padding_for(text_bytes: int) -> bytes:
    """Makes SQLite put all of a row's text in overflow pages, which it wipes when the row is deleted.

    The start of a row is in a leaf page. When its neighbours go, SQLite may move that part and leave the old copy, even
    with `secure_delete`. The sizes are those of https://sqlite.org/fileformat.html#cell_payload_overflow_pages
    """
    return bytes(_LEAST_IN_LEAF + _MAX_NUMBER_BYTES + -(text_bytes + _MAX_NUMBER_BYTES) % _OVERFLOW_PAGE_BYTES)
