"""The connections of one process to the server. Every call blocks, and none for ever.

Nothing is kept in a session: no prepared statement, no setting and no lock outlasts a transaction. So a pooler such as
PgBouncer may give each transaction another of its connections.
"""

import contextlib

# A first connection would import this in our thread, and a child forked meanwhile would hang on it.
import encodings.idna  # noqa: F401
import threading
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._store.backend import Unavailable
from asgi_recorder._store.postgres.problems import Cause, because_of
from asgi_recorder._store.postgres.text import loads

T = TypeVar("T")

MAX_CONNECTIONS = 3
ANSWER_SECONDS = 15.0

_SPARE_SECONDS = 1.0
"""All connections but one are closed when they have not been used for this long."""
_DEFAULTS = {"connect_timeout": 3, "keepalives_idle": 30, "fallback_application_name": "asgi-recorder"}
_SETTINGS = {
    "search_path": "asgi_recorder",
    "statement_timeout": "'14s'",
    "idle_in_transaction_session_timeout": "'10s'",
    "extra_float_digits": "1",
    "jit": "off",
}
"""Of each transaction. A worker that stops in the middle of one must not keep its locks."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    seconds = ANSWER_SECONDS
    """How long the server may be silent."""
    used_at = 0.0

    def rows(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.execute(statement, parameters, binary=True).fetchall()

    def value(self, statement: str, *parameters: Any) -> Any:
        return self.rows(statement, *parameters)[0][0]

    def json(self, query: str, *parameters: Any) -> Any:
        """Of a query for one JSON value, which is quicker to take than many rows."""
        return loads(self.value(f"SELECT textsend(({query})::text)", *parameters))

    def wait(self, gen: Generator[Any, Any, T], *arguments: Any, **keywords: Any) -> T:
        """psycopg would wait without end for a server that has stopped. It resumes `gen` ten times a second."""

        def while_it_answers() -> Generator[Any, Any, T]:
            try:
                wanted, heard_at = next(gen), monotonic()
                while (ready := (yield wanted)) or monotonic() - heard_at < self.seconds:
                    wanted = gen.send(ready)
                    heard_at = monotonic() if ready else heard_at
            except StopIteration as done:
                result: T = done.value
                return result
            raise psycopg.OperationalError("timeout expired")

        return super().wait(while_it_answers(), *arguments, **keywords)

    def __del__(self, *_: Any) -> None:
        """A recorder need not be closed. libpq then ends the session, but not one that a forked child inherited."""


class Server:
    def __init__(self, url: PostgresUrl, prepare: Callable[[Connection], None]) -> None:
        """It does not connect yet. `prepare` is given the first connection, and the next after the tables have gone."""
        self.url, self._prepare, self._is_prepared = url, prepare, False
        if (given := _parameters_of(url)) is None:
            advice = "Percent-encode a special character in its password"
            raise ValueError(f"asgi-recorder: database must be a valid postgresql:// URL. {advice}")
        self._defaults = {name: value for name, value in _DEFAULTS.items() if name not in given}
        self._changed = threading.Condition()
        self._idle: list[Connection] = []
        self._count, self._most = 0, MAX_CONNECTIONS
        self._outage: str | None = None

    @contextlib.contextmanager
    def connection(self, is_probe: bool = False, seconds: float = ANSWER_SECONDS) -> Iterator[Connection]:
        """Each statement is a transaction. In an outage only a probe tries the server, and all else fails at once."""
        if self._outage and not is_probe:
            raise Unavailable(self._outage, is_temporary=True)
        db = None
        try:
            db = self._take(seconds)
            db.seconds = ANSWER_SECONDS
            if not self._is_prepared:
                self._prepare(db)
            db.seconds, self._is_prepared, self._outage = seconds, True, None
            yield db
            return
        except psycopg.Error as error:
            problem = because_of(error)
            self._note(problem, db, has_answered=bool(error.sqlstate))
        finally:
            if db:
                self._give_back(db)
        raise problem  # not in the handler, where it would hold the error as its context

    @contextlib.contextmanager
    def transaction(self, is_writing: bool = False, **settings: str) -> Iterator[Connection]:
        """One that only reads sees the tables as they were at one moment."""
        with self.connection() as db, transaction(db, is_writing, **settings):
            yield db

    @property
    def has_spares(self) -> bool:
        return self._count > 1

    def close_idle(self, keeps_one: bool) -> None:
        with self._changed:
            spares = [db for db in self._idle[:-1] if monotonic() - db.used_at > _SPARE_SECONDS]
            for db in spares if keeps_one else list(self._idle):
                self._idle.remove(db)
                self._count -= 1
                db.close()
            self._most = MAX_CONNECTIONS
            self._changed.notify_all()

    def _take(self, seconds: float) -> Connection:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._idle or self._count < self._most, seconds):
                    raise Unavailable(Cause.NO_ANSWER, is_temporary=True)
                db = self._idle.pop() if self._idle else None
                self._count += db is None
            if db and not _is_open(db):
                self._give_back(db)
            elif db := db or self._connect():
                return db

    def _connect(self) -> Connection | None:
        """`None` if the server allows no more, and this process has one that it can wait for."""
        try:
            options: dict[str, Any] = self._defaults | {"client_encoding": "UTF8"}
            return Connection.connect(self.url.with_password, autocommit=True, prepare_threshold=None, **options)
        except BaseException as error:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()
                is_refused = isinstance(error, psycopg.Error) and because_of(error).cause is Cause.TOO_MANY_CONNECTIONS
                if not (is_refused and self._count):
                    raise
                self._most = self._count
            return None

    def _give_back(self, db: Connection) -> None:
        with self._changed:
            if db.info.transaction_status == TransactionStatus.IDLE:
                db.used_at = monotonic()
                self._idle.append(db)
            else:
                db.close()
                self._count -= 1
            self._changed.notify_all()

    def _note(self, problem: Unavailable, db: Connection | None, has_answered: bool) -> None:
        if problem.cause is Cause.NO_TABLES:
            self._is_prepared = False
        if not has_answered:
            self._outage = problem.cause
        if db and db.info.transaction_status == TransactionStatus.ACTIVE:
            with contextlib.suppress(psycopg.Error):  # or each try would leave a session waiting for the same lock
                db.cancel_safe(timeout=1)
        if db and problem.cause is Cause.READ_ONLY:  # after a failover, a new connection may lead to the primary
            db.close()
        if problem.cause is Cause.READ_ONLY or not has_answered:
            self.close_idle(keeps_one=False)


@contextlib.contextmanager
def transaction(db: Connection, is_writing: bool, **settings: str) -> Iterator[None]:
    """After an error it is left open, so that its connection is closed."""
    mode = "READ COMMITTED" if is_writing else "REPEATABLE READ READ ONLY"
    changes = "".join(f"; SET LOCAL {name} = {value}" for name, value in (_SETTINGS | settings).items())
    db.execute(f"BEGIN ISOLATION LEVEL {mode}{changes}")
    yield
    db.execute("COMMIT")


def _parameters_of(url: PostgresUrl) -> dict[str, Any] | None:
    try:
        given = conninfo_to_dict(url.with_password)
    except (psycopg.Error, ValueError):
        return None
    # libpq ends a password at an `@` or a `/`. It would then send the rest of it to a name server, as the host.
    has_plain_ports = all(port.isdigit() for port in str(given.get("port", "")).split(",") if port)
    has_plain_place = "@" not in f"{given.get('host', '')}{given.get('dbname', '')}"
    return given if has_plain_ports and has_plain_place else None


def _is_open(db: Connection) -> bool:
    """A server that has ended the session has sent a message, and then closed the socket."""
    try:
        db.pgconn.consume_input()
        db.pgconn.consume_input()
    except psycopg.Error:
        db.close()
    return not db.closed
