"""What may be kept or shown of a record: `record_bodies`, `redact`, `redact_text`, and then its `labels`."""

from asgi_recorder._build.annotations import take_config
from asgi_recorder._build.build import run_id_after_redact, with_labels, without_bodies, without_text
from asgi_recorder._build.redact_text import with_text_redacted
from asgi_recorder._common import jsonlib
from asgi_recorder._record.captured import Captured
from asgi_recorder._record.record import Stored
from asgi_recorder._runtime.log import Faults
from asgi_recorder._runtime.own_work import is_own_work
from asgi_recorder._settings import Redact, Settings, unchanged


class Privacy:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        self._redact, self._redact_text, self._faults = settings.redact, settings.redact_text, faults
        self._keeps_bodies, self._labels, self._limit = settings.record_bodies, settings.labels, settings.body_limit
        self._run_ids = settings.build_context.run_ids

    def protected(self, whole: Stored, captured: Captured) -> Stored | None:
        """`None` if `redact` drops it, which is counted if it is an exchange."""
        kept: Stored | None = self._within_settings(whole)
        try:
            if kept and self._redact and self._redact is not unchanged:
                kept = self._after_redact(kept, captured, self._redact)
            if kept:
                return with_labels(self._after_redact_text(kept), self._labels)
            self._faults.count("redact", int(not captured.is_request))
        except Exception as error:
            self._faults.report("redact", error, int(not captured.is_request))
        return None

    def bare(self, whole: Stored) -> Stored:
        """Of a record that `redact` has not passed. Its path and its model's name are the client's text too."""
        if not self._redact:
            return with_labels(self._within_settings(whole), self._labels)
        bare = without_text(whole)
        try:
            return self._after_redact_text(bare)
        except Exception:
            blank = {"model": "unknown", "url": "", "upstream": None, "usage": None, "finish_reason": None}
            blank |= {"model": "", "tool": "unknown"} if "tool" in bare.fields() else {}
            return Stored(bare.fields() | blank, b"", bare.response, bare.error and b'{"error":{}}')

    def bare_with_labels(self, whole: Stored, captured: Captured) -> Stored:
        """For the metrics of an exchange that sampling leaves out. Its labels have to pass `redact` all the same."""
        bare = self.bare(whole)
        kept = self.protected(whole, captured) if self._redact and self._labels else None
        return bare.with_fields(bare.fields() | {"labels": kept.fields()["labels"]}) if kept else bare

    def _within_settings(self, whole: Stored) -> Stored:
        return whole if self._keeps_bodies else without_bodies(whole, self._labels)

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
            # A tool call may have its `run_id` from another record, and never has it from its own request.
            has = record.annotations.get("run_id"), had[1] if record.tool else record.request
            if run_id and record.run_id == run_id and had != has:
                record.run_id = run_id_after_redact(record, captured, self._run_ids)
            config = take_config(record.annotations)
            return Stored.from_record(record, self._limit, config)
        finally:
            is_own_work.reset(token)

    def _after_redact_text(self, stored: Stored) -> Stored:
        if not self._redact_text:
            return stored
        token = is_own_work.set(True)
        try:
            return with_text_redacted(stored, self._redact_text, self._limit, self._run_ids.digest)
        finally:
            is_own_work.reset(token)
