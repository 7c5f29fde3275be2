"""The lifespan of our own apps, which have nothing to start."""

from collections.abc import Callable

from starlette.types import Receive, Send


async def answer_lifespan(receive: Receive, send: Send, *at_shutdown: Callable[[], None]) -> None:
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    for close in at_shutdown:
        close()
    await send({"type": "lifespan.shutdown.complete"})
