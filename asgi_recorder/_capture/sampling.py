"""Which exchanges `sample_rate` keeps: whole runs, and every failure.

The hash of a run's id decides, so that all workers agree. A conversation with no run id is known by its first question,
or better, by the reply that it continues. Calls that are not chosen wait until their request ends, so that a request in
which anything fails is kept whole.
"""

import random
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from asgi_recorder._build.media import CutMedia
from asgi_recorder._conversations.digest import digest_of
from asgi_recorder._conversations.fingerprints import hash_json
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._record.captured import Captured, Served
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.process import renew_after_fork
from asgi_recorder._settings import Settings

_MAX_REMEMBERED = 20_000
_PARSED_SIZE = 3
"""How many times its record's size an exchange takes with its reply parsed."""

# A generator of our own leaves the sequence of a host that seeds `random` as it was, and forks safely.
_chance = random.SystemRandom().random


class Made(NamedTuple):
    """An exchange whose record has been made, before `redact`."""

    captured: Captured
    whole: Stored
    reply: dict[str, Any]
    media: CutMedia

    @property
    def size(self) -> int:
        return _PARSED_SIZE * self.whole.size + self.media.size


class Sampler:
    def __init__(self, settings: Settings) -> None:
        self.rate, self._run_ids = settings.sample_rate, settings.build_context.run_ids
        self._max_bytes = settings.max_bytes // 4
        self._empty()
        renew_after_fork(self._empty)

    def _empty(self) -> None:
        self._lock, self._scanner = threading.Lock(), Scanner()
        self._decided: OrderedDict[int, bool] = OrderedDict()
        """By the hashes of recent first questions and replies."""
        self._waiting: OrderedDict[Served, list[Made]] = OrderedDict()
        self._bytes = 0

    def guess(self, annotations: bytes, captured: Captured) -> bool:
        """When an exchange begins, whether to show it in flight."""
        run_id = self._run_ids.find_unread(annotations, captured)
        return self._chooses(run_id) if run_id else _chance() < self.rate

    def admit(self, made: Made) -> list[Made]:
        """Those to keep now. Any that have waited come before this one."""
        if self.rate in (0, 1):
            return [made] if self.rate else []
        fields, served = made.whole.fields(), made.captured.served
        is_chosen = self._chooses(run_id) if (run_id := fields["run_id"]) else self._chooses_conversation(made)
        has_failed = fields["state"] == "failed"
        with self._lock:
            if served and (has_failed or served.has_failure):
                served.has_failure = True
                return [*self._take(served), made if is_chosen else _for_failure(made)]
            if served and not (is_chosen or served.is_settled):
                self._hold(served, made)
        return [made] if is_chosen else [_for_failure(made)] if has_failed else []

    def settle(self, served: Served, has_failed: bool) -> list[Made]:
        """When a request has ended. Gives its calls that are now to be kept."""
        with self._lock:
            served.is_settled, served.has_failure = True, served.has_failure or has_failed
            waiting = self._take(served)
        return waiting if served.has_failure else []

    def _chooses(self, key: str | int) -> bool:
        return hash_json(key) % 2**32 < self.rate * 2**32

    def _chooses_conversation(self, made: Made) -> bool:
        if caller := made.whole.fields().get("called_by"):
            with self._lock:
                return self._decided.get(hash_json(caller), made.captured.is_sampled)
        digest = digest_of(made.whole, self._scanner)
        prompt = digest.prompt
        said = [group for group in prompt.recent if group.is_said][-1:]
        continued = [prompt.previous_reply_id, *(key for group in said for key in (group.context, group.gist))]
        groups = self._scanner.scan(prompt.history.dialect, made.whole.request).groups if prompt.recent else None
        opening = groups.contexts[0] if groups else None
        with self._lock:
            is_chosen = next((self._decided[key] for key in continued if key in self._decided), None)
            if is_chosen is None:
                # Many users open alike, and one hash would keep them all or none.
                is_common = opening is None or (not said and opening in self._decided)
                is_chosen = made.captured.is_sampled if is_common else self._chooses(opening or 0)
            replies = [key for reply in digest.replies for key in (reply.context, reply.said.gist)]
            for key in filter(None, [opening, digest.reply_id, hash_json(made.whole.id), *replies] if replies else []):
                self._decided.pop(key, None)
                self._decided[key] = is_chosen
            while len(self._decided) > _MAX_REMEMBERED:
                self._decided.popitem(last=False)
        return is_chosen

    def _hold(self, served: Served, made: Made) -> None:
        self._waiting.setdefault(served, []).append(made)
        self._bytes += made.size
        while self._bytes > self._max_bytes:
            oldest = next(iter(self._waiting))
            self._take(oldest)
            oldest.has_lost_calls = True

    def _take(self, served: Served) -> list[Made]:
        waiting = self._waiting.pop(served, [])
        self._bytes -= sum(made.size for made in waiting)
        return list(map(_for_failure, waiting))


def _for_failure(made: Made) -> Made:
    """The rest of a run that was not chosen is dropped, unless the run is no more than this request."""
    fields, captured = made.whole.fields(), made.captured
    request_id = captured.cause.id if captured.cause else captured.id
    if captured.served and fields["run_id"] == request_id and not captured.served.has_lost_calls:
        return made
    return made._replace(whole=made.whole.with_fields(fields | {"partial_run": True}))
