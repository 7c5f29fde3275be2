"""Exchanges in flight."""

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import expect_listed, in_browser, rows, visit, watch_requests
from tests.support.asgi import DONE, chunk

pytestmark = in_browser


def tool_chunk(index, arguments, name=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return chunk(tool_calls=[{"index": index, "function": function} | ({"id": f"call_{index}"} if name else {})])


async def test_a_stalled_request_is_listed_and_its_tokens_appear_as_they_come(page, service):
    await visit(page, service.requests)
    async with service.streaming("Why is the sky blue?") as say:
        await expect(page.locator(".row .badge")).to_have_text("live")
        await expect(page.locator("#chart-requests small")).to_have_text("1 in flight")
        await rows(page).click()
        await expect(page.locator(".request .text")).to_have_text("Why is the sky blue?")

        await say(chunk(reasoning_content="Think."), chunk("Light "))
        await expect(page.locator(".reply .text")).to_have_text(["Think.", "Light"])
        await say(chunk("scatters 😀"))
        await expect(page.locator(".reply .text")).to_have_text(["Think.", "Light scatters 😀"])
        await expect(page.locator(".row .tail")).to_have_text("Think. Light scatters 😀")
        await expect(page.locator("#timing")).to_contain_text("Generating")
        await say(chunk(finish="stop"), DONE)

    await expect(page.locator(".badge")).to_have_text(["200", "200"])
    await expect(page.locator(".pending")).to_have_count(0)
    await expect(page.locator(".reply .text")).to_have_text(["Think.", "Light scatters 😀"])


async def test_interleaved_tool_calls_grow_apart(page, service):
    await visit(page, service.requests)
    async with service.streaming() as say:
        await rows(page).click()
        await say(tool_chunk(0, '{"a"', "add"), tool_chunk(1, '{"b"', "mul"), tool_chunk(0, ":1"), tool_chunk(1, ":2"))
        await expect(page.locator(".call b")).to_have_text(["add", "mul"])
        await expect(page.locator(".call .code")).to_have_text(['{"a":1', '{"b":2'])


async def test_a_page_opened_halfway_shows_the_text_from_its_start(page, service):
    async with service.streaming() as say:
        await say(chunk("one "))
        await visit(page, service.requests)
        await rows(page).click()
        await expect(page.locator(".reply .text")).to_have_text("one")
        await say(chunk("two"))
        await expect(page.locator(".reply .text")).to_have_text("one two")


async def test_a_hidden_tab_lets_go_of_the_feed_and_catches_up(page, service):
    async def set_hidden(is_hidden):
        await page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    await visit(page, service.requests)
    async with service.streaming("long") as say:
        await rows(page).click()
        await say(chunk("one "))
        await expect(page.locator(".reply .text")).to_have_text("one")
        async with page.expect_event("requestfailed", lambda request: "/stream?" in request.url):
            await set_hidden(True)
        await say(chunk("two "))
        await service.chat("meanwhile")

        await set_hidden(False)
        await expect_listed(page, "meanwhile", "long")
        await say(chunk("three"))
        await expect(page.locator(".reply .text")).to_have_text("one two three")


async def test_a_row_that_redact_drops_shows_no_text_and_then_leaves(page, start):
    service = start(redact=lambda record: None)
    await visit(page, service.requests)
    async with service.streaming("secret") as say:
        await say(chunk("secret"))
        await expect(rows(page)).to_have_count(1)
        await expect(page.locator(".row .ttft")).to_contain_text("ms")
        assert "secret" not in await page.content()
    await expect(rows(page)).to_have_count(0)


async def test_a_row_leaves_the_in_flight_filter_when_it_ends(page, service):
    await visit(page, f"{service.ui}?state=in_flight")
    async with service.streaming("busy"):
        await expect_listed(page, "busy")
    await expect_listed(page)


async def test_a_finished_exchange_is_asked_for_once(page, service):
    id = await service.chat()
    asked = watch_requests(page)
    await visit(page, f"{service.ui}#id={id}")
    async with page.expect_response("**/stats"):
        await expect(page.locator(".reply .text")).to_have_text("hello")
    await service.chat("another")
    await expect(rows(page)).to_have_count(2)
    assert sum(url.endswith(id) for url in asked) == 1


@pytest.mark.parametrize(
    ("path", "request_body", "content_type", "piece", "error"),
    [
        (
            "/v1beta/models/m:streamGenerateContent",
            {"contents": [{"parts": [{"text": "hi"}]}]},
            b"application/json",
            b'[{"candidates": [{"content": {"role": "model", "parts": [{"text": "Hello"}]}}]}',
            b',{"error": {"code": 503, "message": "Overloaded"}}]',
        ),
        (
            "/api/generate",
            {"model": "m", "prompt": "hi"},
            b"application/x-ndjson",
            b'{"model": "m", "created_at": "2026-01-01T00:00:00Z", "response": "Hello", "done": false}\n',
            b'{"error": "Overloaded"}\n',
        ),
    ],
    ids=["a JSON array", "NDJSON"],
)
async def test_other_framings_show_live_text_and_a_late_error(
    page, start, path, request_body, content_type, piece, error
):
    service = start(include=[path])
    await visit(page, service.requests)
    async with service.streaming(request_body, path, content_type) as say:
        await rows(page).click()
        await say(piece)
        await expect(page.locator(".row .tail")).to_have_text("Hello")
        await say(error)
    await expect(page.locator("#panel .text")).to_have_text(["hi", "Hello", "Overloaded"])
    await expect(page.locator(".row .flag")).to_have_text("Failed")
