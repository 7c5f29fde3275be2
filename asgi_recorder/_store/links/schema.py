"""The tables of links, and the triggers that mark a link stale when what it was worked out from changes.

They hold hashes, counts and ids, and nothing that cannot be made again from the records. So they have a version of
their own, and those of any other version are dropped. `postgres/links.sql` has the same tables.
"""

from sqlite3 import Connection

from asgi_recorder._conversations.fingerprints import combine
from asgi_recorder._conversations.table import CROWD

VERSION = combine(7, -(2**62))
"""Raise the first number when a digest or a link changes. It differs too on a Python that combines hashes otherwise."""
NOTHING_LINKED = f"[[1, {2**62}]]"
"""The first value of `link_state.missing`."""

TABLES = {
    "link_state": "(version INTEGER, missing TEXT /* the ranges of sequence numbers that are not in `links` yet */)",
    "links": """(
    seq INTEGER PRIMARY KEY,
    parent INTEGER,  -- the exchange that it continues, or else an earlier try of the same call
    root INTEGER,  -- the earliest of its conversation
    started_us INTEGER, rank INTEGER, id TEXT,  -- their order
    is_listed INTEGER, prompt INTEGER, attempt INTEGER,  -- repeats have the same prompt, and retries the same attempt
    run TEXT, command TEXT,  -- its `run_id` and `command_id`
    served_id TEXT,  -- of a call that was recorded where it was sent and where it was served, the second of those
    called_by TEXT,  -- of a tool call with no `run_id`, the exchange whose run it is in
    correlation INTEGER,  -- the hash of its correlation id
    asks INTEGER, has_tools INTEGER,
    past INTEGER,  -- the hash of the last reply in its history, if it has one
    is_stale INTEGER DEFAULT 1,  -- the link, and the columns below, must be worked out again
    depth INTEGER, is_missed INTEGER, tool_errors INTEGER, tool_errors_if_retry INTEGER, keys_read TEXT
)""",
    "link_digests": "(seq INTEGER PRIMARY KEY, keys TEXT, digest BLOB)",
    "link_keys": "(hash INTEGER, seq INTEGER, PRIMARY KEY (hash, seq)) WITHOUT ROWID",
    "link_reads": "(hash INTEGER, seq INTEGER, PRIMARY KEY (hash, seq)) WITHOUT ROWID",
}
FOLLOW_RECORDS = """CREATE TRIGGER link_record_deleted AFTER DELETE ON records BEGIN
    DELETE FROM link_digests WHERE seq = old.seq;
END"""

ORDER = "started_us, rank, id"
# These are about the row of `links` that a query calls `this`.
IS_EARLIER = f"({ORDER}) < (this.started_us, this.rank, this.id)"
SIBLINGS = f"FROM links WHERE parent = this.parent AND {IS_EARLIER}"
IS_RETRY = f"attempt IN (SELECT attempt {SIBLINGS} ORDER BY started_us DESC LIMIT {CROWD})"
TOOL_ERRORS = f"CASE WHEN tool_errors > 0 AND {IS_RETRY} THEN tool_errors_if_retry ELSE tool_errors END"

# It runs while the record that comes or goes is not under its keys. A crowd stays a crowd, with it or without it.
_MARK_READERS = f"""UPDATE links SET is_stale = 1 WHERE seq IN (SELECT seq FROM link_reads WHERE hash IN (
        SELECT value FROM json_each({{}}.keys)
        WHERE (SELECT seq FROM link_keys WHERE hash = value LIMIT 1 OFFSET {CROWD}) IS NULL))"""
INDEXES_AND_TRIGGERS = (
    "CREATE INDEX links_by_parent ON links (parent, started_us)",
    "CREATE INDEX links_by_root ON links (root)",
    "CREATE INDEX links_by_run ON links (run, started_us) WHERE run IS NOT NULL",
    "CREATE INDEX links_by_command ON links (command, run) WHERE command IS NOT NULL",
    "CREATE INDEX links_by_correlation ON links (correlation) WHERE correlation IS NOT NULL",
    "CREATE INDEX links_by_served_id ON links (served_id) WHERE served_id IS NOT NULL",
    "CREATE INDEX links_by_caller ON links (called_by) WHERE called_by IS NOT NULL",
    "CREATE INDEX links_by_id ON links (id) WHERE run IS NULL",
    "CREATE INDEX links_by_past ON links (past) WHERE past IS NOT NULL AND parent IS NULL AND NOT is_stale",
    "CREATE INDEX links_stale ON links (started_us) WHERE is_stale",
    f"""CREATE TRIGGER link_added AFTER INSERT ON link_digests BEGIN
    {_MARK_READERS.format("new")};
    INSERT INTO link_keys SELECT value, new.seq FROM json_each(new.keys);
END""",
    f"""CREATE TRIGGER link_removed AFTER DELETE ON link_digests BEGIN
    DELETE FROM link_keys WHERE seq = old.seq AND hash IN (SELECT value FROM json_each(old.keys));
    UPDATE links SET parent = NULL, is_stale = 1, keys_read = NULL WHERE seq = old.seq OR parent = old.seq;
    DELETE FROM links WHERE seq = old.seq;
    {_MARK_READERS.format("old")};
END""",
    """CREATE TRIGGER link_moved AFTER UPDATE OF parent ON links WHEN old.parent IS NOT new.parent BEGIN
    UPDATE links SET is_stale = 1 WHERE started_us >= new.started_us AND seq IN (
        SELECT seq FROM link_reads WHERE hash IN (new.seq, old.parent, new.parent) AND seq != new.seq);
END""",
    """CREATE TRIGGER link_read AFTER UPDATE OF keys_read ON links BEGIN
    DELETE FROM link_reads WHERE seq = old.seq AND hash IN (SELECT value FROM json_each(old.keys_read));
    INSERT INTO link_reads SELECT value, new.seq FROM json_each(new.keys_read);
END""",
)


def has_tables(db: Connection) -> bool:
    has_state = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'link_state'").fetchone()
    return bool(has_state and db.execute("SELECT 1 FROM link_state WHERE version = ?", [VERSION]).fetchone())


def create(db: Connection) -> None:
    """The names that begin with `links_` are those of an earlier release."""
    for trigger in ("link_record_deleted", "links_record_deleted"):
        db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    for table in (*TABLES, "links_state", "links_records", "links_keys"):
        db.execute(f"DROP TABLE IF EXISTS {table}")
    for statement in (*(f"CREATE TABLE {name} {columns}" for name, columns in TABLES.items()), *INDEXES_AND_TRIGGERS):
        db.execute(statement)
    db.execute("INSERT INTO link_state VALUES (?, ?)", [VERSION, NOTHING_LINKED])
