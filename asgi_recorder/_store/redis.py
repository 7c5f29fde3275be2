"""`redis_url`: one feed for many workers.

Records go to a stream in Redis. Reads are answered from a copy in this worker's memory, under Redis's sequence numbers,
which also serves during an outage. Media is not copied, and is read from Redis when somebody asks for it.

The layout is at the top of `redis.lua`. Users' streams outlive our releases: a change to it needs a new version
in the keys, and a reader for the old one.
"""

# A first connection would import this in our thread, and a child forked meanwhile would hang on it.
import contextlib
import encodings.idna  # noqa: F401
import hashlib
import math
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from asgi_recorder._build.importers import upgraded
from asgi_recorder._common import jsonlib
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._cost.fetched_again import CountedReplies
from asgi_recorder._cost.seen_elsewhere import RecentCalls
from asgi_recorder._record.erasure import KEPT_SECONDS
from asgi_recorder._record.filters import Filter, Place
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import Unread, as_lines, from_lines, most_kept
from asgi_recorder._settings import Settings
from asgi_recorder._store.backend import Backend, State, Unavailable
from asgi_recorder._store.media import read_list, write_list
from asgi_recorder._store.memory import MemoryBackend
from asgi_recorder._wire.stubs import Kept

with needs_extra("redis", "redis_url"):
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import Encoder, PythonRespSerializer  # type: ignore[attr-defined]
    from redis.retry import Retry

FORMAT_VERSION = 1

_SCRIPT = files(__package__).joinpath("redis.lua").read_bytes()
_TIMEOUT_SECONDS = 2.0
_PAGE_BYTES = 2 * 2**20
_PAGE_RECORDS = 200
_BODIES = ("request", "response", "error", "annotations", "config")


class _Stream(NamedTuple):
    """As the script tells of it."""

    epoch: str
    last_seq: int
    last_ms: int
    first_seq: int
    records: int
    bytes: int
    evicted: int
    dropped: int
    deletes: int
    now_ms: int
    media_bytes: int

    @property
    def last_id(self) -> str:
        return f"{self.last_ms}-{self.last_seq}"


class _OnePiece(PythonRespSerializer):
    """The client would send each long argument by itself, and wait up to 5 ms for the GIL after each."""

    def pack(self, *arguments: Any) -> list[bytes]:
        return [b"".join(super().pack(*arguments))]  # type: ignore[no-untyped-call]


