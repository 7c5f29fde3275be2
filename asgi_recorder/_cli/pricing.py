"""Prices for the records of files that were stored with no cost, the same for every command."""

import functools
import os
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import orjson

from asgi_recorder._cli.serving import checking_settings, keywords
from asgi_recorder._cost.late_prices import Pricing, may_lack_price
from asgi_recorder._files.databases import InputFile
from asgi_recorder._record.columns import Columns
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.grouping import Grouping
from asgi_recorder._record.record import Stored
from asgi_recorder._record.stats import Group, is_unpriced
from asgi_recorder._settings import read_settings
from asgi_recorder._store.backend import Backend, State
from asgi_recorder._store.sqlite.backend import SqliteBackend
from asgi_recorder._store.sqlite.writing import Limits

_VARIABLES = ("ASGI_RECORDER_COST", "ASGI_RECORDER_PRICES")
_NEWEST = 1000
_UNPRICED = f"""
SELECT seq, fields, CAST(response AS BLOB), CAST(config AS BLOB) FROM exchanges
WHERE seq > ? AND {may_lack_price()} ORDER BY seq LIMIT 100
"""


def file_pricing() -> Pricing:
    return _pricing(tuple((name, os.environ[name]) for name in _VARIABLES if name in os.environ))


@functools.lru_cache(1)
def _pricing(variables: tuple[tuple[str, str], ...]) -> Pricing:
    with checking_settings():
        settings = read_settings(keywords(), dict(variables))
    return Pricing(settings.prices, settings.cost)


class Priced(Backend):
    """Before a database's backend among the bases. Its indexes find the records, and each is priced as it is read."""

    @abstractmethod
    def has_records_to_price(self) -> bool: ...

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        pricing, page = file_pricing(), self._unpriced.read(seqs, with_bodies)
        if not with_bodies and pricing.has_prices and any(one and is_unpriced(one.fields()) for one in page.values()):
            page = self._unpriced.read(seqs)  # a price needs the reply
        return {seq: stored and pricing.priced(stored) for seq, stored in page.items()}

    def columns(
        self, filter: Filter, state: State, low: Place, high: Place, names: Collection[str]
    ) -> Iterator[Columns]:
        if not self._needs_prices:
            yield from super().columns(filter, state, low, high, names)
            return
        for part in super().columns(filter, state, low, high, ["seq"]):
            yield self.columns_at(part["seq"], {"seq", *names})

    def columns_at(self, seqs: Sequence[int], names: Collection[str]) -> Columns:
        return Backend.columns_at(self, seqs, names) if self._needs_prices else super().columns_at(seqs, names)

    def aggregate(self, filter: Filter, state: State, low: Place, high: Place) -> Iterator[list[Group]]:
        aggregate = functools.partial(Backend.aggregate, self) if self._needs_prices else super().aggregate
        return aggregate(filter, state, low, high)

    def aggregate_by(
        self, grouping: Grouping, filter: Filter, state: State, low: Place, high: Place
    ) -> Iterator[list[Group]]:
        aggregate = functools.partial(Backend.aggregate_by, self) if self._needs_prices else super().aggregate_by
        return aggregate(grouping, filter, state, low, high)

    @property
    def _unpriced(self) -> Backend:
        return cast(Backend, super())

    @functools.cached_property
    def _needs_prices(self) -> bool:
        return self.has_records_to_price()


class PricedDatabase(Priced, SqliteBackend):
    def __init__(self, path: str) -> None:
        super().__init__(InputFile(path), Limits())
        self._path = path

    def has_records_to_price(self) -> bool:
        return needs_prices(self._path)


def needs_prices(path: str) -> bool:
    """Whether any record of a database has no cost, and could have one. Its reply decides, so each is tried."""
    pricing, file, seq = file_pricing(), InputFile(path), 0
    while pricing.has_prices:
        with file.connection() as db:
            page = db.execute(_UNPRICED, [seq]).fetchall()
            records = [Stored(orjson.loads(fields), b"", reply, config=config) for _, fields, reply, config in page]
        if not records:
            break
        if any(pricing.priced(stored) is not stored for stored in records):
            return True
        seq = page[-1][0]
    return False


def lacks_prices(path: str) -> bool:
    """Whether any of a database's newest records has tokens and no cost."""
    with InputFile(path).connection() as db:
        newest = f"SELECT cost, input_tokens FROM records ORDER BY seq DESC LIMIT {_NEWEST}"
        return bool(db.execute(f"SELECT 1 FROM ({newest}) WHERE cost IS NULL AND input_tokens > 0").fetchone())


def how_to_get_prices(is_service: bool) -> str:
    own = """'{"my-model*": {"input": 0.5, "output": 1.5}}', in dollars per million tokens"""
    if is_service:
        return f"For a price, start the service with cost=True (list prices), or with ASGI_RECORDER_PRICES={own}."
    listed = "" if file_pricing().uses_list else "unset ASGI_RECORDER_COST (list prices), or "
    return f"For a price, {listed}set ASGI_RECORDER_PRICES={own}."
