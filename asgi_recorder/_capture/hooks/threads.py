"""Keeps the inbound request and the `annotated` blocks with the work that is theirs.

They follow a job into the threads of a `ThreadPoolExecutor`, and so of `loop.run_in_executor`. The rest of the context
stays behind, as the host expects. A task that takes from a queue after its request has ended is a worker, and loses it.
"""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from asgi_recorder._capture.annotated import Block, blocks
from asgi_recorder._capture.hooks.hook import Hook
from asgi_recorder._capture.inbound import Inbound, current


def install(hook: Hook) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            inbound, open_blocks = current.get(), blocks.get()
            if (inbound or open_blocks) and hook.sinks and not _pickles(pool):
                function = partial(_call_in, inbound, open_blocks, function)
            return original(pool, function, *args, **kwargs)

        return submit

    def wrap_get(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_nowait(queue: "asyncio.Queue[Any]") -> Any:
            if (inbound := current.get()) and inbound.returned_at:
                current.set(None)
            return original(queue)

        return get_nowait

    hook.patch(ThreadPoolExecutor, "submit", wrap)
    hook.patch(asyncio.Queue, "get_nowait", wrap_get)  # which `get` calls too, once there is an item


def _pickles(pool: ThreadPoolExecutor) -> bool:
    """As the subclass that runs interpreters does, from Python 3.14."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _call_in(
    inbound: Inbound | None, open_blocks: tuple[Block, ...], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token, blocks_token = current.set(inbound), blocks.set(open_blocks)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)
        blocks.reset(blocks_token)
