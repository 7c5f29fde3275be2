"""Finds, for a writer, the calls that another process has counted in the file already."""

from collections.abc import Sequence
from sqlite3 import Connection

import orjson

from asgi_recorder._cost.fetched_again import CountedReplies, sought_for
from asgi_recorder._cost.seen_elsewhere import RecentCalls
from asgi_recorder._cost.seen_twice import MAX_RECENT
from asgi_recorder._record.record import Stored
from asgi_recorder._store.sqlite.reading import IN_LIST, as_list
from asgi_recorder._store.sqlite.scan import text_field

_SENT_MARKS = ('"proxy_to":', '"direction":"outbound"')
_IS_SENT = " OR ".join(f"instr(fields, '{mark}')" for mark in _SENT_MARKS)


class OtherWriters:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._recent = RecentCalls()
        self._read_up_to = 0
        self._has_sent = False
        """Until then, only the calls that others sent are of use."""

    def changed(self, db: Connection, last_seq: int, records: Sequence[Stored]) -> list[Stored]:
        """Those that the file has counted already, as they are to be written after `last_seq`, in this transaction."""
        if not self._has_sent and any(mark.encode() in one.head for one in records for mark in _SENT_MARKS):
            self._has_sent, self._read_up_to = True, last_seq + 1
        if self._read_up_to > last_seq:  # also where the file was replaced, or a transaction failed
            self._recent, self._read_up_to = RecentCalls(), 0
        if self._read_up_to < last_seq:
            self._read(db, max(self._read_up_to, last_seq - MAX_RECENT))
        self._read_up_to = last_seq + len(records)
        paired = [self._recent.count_once(one, is_noted=False) for one in records] if self._recent else records
        counted = map(_counted_replies(db, last_seq, paired).count_once, paired)
        return [new for new, old in zip(counted, records, strict=True) if new is not old]

    def _read(self, db: Connection, after: int) -> None:
        found = db.execute(
            f"""SELECT json_group_array(json_array(json(fields), request_bytes, response_bytes))
            FROM records CROSS JOIN contents USING (seq)
            WHERE seq > ? AND input_tokens IS NOT 0 AND ({1 if self._has_sent else _IS_SENT}) AND json_valid(fields)""",
            [after],
        )
        for row in orjson.loads(found.fetchone()[0]):
            self._recent.note(*row)


def _counted_replies(db: Connection, last_seq: int, records: Sequence[Stored]) -> CountedReplies:
    replies = CountedReplies()
    if sought := list(filter(None, map(sought_for, records))):
        after = last_seq - max(one.newest for one in sought)
        found = db.execute(
            f"""SELECT json_group_array(json(fields)) FROM records CROSS JOIN contents USING (seq)
            WHERE seq > ? AND input_tokens {IN_LIST} AND json_valid(fields) AND {text_field("reply_id")} {IN_LIST}""",
            [after, as_list(one.input_tokens for one in sought), as_list(one.reply_id for one in sought)],
        )
        for fields in orjson.loads(found.fetchone()[0]):
            replies.note(fields)
    return replies
