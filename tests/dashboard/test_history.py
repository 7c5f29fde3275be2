"""Pages and the time range, on a database and under `view`."""

import time
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from tests.cli.support import COMMAND, numbered, write_database, write_records
from tests.dashboard.driver import delete_listed, expect_listed, exported, in_browser, in_firefox_too, rows, visit
from tests.support.asgi import FEED
from tests.support.servers import spawn

pytestmark = in_browser


def questions(newest, oldest):
    return [f"question {number}" for number in range(newest, oldest - 1, -1)]


def button(page, name):
    return page.locator("#pager").get_by_role("button", name=name, exact=True)


async def test_pages_lead_through_every_record_and_back(page, start, tmp_path):
    records = numbered(12)
    records[6].started_at = records[7].started_at = records[5].started_at
    service = start(database=write_database(tmp_path / "db", *records), max_records=4)
    await visit(page, service.requests)
    await expect_listed(page, *questions(12, 9))
    await expect(page.locator("#totals")).to_contain_text("4 requests on this page · all 12: 36 tokens in")
    await expect(page.locator("#memory")).to_contain_text("12 stored")
    await expect(button(page, "Newest")).to_be_disabled()

    await button(page, "Older").click()
    await expect_listed(page, *questions(8, 5))
    await page.keyboard.press(">")
    await expect_listed(page, *questions(4, 1))
    await expect(button(page, "Older")).to_be_disabled()
    await service.chat("new")
    await button(page, "Newer").click()
    await expect_listed(page, *questions(8, 5))
    await page.go_back()
    await page.reload()
    await expect_listed(page, *questions(4, 1))
    for newest in (8, 12):
        await button(page, "Newer").click()
        await expect_listed(page, *questions(newest, newest - 3))
    await button(page, "Newer").click()
    await expect_listed(page, "new", *questions(12, 10))
    await page.go_back()
    await expect_listed(page, *questions(12, 9))
    await button(page, "Newest").click()
    await expect_listed(page, "new", *questions(12, 10))


async def test_another_filter_starts_at_its_own_newest(page, start, tmp_path):
    service = start(database=write_database(tmp_path / "db", *numbered(8)), max_records=4)
    await visit(page, f"{service.ui}?before=run-5")
    await expect_listed(page, *questions(4, 1))
    await page.get_by_label("Model", exact=True).select_option("m1")
    await expect_listed(page, "question 7", "question 5", "question 3", "question 1")
    await expect(page.locator("#pager")).to_be_hidden()


@pytest.mark.parametrize("place", ["", "&before=run-9"])
async def test_export_and_delete_take_all_that_match_on_every_page(page, start, tmp_path, place):
    service = start(database=write_database(tmp_path / "db", *numbered(26)), max_records=10)
    await visit(page, f"{service.ui}?model=m1&q=question{place}")
    assert len((await exported(page)).splitlines()) == 13
    await expect(page.locator("#toast")).to_have_text("13 records exported")
    await page.get_by_role("button", name="Delete records").click()
    await expect(page.get_by_role("dialog")).to_contain_text("13 records in all")
    late = await service.chat("question behind the dialog", model="m1")
    await page.get_by_role("button", name="Delete", exact=True).click()
    await expect(page.locator("#toast")).to_have_text("13 records deleted")
    await expect_listed(page, "question behind the dialog")
    await expect(page.locator("#pager")).to_be_hidden()
    left = await service.recorder.records(limit=99)
    assert [record.id for record in left] == [*(f"run-{number}" for number in range(2, 27, 2)), late]


async def test_when_another_caller_deletes_a_whole_page_the_older_records_take_its_place(
    page, start, tmp_path, tolerated
):
    tolerated.append("400")  # the page may be asking what stands before its oldest record just as that goes
    service = start(database=write_database(tmp_path / "db", *numbered(6)), max_records=4)
    await visit(page, service.requests)
    await page.request.delete(f"{service.url}{FEED}?limit=4")
    await expect_listed(page, *questions(2, 1))


async def test_a_pause_counts_all_that_came_however_many_pages_that_is(page, start, tmp_path):
    first, *rest = numbered(1201)
    service = start(database=write_database(tmp_path / "db", first), max_records=10)
    await visit(page, service.requests)
    await page.get_by_role("button", name="Pause").click()
    write_database(tmp_path / "db", *rest)
    await expect(page.locator("#connection")).to_have_text("Paused · 1,200 new")
    await delete_listed(page)
    await expect(page.locator("#toast")).to_have_text("1 record deleted")


async def test_a_page_whose_record_has_gone_says_so_and_shows_the_newest(page, start, tmp_path, tolerated):
    tolerated.append("400")
    service = start(database=write_database(tmp_path / "db", *numbered(2)))
    await visit(page, f"{service.ui}?before=gone")
    await expect_listed(page, *questions(2, 1))
    await expect(page.locator("#bad-filter")).to_contain_text("before is the id of no")


async def test_the_newest_page_drops_its_oldest_rows_as_traffic_comes(page, start, tmp_path):
    first, *rest = numbered(1020)
    service = start(database=write_database(tmp_path / "db", first), max_records=10)
    await visit(page, f"{service.ui}#view=conversations&id={first.id}")
    await expect(page.locator("#panel")).to_contain_text("question 1")
    write_database(tmp_path / "db", *rest)
    await expect(rows(page).first).to_contain_text("question 1020")
    await expect(page.locator("#panel")).not_to_contain_text("No longer stored")
    await page.get_by_role("button", name="Requests", exact=True).click()
    await expect(page.locator("#totals")).to_contain_text("19 requests on this page")
    await button(page, "Older").click()
    await expect(rows(page).first).to_contain_text("question 1001")


