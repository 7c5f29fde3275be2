"""Adds batches of records, each once. Every call blocks, and they come one at a time."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._cost.fetched_again import CountedReplies, sought_for
from asgi_recorder._cost.seen_elsewhere import CLOCK_SLACK_SECONDS, RecentCalls, sighting_of
from asgi_recorder._record.record import Stored
from asgi_recorder._store.postgres import schema
from asgi_recorder._store.postgres.rows import PIECE_BYTES, Batch, request_row
from asgi_recorder._store.postgres.server import Connection, Server
from asgi_recorder._store.postgres.text import as_array, as_json, as_text

_ADD = "SELECT asgi_recorder.add_batch(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %b::bytea[], %s, %s, %s, %s, %s)"
_KNOWN_PIECES = """
SELECT json_agg(replace(digest::text, '-', '')) FROM asgi_recorder.piece_uses WHERE digest = ANY(%s)"""
_MAX_TRIES_FOR_TWINS = 8
"""Each follows another worker's write of a call that looks the same, and was made at the same time."""


class _Paired(NamedTuple):
    records: list[Stored]
    """Those whose call has been counted on another process's record are without their tokens and cost."""
    known: list[int] | None
    """The numbers of the records that they were compared with. `None` if they are to be written in any case."""
    taken: dict[int, int]
    """By the place of each of those in the batch, the number of the other record."""


class Writer:
    def __init__(self, server: Server, max_per_model: int | None) -> None:
        self._server, self.max_per_model = server, max_per_model
        self.name = secrets.token_hex(10)
        self._batches = self._dropped = 0

    def add(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored], pairs: bool = True) -> int:
        """Returns the size of the store. Without `pairs`, each call is taken to have been counted once already."""
        records = list({stored.id: stored for stored in records}.values())
        request_rows = as_json(list({request.id: request_row(request) for request in requests}.values()))
        batch_hash = hash((self._batches, lost, request_rows, *(stored.id for stored in records)))
        paired, tries, sends_all = _Paired(records, [] if pairs else None, {}), 0, False
        twin_columns = [_twin_columns(stored) if pairs else {} for stored in records]
        while True:
            batch = Batch(paired.records)
            for row, columns in zip(batch.records, twin_columns, strict=True):
                row |= columns
            with self._server.connection(is_probe=True) as db:
                sent = list(batch.pieces) if sends_all else _new_pieces(db, batch)
                answer = db.json(
                    _ADD,
                    *(schema.VERSION, self.name, batch_hash, self._dropped + lost, self.max_per_model),
                    *(as_json(batch.records), as_json(batch.contents), request_rows),
                    *(as_array(batch.pieces), as_array(sent), [batch.pieces[digest] for digest in sent], PIECE_BYTES),
                    None if paired.known is None else as_array(paired.known),
                    *(as_array(paired.taken.values()), as_array(paired.taken), CLOCK_SLACK_SECONDS),
                )
            schema.check(answer.get("version", 0))
            if "bytes" in answer:
                self._batches, self._dropped = self._batches + 1, self._dropped + lost
                return int(answer["bytes"])
            sends_all |= "lacks_pieces" in answer
            if "twins" in answer:
                paired, tries = _paired(records, answer["twins"]), tries + 1
                paired = paired._replace(known=None) if tries >= _MAX_TRIES_FOR_TWINS else paired


def _new_pieces(db: Connection, batch: Batch) -> list[str]:
    """So an agent's history does not cross the network again on each turn."""
    known = set(db.json(_KNOWN_PIECES, as_array(batch.pieces))) if batch.pieces else set()
    return [digest for digest in batch.pieces if digest not in known]


def _twin_columns(stored: Stored) -> dict[str, Any]:
    fields, sought = stored.fields(), sought_for(stored)
    reply = {"reply_id": as_text(sought.reply_id), "reply_input": sought.input_tokens} if sought else {}
    reply |= {"newest": sought.newest} if sought else {}
    if "same_call" in fields or not (call := sighting_of(fields, 0, 0)):
        return reply
    key = hash_json([stored.model, call.spent.input]) % 2**62 + 1
    return reply | {"twin_key": -key if call.is_sent else key, "twin_at": call.end if call.is_sent else call.start}


def _paired(records: list[Stored], twins: list[Any]) -> _Paired:
    recent, replies, seqs = RecentCalls(most=None), CountedReplies(), {}
    for seq, text, request_bytes, response_bytes in twins:
        recent.note(fields := orjson.loads(text), request_bytes, response_bytes)
        replies.note(fields)
        seqs[fields["id"]] = seq
    counted = [recent.count_once(stored, is_noted=False) for stored in records]
    pairs = enumerate(zip(counted, records, strict=True), 1)
    taken = {place: seqs[new.fields()["same_call"]["id"]] for place, (new, old) in pairs if new is not old}
    return _Paired(list(map(replies.count_once, counted)), list(seqs.values()), taken)
