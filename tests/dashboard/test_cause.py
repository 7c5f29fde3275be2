"""From a call to the others of the same inbound request."""

import httpx2
from playwright.async_api import expect

from asgi_recorder import RecorderMiddleware
from tests.dashboard.driver import expect_listed, in_browser, rows, visit
from tests.dashboard.test_tokens import setting
from tests.support.asgi import CHAT, call, host, question
from tests.support.servers import serve

pytestmark = in_browser


async def ask(service, path, *texts):
    with serve(host(), lifespan="off") as model, service.recorder.capture():

        async def app(scope, receive, send):
            async with httpx2.AsyncClient() as client:
                for text in texts:
                    await client.post(model + CHAT, content=question(text))
            await host()(scope, receive, send)

        await call(RecorderMiddleware(app, recorder=service.recorder), target=path)


async def test_a_call_leads_to_all_calls_of_its_request_with_their_totals(page, start):
    times = {"started_at": [1000.0, 1000.5, 1003.0], "duration_ms": [1000, 2000, 50]}
    service = start(redact=setting(cost=[0.01, 0.02, 0.5], **times))
    await ask(service, "/ask/<b>one</b>", "plan", "answer")
    await ask(service, "/other", "unrelated")
    await visit(page, service.requests)

    await rows(page).filter(has_text="unrelated").click()
    await expect(page.get_by_text("All calls of POST /other")).to_be_visible()
    await rows(page).filter(has_text="plan").click()
    await page.get_by_text("All calls of POST /ask/<b>one</b>").click()
    await expect_listed(page, "answer", "plan")
    await expect(page.locator("#totals")).to_have_text(
        "2 calls of POST /ask/<b>one</b> · 3.00 s in calls, 2.50 s from first to last"
        " · 6 tokens in · 2 tokens out · $0.03"
    )
    await page.get_by_role("tab", name="Details").click()
    await expect(page.locator("#panel")).to_contain_text("Made duringPOST /ask/<b>one</b>")
    await page.reload()
    await expect_listed(page, "answer", "plan")


async def test_the_empty_page_says_how_to_record_outbound_calls(page, service):
    await visit(page, service.requests)
    await expect(page.get_by_text("RecorderMiddleware, outbound=True")).to_be_visible()
    await expect(page.get_by_text("asgi-recorder run -- COMMAND")).to_be_visible()
