"""The `gguf-engine` command."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder._common.addresses import CannotListen, bind
from asgi_recorder._common.extras import MissingExtra
from gguf_engine._app import MAX_QUEUE, MAX_REQUEST_BYTES, MAX_STORED_BYTES, create_app, find_llama_server
from gguf_engine._errors import ModelError
from gguf_engine._gpu_check.check import NoDevice, check
from gguf_engine._gpu_check.random_model import write_random_model
from gguf_engine._gpu_check.trial import TIMED_TOKENS
from gguf_engine._models.find import find_models
from gguf_engine._serve import serve

NO_DEVICE_STATUS = 3

_BACKENDS = click.Choice(["llama.cpp", "ctransformers"])


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(package_name="asgi-recorder", prog_name="gguf-engine")
def cli() -> None:
    """An OpenAI-compatible server for GGUF models."""


@cli.command("serve")
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="The default admits this machine only; 0.0.0.0 admits all.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option("--gpu-layers", default="auto", metavar="N|all|auto", help="Layers to put on the GPU.")
@click.option("--main-gpu", type=int, help="The one GPU to use, counted from 0.")
@click.option("--tensor-split", metavar="A,B,...", help="Each GPU's share of the model.")
@click.option("--n-cpu-moe", default=0, help="Layers whose experts stay on the CPU.")
@click.option("--context-size", default="auto", metavar="N|full|auto", help="Tokens that one request may use.")
@click.option("--parallel", default="auto", metavar="N|auto", help="Requests that are generated at once.")
@click.option("--threads", type=int, help="CPU threads.  [default: the cores that this process may use]")
@click.option("--speculate/--no-speculate", default=None, help="Draft text that a reply repeats.  [default: auto]")
@click.option("--backend", default="llama.cpp", type=_BACKENDS)
@click.option("--llama-server", metavar="PATH|URL", help="Your own llama-server: its binary, or a running one.")
@click.option("--max-loaded", default=1, help="Models in memory at once.")
@click.option("--idle-timeout", type=float, metavar="SECONDS", help="Unload a model that has been idle this long.")
@click.option("--api-key", envvar="GGUF_ENGINE_API_KEY", show_envvar=True, help="Guards inference, not the feed.")
@click.option("--max-queue", default=MAX_QUEUE, help="Requests that may wait. One more gets 429.")
@click.option("--max-request-bytes", default=MAX_REQUEST_BYTES, help="A larger body gets 413.")
@click.option("--max-stored-bytes", default=MAX_STORED_BYTES, help="Memory for stored Responses; 0 stores none.")
@click.option("--database", metavar="FILE", help="Keep the records in this SQLite file or postgresql:// URL.")
@click.option("--no-record", is_flag=True, help="Leave out the recorder and its feed at /engines/requests.")
def serve_command(model: str, host: str, port: int, database: str | None, no_record: bool, **options: Any) -> None:
    """Serves MODEL: a GGUF file, a folder of them, a YAML config, or a Hugging Face owner/repo[:quant]."""
    if no_record and database is not None:
        raise click.UsageError("Give --database or --no-record, not both.")
    if options["speculate"] is None:
        del options["speculate"]
    keywords: Any = {} if database is None else {"database": None if database == "none" else database}
    try:
        recorder = None if no_record else Recorder(**keywords)
    except (ValueError, MissingExtra) as error:
        raise click.ClickException(str(error)) from None
    try:
        with bind(host, port) as listener:
            engine = create_app(model, **options)
            serve(RecorderMiddleware(engine, recorder=recorder) if recorder else engine, listener, _announce)
    except (CannotListen, ModelError, MissingExtra) as error:
        raise click.ClickException(str(error)) from None


@cli.command("check-gpu")
@click.argument("model", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--llama-server", metavar="PATH", help="Your own llama-server binary, in place of xllamacpp.")
@click.option("--threads", type=click.IntRange(1, 512), help="CPU threads.  [default: all cores]")
@click.option("--tokens", default=TIMED_TOKENS, type=click.IntRange(16, 1024), help="Of the prompt that is timed.")
def check_gpu_command(model: str | None, llama_server: str | None, threads: int | None, tokens: int) -> None:
    """Checks GPU offload with the GGUF file MODEL, or with a small random model. It uses no network.

    The exit status is 0 if offload works, 1 if it does not, and 3 if there is no GPU.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = model or write_random_model(Path(folder, "random-weights.gguf"))
        try:
            spec = find_models(file, {"threads": threads} if threads else {}, find_llama_server(llama_server))[0]
            if spec.remote or spec.config.backend != "llama.cpp":
                raise click.UsageError("The check loads the model itself, so it needs xllamacpp or a binary.")
            faults = check(spec, tokens, click.echo)
        except NoDevice as absent:
            click.echo(absent, err=True)
            sys.exit(NO_DEVICE_STATUS)
        except ModelError as error:
            raise click.ClickException(str(error)) from None
    if faults:
        raise click.ClickException("\n".join(["Offload does not work.", *faults]))
    click.echo("\nOffload works: the layers are on the device, and the answers agree with the CPU's.")
    if not model:
        click.echo("This model is too small for its speeds to mean much. Give a GGUF file to time a real one.")


def _announce(url: str) -> None:
    click.echo(f"Serving the OpenAI API at {url}/v1", err=True)
