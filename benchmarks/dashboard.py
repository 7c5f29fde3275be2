"""How long an agent's many turns take to open in Chromium, as a run and as a conversation, and to be searched."""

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

TURNS = (251, 500)
"""A run has a step for each call and for each tool between two, so the first has 501."""
SIZE = 0.3
"""The 500th request is then about 650 KB, which is near what a context of 200,000 tokens holds."""
MOST_ROUNDS = 7

# Resolves after the frame in which the selector first matches.
PAINTED = """async (selector) => {
    do await new Promise(requestAnimationFrame); while (!document.querySelector(selector));
    await new Promise(resolve => setTimeout(resolve));
}"""
WHOLE = "#detail:not(.arriving) .step:nth-child({})"


def create():
    """A host that records the run when `/play?TURNS` is asked for."""
    _, app = recorded(provider)

    async def host(scope, receive, send):
        if scope["path"] == "/play":
            turns = int(scope["query_string"])
            await play(app, agent_run(turns=turns, size=SIZE, misses=range(50, turns, 50)))
        reply = JSONResponse(time.process_time()) if scope["path"] in ("/play", "/cpu") else app
        await reply(scope, receive, send)

    return host


async def time_ms(page, action, selector):
    started = time.perf_counter()
    await action
    await page.evaluate(PAINTED, selector)
    return (time.perf_counter() - started) * 1000


async def time_run(browser, server, first_id, turns):
    ui, times = f"{server.url}{FEED}/ui", {}
    whole = WHOLE.format(turns)
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    times["Run: load the page by a link to it"] = await time_ms(page, page.goto(f"{ui}#view=runs&id={first_id}"), whole)
    assert await page.text_content("#steps-count") == f"{2 * turns - 1} steps"
    await page.keyboard.press("Escape")
    await page.locator(".row").wait_for()
    ms, action = 0, page.keyboard.press("Enter")
    for name, selector in [("its waterfall", ".line"), ("its first turns", ".step"), ("all of its text", whole)]:
        ms += await time_ms(page, action, selector)
        times[f"Run: open it from the list, to {name}"], action = ms, asyncio.sleep(0)
    await action
    await page.keyboard.press("Enter")
    last = f".line[aria-selected=true][aria-posinset='{2 * turns - 1}']"
    times["Run: go to its last step"] = await time_ms(page, page.keyboard.press("End"), last)
    await page.close()
    return times


async def time_conversation(browser, server, first_id, turns):
    ui, times = f"{server.url}{FEED}/ui#view=conversations", {}
    whole = WHOLE.format(turns)
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    times["Conversation: load the page by a link"] = await time_ms(page, page.goto(f"{ui}&id={first_id}"), whole)
    await page.keyboard.press("Escape")
    await page.locator(".row").wait_for()
    first_ms = await time_ms(page, page.keyboard.press("Enter"), ".step")
    times["Conversation: open it, to its first turns"] = first_ms
    times["Conversation: open it, to its chart"] = first_ms + await time_ms(page, asyncio.sleep(0), whole)
    times["Jump to a miss"] = await time_ms(page, page.keyboard.press("x"), "details.cache[open]")
    await page.fill("#search", "quoted")
    times["Search it"] = await time_ms(page, page.keyboard.press("Enter"), ".find:not([hidden])")
    await page.close()
    return times


async def one_round(*arguments):
    return await time_run(*arguments) | await time_conversation(*arguments)


async def measure(turns, rounds):
    command = (sys.executable, "-m", "uvicorn", "--factory", "benchmarks.dashboard:create", "--port", "{port}")
    with spawn(*command, "--no-access-log", "--lifespan", "off") as server:
        harness.fetch(server, f"/play?{turns}")
        (group,) = harness.fetch(server, f"{FEED}?summary=true")
        assert group["count"] == turns
        async with async_playwright() as playwright:
            browser = await launch(playwright)
            first_id = group["records"][0]["id"]
            first, *later = [await one_round(browser, server, first_id, turns) for _ in range(rounds + 1)]
            await browser.close()
    print(f"\n{turns} turns, in ms (target: 500 steps open in 1,000). Load: {os.getloadavg()[0]:.1f}\n")
    print("| Action | The first time | Later: median (least-most) |\n| --- | --- | --- |")
    for name, ms in first.items():
        times = [one[name] for one in later]
        print(f"| {name} | {ms:.0f} | {statistics.median(times):.0f} ({min(times):.0f}-{max(times):.0f}) |")


async def main(arguments):
    for turns in TURNS:
        await measure(turns, min(arguments.rounds, MOST_ROUNDS))
