"""Makes the record of an exchange: `Stored`, `redact`, `redact_text`, then the outputs and the store. Calls block."""

from collections.abc import Sequence
from itertools import zip_longest

from asgi_recorder._apis import OTHER
from asgi_recorder._build.annotations import take_config
from asgi_recorder._build.build import build_record, run_id_after_redact, without_bodies, without_text
from asgi_recorder._build.redact_text import with_text_redacted
from asgi_recorder._common import jsonlib
from asgi_recorder._cost.seen_twice import Ledger
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.captured import Captured, Decoded
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.own_work import is_own_work
from asgi_recorder._settings import Redact, Settings, unchanged
from asgi_recorder._store.buffered import BufferedStore


class Pipeline:
    def __init__(self, settings: Settings, store: BufferedStore, outputs: Sequence[Output], faults: Faults) -> None:
        self.outputs, self._store, self._faults = outputs, store, faults
        self._redact, self._redact_text = settings.redact, settings.redact_text
        self._keeps_bodies, self._limit = settings.record_bodies, settings.body_limit
        self._context = settings.build_context
        self.is_metered = any(output.counts_every_exchange for output in outputs)
        self._directions: set[bool] = set()
        """Whether exchanges have been outbound. A call can be seen twice only once there have been both kinds."""
        # Metrics and spans count also what sampling or `redact` dropped.
        self._kept, self._metered = Ledger(), Ledger()

    def note(self, captured: Captured) -> None:
        """In the request's own context: when it starts, and again when its reply does."""
        self._directions.add(captured.is_outbound)
        if self.outputs:
            pairs = zip_longest(self.outputs, captured.contexts)
            captured.contexts = [output.context(known, captured.request_headers) for output, known in pairs]

    def process(self, captured: Captured, request: Decoded, response: Decoded, may_wait: bool) -> None:
        """`may_wait`: for room in a shared store's queue."""
        whole = build_record(captured, request, response, self._limit, self._context)
        if captured.needs_known_api and whole.fields()["api"] == OTHER.name:
            return
        stored = whole if self._keeps_bodies else without_bodies(whole)
        kept = self._redacted(stored, captured) if captured.is_sampled else None
        metered = (kept or self._bare(stored)) if self.is_metered else None
        if len(self._directions) > 1:
            reply = response.value if type(response.value) is dict else {}
            kept = kept and self._kept.count_once(kept, whole, captured, reply)
            metered = metered and self._metered.count_once(metered, whole, captured, reply)
        for output, context in zip(self.outputs, captured.contexts, strict=True):
            try:
                if sent := metered if output.counts_every_exchange else kept:
                    output.send(sent, context)
            except Exception as error:
                self._faults.report("internal", error)
        if kept:
            for collect in captured.collectors:
                collect(kept)
            if not captured.is_deleted:
                self._store.add(kept, may_wait)

    def record_so_far(self, captured: Captured, request: Decoded, response: Decoded) -> Stored:
        """Of an exchange in flight, as far as it may be shown."""
        stored = build_record(captured, request, response, self._limit, self._context)
        return self._bare(stored if self._keeps_bodies else without_bodies(stored))

    def refresh_outputs(self) -> None:
        try:
            for output in self.outputs:
                output.refresh()
        except Exception as error:
            self._faults.log("an output could not be refreshed", error)

    def _redacted(self, stored: Stored, captured: Captured) -> Stored | None:
        try:
            if not self._redact or self._redact is unchanged:
                return self._after_redact_text(stored)
            if kept := self._after_redact(stored, captured, self._redact):
                return self._after_redact_text(kept)
            self._faults.count("redact")
        except Exception as error:
            self._faults.report("redact", error)
        return None

    def _after_redact(self, stored: Stored, captured: Captured, redact: Redact) -> Stored | None:
        token = is_own_work.set(True)
        try:
            original = stored.to_record()
            if original.annotations:
                original.annotations = jsonlib.loads_exact(stored.annotations.decode())
            if stored.config:
                original.annotations["config"] = jsonlib.loads_exact(stored.config.decode())
            run_id, had = original.run_id, (original.annotations.get("run_id"), original.request)
            if (record := redact(original)) is None:
                return None
            record.id, record.annotations = stored.id, dict(record.annotations or {})
            if run_id and record.run_id == run_id and had != (record.annotations.get("run_id"), record.request):
                record.run_id = run_id_after_redact(record, captured, self._context.run_ids)
            config = take_config(record.annotations)
            return Stored.from_record(record, self._limit, config)
        finally:
            is_own_work.reset(token)

    def _after_redact_text(self, stored: Stored) -> Stored:
        if not self._redact_text:
            return stored
        token = is_own_work.set(True)
        try:
            return with_text_redacted(stored, self._redact_text, self._limit, self._context.run_ids.digest)
        finally:
            is_own_work.reset(token)

    def _bare(self, stored: Stored) -> Stored:
        """Of a record that `redact` has not passed. Its path and its model's name are the client's text too."""
        if not self._redact:
            return stored
        bare = without_text(stored)
        try:
            return self._after_redact_text(bare)
        except Exception:
            blank = {"model": "unknown", "url": "", "upstream": None, "usage": None, "finish_reason": None}
            return Stored(bare.fields() | blank, b"", bare.response, bare.error and b'{"error":{}}')