async def test_conversations_have_pages_too(page, start, tmp_path):
    service = start(database=write_database(tmp_path / "db", *numbered(103)), max_records=4)
    await visit(page, f"{service.ui}#view=conversations")
    await expect(page.locator("#totals")).to_contain_text("100 conversations on this page")
    await button(page, "Older").click()
    await expect_listed(page, *questions(3, 1))
    await expect(button(page, "Older")).to_be_disabled()
    await rows(page).last.click()
    await expect(page.locator("#panel")).to_contain_text("question 1")
    await page.reload()
    await expect_listed(page, *questions(3, 1))
    await button(page, "Newer").click()
    await expect(rows(page).first).to_contain_text("question 103")


@pytest.mark.parametrize("timezone", ["America/Los_Angeles"])
async def test_typed_dates_are_local_and_until_includes_its_day(page, start, tmp_path, tolerated):
    """Record N began at N times 5 o'clock in Los Angeles, counted from the start of 30 December 2025."""
    tolerated.append("400")
    records = numbered(6, start=datetime(2025, 12, 30, 8, tzinfo=UTC).timestamp(), step=5 * 3600)
    service = start(database=write_database(tmp_path / "db", *records))
    await page.clock.set_system_time(datetime(2026, 1, 1, 2, tzinfo=UTC))
    await visit(page, service.requests)
    await expect(rows(page).nth(3).locator(".time")).to_have_text("15:00:00Dec 30")
    for text, newest, oldest in [
        ("since:2025-12-30T15:00", 6, 3),
        ("until:2025-12-30", 4, 1),
        ("since:20251231", 6, 5),
        ("since:yesterday until:yesterday", 4, 1),
        ("since: 2025-12-30 20:00", 6, 4),
        ("since:2025-12-30T15:00Z", 6, 2),
        ("since:2025-02-30", 6, 1),
    ]:
        await page.locator("#search").fill(text)
        await expect_listed(page, *questions(newest, oldest))
    await expect(page.locator("#bad-filter")).to_contain_text("since must be an age")


@in_firefox_too
async def test_a_time_range_is_an_age_or_two_local_times(page, start, tmp_path):
    records = numbered(6, start=time.time() // 60 * 60 - 6 * 3600 - 570, step=3600)
    service = start(database=write_database(tmp_path / "db", *records))
    await visit(page, service.requests)
    menu = page.get_by_label("Time", exact=True)
    await menu.select_option(label="Last hour")
    await expect_listed(page, "question 6")

    await menu.select_option("choose")
    since, until = (f"{datetime.fromtimestamp(records[index].started_at):%Y-%m-%dT%H:%M}" for index in (1, 3))
    await page.locator("#range-since").fill(until)
    await page.locator("#range-until").fill(since)
    await page.get_by_role("button", name="Show", exact=True).click()
    await expect(page.locator("#range-until:invalid")).to_be_visible()
    await page.locator("#range-since").fill(since)
    await page.locator("#range-until").fill(until)
    await page.get_by_role("button", name="Show", exact=True).click()
    await expect_listed(page, *questions(3, 2))

    await page.reload()
    await expect_listed(page, *questions(3, 2))
    await menu.select_option("choose")
    await expect(page.locator("#range-since")).to_have_value(since)
    await page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
    await expect(menu.locator(":checked")).to_contain_text(since[-5:])
    await menu.select_option(label="Any time")
    await page.locator("#search").fill("until:4h")
    await expect_listed(page, *questions(2, 1))


async def test_view_names_its_database(page, tmp_path):
    file = write_database(tmp_path / "tuesday.db", *numbered(1))
    with spawn(*COMMAND, "view", file, "--port", "{port}", "--token", "t") as running:
        await visit(page, f"{running.url}/#token=t")
        await expect(page.locator("#scope")).to_have_text("tuesday.db, read-only")
        await expect(page).to_have_title("Runs · tuesday.db · asgi-recorder")
        await page.goto("about:blank")


async def test_view_shows_a_file_and_offers_no_delete(page, tmp_path):
    env = {"ASGI_RECORDER_MAX_RECORDS": "3", "ASGI_RECORDER_COST": "false"}
    caught, *rest = numbered(5)
    caught.state, caught.response, caught.duration_ms = "in_flight", None, None
    file = write_records(tmp_path / "history.jsonl", caught, *rest)
    with spawn(*COMMAND, "view", file, "--port", "{port}", "--token", "t", env=env) as running:
        await visit(page, f"{running.url}/#token=t")
        assert page.url == f"{running.url}{FEED}/ui"
        await page.get_by_role("button", name="Requests", exact=True).click()
        await button(page, "Older").click()
        await expect_listed(page, *questions(2, 1))
        await rows(page).last.click()
        await expect(page.locator("#panel")).to_contain_text("question 1")
        await expect(rows(page).last.locator(".elapsed")).to_have_text("\u2013")
        await expect(page.locator("#scope")).to_have_text("history.jsonl, read-only")
        await expect(page.locator("#title")).to_contain_text("Jun 15, 2025")
        await expect(page.locator("#delete")).to_be_hidden()
        await page.goto("about:blank")
