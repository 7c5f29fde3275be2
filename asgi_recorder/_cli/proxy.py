"""`proxy`."""

import signal

import click

from asgi_recorder._capture.cause import CaptureSink
from asgi_recorder._cli.output import say
from asgi_recorder._cli.serving import checking_settings, keywords, log_to_stderr, port_option, take_port, token_option
from asgi_recorder._common.addresses import is_loopback, origin_of
from asgi_recorder._exports.resend import is_base_url
from asgi_recorder._recorder import Parts
from asgi_recorder._runtime.token_file import shared_token
from asgi_recorder._settings import read_settings


@click.command()
@click.argument("upstream")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Anyone who can reach it can use the upstream.",
)
@port_option
@click.option(
    "--database",
    metavar="FILE",
    help="Keep the records in this SQLite file or postgresql:// URL.  [default: ASGI_RECORDER_DATABASE, or memory]",
)
@click.option("--save", metavar="FILE", help="Also append finished records to this JSONL file.")
@click.option("--keep-media", is_flag=True, help="Keep inline images, audio and documents beside the records.")
@token_option
def proxy(
    upstream: str, host: str, port: int, database: str | None, save: str | None, keep_media: bool, token: str | None
) -> None:
    """Record the calls to any model server.

    UPSTREAM is the server's URL. Point your client at the proxy instead. The feed and the dashboard are on the proxy's
    port. Other settings come from ASGI_RECORDER_* variables.

    \b
    Example:
      asgi-recorder proxy http://127.0.0.1:11434 --database ollama.db
    """
    from asgi_recorder._proxy.reverse import ReverseProxy
    from asgi_recorder._proxy.serving import FeedServer, run_loop
    from asgi_recorder._proxy.upstream import Upstream

    if not is_base_url(upstream):
        raise click.UsageError(
            "UPSTREAM must be an http or https URL with no user or query, such as http://host:11434."
        )
    target = Upstream(upstream)
    options = keywords(save_to=save, token=token, database=database) | ({"keep_media": True} if keep_media else {})
    if database == "none":
        options["database"] = None
    with take_port(host, port) as listener:
        address, port = listener.getsockname()[:2]
        _, target_host, target_port = target.origin
        if target_port == port and (is_loopback(target_host) or target_host in (host, "0.0.0.0")):
            raise click.UsageError(f"UPSTREAM is the proxy's own address: choose another --port than {port}.")
        with checking_settings(save_to="--save", database="--database"):
            recorder = Parts(settings := read_settings(options))

        if settings.path and not (settings.token or settings.authorize):
            shared_token()  # clients read its file as they connect
        listener.listen()  # the URL is shown before the proxy starts
        say(f"recording {upstream} at {origin_of(listener)}{target.prefix}")
        if not is_loopback(address):
            say(f"listening on {address}, so whoever can reach this port can use the upstream")
        log_to_stderr()
        # A connection cannot be taken back from uvicorn, so each serves one request for the feed.
        feed = FeedServer(recorder.feed if settings.path else None, settings.path, keeps_alive=False)
        sinks = [CaptureSink(recorder.capture, is_inbound=True)]
        reverse, received = ReverseProxy(target, sinks, feed, recorder.faults, is_loopback(address)), list[int]()
        stopping = signal.SIGINT, signal.SIGTERM
        handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stopping}
        try:
            run_loop(reverse.serve(listener, received))
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            recorder.flush()
    signal.raise_signal(received[0])
