"""Suggests the name that a user may have meant."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to add to an error, with a space before it. Empty if no known name is close."""
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.8))
