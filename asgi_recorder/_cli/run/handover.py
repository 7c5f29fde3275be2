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
HANDSHAKE = b"W"
"""As `HEAD`, of a WebSocket. Each of the client's messages follows as `REQUEST`, and the server's as `RESPONSE`.

If it was refused, `STATUS` follows, with the reply's body in Latin-1 as a third value.
"""

# With `--playback`, a connection may also begin with one of these.
ASK = b"A"
"""As `HEAD`, and followed by the whole body in `REQUEST_END`. `run` sends an `Answer` as JSON, with its chunks in
Latin-1, or `null` for a call that is to be sent, and closes."""
REROUTE = b"R"
"""JSON: a scheme, a host and a port. What follows is plain HTTP that was meant for that server."""
UNPLAYED = b"U"
"""The host of a call that a hook could only stop."""


class Plan(TypedDict):
    paths: str
    """A regular expression that finds every path that may be recorded."""
    model_paths: str
    """One for the paths that may be those of model calls, whatever the settings."""
    sure_paths: str
    """One for those of them that no other app has."""
    marks: list[tuple[str, str]]
    """Headers, each with a text in its value, by which a request at any path may be a call."""
    read_hosts: str
    """One for the whole of each host, or host and port, whose TLS the proxy reads."""
    mode: str | None
    """Of `--playback`."""
    port: int | None
    """Our proxy's, on 127.0.0.1."""
    added: dict[str, str]
    """The variables for proxies and roots of which the user had none. A proxy's is without its login."""
