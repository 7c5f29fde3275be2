"""Programs that fork while they record. Each runs in a process of its own, with `ASGI_RECORDER_*` set."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import sys
import threading

import httpx2

from asgi_recorder import Recorder, RecorderMiddleware
from asgi_recorder._runtime.process import no_fork
from asgi_recorder.transport import RecordingTransport
from tests.support.asgi import CHAT, chat_reply, get, host, listed, question, subscribe
from tests.support.servers import wait_until

recorder = Recorder(allow_local=True, on_record=repr)
app = RecorderMiddleware(host(), recorder=recorder)
http = httpx2.Client(
    transport=RecordingTransport(recorder, httpx2.MockTransport(lambda _: httpx2.Response(200, content=chat_reply())))
)


def ask(model, words=1):
    http.post(f"http://mock{CHAT}", content=question("word " * words, model))


def ask_at_length(model):
    ask(model, 60_000)


async def check_feed(model):
    assert len(await listed(app, f"?model={model}&summary=true")) == 1
    figures = (await get(app, "/stats")).json()["recorder"]
    assert figures["in_flight"] == figures["subscribers"] == 0
    async with subscribe(app, f"?include_existing=true&live=true&model={model}", connected=False) as feed:
        await feed.next("existing_request")
    assert (await get(app, "/metrics")).status == 200


def at_any_moment():
    """Other threads record and read all the while, so that a fork finds locks held and queues full."""
    stop, sent = threading.Event(), []

    def record():
        while not stop.wait(0.001 + len(sent) / 10_000):
            ask(model := f"parent-{len(sent)}", 60_000 if len(sent) % 40 == 0 else 1)
            sent.append(model)

    async def read():
        async with subscribe(app, "?live=true&summary=true"):
            while not stop.is_set():
                await get(app, "?summary=true&limit=1")
                await get(app, "/metrics")

    ask("first")
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=record), threading.Thread(target=asyncio.run, args=(read(),))]
    for number in range(16):
        if not (child := os.fork()):
            ask_at_length(f"child-{number}")
            asyncio.run(check_feed(f"child-{number}"))
            sys.exit()
        for thread in threads if number == 0 else ():
            thread.start()
        sent += [f"child-{number}"] * (os.waitpid(child, 0)[1] == 0)
    stop.set()
    for thread in threads:
        thread.join()
    print("first", *sent)


def imports_in_threads():
    """Prints what the recorder's threads import with nothing to hold a fork back."""
    found = []

    def note(event, arguments):
        if event == "import" and threading.current_thread() is not threading.main_thread() and not no_fork._is_owned():
            found.append(arguments[0])

    sys.addaudithook(note)
    ask_at_length("gpt-4o")
    for coding in ("br", "zstd"):
        http.post(f"http://mock{CHAT}", content=b"x" * 300_000, headers={"content-encoding": coding})
    wait_until(lambda: "zstandard" in sys.modules and os.path.getsize(os.environ["ASGI_RECORDER_SAVE_TO"]))
    asyncio.run(check_feed("gpt-4o"))
    print("imported:", *found)


def in_pools(method):
    context, names = multiprocessing.get_context(method), [f"call-{number}" for number in range(16)]
    ask("first")
    with concurrent.futures.ProcessPoolExecutor(2, context) as executor:
        list(executor.map(ask, names[:6])), list(executor.map(ask_at_length, names[6:8]))
    pool = context.Pool(2)
    pool.map(ask, names[8:])
    pool.close()
    pool.join()
    print("first", *names)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
