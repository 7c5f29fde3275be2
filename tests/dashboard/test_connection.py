"""Reconnecting, and what the page says about whose records it shows."""

import asyncio
import contextlib
import re
import signal
import sys

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import delete_listed, expect_listed, export_listed, in_browser, in_firefox_too, rows, visit
from tests.support.asgi import CHAT, FEED, question
from tests.support.servers import eventually, free_port, spawn
from tests.support.valkey import Valkey

pytestmark = in_browser


def run_host(port=None, **settings):
    env = {f"ASGI_RECORDER_{name.upper()}": value for name, value in settings.items()}
    command = [sys.executable, "-m", "uvicorn", "tests.dashboard.endless_host:app", "--port", "{port}"]
    return spawn(*command, port=port, env=env)


@in_firefox_too
async def test_after_a_restart_it_reconnects_and_shows_the_new_store(page, tolerated):
    tolerated += ["net::ERR_", "status of 503"]
    port = free_port()
    with run_host(port) as first:
        await visit(page, f"{first.url}{FEED}/ui#view=requests")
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
        await expect(page.get_by_role("alert")).to_contain_text("restarted, or another worker answered. Lost: 1 listed")
        await page.get_by_role("button", name="Dismiss").click()
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_restart_leaves_a_paused_list_in_place_and_says_what_was_lost(page, tolerated):
    tolerated += ["net::ERR_", "status of 503"]
    with run_host() as first:
        await page.request.post(first.url + CHAT, data=question("listed"))
        await visit(page, f"{first.url}{FEED}/ui#view=requests")
        place = await rows(page).bounding_box()
        await page.get_by_role("button", name="Pause").click()
        await page.request.post(first.url + CHAT, data=question("unseen"))
        await expect(page.locator("#connection")).to_have_text("Paused · 1 new")
    with run_host(first.port):
        await expect(page.get_by_role("alert")).to_contain_text("Lost: 1 listed record and 1 record not yet listed.")
        await expect(rows(page)).to_contain_text("No longer stored")
        assert await rows(page).bounding_box() == place
        await page.get_by_role("button", name="Resume").click()
        await expect_listed(page)
        await expect(page.get_by_role("alert")).to_be_visible()


@pytest.mark.parametrize("has_database", [False, True])
async def test_streams_that_a_restart_cuts_off_are_counted_as_lost(page, tolerated, tmp_path, has_database):
    tolerated += ["net::ERR_", "status of 503"]
    store = {"database": str(tmp_path / "db")} if has_database else {}
    with run_host(**store) as first:
        await visit(page, f"{first.url}{FEED}/ui#view=requests")
        await page.evaluate(
            "([url, body]) => [1, 2, 3].forEach(() => fetch(url, {method: 'POST', body}).catch(() => {}))",
            [f"{CHAT}?endless", question().decode()],
        )
        await expect(page.locator(".row[data-state=in_flight]")).to_have_count(3)
        first.process.kill()
    with run_host(first.port, **store):
        await expect(page.get_by_role("alert")).to_contain_text("another worker answered. Lost: 3 requests in flight.")
        await expect_listed(page)
        await page.close()


async def test_a_search_while_the_service_is_down_does_not_claim_the_old_rows(page, service, tolerated):
    tolerated.append("net::ERR_")
    await service.chat("apple")
    await service.chat("pear")
    await visit(page, service.requests)
    await page.route("**/stream?*", lambda route: route.abort())
    await page.locator("#search").fill("apple")
    await expect(page.locator("#notices")).to_contain_text("has not been filtered yet")
    await expect(page.locator("#totals")).to_contain_text("2 requests")
    await page.get_by_role("button", name="Delete records").click()
    await expect(page.get_by_role("dialog")).to_contain_text("cannot be reached")
    await expect(page.get_by_role("button", name="Delete", exact=True)).to_be_disabled()
    await page.unroute_all()
    await expect(page.locator("#totals")).to_contain_text("1 matching request")


async def test_a_conversation_that_is_opened_in_flight_says_that_it_loads(page, service):
    """As the demo's is. Until the feed answers, nothing is known of it."""
    answer = asyncio.Event()

    async def hold(route):
        await answer.wait()
        await route.continue_()

    await page.route("**/stream?*", hold)
    async with service.streaming("slow to start"):
        (record,) = await eventually(service.recorder.records)
        await page.goto(f"{service.ui}#view=conversations&id={record.id}")
        await expect(page.locator("#title")).to_have_text("Conversation")
        assert await page.evaluate("getComputedStyle(panel, '::before').content") == '"Loading…"'
        await page.evaluate(
            "new MutationObserver(() => window.said += panel.textContent).observe(panel, {childList: true})"
        )
        answer.set()
        await expect(page.locator("#panel")).to_contain_text("slow to start")
        assert "not in the store" not in await page.evaluate("said")


@in_firefox_too
async def test_a_server_that_hangs_is_noticed_and_so_is_its_return(page):
    with run_host(keepalive="0.5") as server:
        await visit(page, f"{server.url}{FEED}/ui#view=requests")
        server.process.send_signal(signal.SIGSTOP)
        try:
            await expect(page.locator("#connection")).to_have_text("Reconnecting")
            await expect(page.locator("#notices")).to_contain_text("does not answer")
            await expect(page.locator("#empty")).to_be_hidden()
        finally:
            server.process.send_signal(signal.SIGCONT)
        await expect(page.locator("#connection")).to_have_text("Live")
        await page.close()


