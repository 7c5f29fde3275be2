"""A run's findings, what fills its context, and saving it as a test."""

import re

import httpx2
import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.dashboard.agents import model_client
from tests.dashboard.driver import copied, in_browser, show
from tests.dashboard.spending import STUCK, get_stuck
from tests.dashboard.test_appearance import FAINT_TEXTS, OVERFLOWING
from tests.dashboard.test_conversations_view import PRICES
from tests.dashboard.test_overview import CELLS, card, open_overview
from tests.dashboard.test_runs_view import chosen, lines, open_run
from tests.dashboard.test_text_stays_text import MARKUP, expect_only_text

pytestmark = in_browser


@pytest.fixture
def service(start):
    return start(prices=PRICES)


@pytest_asyncio.fixture(loop_scope="session")
async def run(page, service):
    """As the feed gives it."""
    async with model_client(service.recorder) as client:
        await get_stuck(client, MARKUP)
    return await (await page.request.get(service.ui.replace("/ui", "/runs/nightly-fix"))).json()


def tool_lines(context):
    return sorted([part["name"], f"{part['tokens']:,}"] for part in context["parts"] if part["name"])


async def shown_tool_lines(place):
    await expect(place).to_contain_text("The parts are estimates")
    return sorted([name, tokens] for name, _, tokens, _ in await place.locator("tr.tool").evaluate_all(CELLS))


async def test_a_finding_has_its_evidence_and_waste_and_leads_to_its_step(page, service, run):
    large, loop = sorted(run["findings"], key=lambda finding: finding["kind"])
    await open_overview(page, service)
    await expect(card(page, "Dearest runs").get_by_role("listitem")).to_contain_text([f"${run['cost']:.2f}"])
    await expect_only_text(page, "#ranking-findings")
    await page.locator("#ranking-findings li").filter(has_text=loop["message"]).get_by_role("link", name=STUCK).click()
    await expect(lines(page, "rerun").nth(2)).to_have_attribute("aria-selected", "true")

    finding = page.locator("#findings li").filter(has_text=large["message"])
    await expect(finding).to_contain_text(re.compile(rf"^Large result.*\${large['cost']:.2f} wasted.*K tokens"))
    await expect_only_text(page, "#findings")
    assert await page.evaluate(FAINT_TEXTS) == []
    await finding.get_by_role("button", name="Go to its step").click()
    await expect(chosen(page)).to_contain_text(MARKUP)


async def test_the_context_of_a_run_grows_from_call_to_call_and_each_call_has_its_own(page, service, run):
    calls = [step for step in run["steps"] if step["kind"] == "model"]
    await page.set_viewport_size({"width": 390, "height": 800})
    await open_run(page, service, run["id"])
    button = page.get_by_role("button", name="Context", exact=True)
    assert (await button.bounding_box())["width"] > 40
    await button.click()
    dialog = page.get_by_role("dialog")
    assert await shown_tool_lines(dialog) == tool_lines(run["context"])
    await expect(dialog.locator(".headline b")).to_have_text(f"{run['tokens']['input']:,}")
    await expect_only_text(page, ".parts")
    assert await page.evaluate(OVERFLOWING) == []
    growth = await dialog.locator("details tbody tr").evaluate_all(CELLS)
    assert [line[1] for line in growth] == [f"{call['tokens']['input']:,}" for call in calls]

    await dialog.locator(".column").nth(1).locator(".part").last.click()
    await expect(lines(page).nth(2)).to_have_attribute("aria-selected", "true")
    context = await (await page.request.get(service.ui.replace("/ui", f"/{calls[1]['id']}/context"))).json()
    await page.get_by_role("button", name="Its context").click()
    await expect(dialog.locator(".headline b")).to_have_text(f"{calls[1]['tokens']['input']:,}")
    await page.keyboard.press("Escape")
    await page.get_by_role("button", name="Open the exchange").click()
    await page.get_by_role("tab", name="Context").click()
    assert await shown_tool_lines(page.locator("#panel")) == tool_lines(context)


async def test_a_run_is_saved_as_a_file_that_the_shown_lines_play(page, service, run, tmp_path, monkeypatch):
    await open_run(page, service, run["id"])
    async with page.expect_download() as saving:
        await page.get_by_role("button", name="Save as a test").click()
    download = await saving.value
    await download.save_as(tmp_path / download.suggested_filename)
    await expect(page.locator("#test-pytest")).to_contain_text(
        f'@pytest.mark.playback("{download.suggested_filename}")'
    )
    await expect(page.locator("#test-what")).to_contain_text("has 6 calls")
    await page.get_by_role("button", name="Copy the block").click()

    last, answers = (await service.recorder.records())[-1], []
    monkeypatch.chdir(tmp_path)
    # The service would answer "hello".
    block = (await copied(page, "Test")).replace("...", "answers.append(post(url, content=body).json())")
    exec(block, {"answers": answers, "post": httpx2.post, "url": service.url + last.url, "body": last.request})
    assert answers[0]["content"][0]["text"] == "The job stays locked, so I cannot run it again."


async def test_with_no_bodies_there_are_no_parts_and_no_test(page, start):
    service = start(record_bodies=False)
    id = await service.chat()
    panel = await show(page, service, id)
    await page.get_by_role("tab", name="Context").click()
    await expect(panel.locator(".parts .warning")).to_be_visible()
    await expect(panel.get_by_role("table")).to_have_count(0)
    await open_run(page, service, id)
    await page.get_by_role("button", name="Save as a test").click()
    await expect(page.locator("#toast")).to_contain_text("No bodies were recorded")
