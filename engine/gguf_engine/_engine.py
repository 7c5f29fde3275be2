"""The engine: its models, and the way of each kind of request through the pipeline."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asgi_recorder import annotate
from gguf_engine._errors import ModelError, RequestError, RunnerLost, stage
from gguf_engine._exchange import Exchange
from gguf_engine._log import log
from gguf_engine._models.pool import Model, Pool
from gguf_engine._models.spec import ModelSpec
from gguf_engine._pipeline.build import Job, build
from gguf_engine._pipeline.dispatch import dispatch
from gguf_engine._pipeline.prepare import check_context, prepare
from gguf_engine._pipeline.respond import Reply
from gguf_engine._requests.chat import ChatRequest
from gguf_engine._requests.completion import CompletionRequest
from gguf_engine._runners.runner import Runner
from gguf_engine._stored import StoredResponses
from gguf_engine._traffic import Traffic
from gguf_engine._writers.writer import Writer

HEALTH_PATIENCE = 10.0
"""Seconds for which `/health` waits for the first load of a mounted engine's only model."""


class Engine:
    def __init__(
        self, specs: Sequence[ModelSpec], max_loaded: int, idle_timeout: float | None, max_queue: int, max_stored: int
    ) -> None:
        self.stored = StoredResponses(max_stored)
        self.traffic = Traffic(max_queue)
        self.pool = Pool(self.traffic, max_loaded, idle_timeout)
        self._models = {spec.name: Model(spec) for spec in specs}
        self._embedders = {name: Model(model.spec.as_embedder()) for name, model in self._models.items()}
        self._only = next(iter(self._models.values())) if len(specs) == 1 else None
        self._created = int(time.time())

    async def start(self) -> None:
        """Loads the model if there is just one, so that a bad one stops the server from starting."""
        if self._only is None:
            log().info("Serving %d models, each loaded when it is asked for: %s.", len(self._models), self._names())
            return
        self._only.log_failure = False
        try:
            async with self.pool.lease(self._only, queued=False):
                pass
        except RequestError as error:
            raise ModelError(error.message) from None
        finally:
            self._only.log_failure = True

    def choose(self, name: str, *, embedding: bool = False) -> Model:
        """A name can pick among the configured models, and do nothing else."""
        model = self._only or self._models.get(name)
        if model is None:
            message = f"The model {name[:200]!r} does not exist. The models here are {self._names()}."
            raise RequestError(404, "model_not_found", message, "model")
        # llama.cpp cannot pool embeddings in the process that generates, so a chat model is loaded again for them.
        return self._embedders[model.spec.name] if embedding and model.spec.generates_locally else model

    async def use(self, model: Model, work: Callable[[Runner], Awaitable[None]], begun: Callable[[], bool]) -> None:
        """Does the work with the model loaded. A runner that died without reading the request costs only a wait."""
        for last_try in (False, True):
            with stage("load"):
                async with self.pool.lease(model) as runner:
                    try:
                        return await work(runner)
                    except RunnerLost as lost:
                        if runner.process is None:
                            runner.ended.set()
                        if last_try or begun() or not lost.unread:
                            raise
                        await asyncio.to_thread(runner.ended.wait, 2)

    async def generate(
        self, request: CompletionRequest | ChatRequest, exchange: Exchange, writer: Callable[[list[Job]], Writer]
    ) -> None:
        model = self.choose(request.model)
        config = model.spec.config
        reply: Reply | None = None

        async def pipeline(runner: Runner) -> None:
            nonlocal reply
            annotate(config=runner.settings)
            with stage("dispatch"):
                if runner.slots.full:
                    self.traffic.check_room()
            with stage("prepare"):
                prompts = await prepare(request, config, runner, exchange.body_size)
                annotate(prompt=prompts[0].text if len(prompts) == 1 else [prompt.text for prompt in prompts])
                check_context(prompts, request, runner)
                if dropped := prompts[0].dropped:
                    annotate(truncated_messages=dropped)
                    exchange.reply_headers["x-truncated-messages"] = str(dropped)
            with stage("build"):
                jobs = build(request, prompts, config, runner.abilities)
            with stage("respond"):
                reply = Reply(exchange, writer(jobs))
                exchange.last_words = reply.failure
            with stage("dispatch"):
                await dispatch(jobs, runner, self.traffic, reply.emit)

        try:
            await self.use(model, pipeline, lambda: reply is not None and reply.begun)
        except RunnerLost as lost:
            if request.constraint and not lost.unread:
                # The official clients heed this, and would otherwise send it to the next runner by themselves.
                exchange.reply_headers["x-should-retry"] = "false"
                lost.retry_after = None
                lost.message = f"The model's runner stopped before it had answered. `{request.constraint}` may be why."
            raise

    def describe(self, name: str | None = None) -> list[dict[str, Any]]:
        """The models, or the one that a name picks, as OpenAI lists them."""
        models = self._models.values() if name is None else [self.choose(name)]
        return [
            {"id": name or model.spec.name, "object": "model", "created": self._created, "owned_by": "gguf-engine"}
            | ({"description": model.spec.config.description} if model.spec.config.description else {})
            | ({"max_model_len": runner.abilities.context} if (runner := model.runner) else {})
            for model in models
        ]

    async def health(self) -> dict[str, Any]:
        only = self._only
        # A mounted engine has no start-up, and one that is failing may get no requests, so a probe starts the load.
        if only and (only.state == "failed" or not only.last_used):
            with contextlib.suppress(RequestError, TimeoutError):
                async with asyncio.timeout(HEALTH_PATIENCE), self.pool.lease(only, queued=False):
                    pass
        reports = [model.report() for model in self._models.values()]
        reports += [m.report() | {"embeddings": True} for m in self._embedders.values() if m.state != "unloaded"]
        state = reports[0]["state"]
        unready = only and (state in ("failed", "restarting") or not only.last_used)
        status = state if unready else "ok"
        return {"status": status, "models": reports, **self.traffic.report(), "stored_responses": self.stored.report()}

    def _names(self) -> str:
        names = list(self._models)
        return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
