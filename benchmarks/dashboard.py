"""How long a run of 500 turns takes to open in Chromium, and to be searched."""

import asyncio
import os
import statistics
import sys
import time

from playwright.async_api import async_playwright
from starlette.responses import JSONResponse

from benchmarks import harness
from tests.dashboard.driver import launch
from tests.support.asgi import FEED, recorded
from tests.support.runs import agent_run, play, provider
from tests.support.servers import spawn

TURNS = 500
SIZE = 0.3
"""The last request is then about 650 KB, which is near what a context of 200,000 tokens holds."""
MOST_ROUNDS = 7

# Resolves after the frame in which the selector first matches.
PAINTED = """async (selector) => {
    do await new Promise(requestAnimationFrame); while (!document.querySelector(selector));
    await new Promise(resolve => setTimeout(resolve));
}"""
WHOLE = f"#detail:not(.arriving) .step:nth-child({TURNS})"


def create():
    """A host that records the run when `/play` is asked for."""
    _, app = recorded(provider)

    async def host(scope, receive, send):
        if scope["path"] == "/play":
            await play(app, agent_run(turns=TURNS, size=SIZE, misses=range(50, TURNS, 50)))
        reply = JSONResponse(time.process_time()) if scope["path"] in ("/play", "/cpu") else app
        await reply(scope, receive, send)

    return host


async def time_ms(page, action, selector):
    started = time.perf_counter()
    await action
    await page.evaluate(PAINTED, selector)
    return (time.perf_counter() - started) * 1000


async def one_round(browser, server, first_id):
    ui, times = f"{server.url}{FEED}/ui#view=conversations", {}
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    times["Load the page by a link to it"] = await time_ms(page, page.goto(f"{ui}&id={first_id}"), WHOLE)
    await page.keyboard.press("Escape")
    await page.locator(".row").wait_for()
    first_ms = await time_ms(page, page.keyboard.press("Enter"), ".step")
    times["Open it from the list: its first turns"] = first_ms
    times["Open it from the list: all, with its chart"] = first_ms + await time_ms(page, asyncio.sleep(0), WHOLE)
    times["Jump to a miss"] = await time_ms(page, page.keyboard.press("x"), "details.cache[open]")
    await page.fill("#search", "quoted")
    times["Search it"] = await time_ms(page, page.keyboard.press("Enter"), ".find:not([hidden])")
    await page.close()
    return times


async def main(arguments):
    command = (sys.executable, "-m", "uvicorn", "--factory", "benchmarks.dashboard:create", "--port", "{port}")
    with spawn(*command, "--no-access-log", "--lifespan", "off") as server:
        harness.fetch(server, "/play")
        (group,) = harness.fetch(server, f"{FEED}?summary=true")
        assert group["count"] == TURNS
        async with async_playwright() as playwright:
            browser = await launch(playwright)
            count = min(arguments.rounds, MOST_ROUNDS)
            first, *later = [await one_round(browser, server, group["records"][0]["id"]) for _ in range(count + 1)]
            await browser.close()
    print(f"\nA run of {TURNS} turns in Chromium, in ms (target: it opens in 1,000). Load: {os.getloadavg()[0]:.1f}\n")
    print("| Action | The first time | Later: median (least-most) |\n| --- | --- | --- |")
    for name, ms in first.items():
        times = [one[name] for one in later]
        print(f"| {name} | {ms:.0f} | {statistics.median(times):.0f} ({min(times):.0f}-{max(times):.0f}) |")
