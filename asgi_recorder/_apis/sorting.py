"""An API that may be served at any path is known in two steps: by a mark in the headers, then by the body's start."""

from enum import Enum, auto

MAX_START_BYTES = 64 * 1024
"""A body that has not shown what it is by then is taken for another API's."""


class Sort(Enum):
    CALL = auto()
    HOUSEKEEPING = auto()
    """A message of this API that makes no record. Playback still has to answer it."""
    OTHER = auto()
    UNDECIDED = auto()
    """More of the body is needed."""
