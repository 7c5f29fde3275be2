"""Makes the record of an exchange: `Stored`, sampling, privacy, then the outputs and the store. Calls block."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from asgi_recorder._apis.unread import may_cost
from asgi_recorder._build.build import build_record, build_unread, is_left_out
from asgi_recorder._build.media import CutMedia, with_media
from asgi_recorder._build.run_ids import sent_run_id
from asgi_recorder._capture.privacy import Privacy
from asgi_recorder._capture.requests import RequestRecords
from asgi_recorder._capture.sampling import Made, Sampler
from asgi_recorder._cost.seen_twice import Ledger
from asgi_recorder._outputs.base import Output
from asgi_recorder._record.captured import Captured, Decoded, Served
from asgi_recorder._record.record import Stored
from asgi_recorder._record.unread import MAX_ANNOTATION_BYTES
from asgi_recorder._runtime.log import Faults
from asgi_recorder._settings import Settings
from asgi_recorder._store.buffered import BufferedStore
from asgi_recorder._wire.shorten import shorten


class Pipeline:
    def __init__(
        self, settings: Settings, sampler: Sampler, store: BufferedStore, outputs: Sequence[Output], faults: Faults
    ) -> None:
        self.outputs, self._sampler, self._store, self._faults = outputs, sampler, store, faults
        self._limit, self._context = settings.body_limit, settings.build_context
        self._with_media = partial(with_media, limit=settings.media_limit, keeps_text=not settings.redact_text)
        self._privacy = Privacy(settings, faults)
        self.requests = RequestRecords(settings, self._privacy, store)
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
        captured.is_left_out = is_left_out(captured, request, response)
        if captured.is_left_out:
            if (served := captured.served) and not captured.cause and served.request and served.request.end_time:
                self.requests.store(served)
            if may_cost((captured.upstream or "").rpartition(":")[0], captured.path):
                self.count_unread(captured)
            return
        whole = build_record(captured, request, response, self._limit, self._context)
        reply = response.value if type(response.value) is dict else {}
        made = Made(captured, whole, reply, CutMedia(request.media, response.media))
        admitted = self._sampler.admit(made)
        for earlier in admitted[:-1]:
            self._deliver(self._kept_of(earlier), earlier, may_wait)
        kept = self._kept_of(admitted[-1]) if admitted else None
        if self.is_metered:
            metered = kept or (
                self._privacy.bare(whole) if admitted else self._privacy.bare_with_labels(whole, captured)
            )
            self._send(self._counted(metered, made, self._metered), captured, is_metered=True)
        self._deliver(kept, made, may_wait)
        if captured.served and not captured.cause:
            self._sampler.settle(captured.served, has_failed=False)

    def end_request(self, served: Served, may_wait: bool) -> None:
        """Of a cause that is not an exchange, after its calls that ended before it."""
        request = served.request
        for made in self._sampler.settle(served, bool(request and (request.exception or request.status >= 400))):
            self._deliver(self._kept_of(made), made, may_wait)
        self.requests.store(served)

    def count_unread(self, captured: Captured) -> None:
        whole = build_unread(captured, self._limit, self._context)
        if kept := self._privacy.protected(whole, replace(captured, is_request=True)):
            self._store.add_unread(Stored(kept.fields(), annotations=shorten(kept.annotations, MAX_ANNOTATION_BYTES)))

    def skip(self, captured: Captured) -> None:
        """Of an exchange whose record will never be made. It leaves a gap in the numbers of its run."""
        run_ids = self._context.run_ids
        may_have_run = (
            captured.served or captured.socket or captured.annotations != b"{}" or sent_run_id(captured.request_headers)
        )
        if may_have_run and (run_id := run_ids.find_unread(captured.annotations, captured)):
            run_ids.next_index(run_id)

    def record_so_far(self, captured: Captured, request: Decoded, response: Decoded) -> Stored | None:
        """Of an exchange in flight, as far as it may be shown."""
        if is_left_out(captured, request, response):
            return None
        return self._privacy.bare(build_record(captured, request, response, self._limit, self._context))

    def refresh_outputs(self) -> None:
        try:
            for output in self.outputs:
                output.refresh()
        except Exception as error:
            self._faults.log("an output could not be refreshed", error)

    def _kept_of(self, made: Made) -> Stored | None:
        return self._privacy.protected(made.whole, made.captured)

    def _counted(self, stored: Stored, made: Made, ledger: Ledger) -> Stored:
        return ledger.count_once(stored, made.whole, made.captured, made.reply) if len(self._directions) > 1 else stored

    def _send(self, stored: Stored, captured: Captured, is_metered: bool) -> None:
        for output, context in zip(self.outputs, captured.contexts, strict=True):
            try:
                if output.counts_every_exchange == is_metered:
                    output.send(stored, context)
            except Exception as error:
                self._faults.report("internal", error)

    def _deliver(self, kept: Stored | None, made: Made, may_wait: bool) -> None:
        if kept is None:
            return
        kept, captured = self._counted(kept, made, self._kept), made.captured
        if self.outputs:
            self._send(kept, captured, is_metered=False)
        for collect in captured.collectors:
            collect(kept)
        if not captured.is_deleted:
            self._store.add(self._with_media(kept, made.media), may_wait)
            if captured.served and captured.cause:
                self.requests.add_call(captured.served, kept)
