"""Which backend the settings ask for. One that needs an extra is imported only then."""

from asgi_recorder._common.extras import needs_extra
from asgi_recorder._common.postgres_url import PostgresUrl
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend
from asgi_recorder._store.memory import MemoryBackend


def open_backend(settings: Settings, is_read_only: bool = False) -> Backend:
    if settings.redis_url:
        from asgi_recorder._store.redis import RedisBackend

        return RedisBackend(settings.redis_url, settings)
    if isinstance(settings.database, PostgresUrl):
        with needs_extra("postgres", "a postgresql:// database"):
            from asgi_recorder._store.postgres.backend import PostgresBackend

        return PostgresBackend(settings.database, settings, is_read_only)
    if settings.database:
        from asgi_recorder._store.sqlite.backend import SqliteBackend
        from asgi_recorder._store.sqlite.file import DatabaseFile
        from asgi_recorder._store.sqlite.writing import Limits

        limits = Limits(settings.database_max_bytes, settings.max_age, settings.max_records_per_model)
        return SqliteBackend(DatabaseFile(settings.database, is_read_only), limits, settings.max_records)
    return MemoryBackend(settings)
