"""The open exchange keeps the reader's place, folds, selection and focus, and says when its state is not known."""

import contextlib
import json

import pytest
from playwright.async_api import expect

from asgi_recorder import RecorderMiddleware
from tests.dashboard.driver import in_browser, rows, show, visit
from tests.dashboard.test_live import tool_chunk
from tests.support.asgi import DONE, FEED, call, chunk, frame, host

pytestmark = in_browser

LINES = "".join(f"Line {number} of a long thought.\n" for number in range(300))
ENDING = (chunk(finish="stop"), frame({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 9}}), DONE)

# Selects a phrase and scrolls it to the middle of the panel.
READ = """phrase => {
    const panel = document.querySelector("#panel");
    const walker = document.createTreeWalker(panel, NodeFilter.SHOW_TEXT);
    while (!walker.nextNode().data.includes(phrase));
    const node = walker.currentNode, start = node.data.indexOf(phrase);
    getSelection().setBaseAndExtent(node, start, node, start + phrase.length);
    const [box, view] = [getSelection().getRangeAt(0), panel].map(thing => thing.getBoundingClientRect());
    panel.scrollTop += box.top - view.top - view.height / 2;
}"""
PLACE = "[String(getSelection()), getSelection().getRangeAt(0).getBoundingClientRect().top]"


@contextlib.asynccontextmanager
async def watching(page, service, **options):
    """A stream that is open in the pane from its start."""
    await visit(page, service.requests)
    async with service.streaming(**options) as say:
        await rows(page).click()
        yield say


async def read(page, phrase):
    await expect(page.locator("#panel")).to_contain_text(phrase)
    await page.evaluate(READ, phrase)
    return [phrase, pytest.approx((await page.evaluate(PLACE))[1], abs=1)]


async def ended(page):
    await expect(page.locator("#title .badge")).to_have_text("200")
    await expect(page.locator(".pending")).to_have_count(0)


@pytest.mark.parametrize("width", [1400, 390])
async def test_long_reasoning_stays_under_the_reader_as_its_stream_ends(page, service, width):
    await page.set_viewport_size({"width": width, "height": 800})
    async with watching(page, service) as say:
        await say(chunk(reasoning_content=LINES))
        place = await read(page, "Line 150 ")
        await page.get_by_text("Reasoning", exact=True).evaluate("summary => summary.focus({preventScroll: true})")
        await say(chunk("```\ncode\n```\n" * 40), *ENDING)
    await ended(page)
    assert await page.evaluate(PLACE) == place
    await expect(page.get_by_text("Reasoning", exact=True)).to_be_focused()
    await expect(page.locator(".more")).to_have_count(0)


async def test_what_is_unfolded_or_closed_in_a_stream_joined_late_stays_so(page, service):
    async with service.streaming() as say:
        await say(chunk(reasoning_content=LINES))
        await visit(page, service.requests)
        await rows(page).click()
        await page.get_by_role("button", name="more characters").click()
        place = await read(page, "Line 150 ")
        await say(chunk(reasoning_content=LINES), chunk("The answer"))
        await expect(page.locator(".reply")).to_contain_text("The answer")
        assert await page.evaluate(PLACE) == place
        assert await page.locator(".reasoning .text").text_content() == LINES * 2
        await page.get_by_text("Reasoning", exact=True).click()
        await say(*ENDING)
    await ended(page)
    await expect(page.locator(".reasoning .text")).to_be_hidden()


async def test_a_file_being_written_is_readable_and_stays_put_when_its_call_is_whole(page, service):
    arguments = json.dumps({"path": "a.txt", "mode": 420, "content": LINES})
    async with watching(page, service) as say:
        await say(tool_chunk(0, arguments[:-20], "write"))
        place = await read(page, "Line 150 of a long thought.\nLine 151")
        await say(tool_chunk(0, arguments[-20:]), *ENDING)
    await ended(page)
    assert await page.evaluate(PLACE) == place
    assert await page.locator(".call .lines").text_content() == LINES


async def test_parts_that_only_the_record_has_come_in_above_the_reader_without_moving_the_text(page, service):
    def event(kind, index, **fields):
        return frame({"type": f"content_block_{kind}", "index": index, **fields})

    async with watching(page, service, path="/v1/messages") as say:
        await say(
            event("start", 0, content_block={"type": "redacted_thinking", "data": "x"}),
            event("start", 1, content_block={"type": "mcp_tool_result", "content": "found\n" * 30}),
            event("delta", 2, delta={"type": "text_delta", "text": LINES}),
        )
        place = await read(page, "Line 150 ")
        await say(frame({"type": "message_stop"}))
    await ended(page)
    await expect(page.locator(".call.result")).to_contain_text("found")
    assert await page.evaluate(PLACE) == place


