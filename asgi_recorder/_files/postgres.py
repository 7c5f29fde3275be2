"""A PostgreSQL database among what a command reads. Its records are never changed."""

import contextlib
from collections.abc import Callable, Iterator

from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._files.problems import BadFile
from asgi_recorder._record.filters import Filter
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import UnreadCall
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.media import ALL
from asgi_recorder._store.postgres.backend import PostgresBackend
from asgi_recorder._store.postgres.links import CANNOT_BE_WRITTEN
from asgi_recorder._store.postgres.reading import PAGE_RECORDS
from asgi_recorder._store.postgres.server import ANSWER_SECONDS, Connection, Server


class InputServer(Server):
    """A feed goes on with what it can read. A command must not pass off a part as the whole, so a problem ends it."""

    @contextlib.contextmanager
    def connection(self, is_probe: bool = False, seconds: float = ANSWER_SECONDS) -> Iterator[Connection]:
        try:
            with super().connection(True, seconds) as db:
                yield db
        except Unavailable as problem:
            if problem.cause in CANNOT_BE_WRITTEN:  # the linker then makes tables of its own
                raise
            raise cannot_read(self.url, problem) from None


def cannot_read(url: str, problem: object) -> BadFile:
    return BadFile(f"{url} cannot be read: {problem}.")


def read_postgres(url: PostgresUrl, on_share: Callable[[float], None]) -> Iterator[Stored | UnreadCall]:
    """Those that it has now, with their `cause_request` and their `media`, in the order of writing."""
    with contextlib.closing(PostgresBackend(url, Settings(), is_read_only=True)) as backend:
        try:
            state = backend.sync()
            yield from map(UnreadCall, backend.unread(Filter()).calls)
            for count, stored in enumerate(_records(backend, state.last_seq), 1):
                on_share(count / max(state.records, count))
                yield stored
        except Unavailable as problem:
            raise cannot_read(url, problem) from None


def _records(backend: PostgresBackend, last_seq: int) -> Iterator[Stored]:
    after = 0
    while seqs := [seq for seq in backend.numbers(after, PAGE_RECORDS) if seq <= last_seq]:
        with_media, after = backend.with_media(seqs), seqs[-1]
        for page in backend.read_pages(seqs):
            requests = backend.requests({stored.cause_id for stored in page.values() if stored.cause_id})
            for seq, stored in page.items():
                stored.cause_request = requests.get(stored.cause_id or "")
                yield stored.with_media(backend.media(seq, ALL)) if seq in with_media else stored
