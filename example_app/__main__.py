"""Starts the example: `python -m example_app [--port PORT] [--model MODEL]`."""

import json
import shlex
from urllib.request import ProxyHandler, build_opener

import click

from asgi_recorder._common.addresses import CannotListen, bind
from example_app.app import create_app
from example_app.demo_model import NAME, DownloadError, demo_config
from gguf_engine._serve import serve


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option("--model", help=f"A GGUF file, a folder, a YAML config or owner/repo[:quant].  [default: {NAME}]")
def main(port: int, model: str | None) -> None:
    """Runs a small service with a GGUF model mounted in it, and records the model's traffic."""
    try:
        with bind("127.0.0.1", port) as listener:
            serve(create_app(model or demo_config()), listener, welcome)
    except (CannotListen, DownloadError, ImportError, ValueError) as error:  # the last: a bad model or setting
        raise click.ClickException(str(error)) from None


def welcome(url: str) -> None:
    with build_opener(ProxyHandler({})).open(f"{url}/v1/models") as listing:
        model = json.load(listing)["data"][0]["id"]
    chat = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    click.echo(
        f"""
  Service     {url}/
  OpenAI API  {url}/v1
  Dashboard   {url}/engines/requests/ui
  Feed        {url}/engines/requests

Open this in a browser to watch a request fan out, retry and fail, and see where its time and money went:

  {url}/trip

  or send it yourself. It breaks off on purpose, with a traceback here:

  curl -N -X POST {url}/trip -H 'X-Request-ID: ticket-4711' -H 'X-Tenant: acme'

Open this to start an agent, and watch its tools, its cache and its cost:

  {url}/agent

  In both, the model and its cache are real. The order of the tools, their results and the prices are made up.

Or watch the feed in one terminal:

  curl -N {url}/engines/requests/stream

and chat from another:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(chat))}

or have the service call the model itself, which is recorded in both directions:

  curl {url}/ask -d 'Why is the sky blue?'
"""
    )


if __name__ == "__main__":
    main(prog_name="scripts/run")
