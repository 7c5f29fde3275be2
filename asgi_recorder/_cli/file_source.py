"""`--file`: the feed's own `Reader`, over one database where it lies, or over a spool that has the files' records."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import click

from asgi_recorder._cli.output import say
from asgi_recorder._cli.postgres_input import open_postgres
from asgi_recorder._cli.pricing import PricedDatabase, file_pricing
from asgi_recorder._cli.source import NoSuchRecord, Source
from asgi_recorder._cli.spool import Spool
from asgi_recorder._common import jsonlib
from asgi_recorder._common.postgres_url import PostgresUrl, hiding_password
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.figures import Json
from asgi_recorder._exports.resend import DEFAULT_ORIGIN
from asgi_recorder._files.databases import is_database, naming_problems
from asgi_recorder._files.problems import BadFile
from asgi_recorder._files.records import read_records
from asgi_recorder._reader.answers import Answer
from asgi_recorder._reader.reader import NotFound, Reader
from asgi_recorder._record.filters import BadParameter, Filter
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._recorder import Parts
from asgi_recorder._settings import Settings
from asgi_recorder.client._service import Parameters


class FileSource(Source):
    def __init__(self, paths: tuple[str, ...], parameters: Parameters) -> None:
        super().__init__(parameters)
        self.paths = tuple(map(hiding_password, paths))

    def records(self, parameters: Parameters, take: Callable[[Record], object]) -> None:
        async def take_each(reader: Reader) -> None:
            async for record in reader.records(Stored.to_record):
                take(record)

        self._ask(parameters, take_each)

    def record_with_media(self, id: str) -> Record:
        return Record.from_dict(jsonlib.loads(self._ask([], lambda reader: reader.record_with_media(id))))

    def summaries(self, parameters: Parameters, take: Callable[[Json], object]) -> None:
        async def take_each(reader: Reader) -> None:
            async for summary in reader.records(Stored.to_summary, is_summary=True):
                take(jsonlib.loads(summary))

        self._ask(parameters, take_each)

    def export(self, format: str, base_url: str | None, run: str | None, write: Callable[[bytes], object]) -> int:
        base_url = (base_url or DEFAULT_ORIGIN).rstrip("/")
        return self._write(self.parameters, lambda reader: reader.export(FORMATS[format], base_url, run), write)

    def stats(self, by: Sequence[str]) -> Json:
        return dict(self._ask(self.parameters, lambda reader: reader.stats(by)))

    def runs(self, parameters: Parameters) -> list[Json]:
        return list(self._json(parameters, Reader.runs))

    def run(self, id: str, with_turns: bool) -> Json:
        if with_turns:
            return dict(self._json([], lambda reader: reader.run_with_turns(id)))
        return dict(self._ask([], lambda reader: reader.run(id)))

    def conversations(self) -> list[Json]:
        return list(self._json(self.parameters, Reader.conversations))

    def conversation(self, id: str) -> Json:
        return dict(self._json([], lambda reader: reader.conversation(id, with_turns=True)))

    def changes(self, id: str, other: str | None) -> Json:
        return dict(self._ask([], lambda reader: reader.changes(id, other)))

    def context(self, id: str) -> Json:
        return dict(self._ask([], lambda reader: reader.context(id)))

    def _ids(self, parameters: Parameters) -> list[str]:
        return list(self._ask(parameters, Reader.ids))

    def _ids_ending_in(self, end: str, parameters: Parameters) -> list[str]:
        """A file's ids are all read at once."""
        return [id for id in self._ids(parameters) if id.endswith(end)]

    @cached_property
    def _parts(self) -> Parts:
        if len(self.paths) == 1 and isinstance(url := self.paths[0], PostgresUrl):
            with naming_problems(url):
                return Parts(Settings(), backend=open_postgres(url, Settings(), ends_at_a_problem=True))
        if len(self.paths) == 1 and is_database(self.paths[0]):
            return Parts(Settings(), backend=PricedDatabase(self.paths[0]))
        unread = list[Stored]()
        records = chain.from_iterable(read_records(path, say, on_unread=unread.append) for path in self.paths)
        spool = Spool(map(file_pricing().priced, records), unread)
        return Parts(Settings(), backend=click.get_current_context().with_resource(contextlib.closing(spool)))

    def _ask(self, parameters: Parameters, question: Callable[[Reader], Awaitable[Any]]) -> Any:
        async def ask(parts: Parts) -> Any:
            answer = await question(reader := parts.reader(Filter.parse(parameters)))
            if problem := parts.store.problem:
                raise BadFile(f"{self.paths[0]} cannot be read: {problem}.")
            if reader.is_indexing:
                self._say_not_indexed()
            return answer

        try:
            return asyncio.run(ask(self._parts))
        except (NotFound, BadParameter) as error:  # a service has just removed the record from the database
            raise NoSuchRecord(str(error)) from None

    def _write(
        self, parameters: Parameters, question: Callable[[Reader], Awaitable[Answer]], write: Callable[[bytes], object]
    ) -> int:
        async def write_piece(piece: bytes) -> None:
            write(piece)

        async def write_answer(reader: Reader) -> int:
            await (answer := await question(reader)).write_to(write_piece)
            return answer.records

        return int(self._ask(parameters, write_answer))

    def _json(self, parameters: Parameters, question: Callable[[Reader], Awaitable[Answer]]) -> Any:
        data = bytearray()
        self._write(parameters, question, data.extend)
        return jsonlib.loads(bytes(data))
