"""Why the server cannot be used, in our own words. Those of the server and of libpq may quote the URL or a record."""

from enum import StrEnum

import psycopg

from asgi_recorder._store.backend import Unavailable


class Cause(StrEnum):
    UNREACHABLE = "the server cannot be reached"
    NO_ANSWER = "the server does not answer in time"
    STARTING = "the server is starting or stopping"
    BAD_LOGIN = "the server refuses the user or the password"
    NO_DATABASE = "the server has no such database"
    BAD_TLS = "no TLS connection can be made as the URL asks"
    TOO_MANY_CONNECTIONS = "the server allows no more connections"
    NOT_ALLOWED = "the user lacks a right. It must own the schema asgi_recorder, or be allowed to create it"
    READ_ONLY = "the server is read-only"
    FULL = "the server's disk is full"
    LOCKED = "it is locked by another program"
    NO_TABLES = "it has no tables of asgi-recorder"
    NEWER = "a later release of asgi-recorder has changed its tables, so it is left as it is"
    BAD_ENCODING = "its encoding must be UTF8"
    UNREADABLE = "a record in it cannot be read"


_BY_CODE = {
    "25006": Cause.READ_ONLY,
    "3F000": Cause.NO_TABLES,
    "42501": Cause.NOT_ALLOWED,
    "42883": Cause.NO_TABLES,
    "42P01": Cause.NO_TABLES,
    "53100": Cause.FULL,
    "55P03": Cause.LOCKED,
    "57014": Cause.NO_ANSWER,
    "57P01": Cause.STARTING,
}
_BY_WORDS = {
    "timeout expired": Cause.NO_ANSWER,
    "authentication failed": Cause.BAD_LOGIN,
    "no password supplied": Cause.BAD_LOGIN,
    "pg_hba.conf": Cause.BAD_LOGIN,
    'role "': Cause.BAD_LOGIN,
    'database "': Cause.NO_DATABASE,
    "no such database": Cause.NO_DATABASE,
    "the database system is": Cause.STARTING,
    "certificate": Cause.BAD_TLS,
    "does not support SSL": Cause.BAD_TLS,
}
"""libpq gives no code for a connection that failed."""
_WORDS_FOR_TOO_MANY = ("too many c", "connection slots", "no more connections")
_CLASSES_OF_BAD_DATA = ("22", "23", "54")
"""The same records would fail again. With any other error they wait, since somebody may put it right."""


def because_of(error: psycopg.Error) -> Unavailable:
    if code := error.sqlstate:
        cause = _BY_CODE.get(code) or f"the server failed with {type(error).__name__} ({code})"
        return Unavailable(cause, is_temporary=not code.startswith(_CLASSES_OF_BAD_DATA))
    if any(words in str(error) for words in _WORDS_FOR_TOO_MANY):
        return Unavailable(Cause.TOO_MANY_CONNECTIONS, is_temporary=True)
    causes = (cause for words, cause in _BY_WORDS.items() if words in str(error))
    return Unavailable(next(causes, Cause.UNREACHABLE), is_temporary=True)
