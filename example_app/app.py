"""An existing Starlette service, with the engine mounted and the recorder added."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette

from asgi_recorder import Recorder, RecorderMiddleware
from example_app.agent import agent_route
from example_app.conversation import conversation_route
from example_app.provider import is_providers_side, provider_route
from example_app.routes import routes
from example_app.trip import LABELS, trip_routes
from gguf_engine import create_app as create_engine

PRICES = {"*": {"input": 3.0, "cached": 0.3, "output": 15.0}}
"""Dollars per million tokens. They are made up, so that the dashboard has a cost to show for a local model."""


def create_app(model: str | Path) -> Starlette:
    engine = create_engine(model)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        # A mounted app gets no start-up. Lending it ours loads the model now, and not during the first request.
        async with engine.router.lifespan_context(engine):
            yield

    # allow_local opens the feed to this machine without a token: leave it out behind a proxy.
    recorder = Recorder(allow_local=True, prices=PRICES, labels=LABELS, exclude=is_providers_side)
    demos = [*trip_routes(recorder), provider_route(engine), conversation_route(recorder), agent_route(recorder)]
    app = Starlette(routes=[*routes, *demos], lifespan=lifespan)
    app.state.notes = []
    app.mount("/", engine)

    # The one line. It needs a recorder of our own only because /trip, /ask and /agent use it too.
    app.add_middleware(RecorderMiddleware, recorder=recorder)
    return app
