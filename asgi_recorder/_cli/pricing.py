"""Prices for the records of files that were stored with no cost, the same for every command."""

import functools
import os

from asgi_recorder._cli.databases import is_database, naming_problems
from asgi_recorder._cli.serving import checking_settings, keywords
from asgi_recorder._cost.late_prices import Pricing
from asgi_recorder._settings import read_settings
from asgi_recorder._store.sqlite.file import DatabaseFile
from asgi_recorder._store.sqlite.reading import read_records

_VARIABLES = ("ASGI_RECORDER_COST", "ASGI_RECORDER_PRICES")
_MAX_KINDS = 256
_NEWEST = 1000


def file_pricing() -> Pricing:
    return _pricing(tuple((name, os.environ[name]) for name in _VARIABLES if name in os.environ))


@functools.lru_cache(1)
def _pricing(variables: tuple[tuple[str, str], ...]) -> Pricing:
    with checking_settings():
        settings = read_settings(keywords(), dict(variables))
    return Pricing(settings.prices, settings.cost)


def can_read_in_place(paths: tuple[str, ...]) -> bool:
    """Whether they are one database that has every cost that it could have.

    Of each model's records with no cost, the first and the last are tried.
    """
    if len(paths) != 1 or not is_database(paths[0]):
        return False
    if not (pricing := file_pricing()).has_prices:
        return True
    file = DatabaseFile(paths[0], is_read_only=True)
    with naming_problems(paths[0]), file.connection() as db:
        kinds = db.execute(
            f"""SELECT min(seq), max(seq) FROM records WHERE cost IS NULL AND (input_tokens > 0 OR output_tokens > 0)
            GROUP BY +model, api, state LIMIT {_MAX_KINDS + 1}"""
        ).fetchall()
        tried = (read_records(db, [seq])[seq] for kind in kinds for seq in set(kind))
        return len(kinds) <= _MAX_KINDS and all(one is None or pricing.priced(one) is one for one in tried)


def lacks_prices(path: str) -> bool:
    """Whether any of a database's newest records has tokens and no cost."""
    file = DatabaseFile(path, is_read_only=True)
    with naming_problems(path), file.connection() as db:
        newest = f"SELECT cost, input_tokens FROM records ORDER BY seq DESC LIMIT {_NEWEST}"
        return bool(db.execute(f"SELECT 1 FROM ({newest}) WHERE cost IS NULL AND input_tokens > 0").fetchone())


def how_to_get_prices(is_service: bool) -> str:
    own = """'{"my-model*": {"input": 0.5, "output": 1.5}}', in dollars per million tokens"""
    if is_service:
        return f"For a price, start the service with cost=True (list prices), or with ASGI_RECORDER_PRICES={own}."
    listed = "" if file_pricing().uses_list else "unset ASGI_RECORDER_COST (list prices), or "
    return f"For a price, {listed}set ASGI_RECORDER_PRICES={own}."