@contextlib.asynccontextmanager
async def relay(url):
    """Yields its own URL, and a function after which the open feeds stay open but carry nothing."""
    writers, feeds, silenced = [], set(), set()

    async def carry(reader, writer, client):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if b"/stream?" in data.partition(b"\r\n")[0]:
                    feeds.add(client)
                if client not in silenced:
                    writer.write(data)
        writer.close()

    async def connect(reader, client):
        answers, server = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        writers.extend((client, server))
        await asyncio.gather(carry(reader, server, client), carry(answers, client, client))

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as listener:
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", lambda: silenced.update(feeds)
        finally:
            for writer in writers:
                writer.close()


async def test_a_connection_that_goes_silent_is_given_up_within_two_keep_alives_and_nothing_is_missed(page, start):
    service = start()
    async with relay(service.url) as (url, go_silent):
        await page.clock.install()
        await visit(page, f"{url}{FEED}/ui#view=requests")
        await expect(page.locator("#memory")).to_contain_text("stored")
        go_silent()
        await service.chat("said into the silence")
        await page.clock.pause_at(await page.evaluate("Date.now() / 1000") + 29)
        async with page.expect_request(lambda request: "last-event-id" in request.headers):
            await page.clock.run_for(900)
        await page.clock.resume()
        await expect_listed(page, "said into the silence")
        await page.close()


@in_firefox_too
async def test_a_feed_that_the_server_ends_is_resumed_with_nothing_missed(page, start):
    service = start(max_stream_seconds=0.3)
    await visit(page, service.requests)
    for text in ("one", "two", "three"):
        async with page.expect_request(lambda request: "last-event-id" in request.headers):
            await service.chat(text)
    await expect_listed(page, "three", "two", "one")


async def test_a_full_feed_is_explained_and_tried_again(page, start, tolerated):
    tolerated.append("status of 503")
    service = start(max_subscribers=1)
    first = await page.context.new_page()
    await visit(first, service.requests)
    await page.goto(service.requests)
    await expect(page.locator("#notices")).to_contain_text("max_subscribers")
    await first.close()
    await expect(page.locator("#connection")).to_have_text("Live")


async def test_records_that_the_recorder_lost_are_counted(page, start):
    service = start(redact=lambda record: 1 / 0)
    await service.chat()
    await visit(page, service.requests)
    await expect(page.locator("#memory")).to_contain_text("1 dropped (redact 1)")


async def test_workers_that_do_not_share_are_pointed_out_and_lose_no_rows(page, service):
    await service.chat("from this worker")
    with run_host() as other:

        async def to_the_other_worker(route):
            await route.fulfill(response=await route.fetch(url=f"{other.url}{FEED}/stats"))

        await page.route("**/stats", to_the_other_worker)
        await visit(page, service.requests)
        await expect(page.locator("#notices")).to_contain_text("Several workers answer")
        await page.wait_for_event("response", lambda response: response.url.endswith("/stats"))
        await expect_listed(page, "from this worker")
        await page.unroute_all(behavior="ignoreErrors")


async def test_an_export_or_a_delete_that_reaches_another_worker_says_so_and_deletes_nothing(page, service):
    await service.chat("listed")
    with run_host() as other:

        async def to_the_other_worker(route):
            url = route.request.url.replace(service.url, other.url)
            await route.fulfill(response=await route.fetch(url=url, headers={"origin": other.url}))

        await page.request.post(other.url + CHAT, data=question("never listed"))
        await visit(page, service.requests)
        await expect_listed(page, "listed")
        await page.route(lambda url: "?id=" in url, to_the_other_worker)
        await export_listed(page)
        await expect(page.locator("#toast")).to_have_text(re.compile("Another worker answered.* Nothing was exported"))
        await delete_listed(page)
        await expect(page.locator("#toast")).to_have_text(re.compile("Another worker answered.* Nothing was deleted"))
        await expect(page.locator("#notices")).to_contain_text("Several workers answer")
        await expect_listed(page, "listed")
        assert "never listed" in await (await page.request.get(other.url + FEED)).text()


async def test_a_store_that_is_away_when_the_page_opens_is_not_called_empty(page, tmp_path):
    with Valkey(tmp_path) as valkey, run_host(redis_url=valkey.url) as server:
        valkey.kill()
        await visit(page, f"{server.url}{FEED}/ui#view=requests")
        await expect(page.get_by_role("heading", name="The store cannot be reached")).to_be_visible()
        await expect(page.locator("#empty")).to_be_hidden()
        valkey.start()
        await expect(page.get_by_role("heading", name="No requests yet")).to_be_visible()
        await expect(page.get_by_role("alert")).to_have_count(0)
        await page.close()


async def test_a_shared_store_shows_other_workers_records_and_says_when_redis_is_away(page, tmp_path):
    with Valkey(tmp_path) as valkey, run_host(redis_url=valkey.url) as one, run_host(redis_url=valkey.url) as other:
        await visit(page, f"{one.url}{FEED}/ui#view=requests")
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

        await page.get_by_role("button", name="Conversations").click()
        await page.locator(".row").filter(has_text="1 exchange").click()
        await expect(page.locator(".step")).to_have_count(1)
        turns = [("user", "after"), ("assistant", "hello"), ("user", "and then?")]
        messages = [{"role": role, "content": text} for role, text in turns]
        await page.request.post(other.url + CHAT, data=question(messages=messages))
        await expect(page.locator(".step")).to_have_count(2)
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
