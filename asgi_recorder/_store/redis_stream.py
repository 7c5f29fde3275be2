"""The shared records as Redis holds them. Every call blocks, and raises what the client raises.

The layout is at the top of `redis.lua`. Users' streams outlive our releases: a change to it needs a new version
in the keys, and a reader for the old one.
"""

# A first connection would import this in our thread, and a child forked meanwhile would hang on it.
import encodings.idna  # noqa: F401
import hashlib
import math
import secrets
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

from asgi_recorder._build.importers import upgraded
from asgi_recorder._common import jsonlib
from asgi_recorder._common.extras import needs_extra
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.process import process
from asgi_recorder._settings import Settings

with needs_extra("redis", "redis_url"):
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import Encoder, PythonRespSerializer  # type: ignore[attr-defined]
    from redis.retry import Retry

FORMAT_VERSION = 1

_SCRIPT = files(__package__).joinpath("redis.lua").read_bytes()
_TIMEOUT_SECONDS = 2.0
_WAIT_MILLISECONDS = 1000
_PAGE_BYTES = 2 * 2**20
_PAGE_RECORDS = 200
_BODIES = ("request", "response", "error", "annotations", "config")


class State(NamedTuple):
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

    @property
    def last_id(self) -> str:
        return f"{self.last_ms}-{self.last_seq}"


class _OnePiece(PythonRespSerializer):
    """The client would send each long argument by itself, and wait up to 5 ms for the GIL after each."""

    def pack(self, *arguments: Any) -> list[bytes]:
        return [b"".join(super().pack(*arguments))]  # type: ignore[no-untyped-call]


class RedisStream:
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
        self._name = secrets.token_hex(4)
        age = math.ceil((settings.max_age or 0) * 1000)
        self._limits = (settings.max_records, settings.max_bytes, settings.max_records_per_model or 0, age)
        self._known = ("", 0)

    def state(self) -> State:
        return self._run("state")

    def add(self, batch: int, records: list[Stored], lost: int) -> State:
        """A `batch` number that is not above the last one does nothing, so a call may be repeated."""
        arguments: list[Any] = [batch, lost]
        for stored in records:
            fields: list[Any] = ["fields", stored.head]
            for name in _BODIES:
                if (body := getattr(stored, name)) is not None:
                    fields += (name, body)
            model = hashlib.blake2b(stored.model.encode(), digest_size=8).hexdigest()
            arguments += (stored.size, model, len(fields), *fields)
        return self._run("add", *arguments)

    def delete(self, seqs: list[int]) -> None:
        """With none, it still counts as a deletion, which may have been of records in flight."""
        for start in range(0, len(seqs) or 1, 5 * _PAGE_RECORDS):
            self._run("delete", *seqs[start : start + 5 * _PAGE_RECORDS])

    def seqs(self) -> set[int]:
        return {int(seq) for _, seq in self._client.zrange(f"{self._prefix}:index", 0, -1, withscores=True)}

    def pages(self, after: str, state: State) -> Iterator[list[tuple[int, float, Stored]]]:
        """The number, age in seconds and record of each entry after an id, up to the last one of `state`."""
        count = min(_PAGE_RECORDS, 1 + _PAGE_BYTES * state.records // max(state.bytes, 1))
        while after != state.last_id:
            entries = self._client.xrange(f"{self._prefix}:records", f"({after}", state.last_id, count)
            if not entries:
                return
            page = []
            for id, fields in entries:
                after = id.decode()
                milliseconds, seq = map(int, after.split("-"))
                if stored := _record(fields):
                    page.append((seq, (state.now_ms - milliseconds) / 1000, stored))
            yield page

    def wait(self, after: str) -> None:
        """Returns when there is an entry after this id, or in a second."""
        self._client.xread({f"{self._prefix}:records": after}, count=1, block=_WAIT_MILLISECONDS)

    def _run(self, action: str, *arguments: Any) -> State:
        names = ("records", "index", "models", "meta", f"writer:{process.prefix}.{self._name}")
        keys = [f"{self._prefix}:{name}" for name in names]
        is_primary = False
        try:
            given: list[Any] = [action, *self._known, secrets.token_hex(6), *self._limits, *arguments]
            is_primary, epoch, *numbers = self._script(keys, given)
        finally:
            # After a failover, the address may lead to another server than the open connections do.
            if not is_primary:
                self._client.connection_pool.disconnect(inuse_connections=False)
        state = State(epoch.decode(), *numbers)
        self._known = (state.epoch, state.last_seq)
        return state


def _record(fields: dict[bytes, bytes]) -> Stored | None:
    """`None` for an entry that something else wrote."""
    try:
        bodies = {name: fields.get(name.encode()) for name in ("response", "error", "config")}
        head = jsonlib.loads_object(fields[b"fields"])
        return upgraded(Stored(head, fields[b"request"], annotations=fields[b"annotations"], **bodies))
    except (KeyError, TypeError):
        return None
