"""Calls to a tool server, in the list and in their run."""

import openai
from playwright.async_api import expect

from tests.dashboard.driver import in_browser, rows, visit
from tests.support.servers import serve
from tests.support.tools import PATH, agent, connected, model, tool_app

pytestmark = in_browser


async def test_a_tool_shows_its_arguments_and_result_and_is_no_model(page, service):
    with serve(tool_app()) as shop, serve(model, lifespan="off") as url, service.recorder.capture() as records:
        async with connected(shop + PATH) as client, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as llm:
            await agent(llm, client, ("shop__get_price", {"item": "<b>tea</b>"}), ("shop__refund", {"order": 7}))
    ids = {one.tool: one.id for one in records}

    await visit(page, f"{service.ui}#view=runs&id={ids['get_price']}")
    chosen = page.locator("#chosen")
    await expect(chosen).to_contain_text("<b>tea</b> costs 10 in shop")
    await page.locator('.line[data-kind="tool"][data-state="failed"]').click()
    await expect(chosen.locator(".problem")).to_contain_text("order 7 is unknown")
    await chosen.get_by_role("button", name="Open the exchange").click()
    await expect(page.locator("#title h2")).to_have_text("refund")
    await expect(page.locator("#panel")).to_contain_text("order 7 is unknown")
    await expect(rows(page).filter(has_text="Tool call")).to_have_count(2)
    await expect(page.locator('select[name="model"] option')).to_have_count(2)