async def test_a_reader_at_the_end_follows_the_stream(page, service):
    async with watching(page, service) as say:
        for word in ("first", "second"):
            await say(chunk(LINES + word))
            await expect(page.locator(".reply")).to_contain_text(word)
            await expect(page.locator(".turn h3").last).not_to_be_in_viewport()
            left = await page.locator("#panel").evaluate("p => p.scrollHeight - p.scrollTop - p.clientHeight")
            assert left < 2


async def test_the_response_tab_grows_in_place_and_each_tab_keeps_its_own_place(page, service):
    async with watching(page, service) as say:
        await say(chunk(LINES * 2))
        await read(page, "Line 150 ")
        scrolled = await page.locator("#panel").evaluate("panel => panel.scrollTop")
        await page.get_by_role("tab", name="Response").click()
        await page.get_by_role("button", name="more characters").or_(page.get_by_text("Line 200 ")).first.click()
        place = await read(page, "Line 200 ")
        await say(chunk("The end"), *ENDING)
    await expect(page.locator("#panel")).to_contain_text('"finish_reason": "stop"')
    assert await page.evaluate(PLACE) == place
    await page.get_by_role("tab", name="Conversation").click()
    await expect(page.locator(".reply")).to_contain_text("The end")
    assert await page.locator("#panel").evaluate("panel => panel.scrollTop") == scrolled


async def test_after_show_more_the_text_stays_and_tab_goes_on_from_there(page, service):
    texts = ["a" * 3000, "b" * 4000, "c" * 5000, *"defghijklmnopq"]
    panel = await show(page, service, await service.send({"messages": [{"content": text} for text in texts]}))
    await panel.get_by_role("button", name="2,400 more").focus()
    for following in ("Show 9 more turns", "Show 3,400 more characters"):
        scrolled = await panel.evaluate("panel => panel.scrollTop")
        await page.keyboard.press("Enter")
        assert await panel.evaluate("panel => panel.scrollTop") == scrolled
        await page.keyboard.press("Tab")
        await expect(panel.get_by_role("button", name=following)).to_be_focused()


async def delete_all(service):
    assert (await call(RecorderMiddleware(host(), recorder=service.recorder), "DELETE", FEED)).status == 204


async def test_a_record_deleted_in_flight_is_no_longer_called_so(page, service, tolerated):
    tolerated.append("status of 404")
    async with watching(page, service) as say:
        await say(chunk("So far"))
        await expect(page.locator(".reply")).to_have_text("assistantSo farIn flight")
        await delete_all(service)
        await expect(page.locator("#title")).to_contain_text("No longer stored")
        await expect(page.locator("#panel")).to_contain_text("So farThis record is not in the store")
        await page.get_by_role("tab", name="Details").click()
        await expect(page.locator("#panel")).to_contain_text("StateUnknown")
        for words in ("In flight", "live", "So far"):
            assert words not in await page.locator("#detail").inner_text()


async def test_an_open_record_says_when_it_is_deleted_but_not_when_it_is_filtered_out(page, service, tolerated):
    tolerated.append("status of 404")
    id = await service.chat()
    panel = await show(page, service, id)
    await expect(rows(page)).to_have_count(1)
    async with page.expect_response(f"**/{id}?summary=true"):
        await page.locator("#search").fill("status:500")
    await expect(panel.locator(".warning")).to_have_count(0)
    await delete_all(service)
    await expect(panel).to_contain_text("helloThis record is not in the store")


async def test_without_the_feed_an_exchange_is_not_said_to_be_in_flight(page, service, tolerated):
    tolerated.append("ERR_FAILED")
    async with watching(page, service) as say:
        await say(chunk("So far"))
        await expect(page.locator(".reply")).to_contain_text("So farIn flight")
        await page.route("**/stream?*", lambda route: route.abort())
        await page.locator("#search").fill("model:m")
        await expect(page.locator("#title")).to_contain_text("State unknown")
        await expect(page.locator(".reply")).to_contain_text("So farThe service is not connected")
        await page.unroute("**/stream?*")
        await expect(page.locator(".reply")).to_contain_text("So farIn flight")
