"""`create_app`: checks its arguments, finds the models, and puts the engine behind its routes."""

import asyncio
import os
import shutil
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from pydantic import Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp

from gguf_engine._endpoint import Endpoint, Guard
from gguf_engine._engine import Engine
from gguf_engine._errors import ModelError
from gguf_engine._models.config import explain
from gguf_engine._models.find import find_models
from gguf_engine._models.header import read_header, read_kind
from gguf_engine._models.spec import ModelSpec, Options, Section, is_url
from gguf_engine._routes import NOT_FOUND, routes
from gguf_engine._runners import ctransformers, llama_cpp
from gguf_engine._runners.http import Address

MAX_QUEUE = 256
MAX_REQUEST_BYTES = 32 * 2**20
MAX_STORED_BYTES = 64 * 2**20


class _Limits(Section):
    max_loaded: int = Field(ge=1)
    idle_timeout: float | None = Field(default=None, gt=0)
    max_queue: int = Field(ge=1)
    max_request_bytes: int = Field(ge=1)
    max_stored_bytes: int = Field(ge=0)


def create_app(
    model: str | os.PathLike[str],
    *,
    gpu_layers: int | Literal["auto", "all"] = "auto",
    context_size: int | Literal["auto", "full"] = "auto",
    parallel: int | Literal["auto"] = "auto",
    threads: int | None = None,
    main_gpu: int | None = None,
    tensor_split: str | Sequence[float] | None = None,
    n_cpu_moe: int = 0,
    speculate: bool | Literal["auto"] = "auto",
    backend: Literal["llama.cpp", "ctransformers"] = "llama.cpp",
    llama_server: str | os.PathLike[str] | None = None,
    max_loaded: int = 1,
    idle_timeout: float | None = None,
    api_key: str | None = None,
    max_queue: int = MAX_QUEUE,
    max_request_bytes: int = MAX_REQUEST_BYTES,
    max_stored_bytes: int = MAX_STORED_BYTES,
) -> Starlette:
    """An ASGI app that serves `model`: a GGUF file, a folder, a YAML config, or `owner/repo[:quant]`.

    Anything to download is downloaded now. A single model is loaded at start-up or, in an app that is mounted and so
    has none, by the first request. Keywords that differ from their defaults win over a config's keys.

    Raises `ModelError` for a bad argument, config or model file.
    """
    try:
        options = Options.model_validate(
            {
                "gpu_layers": gpu_layers,
                "context_size": context_size,
                "parallel": parallel,
                "threads": threads,
                "main_gpu": main_gpu,
                "tensor_split": tensor_split,
                "n_cpu_moe": n_cpu_moe,
                "speculate": speculate,
                "backend": backend,
            }
        )
        limits = _Limits(
            max_loaded=max_loaded,
            idle_timeout=idle_timeout,
            max_queue=max_queue,
            max_request_bytes=max_request_bytes,
            max_stored_bytes=max_stored_bytes,
        )
    except ValidationError as error:
        raise ModelError(f"{explain(error.errors()[0])}.") from None
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise ModelError("`api_key` must not be empty, or begin or end with a space.")
    given: dict[str, Any] = {name: value for name, value in options if value != Options.model_fields[name].default}
    specs = find_models(model, given, find_llama_server(llama_server))
    for spec in specs:
        _check(spec, files=len(specs) == 1)
    engine = Engine(specs, limits.max_loaded, limits.idle_timeout, limits.max_queue, limits.max_stored_bytes)
    guard = Guard(api_key, limits.max_request_bytes)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            await engine.start()
            yield
        finally:
            await asyncio.to_thread(engine.pool.close)

    async def unknown_route(_: Request, __: HTTPException) -> ASGIApp:
        return Endpoint(engine, guard, NOT_FOUND)

    app = Starlette(routes=routes(engine, guard), lifespan=lifespan, exception_handlers={404: unknown_route})  # type: ignore[dict-item]
    # For a mounted app, which hears of no shutdown. Runners end with this process in any case.
    weakref.finalize(app, engine.pool.close, wait=False).atexit = False
    return app


def find_llama_server(given: str | os.PathLike[str] | None) -> str | None:
    if given is None:
        return None
    text = os.fspath(given)
    if is_url(text):
        try:
            Address.from_url(text)
        except ValueError as error:
            raise ModelError(f"`llama_server` is not a valid URL: {error}.") from None
        return text
    if program := shutil.which(os.path.expanduser(text)):
        return os.path.abspath(program)
    raise ModelError(f"`llama_server` must be a program or an http:// URL, and {text} is neither.")


def _check(spec: ModelSpec, *, files: bool) -> None:
    """Of several models, a file is read when it is first asked for, so that one bad file does not stop the rest."""
    if spec.config.backend == "ctransformers":
        ctransformers.check(spec)
        if files:
            ctransformers.read_model(spec)
        return
    llama_cpp.check(spec)
    if files and spec.path:
        if (kind := read_kind(spec.path)) not in ("model", "embedder"):
            raise ModelError(f"{spec.path.name} is a model's {kind} file, not a model.")
        read_header(spec.path)
        if spec.projector and read_kind(spec.projector) != "projector":
            raise ModelError(f"{spec.projector.name} is not a projector, which is what `mmproj` names.")
