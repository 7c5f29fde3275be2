"""Reconnecting, and what the page says about whose records it shows."""

import sys

from playwright.async_api import expect

from tests.dashboard.driver import expect_listed, in_browser, visit
from tests.support.asgi import CHAT, FEED, question
from tests.support.servers import free_port, spawn
from tests.support.valkey import Valkey

pytestmark = in_browser


def run_host(port=None, **settings):
    env = {f"ASGI_RECORDER_{name.upper()}": value for name, value in settings.items()}
    command = [sys.executable, "-m", "uvicorn", "tests.dashboard.process_host:app", "--port", "{port}"]
    return spawn(*command, port=port, env=env)


async def test_after_a_restart_it_reconnects_and_shows_the_new_store(page, tolerated):
    tolerated += ["net::ERR_", "status of 503"]
    port = free_port()
    with run_host(port) as first:
        await visit(page, f"{first.url}{FEED}/ui")
        await page.request.post(first.url + CHAT, data=question("before"))
        await expect_listed(page, "before")
        await expect(page.locator("#scope")).to_contain_text("One process’s view: ")
        await expect(page.locator("#scope")).to_contain_text(f":{first.process.pid}")

    await expect(page.locator("#connection")).to_have_text("Reconnecting")
    await expect(page.locator("#notices")).to_contain_text("cannot be reached")
    await expect_listed(page, "before")
    with run_host(port) as second:
        await page.request.post(second.url + CHAT, data=question("after"))
        await expect_listed(page, "after")
        await expect(page.locator("#scope")).to_contain_text(f":{second.process.pid}")
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#notices")).to_be_empty()


async def test_a_feed_that_the_server_ends_is_resumed_with_nothing_missed(page, start):
    service = start(max_stream_seconds=0.3)
    await visit(page, service.ui)
    for text in ("one", "two", "three"):
        async with page.expect_request(lambda request: "last-event-id" in request.headers):
            await service.chat(text)
    await expect_listed(page, "three", "two", "one")


async def test_a_full_feed_is_explained_and_tried_again(page, start, tolerated):
    tolerated.append("status of 503")
    service = start(max_subscribers=1)
    first = await page.context.new_page()
    await visit(first, service.ui)
    await page.goto(service.ui)
    await expect(page.locator("#notices")).to_contain_text("max_subscribers")
    await first.close()
    await expect(page.locator("#connection")).to_have_text("Live")


async def test_records_that_the_recorder_lost_are_counted(page, start):
    service = start(redact=lambda record: 1 / 0)
    await service.chat()
    await visit(page, service.ui)
    await expect(page.locator("#memory")).to_contain_text("1 dropped (redact 1)")


async def test_workers_that_do_not_share_are_pointed_out_and_lose_no_rows(page, service):
    await service.chat("from this worker")
    with run_host() as other:

        async def to_the_other_worker(route):
            await route.fulfill(response=await route.fetch(url=f"{other.url}{FEED}/stats"))

        await page.route("**/stats", to_the_other_worker)
        await visit(page, service.ui)
        await expect(page.locator("#notices")).to_contain_text("Several workers answer")
        await page.wait_for_event("response", lambda response: response.url.endswith("/stats"))
        await expect_listed(page, "from this worker")
        await page.unroute_all(behavior="ignoreErrors")


async def test_a_shared_store_shows_other_workers_records_and_says_when_redis_is_away(page, tmp_path):
    with Valkey(tmp_path) as valkey, run_host(redis_url=valkey.url) as one, run_host(redis_url=valkey.url) as other:
        await visit(page, f"{one.url}{FEED}/ui")
        await page.request.post(other.url + CHAT, data=question("elsewhere"))
        await expect_listed(page, "elsewhere")
        await expect(page.locator("#scope")).to_contain_text("Finished records of all workers")
        await expect(page.locator("#notices")).to_be_empty()

        valkey.kill()
        await expect(page.locator("#notices")).to_contain_text("Redis is unreachable")
        valkey.start()
        await expect(page.locator("#notices")).to_be_empty()
        await page.request.post(other.url + CHAT, data=question("after"))
        await expect_listed(page, "after")
        await page.close()


async def test_a_browsers_own_event_source_reads_the_feed_and_resumes(page, start):
    service = start(max_stream_seconds=0.5)
    first = await service.chat("existing")
    await page.goto(f"{service.url}{FEED}/ui/icon.svg")
    await page.evaluate(
        """url => {
            const source = new EventSource(url);
            window.events = [];
            for (const name of ["existing_request", "connected", "new_request", "dropped", "message"]) {
                source.addEventListener(name, ({data}) => events.push([name, JSON.parse(data)[0]?.records[0].id]));
            }
            window.ended = new Promise(resolve => source.onerror = () => resolve());
        }""",
        f"{FEED}?include_existing=true",
    )
    await page.evaluate("ended")
    async with page.expect_response(lambda response: "include_existing" in response.url) as resumed:
        between = await service.chat("sent while it was away")
    assert await (await resumed.value).request.header_value("last-event-id")
    last = await service.chat("new")

    await page.wait_for_function("id => events.some(event => event[1] === id)", arg=last, polling=50)
    events = await page.evaluate("events")
    assert events[:3] == [["existing_request", first], ["connected", None], ["connected", None]]
    assert [event for event in events[3:] if event[0] != "connected"] == [
        ["new_request", between],
        ["new_request", last],
    ]
