"""`--file` with one database. A feed in this process answers, so the file's indexes do the work."""

import contextlib
import secrets
from collections.abc import Iterator
from functools import cached_property

import anyio.from_thread
import httpx2
from starlette.types import Message, Receive, Scope, Send

from asgi_recorder._build.importers import read_record
from asgi_recorder._cli.databases import cannot_read, is_database, naming_problems
from asgi_recorder._cli.file_source import FileSource
from asgi_recorder._cli.in_process import InProcessTransport
from asgi_recorder._cli.pricing import can_read_in_place, file_pricing
from asgi_recorder._cli.source import ServiceSource, Source, best_match
from asgi_recorder._common import jsonlib
from asgi_recorder._exports.conversation import Json
from asgi_recorder._exports.resend import DEFAULT_ORIGIN
from asgi_recorder._record.record import Record, Stored, preview_of
from asgi_recorder._record.stats import Stats
from asgi_recorder._recorder import Parts
from asgi_recorder._runtime.log import logger
from asgi_recorder._settings import Settings
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder.client import Client
from asgi_recorder.client._service import FEED_PATH, Parameters

_NO_LIMIT = ("limit", str(10**15))
_MAX_CANDIDATES = 16


def source_of_files(paths: tuple[str, ...], parameters: Parameters) -> Source:
    if len(paths) == 1 and is_database(paths[0]):
        return (DatabaseSource if can_read_in_place(paths) else UnpricedDatabaseSource)(paths[0], parameters)
    return FileSource(paths, parameters)


class DatabaseSource(ServiceSource):
    def __init__(self, path: str, parameters: Parameters) -> None:
        super().__init__(DEFAULT_ORIGIN, secrets.token_hex(), parameters)
        self.paths = (path,)
        with naming_problems(path):
            self._recorder = Parts(Settings(database=path, token=self._token), is_read_only=True)

    @cached_property
    def client(self) -> Client:
        # This feed has no dashboard to announce, and a problem of its file ends the command.
        logger.disabled = True
        self._opened.callback(setattr, logger, "disabled", False)
        self._opened.callback(self._recorder.flush)
        portal = self._opened.enter_context(anyio.from_thread.start_blocking_portal())
        http = httpx2.Client(transport=InProcessTransport(self._serve, portal), trust_env=False)
        return Client(self._url, self._token, http_client=self._opened.enter_context(http))

    def rows(self) -> list[tuple[Record, str]]:
        return self._rows([_NO_LIMIT, *self.parameters])

    def has_older_than(self, oldest: Record) -> bool:
        return False

    def stats(self) -> Json:
        return {name: value for name, value in super().stats().items() if name != "recorder"}

    def _records(self, parameters: Parameters) -> Iterator[Record]:
        return map(read_record, self._lines(parameters))

    def _lines(self, parameters: Parameters) -> Iterator[Json]:
        """The export has all that match, and comes a record at a time."""
        parts: list[bytes] = []
        with self.client._open(self.client._request("export", parameters)) as response:
            for chunk in response.iter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    yield jsonlib.loads_keeping_digits(b"".join([*parts, end]))
                    parts.clear()
                parts.append(rest)

    def _with_id(self, given: str, parameters: Parameters) -> Record | None:
        if record := best_match(list(self._records([*parameters, ("id", given)])), given):
            return record
        for end in (f"-{given}", given):
            if len(ids := self._ids_ending_in(end)) > _MAX_CANDIDATES:
                return super()._with_id(given, parameters)
            if ids and (records := list(self._records([*parameters, *(("id", id) for id in ids)]))):
                return best_match(records, given)
        return None

    def _ids_ending_in(self, end: str) -> list[str]:
        path, ending = self.paths[0], "SELECT id FROM records WHERE substr(id, -length(?1)) = ?1 LIMIT ?2"
        file = DatabaseFile(path, is_read_only=True)
        with naming_problems(path), file.connection() as db:
            return [id for (id,) in db.execute(ending, [jsonlib.fix_surrogates(end), _MAX_CANDIDATES + 1])]

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A feed goes on with what it can read. A command must not pass off a part as the whole."""
        problems: list[str] = []

        async def send_if_sound(message: Message) -> None:
            if problem := self._recorder.store.figures()["database"]["problem"]:
                problems.append(problem)
            if not problems:
                await send(message)

        await self._recorder.feed.serve(scope["path"].removeprefix(FEED_PATH), scope, receive, send_if_sound)
        if problems:
            raise cannot_read(self.paths[0], problems[0])


class UnpricedDatabaseSource(DatabaseSource):
    """The indexes still find its records, but totals and exports are made from the records as they are priced."""

    def rows(self) -> list[tuple[Record, str]]:
        records = self._priced(self.parameters)
        return [(Record.from_dict(one.fields()), preview_of(one.fields()["api"], one.request)) for one in records]

    def stats(self) -> Json:
        return Stats(stored.fields() for stored in self._priced(self.parameters)).result()

    def export(self, format: str, base_url: str | None) -> Iterator[bytes]:
        return self._whole().export(format, base_url)

    def conversations(self) -> list[Json]:
        return self._whole().conversations()

    def conversation(self, id: str) -> Json:
        return self._whole().conversation(id)

    def _whole(self) -> FileSource:
        return self._opened.enter_context(contextlib.closing(FileSource(self.paths, self.parameters)))

    def _records(self, parameters: Parameters) -> Iterator[Record]:
        return map(Stored.to_record, self._priced(parameters))

    def _priced(self, parameters: Parameters) -> Iterator[Stored]:
        for line in self._lines(parameters):
            config = jsonlib.dumps(line["config"]) if line.get("config") else None
            yield file_pricing().priced(Stored.from_record(read_record(line), None, config))
