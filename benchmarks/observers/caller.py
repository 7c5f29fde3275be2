"""A program that calls the model with one observer, set up as its own documentation begins.

It runs in the peers' environment. It takes a command on each line, and answers with the CPU of the round so far.
"""

import asyncio
import gc
import json
import os
import socket
import sys
import time

import openai
import traffic


def asgi_recorder(url):
    from starlette.applications import Starlette

    from asgi_recorder import Recorder, RecorderMiddleware

    app = RecorderMiddleware(Starlette(), recorder=Recorder(outbound=True, database="calls.db"))
    loop, messages = asyncio.new_event_loop(), asyncio.Queue()

    def shut_down():
        messages.put_nowait({"type": "lifespan.startup"})
        messages.put_nowait({"type": "lifespan.shutdown"})
        loop.run_until_complete(app({"type": "lifespan"}, messages.get, asyncio.Queue().put))

    return shut_down


def openinference(url):
    from phoenix.otel import register

    return register(endpoint=f"{url}/v1/traces", auto_instrument=True, batch=True).force_flush


def openllmetry(url):
    os.environ["TRACELOOP_TELEMETRY"] = "false"
    from traceloop.sdk import Traceloop

    Traceloop.init(api_endpoint=url, api_key="made-up", telemetry_enabled=False)
    return _flush_spans


def logfire(url):
    os.environ.update(LOGFIRE_BASE_URL=url, LOGFIRE_TOKEN="made-up")
    import logfire

    logfire.configure()
    logfire.instrument_openai()
    return _flush_spans


def langfuse(url):
    os.environ.update(LANGFUSE_BASE_URL=url, LANGFUSE_PUBLIC_KEY="pk-lf-made-up", LANGFUSE_SECRET_KEY="sk-lf-made-up")
    import langfuse.openai

    return langfuse.get_client().flush


def _flush_spans():
    """Not the metrics, which are sent once a minute."""
    from opentelemetry import trace

    trace.get_tracer_provider().force_flush()


def _allow_only(port):
    """Whatever a peer's defaults, it reaches nothing but the mock. An audit hook would add to the CPU of some."""
    resolve = socket.getaddrinfo

    def only_the_mock(*arguments, **options):
        if arguments[:2] != ("127.0.0.1", port):
            raise OSError(f"The benchmark does not let an observer reach {arguments[:2]}.")
        return resolve(*arguments, **options)

    socket.getaddrinfo = only_the_mock


def _methods():
    """Of every class of the SDK and its HTTP library, with those that it inherits."""
    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] in ("openai", "httpx2")]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    return {(one, name): value for one in classes for base in one.__mro__[::-1] for name, value in vars(base).items()}


class Caller:
    def __init__(self, set_up, url):
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="sk-proj-made-up-Vq3xT9bN2mKd7RfLw0HcYe5ZaGu8JsPo1X")
        self._client.chat.completions  # noqa: B018  # it is imported on first use
        bare = _methods()
        self._flush = set_up(url)
        patched = {key: value for key, value in _methods().items() if bare.get(key, value) is not value}
        self._methods = {True: patched, False: {key: bare[key] for key in patched}}
        gc.freeze()  # or the peers would pay for the collector's passes over their many modules

    def call(self, case, seed, ids):
        """The first request is not timed. It gives the observer the history that the others go on from."""
        first, *observed = traffic.CASES[case](seed, ids)
        _, *bare = traffic.CASES[case](seed, [f"{id}bare" for id in ids])
        self._send(first, True)
        self._flush()
        gc.collect()
        self._bare = self._added = 0.0
        self._others_before = time.process_time() - time.thread_time()
        for number, pair in enumerate(zip(bare, observed, strict=True)):
            order = (False, True) if (number + seed) % 2 else (True, False)
            seconds = {is_observed: self._send(pair[is_observed], is_observed) for is_observed in order}
            self._bare += seconds[False]
            self._added += seconds[True] - seconds[False]

    def flush(self):
        start = time.thread_time()
        self._flush()
        self._added += time.thread_time() - start

    def wait(self):
        pass

    def seconds(self):
        others = time.process_time() - time.thread_time() - self._others_before
        return {"bare": self._bare, "in_caller": self._added, "in_others": others}

    def _send(self, request, is_observed):
        for (owner, name), method in self._methods[is_observed].items():
            setattr(owner, name, method)
        options = {"model": "gpt-4o", "stream": True, "stream_options": {"include_usage": True}}
        start = time.thread_time()
        chunks = sum(1 for _ in self._client.chat.completions.create(**request, **options))
        seconds = time.thread_time() - start
        assert chunks == traffic.CHUNKS - 1, chunks
        return seconds


def main(name, port):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # observers print
    _allow_only(int(port))
    caller = Caller(globals()[name.lower().replace("-", "_")], f"http://127.0.0.1:{port}")
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        getattr(caller, command)(*arguments)
        print(json.dumps(caller.seconds()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
