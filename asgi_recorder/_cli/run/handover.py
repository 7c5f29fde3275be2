"""What `run` and a hooked process agree on. The process may have another release of this package."""

import os
from typing import TypedDict

VERSION = 1
"""A process that has another leaves itself unhooked."""
VARIABLE = "_ASGI_RECORDER_RUN"
"""Names the private folder that has the two files below."""
PLAN, SOCKET = "plan.json", "socket"
"""A connection to the socket carries one JSON object: `log`, or `record` with `config` and `price`."""
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
SEND_SECONDS = 10.0

SETTINGS = ("include", "exclude", "redact", "record_bodies", "sample_rate", "max_bytes", "max_body_bytes", "prices")
"""Those that act before a record leaves its process."""


class Plan(TypedDict):
    version: int
    variables: dict[str, tuple[str | None, str]]
    """What each was, and what `run` made of it."""
    ports: list[int]
    """The proxy's."""
    settings: dict[str, str]
    """As `ASGI_RECORDER_*` variables."""