class RedisBackend(Backend):
    name, title, is_shared, is_remote = "redis", "Redis", True, True

    def __init__(self, url: str, settings: Settings) -> None:
        try:
            self._client: Any = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                command_packer=_OnePiece(1024, Encoder("utf-8", "strict", False).encode),  # type: ignore[no-untyped-call]
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # does not connect, but refuses an unknown option
        except (ValueError, TypeError, redis.RedisError):
            # Neither the URL nor the client's words about it: both may hold the password.
            raise ValueError("asgi-recorder: redis_url must be a valid redis://, rediss:// or unix:// URL") from None
        pool.connection_kwargs["decode_responses"] = False
        self._script = self._client.register_script(_SCRIPT)
        self._prefix = f"{settings.redis_prefix}:v{FORMAT_VERSION}"
        self._name = secrets.token_hex(10)
        age = math.ceil((settings.max_age or 0) * 1000)
        self._limits = (settings.max_records, settings.max_bytes, settings.max_records_per_model or 0, age)
        self._known, self._batch = ("", 0), 1
        self._settings, self._copy, self._recent = settings, MemoryBackend(settings), RecentCalls()
        self._replies = CountedReplies()
        self._copied: _Stream | None = None
        """As it was when the copy was last whole."""

    def sync(self) -> State:
        self._copy.sync()  # its records expire in an outage too
        with _as_unavailable():
            stream = self._run("state")
            before = self._copied if self._copied and self._copied.epoch == stream.epoch else None
            copy = self._copy if before else MemoryBackend(self._settings)
            kept = self._numbers_in_redis() if before and before.deletes != stream.deletes else None
            if kept is not None or copy.sync().first_seq < stream.first_seq:
                for seq in copy.numbers(0, None):
                    if seq < stream.first_seq or (kept is not None and seq not in kept):
                        copy.remove(seq)
            copied_up_to = copy.sync().last_seq
            for seq, age, stored in self._entries(before.last_id if before else "0-0", stream):
                if seq > copied_up_to:
                    copy.put(seq, self._replies.count_once(self._recent.count_once(stored)), age)
        self._copy, self._copied, held = copy, stream, copy.sync()
        first_seq = held.first_seq if held.records else stream.last_seq + 1
        counts = held.records, held.bytes + stream.media_bytes, stream.evicted, stream.deletes, stream.dropped
        return State(stream.epoch, first_seq, stream.last_seq, *counts)

    def write(self, records: Sequence[Stored], lost: int, requests: Sequence[Stored] = ()) -> None:
        """The script passes over a batch whose number it has had, so one that is sent twice counts once."""
        arguments: list[Any] = [self._batch, lost, len(requests)]
        contents = {digest: content for stored in records for digest, content in stored.contents.items()}
        arguments.append(len(contents))
        for request in requests:
            arguments += (request.id, b"\n".join((request.head, request.annotations, request.error or b"")))
        for digest, content in contents.items():
            arguments += (digest, content)
        for stored in records:
            fields: list[Any] = ["fields", stored.head]
            for name in _BODIES:
                if (body := getattr(stored, name)) is not None:
                    fields += (name, body)
            model = hashlib.blake2b(stored.model.encode(), digest_size=8).hexdigest()
            media = write_list(stored.media) if stored.media else ""
            arguments += (stored.size, model, stored.cause_id or "", media, len(fields), *fields)
        with _as_unavailable():
            self._run("add", *arguments)
        self._batch += 1

    def delete(self, ids: Collection[str]) -> None:
        with _as_unavailable():
            self._run("delete", *(seq for _, seq in self.places(ids).values()))

    def add_unread(self, calls: Sequence[Stored]) -> None:
        """One more than are counted is kept, since its start tells from when the count is whole."""
        key, age = f"{self._prefix}:unread", self._settings.max_age
        with _as_unavailable():
            commands = self._client.pipeline(transaction=False).zadd(
                key, {as_lines(call): call.started_at for call in calls}
            )
            commands.zremrangebyrank(key, 0, -2 - most_kept(self._settings.max_bytes))
            if age:
                commands.zremrangebyscore(key, "-inf", time.time() - age).pexpire(key, math.ceil(age * 1000))
            with contextlib.suppress(redis.exceptions.OutOfMemoryError):  # records must not wait behind a count
                commands.execute()

    def delete_unread(self, ids: Collection[str]) -> None:
        key, wanted = f"{self._prefix}:unread", set(ids)
        with _as_unavailable():
            if found := [lines for lines in self._client.zrange(key, 0, -1) if from_lines(lines).id in wanted]:
                self._client.zrem(key, *found)

    def add_erasure(self, data: bytes) -> None:
        with _as_unavailable():
            self._run("erase", data, 2 * KEPT_SECONDS * 1000)

    def forget_erasures(self, until: int) -> None:
        with _as_unavailable():
            if old := self._client.zrangebyscore(key := f"{self._prefix}:erasures", 0, until):
                self._client.zrem(key, *old)

    @property
    def needs_tidying(self) -> bool:
        return self._copy.needs_tidying

    def numbers(self, after: int, limit: int | None) -> list[int]:
        return self._copy.numbers(after, limit)

    def places(self, ids: Collection[str]) -> dict[str, Place]:
        return self._copy.places(ids)

    def read(self, seqs: Sequence[int], with_bodies: bool = True) -> dict[int, Stored | None]:
        return self._copy.read(seqs)

    def media(self, seq: int, wanted: Collection[int]) -> list[Kept]:
        def read_contents(digests: list[str]) -> dict[str, bytes | None]:
            found = self._client.hmget(key, [f"content:{digest}" for digest in digests])
            return dict(zip(digests, found, strict=True))

        key = f"{self._prefix}:media"
        with _as_unavailable():
            return read_list(self._client.hget(key, f"list:{seq}"), wanted, read_contents)

    def requests(self, ids: Collection[str]) -> dict[str, Stored]:
        with _as_unavailable():
            found = self._client.hmget(f"{self._prefix}:requests", [f"request:{id}" for id in ids])
            return {request.id: request for request in map(_request, filter(None, found))}

    def all_requests(self) -> Iterator[Stored]:
        with _as_unavailable():
            for _, data in self._client.hscan_iter(f"{self._prefix}:requests", "request:*", _PAGE_RECORDS):
                yield _request(data)

    def unread(self, filter: Filter) -> Unread:
        key, most = f"{self._prefix}:unread", most_kept(self._settings.max_bytes)
        with _as_unavailable():
            commands = self._client.pipeline(transaction=False).zrangebyscore(key, filter.since, filter.until)
            found, beyond = commands.zrevrange(key, most, most, withscores=True).execute()
        return Unread(list(map(from_lines, found)), beyond[0][1] if beyond else -math.inf)

    def erasures(self, after: int) -> dict[int, bytes]:
        with _as_unavailable():
            found = self._client.zrangebyscore(f"{self._prefix}:erasures", f"({after}", "+inf", withscores=True)
        return {int(number): data for data, number in found}

    def unreached(self) -> list[str]:
        return ["redis"]

    def _numbers_in_redis(self) -> set[int]:
        return {int(seq) for _, seq in self._client.zrange(f"{self._prefix}:index", 0, -1, withscores=True)}

    def _entries(self, after: str, stream: _Stream) -> Iterator[tuple[int, float, Stored]]:
        """The number, age in seconds and record of each after an id, up to the last one of `stream`."""
        count = min(_PAGE_RECORDS, 1 + _PAGE_BYTES * stream.records // max(stream.bytes, 1))
        key = f"{self._prefix}:records"
        while after != stream.last_id and (page := self._client.xrange(key, f"({after}", stream.last_id, count)):
            for id, fields in page:
                after = id.decode()
                milliseconds, seq = map(int, after.split("-"))
                if stored := _record(fields):
                    yield seq, (stream.now_ms - milliseconds) / 1000, stored

    def _run(self, action: str, *arguments: Any) -> _Stream:
        names = ("records", "index", "models", "meta", f"writer:{self._name}", "requests", "media", "with_media")
        keys = [f"{self._prefix}:{name}" for name in (*names, "erasures")]
        is_primary = False
        try:
            given: list[Any] = [action, *self._known, secrets.token_hex(6), *self._limits, *arguments]
            is_primary, epoch, *numbers = self._script(keys, given)
        finally:
            # After a failover, the address may lead to another server than the open connections do.
            if not is_primary:
                self._client.connection_pool.disconnect(inuse_connections=False)
        stream = _Stream(epoch.decode(), *numbers)
        self._known = (stream.epoch, stream.last_seq)
        return stream


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only the error's type, since its words may hold the URL.
        raise Unavailable(f"it failed with {type(error).__name__}", is_temporary=True) from None


def _request(data: bytes) -> Stored:
    head, annotations, error = data.split(b"\n", 2)
    return Stored(jsonlib.loads_object(head), error=error or None, annotations=annotations)


def _record(fields: dict[bytes, bytes]) -> Stored | None:
    """`None` for an entry that something else wrote."""
    try:
        bodies = {name: fields.get(name.encode()) for name in ("response", "error", "config")}
        head = jsonlib.loads_object(fields[b"fields"])
        return upgraded(Stored(head, fields[b"request"], annotations=fields[b"annotations"], **bodies))
    except (KeyError, TypeError):
        return None
