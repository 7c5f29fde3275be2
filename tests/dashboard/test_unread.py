"""The list, a run and the overview say which calls their figures leave out."""

from playwright.async_api import expect

from asgi_recorder import annotated
from tests.dashboard.driver import in_browser, visit
from tests.store.test_unread import post
from tests.support.asgi import CHAT

pytestmark = in_browser

WORDS = "2 calls that could not be read (2 to api.openai.com/v1/<b>videos)"


async def test_each_total_names_them(page, start):
    service = start(prices={"*": {"input": 10_000, "output": 10_000}})
    with service.recorder.capture(), annotated(run_id="film"):
        post(CHAT, "/v1/<b>videos", "/v1/<b>videos")
    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_contain_text(f"at least $0.04 · leaves out {WORDS}")
    await page.get_by_text("Runs", exact=True).first.click()
    await page.get_by_text("private words").first.click()
    await expect(page.locator("#timing")).to_contain_text(f"Its figures leave out {WORDS}.")
    await page.get_by_text("Overview", exact=True).first.click()
    await expect(page.locator("#overview-notes")).to_contain_text(f"The figures leave out {WORDS}.")
