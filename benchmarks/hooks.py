"""What the hooks add to a request that is not a model call, for each library. The target is 10 µs.

A whole call over loopback varies by more than that, so the hooks are also timed alone: each patched method is replaced
by one that does nothing, and is called with the arguments that it had in a real call.
"""

import contextlib
import inspect
import statistics
import time
from functools import partial
from unittest import mock

import aiohttp
import httpx
import httpx2
import urllib3

from asgi_recorder import Recorder
from benchmarks import harness

HEADERS = {"Authorization": "Bearer made-up", "Accept": "application/json", "Content-Type": "application/json"}
BODY = b'{"item": 1}'
PATH = "/other"
WHOLE_CALLS, CALLS_ALONE = 100, 2000


async def cases(stack, url):
    """By name: what sends one request, and the methods that the hook patches."""
    found = {}
    for library in (httpx2, httpx):
        client = stack.enter_context(library.Client(trust_env=False))
        async_client = await stack.enter_async_context(library.AsyncClient(trust_env=False))
        for name, one in ((library.__name__, client), (f"{library.__name__}, async", async_client)):
            found[name] = partial(one.post, url, content=BODY, headers=HEADERS), [(type(one), "_send_single_request")]
    session = await stack.enter_async_context(aiohttp.ClientSession())

    async def post():
        async with session.post(url, data=BODY, headers=HEADERS) as response:
            await response.read()

    found["aiohttp"] = post, [(aiohttp.BaseConnector, "connect")]
    found["urllib3"] = (
        partial(stack.enter_context(urllib3.PoolManager()).request, "POST", url, body=BODY, headers=HEADERS),
        [(urllib3.HTTPConnectionPool, "_make_request"), (urllib3.HTTPResponse, "__init__")],
    )
    return found


async def microseconds(send, count, block):
    """Of this thread's CPU, for one call. The first few are not timed, as patching a class empties Python's caches."""
    with block():
        for times in (count // 10, count):
            start = time.thread_time()
            for _ in range(times):
                if inspect.iscoroutine(result := send()):
                    await result
        return (time.thread_time() - start) / count * 1e6


async def added(send, count, recorder, rounds):
    blocks = {"bare": contextlib.nullcontext, "hooked": recorder.capture}
    costs = await harness.interleave(
        {name: partial(microseconds, send, count, blocks[name]) for name in blocks}, rounds
    )
    return costs["bare"], [hooked - bare for bare, hooked in zip(costs["bare"], costs["hooked"], strict=True)]


async def added_alone(send, owner, name, recorder, rounds):
    original = getattr(owner, name)
    with mock.patch.object(owner, name, autospec=True, side_effect=original) as spy:
        await microseconds(send, 1, contextlib.nullcontext)
    arguments, options = spy.call_args.args, spy.call_args.kwargs

    async def nothing_async(*arguments, **options):
        pass

    nothing = nothing_async if inspect.iscoroutinefunction(original) else lambda *arguments, **options: None
    with mock.patch.object(owner, name, nothing):
        return (await added(lambda: getattr(owner, name)(*arguments, **options), CALLS_ALONE, recorder, rounds))[1]


def spread(values):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


async def main(arguments):
    print(f"\nµs of the caller's CPU for POST {PATH}: medians and quartiles of {arguments.rounds} interleaved rounds")
    print("| Library | Whole call | Added to a whole call | Hooks alone | Hooks alone, `include` a function |")
    print("| --- | --- | --- | --- | --- |")
    recorders = Recorder(), Recorder(include=lambda scope: False)
    with harness.host(stack="httptools") as server:
        async with contextlib.AsyncExitStack() as stack:
            for name, (send, seams) in (await cases(stack, server.url + PATH)).items():
                bare, more = await added(send, WHOLE_CALLS, recorders[0], arguments.rounds)
                cells = [name, f"{statistics.median(bare):.0f}", spread(more)]
                for recorder in recorders:
                    parts = [await added_alone(send, *seam, recorder, arguments.rounds) for seam in seams]
                    cells.append(spread([sum(round) for round in zip(*parts, strict=True)]))
                print(f"| {' | '.join(cells)} |", flush=True)
    assert not [record for recorder in recorders for record in await recorder.records()]
