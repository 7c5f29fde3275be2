"""What `run` and the hooks in its Python and Node processes agree on. `startup/preload.cjs` has the same in JavaScript.

A hook connects to the socket once for each call, and sends its events as they happen: a letter, the size of the
content in four bytes, and the content. If the connection ends before `END`, the caller has left. `run` closes it if it
does not want the call.
"""

from typing import TypedDict

VARIABLE = "_ASGI_RECORDER_RUN"
"""Names the run's folder, which has these two files while it records."""
PLAN, SOCKET = "plan.json", "socket"

HEAD = b"H"
"""JSON: the method, scheme, host, port, path, query and headers, and whether it goes through our proxy."""
REQUEST, REQUEST_END, REQUEST_CUT = b"q", b"Q", b"C"
STATUS = b"S"
"""JSON: the status and the headers."""
RESPONSE = b"r"
END = b"E"
"""JSON: whether the reply is whole, and an error's type and message or `null`."""
DISCARD, LOG = b"D", b"L"


class Plan(TypedDict):
    paths: str
    """A regular expression that finds every path that may be recorded."""
    port: int | None
    """Our proxy's, on 127.0.0.1."""
    added: dict[str, str]
    """The variables for proxies and roots of which the user had none. A proxy's is without its login."""
