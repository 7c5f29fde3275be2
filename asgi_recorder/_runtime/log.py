"""The recorder's log. It never holds recorded text, and a fault that repeats is logged once."""

import logging
import traceback

logger = logging.getLogger("asgi_recorder")

_MAX_KINDS = 100


class Faults:
    """Counts what was lost, by cause."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {"redact": 0, "internal": 0, "backlog": 0}
        self._logged: set[tuple[str, type]] = set()

    def count(self, cause: str, records: int = 1) -> None:
        self.counts[cause] = self.counts.get(cause, 0) + records

    def report(self, cause: str, error: BaseException, records: int = 1) -> None:
        self.count(cause, records)
        self.log(f"a record was lost ({cause})", error)

    def log(self, what: str, error: BaseException) -> None:
        if (what, type(error)) in self._logged or len(self._logged) > _MAX_KINDS:
            return
        self._logged.add((what, type(error)))
        # An exception's message may quote a prompt or a password, so only its type and place are given.
        detail = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
        logger.error(
            "asgi-recorder: %s: %s%s. The service's traffic is not affected, and this is logged once.\n%s",
            what,
            type(error).__name__,
            detail,
            "".join(traceback.format_tb(error.__traceback__)).rstrip(),
        )
