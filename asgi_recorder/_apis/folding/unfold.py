"""What the unfolding of every API shares."""

from typing import NamedTuple


class CannotUnfold(ValueError):
    """Its message is a sentence that says why."""


class Stream(NamedTuple):
    content_type: str
    chunks: list[bytes]
    """One for each event."""
