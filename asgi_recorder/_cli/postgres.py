"""A PostgreSQL database as commands read it, and copy a file into it. It needs the extra `[postgres]`."""

from collections.abc import Iterator

from asgi_recorder._cli.pricing import Priced, file_pricing
from asgi_recorder._cli.progress import Progress
from asgi_recorder._cost.late_prices import may_lack_price
from asgi_recorder._files.databases import InputFile
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._store.backend import State
from asgi_recorder._store.links.linker import Linker
from asgi_recorder._store.postgres.backend import PostgresBackend
from asgi_recorder._store.postgres.text import as_text, original
from asgi_recorder._store.sqlite import unread
from asgi_recorder._store.sqlite.reading import all_records, id_at, read_state

_UNPRICED = f"""
SELECT ARRAY(
    SELECT max(seq) FROM asgi_recorder.records WHERE {may_lack_price()}
    GROUP BY model, api, upstream ORDER BY 1 DESC LIMIT 1000
)"""
_NOTE_COPIED = """
INSERT INTO asgi_recorder.copies VALUES (%s, %s, %s)
ON CONFLICT (epoch) DO UPDATE SET seq = excluded.seq, id = excluded.id"""
_LINK_SECONDS = 0.5


class PricedPostgres(Priced, PostgresBackend):
    def has_records_to_price(self) -> bool:
        """By the newest unpriced record of each model, since to try them all would read the whole history."""
        if not file_pricing().has_prices:
            return False
        with self.server.connection() as db:
            seqs = db.value(_UNPRICED)
        while seqs:
            page = PostgresBackend.read(self, seqs)
            if any(stored and file_pricing().priced(stored) is not stored for stored in page.values()):
                return True
            del seqs[: len(page)]
        return False


def copy_file(file: InputFile, backend: PostgresBackend) -> tuple[int, State]:
    """Returns how many records it sent, and what the database has then. Raises `Unavailable`.

    After each batch it notes how far it has come. A batch that was written and not noted is sent again, and the server
    passes over the ids that it has.
    """
    backend.sync()
    with file.connection() as db:
        source, counted = read_state(db, None), unread.read(db, Filter()).calls
    start, count = _copied_before(file, source.epoch, backend), 0
    if counted and not start:
        backend.add_unread(counted)
    with Progress("copying") as progress:
        for last_seq, batch in _batches(file, start, backend.batch_bytes):
            backend.writer.add(batch, 0, [one.cause_request for one in batch if one.cause_request], pairs=False)
            with backend.server.connection() as server:
                server.execute(_NOTE_COPIED, [source.epoch, last_seq, as_text(batch[-1].id)])
            count += len(batch)
            progress.set_share((last_seq - start) / (max(source.last_seq, last_seq) - start))
            for _ in batch:
                progress.count_record()
    return count, backend.sync()


def link_all(backend: PostgresBackend) -> None:
    """So that no worker has to. The planner then learns what the tables hold."""
    linker, state = Linker(backend, Faults()), backend.sync()
    while not linker.advance(state, _LINK_SECONDS):
        pass
    with backend.server.connection() as db:
        db.execute("ANALYZE asgi_recorder.records, asgi_recorder.requests, asgi_recorder.links")


def _copied_before(file: InputFile, epoch: str, backend: PostgresBackend) -> int:
    """The number of the last record. A copy of the file that has since gone its own way has another one there."""
    with backend.server.connection() as server:
        found = server.rows("SELECT seq, id FROM asgi_recorder.copies WHERE epoch = %s", epoch)
    with file.connection() as db:
        return next((seq for seq, id in found if id_at(db, seq) in (None, original(id))), 0)


def _batches(file: InputFile, after: int, most_bytes: int) -> Iterator[tuple[int, list[Stored]]]:
    """Each with the number of its last record."""
    batch, size = list[Stored](), 0
    for seq, stored in all_records(file, after):
        batch.append(stored)
        if (size := size + stored.size_with_media) >= most_bytes:
            yield seq, batch
            batch, size = [], 0
    if batch:
        yield seq, batch
