"""The records that a command works on: those of a running service, or of files, that pass the filters."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import click

from asgi_recorder._cli.output import say
from asgi_recorder._exports.figures import Json
from asgi_recorder._record.filters import value_of
from asgi_recorder._record.record import Record
from asgi_recorder.client import ClientError
from asgi_recorder.client._service import Parameters

_NOT_INDEXED = "The database is not wholly indexed yet, so exchanges that lie far apart may not be linked."
DEGRADED = "The service cannot reach its shared store, so records may be missing."

_PAGE = 2000
_PAGES_FOR_A_FILTER = 5
"""A filter that matches nothing is no mistake, and must not read a whole database."""
_ID_FILTERS = ("conversation", "before", "run_id", "cause", "id")
_MAX_CANDIDATES = 10


class NoSuchRecord(click.ClickException):
    pass


def _only_one(given: str, ids: list[str], none_has: str) -> str:
    ending = [id for id in dict.fromkeys(ids) if id.endswith(given)]
    # An id ends in a serial number, so `7` means -7 rather than -17.
    if not (found := [id for id in ending if id.endswith(f"-{given}")] or ending):
        raise NoSuchRecord(f"{none_has} the id {given}. Find an id with `list` or `runs`.")
    if len(found) > 1:
        others = f" and {len(found) - _MAX_CANDIDATES:,} more" if len(found) > _MAX_CANDIDATES else ""
        candidates = ", ".join(found[-_MAX_CANDIDATES:]) + others
        raise click.ClickException(f"{len(found):,} ids end in {given}: {candidates}. Give more of the one you mean.")
    return found[0]


class Source(ABC):
    """A user may give a record's id, an end of it that no other has, or `last` for the newest record."""

    paths: tuple[str, ...] = ()
    """Of the files that it reads."""
    has_older = False
    """Whether the last list left out older records that match."""
    is_degraded = False
    """Whether any answer came while the service could not reach its store."""
    is_indexing = False
    """Whether any answer may lack links."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    @property
    def sort(self) -> str | None:
        return dict(self.parameters).get("sort")

    @property
    def has_filters(self) -> bool:
        return bool(self._without("sort", "tz", "limit"))

    def record(self, given: str) -> Record:
        found: list[Record] = []
        self.records([("id", self.whole_id(given, self._without("limit")))], found.append)
        if not found:  # it has just been evicted
            raise NoSuchRecord(f"No record has the id {given}.")
        return found[0]

    def whole_id(self, given: str, among: Parameters | None = None) -> str:
        among = among or []
        if given == "last":
            if not (newest := self._ids([*among, ("limit", "1")])):
                raise NoSuchRecord("There is no record yet.")
            return newest[-1]
        if given in self._ids([*among, ("id", given)]):
            return given
        return _only_one(given, self._ids_ending_in(given, among) if given else [], "No record has")

    def run_id(self, given: str) -> str:
        """A whole id by which a run can be asked for: its own, or that of one of its requests or exchanges."""
        if not given:
            raise click.UsageError("The run's id is empty.")
        if given == "last":
            return self.whole_id(given)
        with contextlib.suppress(NoSuchRecord):
            self.run(given, with_turns=False)
            return given
        return _only_one(given, self._ending_in(given, ("run_id", "cause", "id"), []), "No run, request or record has")

    def complete_ids(
        self, names: tuple[str, ...] = _ID_FILTERS, must_exist: bool = False, of_runs: bool = False
    ) -> None:
        """Puts whole ids into these filters. One that no record has matches nothing, or is an error.

        In a list `of_runs`, `before` names a run.
        """
        for name in names:
            for position, (other, given) in enumerate(self.parameters):
                try:
                    if other == name:
                        self.parameters[position] = name, self._complete(name, given, of_runs)
                except NoSuchRecord:
                    # `before` has no meaning without its record.
                    if name == "before" or (must_exist and name in ("id", "conversation")):
                        raise

    def rows(self, parameters: Parameters) -> list[tuple[Record, str]]:
        """Records without their bodies, each with a line of its prompt."""
        rows: list[tuple[Record, str]] = []
        self.summaries(parameters, lambda one: rows.append((Record.from_dict(one), str(one.get("preview", "")))))
        return rows

    def say_none(self, noun: str) -> None:
        say(f"No {noun} matches." if self.has_filters else f"There are no {noun}s yet.")

    def _complete(self, name: str, given: str, of_runs: bool) -> str:
        if name == "before" and of_runs:
            return self.run_id(given)
        if name not in ("run_id", "cause"):
            return self.whole_id(given, self._without("id", "limit", "sort") if name == "id" else [])
        if self._ids([(name, given), ("limit", "1")]):
            return given
        ids = self._ending_in("" if given == "last" else given, (name,), [], _PAGES_FOR_A_FILTER)
        whole = ids[-1] if given == "last" and ids else _only_one(given, ids, "Nothing has")
        # A run's id is any text, so the user may have meant a whole one that is not stored.
        say(f"--{name.replace('_', '-')} {given} is taken for {whole}.")
        return whole

    def _ending_in(
        self, end: str, names: tuple[str, ...], parameters: Parameters, pages: int = sys.maxsize
    ) -> list[str]:
        """Records' values for these filters. The list is read backwards until a page has one."""
        ending: list[str] = []
        for _ in range(pages):
            page: list[Json] = []
            try:
                self.summaries([*parameters, ("limit", str(_PAGE))], page.append)
            except (ClientError, NoSuchRecord) as error:
                if isinstance(error, ClientError) and error.status_code != 400:
                    raise
                break  # the record of `before` has been evicted, and so have the older ones
            ids = (value_of(name, summary) for summary in page for name in names)
            ending += [id for id in ids if id and id.endswith(end)]
            if len(page) < _PAGE or any(id.endswith(f"-{end}") or not end.isdigit() for id in ending):
                break
            parameters = [*(pair for pair in parameters if pair[0] != "before"), ("before", page[0]["id"])]
        return ending

    def _ids_ending_in(self, end: str, parameters: Parameters) -> list[str]:
        return self._ending_in(end, ("id",), parameters)

    def _say_not_indexed(self) -> None:
        if not self.is_indexing:
            self.is_indexing = True
            say(_NOT_INDEXED)

    def _without(self, *names: str) -> Parameters:
        return [(name, value) for name, value in self.parameters if name not in names]

    # Each of these is one question of `Reader`, and takes whole ids.

    @abstractmethod
    def records(self, parameters: Parameters, take: Callable[[Record], object]) -> None:
        """Oldest first, or largest first."""

    @abstractmethod
    def record_with_media(self, id: str) -> Record:
        """It may be called from any thread, once another question has been asked."""

    @abstractmethod
    def summaries(self, parameters: Parameters, take: Callable[[Json], object]) -> None:
        """The same, as the list has them with `summary=true`."""

    @abstractmethod
    def export(self, format: str, base_url: str | None, run: str | None, write: Callable[[bytes], object]) -> int:
        """Returns how many records it took."""

    @abstractmethod
    def stats(self, by: Sequence[str]) -> Json: ...

    @abstractmethod
    def runs(self, parameters: Parameters) -> list[Json]: ...

    @abstractmethod
    def run(self, id: str, with_turns: bool) -> Json:
        """Raises `NoSuchRecord`."""

    @abstractmethod
    def conversations(self) -> list[Json]: ...

    @abstractmethod
    def conversation(self, id: str) -> Json:
        """With its turns."""

    @abstractmethod
    def changes(self, id: str, other: str | None) -> Json: ...

    @abstractmethod
    def context(self, id: str) -> Json: ...

    @abstractmethod
    def _ids(self, parameters: Parameters) -> list[str]: ...
