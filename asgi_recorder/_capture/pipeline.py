"""The way of an ended exchange: `Captured`, `Stored`, `redact`, `redact_text`, then the outputs and the store.

Where nothing needs the record yet, the store gets the `Captured` as it is.
"""

from collections.abc import Callable, Sequence

from asgi_recorder._build.annotations import take_config
from asgi_recorder._build.build import build_record, run_id_after_redact, without_bodies, without_text
from asgi_recorder._build.redact_text import RedactText, with_text_redacted
from asgi_recorder._common import jsonlib
from asgi_recorder._outputs.base import Origin, Output
from asgi_recorder._record.captured import Captured, Decoded
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.own_work import is_own_work
from asgi_recorder._settings import Redact, Settings, unchanged
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._store.hub import Hub


class Pipeline:
    def __init__(
        self, settings: Settings, store: BufferedStore, outputs: Sequence[Output], hub: Hub, faults: Faults
    ) -> None:
        self.outputs = outputs
        self._store, self._hub, self._faults = store, hub, faults
        self._redact, self._keeps_bodies, self._limit = settings.redact, settings.record_bodies, settings.body_limit
        self._redact_text = settings.redact_text
        self.works_in_batches = settings.cost or (bool(store.queue) and not settings.redact)
        """Whether every exchange should come from the recorder's thread: list prices are slow, and a queue can wait."""
        self._context = settings.build_context
        self.is_unwanted: Callable[[Stored], bool] | None = None
        """For what can be told only from a whole record. It is asked only where there is an output."""
        self._is_metered = any(output.counts_every_exchange for output in outputs)

    def accept(self, captured: Captured, origin: Origin | None, is_deleted: bool, may_block: bool) -> bool:
        """False, with nothing done, asks for the call again from a thread that may block."""
        if captured.is_heavy and not may_block:
            return False
        stored = build_record(captured, self._limit, self._context, is_kept=False)
        if self.is_unwanted and self.is_unwanted(stored):
            return True
        whole, stored = stored, stored if self._keeps_bodies else without_bodies(stored)
        is_sampled = origin is None or origin.is_sampled
        kept = None if not is_sampled else self._redacted(stored, captured) if self._redact else stored
        if kept and not isinstance(captured.request, Decoded) and captured.request:
            kept.share_request(captured.request[1])
        metered = kept or (self._bare(stored) if self._redact and origin else stored)
        metered = self._context.metered.count_once(metered, whole, captured) if self._is_metered else metered
        kept = kept and self._context.kept.count_once(kept, whole, captured)
        if origin:
            self._write_outputs(kept, metered, origin)
        if kept and not is_deleted:
            self._store.add(kept, may_block)
        return True

    def record_so_far(self, captured: Captured) -> Stored:
        """Of an exchange in flight, as far as it may be shown."""
        stored = build_record(captured, self._limit, self._context)
        return self._bare(stored) if self._redact else stored if self._keeps_bodies else without_bodies(stored)

    def _redacted(self, stored: Stored, captured: Captured) -> Stored | None:
        try:
            kept: Stored | None = stored
            if self._redact and self._redact is not unchanged:
                kept = self._after_redact(stored, captured, self._redact)
            if kept is None:
                self._faults.count("redact")
            return self._after_redact_text(kept, self._redact_text) if kept and self._redact_text else kept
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

    def _after_redact_text(self, stored: Stored, redact_text: RedactText) -> Stored:
        token = is_own_work.set(True)
        try:
            return with_text_redacted(stored, redact_text, self._limit, self._context.run_ids.digest)
        finally:
            is_own_work.reset(token)

    def _bare(self, stored: Stored) -> Stored:
        """Of a record that is in flight or dropped. Its path and its model's name are the client's text too."""
        bare = without_text(stored)
        try:
            return self._after_redact_text(bare, self._redact_text) if self._redact_text else bare
        except Exception:
            blank = {"model": "unknown", "url": "", "upstream": None, "usage": None, "finish_reason": None}
            return Stored(bare.fields() | blank, b"", bare.response, bare.error and b'{"error":{}}')

    def _write_outputs(self, kept: Stored | None, metered: Stored, origin: Origin) -> None:
        if kept:
            for collect in origin.collectors:
                collect(kept)
        for output in self.outputs:
            try:
                if sent := metered if output.counts_every_exchange else kept:
                    output.send(sent, origin)
            except Exception as error:
                self._faults.report("internal", error)
