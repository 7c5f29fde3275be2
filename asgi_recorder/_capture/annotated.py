"""`annotated`: values for the calls that begin in a block, and in the tasks and pool jobs that are started in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asgi_recorder._build.annotations import Annotations

LIMIT = 64 * 1024
"""Of annotations that belong to no exchange yet, and so have no part of `max_bytes`."""


@dataclass(slots=True, eq=False)
class Block:
    values: Annotations
    names_run: bool
    opened_at: float
    is_open: bool = True


blocks: ContextVar[tuple[Block, ...]] = ContextVar("asgi_recorder_annotated", default=())
"""The outermost first."""


@contextmanager
def annotated(**values: Any) -> Iterator[None]:
    """Adds JSON values to the records of the calls that begin in the block, and in the tasks and pool jobs it starts.

    Blocks nest, and the inner value wins. `run_id` names the run.
    """
    block = Block(Annotations(LIMIT), "run_id" in values, perf_counter())
    block.values.update(values, lambda growth: True)
    blocks.set((*blocks.get(), block))
    try:
        yield
    finally:
        block.is_open = False
        # Not by its token: a generator may be closed in another context, and blocks may then end in any order.
        blocks.set(tuple(other for other in blocks.get() if other is not block))
