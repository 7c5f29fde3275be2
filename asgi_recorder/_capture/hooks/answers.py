"""What the libraries share in giving a recorded reply."""

from http import HTTPStatus

from ..call import Answer

BROKEN = "The connection failed here in the recording."
TIMED_OUT = "The call timed out here in the recording."


def raw_headers(answer: Answer) -> list[tuple[bytes, bytes]]:
    return [(_one_line(name), _one_line(value)) for name, value in answer.headers]


def _one_line(text: str) -> bytes:
    return b" ".join(text.encode("latin-1", "replace").splitlines())


def on_the_wire(answer: Answer) -> list[bytes]:
    """As HTTP/1.1, for a library's own parser. A reply that is no stream is one piece. A stream's head is the first."""
    reason = next((status.phrase for status in HTTPStatus if status == answer.status), "")
    head = f"HTTP/1.1 {answer.status} {reason}\r\n".encode()
    head += b"".join(b"%b: %b\r\n" % header for header in raw_headers(answer))
    chunks = [chunk for chunk in answer.chunks if chunk]
    if len(chunks) <= 1 and not answer.failure:
        body = b"".join(chunks)
        return [b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)]
    pieces = [head + b"transfer-encoding: chunked\r\n\r\n", *(b"%x\r\n%b\r\n" % (len(one), one) for one in chunks)]
    if not answer.failure:
        pieces[-1] += b"0\r\n\r\n"  # a caller that stops at the last event has had the whole reply
    return pieces
