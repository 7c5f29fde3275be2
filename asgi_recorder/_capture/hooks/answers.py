"""What the libraries share in giving a recorded reply."""

from ..call import Answer

BROKEN = "The connection failed here in the recording."
TIMED_OUT = "The call timed out here in the recording."


def raw_headers(answer: Answer) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in answer.headers]
