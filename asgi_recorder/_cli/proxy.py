"""`proxy`."""

import click

from asgi_recorder._cli.output import say
from asgi_recorder._cli.serving import checking_settings, keywords, port_option, serve, take_port, token_option
from asgi_recorder._common.addresses import is_loopback, origin_of
from asgi_recorder._exports.resend import is_base_url
from asgi_recorder._recorder import Recorder


@click.command()
@click.argument("upstream")
@click.option("--host", default="127.0.0.1", show_default=True, help="Whoever can reach this can use the upstream.")
@port_option
@click.option("--database", metavar="FILE", help="Keep the records in this SQLite file, across restarts.")
@click.option("--save", metavar="FILE", help="Also append finished records to this JSONL file.")
@token_option
def proxy(upstream: str, host: str, port: int, database: str | None, save: str | None, token: str | None) -> None:
    """Record a server that is not ASGI.

    Point your client at the proxy instead of at UPSTREAM, such as http://127.0.0.1:11434 for Ollama. The feed and
    the dashboard are on the same port. Every other setting comes from its ASGI_RECORDER_* variable.
    """
    from asgi_recorder._serving.proxy import Proxy
    from asgi_recorder._serving.upstream import Upstream

    if not is_base_url(upstream):
        raise click.UsageError(
            "UPSTREAM must be an http or https URL with no user or query, such as http://host:11434."
        )
    target = Upstream(upstream)
    target.load_tls()
    options = keywords(save_to=save, token=token, database=database)
    if database == "none":
        options["database"] = None
    with take_port(host, port) as listener:
        listener.listen()  # the URL is shown before uvicorn starts
        address, port = listener.getsockname()[:2]
        if target.port == port and (is_loopback(target.host) or target.host in (host, "0.0.0.0")):
            raise click.UsageError(f"UPSTREAM is the proxy's own address: choose another --port than {port}.")
        with checking_settings(save_to="--save", database="--database"):
            recorder = Recorder(**options)

        say(f"recording {upstream} at {origin_of(listener)}{target.prefix}")
        if not is_loopback(address):
            say(f"listening on {address}, so whoever can reach this port can use the upstream")
        try:
            serve(Proxy(target, recorder, is_loopback(address)), listener, date_header=False, timeout_keep_alive=75)
        finally:
            recorder._flush()  # a second Ctrl-C skips the lifespan's own
