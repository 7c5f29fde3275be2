"""Export and Delete act on the listed records, and on no others. A pause says what it lost."""

import json

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import delete_listed, expect_listed, export_listed, exported, in_browser, rows, visit
from tests.support.asgi import FEED

pytestmark = in_browser


def models_in(jsonl):
    return [json.loads(line)["model"] for line in jsonl.splitlines()]


async def stored_models(service):
    return [record.model for record in await service.recorder.records()]


async def test_they_act_on_the_records_that_match(page, service):
    await service.chat("kept", model="a")
    await service.chat("chosen", model="b")
    await visit(page, f"{service.ui}?model=b")
    async with page.expect_download() as saving:
        assert models_in(await exported(page)) == ["b"]
    assert (await saving.value).suggested_filename == "records.jsonl"

    await page.get_by_role("button", name="Delete records").click()
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    assert await stored_models(service) == ["a", "b"]
    await delete_listed(page)
    await expect(page.locator("#no-match")).to_be_visible()
    assert await stored_models(service) == ["a"]


async def test_during_a_pause_they_leave_out_what_came_since(page, service):
    await service.chat("before", model="listed")
    await visit(page, service.requests)
    await page.get_by_role("button", name="Pause").click()
    await service.chat("during", model="unseen")
    await expect(page.locator("#connection")).to_have_text("Paused · 1 new")
    assert models_in(await exported(page)) == ["listed"]

    await page.get_by_role("button", name="Delete records").click()
    await expect(page.get_by_role("dialog")).to_contain_text("The 1 new since the pause will be left out.")
    await page.get_by_role("button", name="Delete", exact=True).click()
    await expect_listed(page)
    await expect(page.get_by_role("alert")).to_have_count(0)
    await expect(page.locator("#empty")).to_be_hidden()
    assert await stored_models(service) == ["unseen"]


async def test_a_record_that_comes_while_the_question_is_open_is_not_deleted(page, service):
    await service.chat(model="listed")
    await visit(page, service.requests)
    await page.get_by_role("button", name="Delete records").click()
    await service.chat("behind the dialog", model="late")
    await expect(rows(page)).to_have_count(2)
    await page.get_by_role("button", name="Delete", exact=True).click()
    await expect_listed(page, "behind the dialog")
    assert await stored_models(service) == ["late"]


async def test_more_records_than_one_request_can_name_make_the_same_file_and_all_go(page, service):
    for number in range(130):
        await service.chat(f"text {number}")
    await visit(page, service.requests)
    for format in ("JSONL", "HAR", "Markdown", "curl"):
        whole = await page.request.get(f"{service.url}{FEED}/export?format={format.lower()}")
        assert await exported(page, format) == await whole.text()
    await delete_listed(page)
    await expect(page.locator("#toast")).to_have_text("130 records deleted")
    assert await stored_models(service) == []


@pytest.mark.parametrize("action", [export_listed, delete_listed])
async def test_with_nothing_listed_they_say_so(page, service, action):
    await service.chat(model="a")
    await visit(page, f"{service.ui}?model=b")
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    await action(page)
    await expect(page.locator("#toast")).to_contain_text("No records are listed, so there is nothing to")
    assert not downloads and await stored_models(service) == ["a"]


async def test_a_pause_that_outlasts_the_store_keeps_its_rows_and_says_what_was_lost(page, start):
    service = start(max_records=2)
    await service.chat("one")
    await service.chat("two")
    await visit(page, service.requests)
    await page.get_by_role("button", name="Pause").click()
    await service.chat("three")
    await expect(page.get_by_role("alert")).to_contain_text("by eviction or deletion: 1 listed record.")
    await expect(page.locator(".row .flag")).to_have_text(["No longer stored"])
    assert len(models_in(await exported(page))) == 1
    await expect(page.locator("#toast")).to_have_text("1 of 2 records exported. The others had left the store.")

    for text in ("four", "five", "six"):
        await service.chat(text)
    await expect(page.get_by_role("alert")).to_contain_text("2 listed records and 2 records not yet listed")
    await expect_listed(page, "two", "one")
    await page.get_by_role("button", name="Resume").click()
    await expect_listed(page, "six", "five")
    await expect(page.get_by_role("alert")).to_be_visible()
