"""What an exchange cost."""

from collections.abc import Mapping
from typing import NamedTuple


class Pricing(NamedTuple):
    prices: Mapping[str, Mapping[str, float]] | None = None
    uses_list: bool = False
