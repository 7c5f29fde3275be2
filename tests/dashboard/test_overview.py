"""The overview: its figures are plain sums of the records, and agree with the lists that they lead to."""

import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.cli.support import write_database
from tests.dashboard.driver import in_browser, rows, watch_requests
from tests.dashboard.spending import priced
from tests.dashboard.test_appearance import CUT_OFF, FAINT_TEXTS
from tests.dashboard.test_text_stays_text import MARKUP

pytestmark = in_browser

NOON = 1_780_315_200
"""Of 2026-06-01, in UTC."""
CELLS = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"


@pytest.fixture
def timezone():
    return "UTC"


@pytest.fixture
def holding(start, tmp_path):
    return lambda records, **options: start(database=write_database(tmp_path / "db", *records), **options)


async def open_overview(page, service, filters="", choices=""):
    await page.goto(f"{service.ui}?{filters}#view=overview{choices}")
    await expect(page.locator("#ranking-findings")).to_have_attribute("aria-busy", "false")


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def tenant(name):
    return {"annotations": {} if name is None else {"tenant": name}}


def dollars(records):
    return f"${sum(record.cost for record in records):,.2f}"


async def expect_these_and_go_back(page, records):
    """The list's own totals, of one page or of all."""
    count = rf"(^{len(records)} matching requests? ·|all {len(records)}:)"
    await expect(page.locator("#totals")).to_contain_text(re.compile(rf"{count}.* {re.escape(dollars(records))}"))
    await page.go_back()


@pytest.mark.parametrize(
    ("timezone", "first_day", "hours"),
    [("America/Los_Angeles", "2026-10-31", 25), ("Asia/Kolkata", "2026-06-01", 24)],
)
async def test_a_bar_is_a_local_day_or_hour_and_opens_exactly_its_records(page, holding, timezone, first_day, hours):
    zone = ZoneInfo(timezone)
    start = datetime.fromisoformat(first_day).replace(tzinfo=zone).timestamp()
    # Each hour has a record at its first microsecond, one in its middle, and one at its last.
    times = [start + 3600 * hour + offset for hour in range(60) for offset in (0, 1800, 3599.999999)]
    records = [priced(n, at, cost=1 + n / 100, **tenant(("acme", None)[n % 2])) for n, at in enumerate(times)]
    days = [records[:72], records[72 : 72 + 3 * hours], records[72 + 3 * hours :]]
    assert [len({datetime.fromtimestamp(one.started_at, zone).date() for one in day}) for day in days] == [1, 1, 1]
    service = holding(records, max_records=20)

    await open_overview(page, service, choices="&by=annotation.tenant&step=day")
    await expect(card(page, "Spend").locator(".headline b")).to_have_text(dollars(records))
    columns = card(page, "Spend").locator(".column")
    await expect(columns).to_have_count(3)
    await columns.nth(1).locator(".part").last.hover()
    untagged = [record for record in days[1] if not record.annotations]
    await expect(page.locator(".reading:visible [aria-current]")).to_have_text(f"No tenant{dollars(untagged)}")
    await expect(page.locator(".reading:visible p").last).to_have_text(f"All{dollars(days[1])}")
    await columns.nth(1).locator(".part").last.click()
    await expect(page.locator("#search")).to_have_value("without:annotation.tenant")
    await expect_these_and_go_back(page, untagged)

    await page.get_by_label("Length of a bar").select_option("hour")
    await expect(columns).to_have_count(60)
    await page.get_by_label("Charts or tables").select_option("tables")
    lines = card(page, "Spend").locator("tbody tr")
    table = await lines.evaluate_all(CELLS)
    assert [line[1] for line in table] == [dollars(records[n : n + 3]) for n in range(0, 180, 3)]
    times = ["01:00 PDT", "01:00 PST"] if hours == 25 else ["01:00–02:00", "02:00–03:00"]
    assert [line[0].rpartition(", ")[2] for line in table[25:27]] == times
    await lines.nth(26).get_by_role("link").first.click()
    await expect_these_and_go_back(page, records[78:81])


async def test_a_period_cuts_its_first_and_last_bar_and_what_comes_later_is_in_no_list(page, holding):
    now = time.time()
    records = [priced(1, now - 86400 - 300), priced(2, now - 86400 + 300, cost=2), priced(3, now - 1, cost=4)]
    records += [priced(4, now - 0.5, cost=8, state="failed", status_code=500)]
    service = holding(records)
    await open_overview(page, service, "since=24h")
    await expect(page.locator(".headline b")).to_have_text(["$14.00", "3,300", "3", "1", "0%", "100 ms"])
    await service.chat("later")

    await card(page, "Calls").locator(".part").first.click()
    await expect_these_and_go_back(page, records[1:2])
    await card(page, "Errors").locator(".part").click()
    await expect_these_and_go_back(page, records[3:])
    await card(page, "Calls").get_by_role("link").click()
    await expect(page.locator("#latency")).to_have_text("Median 100 ms · p95 100 ms")
    await expect_these_and_go_back(page, records[1:])
    await page.get_by_role("button", name="Refresh").click()
    await expect(card(page, "Calls").locator(".headline b")).to_have_text("4")


async def test_many_values_fold_into_others_that_add_up_and_lead_to_their_records(page, holding):
    names = [*(f"t{n}" for n in range(70)), None]
    records = [priced(n, NOON + 3600 * (n % 2), cost=100 - n, **tenant(name)) for n, name in enumerate(names)]
    await open_overview(page, holding(records), choices="&by=annotation.tenant&form=tables")
    head, _, second = await card(page, "Spend").locator("tr").evaluate_all(CELLS)
    assert head == ["Hour", "All", *names[:6], "No tenant", "64 others"]
    assert [second[1], second[-1]] == [dollars(records[1::2]), dollars(records[7:70:2])]
    table = card(page, "By tenant")
    *_, rest, total = await table.locator("tr").evaluate_all(CELLS)
    assert [rest[:2], total[:2]] == [["59 others", dollars(records[12:])], ["All", dollars(records)]]
    await table.get_by_role("button", name="Show 59 more").click()
    await table.get_by_role("row", name="t40").get_by_role("cell").first.click()
    await expect_these_and_go_back(page, records[40:41])

    # No filter names 64 values, so they lead to the overview of their hour, which has few enough.
    await card(page, "Spend").locator("tbody tr").last.get_by_role("link").last.click()
    await expect(card(page, "Spend").locator("thead th").last).to_have_text("29 others")
    await card(page, "Spend").locator("tbody").get_by_role("link").last.click()
    await expect_these_and_go_back(page, records[13::2])


async def test_any_value_stays_text_and_opens_only_its_own_records(page, holding):
    key, values = "a key: odd", [MARKUP, "two\nlines", "", 'say "x" status:5xx', 1.0, 1, "1"]
    records = [
        priced(n, NOON, cost=2 ** (9 - n), model=MARKUP, annotations={key: value}) for n, value in enumerate(values)
    ]
    await open_overview(page, holding(records))
    await expect(page.locator("#series")).to_have_text(MARKUP)
    await page.get_by_label("Split by").select_option(label=key)
    lines = card(page, f"By {key}").locator("tbody th")
    await expect(lines).to_have_text([MARKUP, "two↵lines", '""', values[3], "1.0", "1"])
    await card(page, "Spend").locator(".part").first.hover()
    await expect(page.locator(".reading:visible")).to_contain_text(MARKUP)
    assert await page.locator(".planted").count() == 0
    for index, own in enumerate([*([record] for record in records[:5]), records[5:]]):
        await lines.nth(index).get_by_role("link").click()
        await expect_these_and_go_back(page, own)


async def test_figures_say_what_they_leave_out(page, holding, start):
    records = [priced(n, NOON + n) for n in range(501)]
    records[0].cost, records[0].tokens, records[1].sample_rate = None, None, 0.25
    await open_overview(page, holding(records))
    await expect(card(page, "Spend").locator(".headline")).to_have_text(
        "at least $125.001 call not fully priced · of a sample"
    )
    await expect(card(page, "Tokens").locator(".headline b")).to_have_text("at least 550K")
    await expect(card(page, "By model").locator("tbody tr")).to_contain_text("mSampled≥ $125.00")
    await expect(page.locator("#overview-notes")).to_contain_text("as few as 25% of the runs")
    await expect(page.locator("#ranking-findings")).to_contain_text("The search stopped after")

    service = start(max_records=2)
    for _ in range(3):
        await service.chat()
    await open_overview(page, service, "since=24h")
    await expect(page.locator("#overview-notes")).to_contain_text("The store has evicted 1 record")
    await expect(card(page, "Spend")).to_contain_text("No call has a price")
    await expect(card(page, "Largest runs").get_by_role("listitem")).to_have_count(2)
    oldest, newest = await service.recorder.records()
    await open_overview(page, service, f"since={(oldest.started_at + newest.started_at) / 2:.6f}")
    await expect(card(page, "Calls").locator(".headline b")).to_have_text("1")
    await expect(page.locator("#overview-notes")).to_be_empty()


async def test_it_asks_once_with_the_slow_parts_last_and_the_link_holds_the_view(page, holding, tolerated):
    tolerated += ["401", "400"]
    records = [priced(1, NOON, cause={"id": "r", "method": "POST", "url": "/ask"}), priced(2, NOON, cost=2)]
    service = holding(records, allow_local=False, token="secret")
    await page.clock.install()
    await page.goto(f"{service.ui}?status=9#view=overview&by=route&latency=p95&form=tables")
    await page.get_by_label("Token", exact=True).fill("secret")
    asked = watch_requests(page)
    await page.keyboard.press("Enter")
    await expect(page.locator("#ranking-findings")).to_have_text("Nothing was found in 2 runs.")
    await expect(page.locator("#bad-filter")).to_contain_text("status must be")
    routes = [re.match(r".*/requests/(\w*)", url)[1] for url in asked]
    assert routes == ["", "", *["stats"] * 4, "runs", "runs", "findings"]
    await expect(page.locator("#overview-page select :checked")).to_have_text(["Route", "By hour", "Tables", "p95"])

    await card(page, "By route").get_by_role("link", name="/ask").click()
    await expect_these_and_go_back(page, records[:1])
    await expect(page.locator("#connection")).to_contain_text("As of")
    asked.clear()
    await page.clock.fast_forward("10:00")
    await page.get_by_label("Charts or tables").select_option("charts")
    await expect(card(page, "Spend").locator(".part")).to_have_count(2)
    assert asked == []

    await page.get_by_label("Time", exact=True).select_option("Yesterday")
    await expect(page.get_by_role("heading", name="No calls to add up")).to_be_visible()
    assert page.url.endswith("?since=yesterday&until=yesterday&status=9#view=overview&by=route&latency=p95&form=charts")


async def test_a_chart_is_read_and_opened_from_the_keyboard(page, holding):
    records = [priced(1, NOON, cost=1), priced(2, NOON, cost=2, model="large"), priced(3, NOON + 7200, cost=0.5)]
    service = holding(records)
    await page.goto(service.ui)
    await expect(rows(page)).to_have_count(3)
    await page.keyboard.press("o")
    chart = page.get_by_role("slider", name="Spend in US dollars, by hour")
    await expect(chart.locator(".level")).to_have_text(["$0", "$1", "$2", "$3"])
    await chart.focus()
    for key, text in [("Home", "All: $3.00"), ("ArrowUp", "large: $2.00"), ("ArrowUp", "m: $1.00")]:
        await page.keyboard.press(key)
        await expect(chart).to_have_attribute("aria-valuetext", re.compile(rf"Jun 1.*, {re.escape(text)}$"))
    await page.keyboard.press("ArrowRight")
    await page.keyboard.press("Enter")
    await expect_these_and_go_back(page, records[2:])


async def test_it_is_legible_in_the_dark_and_on_a_phone_and_needs_no_colour(page, holding):
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 390, "height": 700})
    await open_overview(page, holding([priced(n, NOON, model=f"{n}" * 90) for n in range(9)]))
    assert await page.evaluate(FAINT_TEXTS) == await page.evaluate(CUT_OFF) == []
    assert await page.locator("#overview-page").evaluate("page => page.scrollWidth === page.clientWidth")
    patterns = "parts => parts.map(part => document.querySelector(part.getAttribute('fill').slice(4, -1)).innerHTML)"
    assert len(set(await card(page, "Spend").locator(".part").evaluate_all(patterns))) == 7


async def test_a_finger_reads_a_bar_and_then_opens_it(browsers, holding):
    records = [priced(1, NOON), priced(2, NOON + 3600, cost=2)]
    service = holding(records)
    async with await (await browsers("chromium")).new_page(has_touch=True) as page:
        await open_overview(page, service)
        await card(page, "Spend").locator(".part").last.tap()
        await expect(page.locator(".reading:visible")).to_contain_text("$2.00")
        await card(page, "Spend").locator(".part").last.tap()
        await expect_these_and_go_back(page, records[1:])


@pytest.mark.parametrize("timezone", ["Europe/Oslo"])
async def test_a_service_that_does_not_know_the_zone_gives_days_of_utc_and_says_so(page, holding, tolerated):
    tolerated.append("400")
    await page.route(re.compile("Oslo"), lambda route: route.continue_(url=route.request.url.replace("Oslo", "None")))
    await open_overview(page, holding([priced(1, NOON), priced(2, NOON + 11 * 3600)]), choices="&step=day&by=nothing")
    await expect(page.locator("#overview-notes")).to_contain_text("does not know the time zone Europe/Oslo")
    await expect(card(page, "Spend").locator(".part")).to_have_count(1)


async def test_no_total_is_of_one_page(page, holding):
    records = [priced(n, NOON + n) for n in range(102)]
    records[0].state = "failed"
    await page.goto(holding(records, max_records=10).ui)
    await expect(page.locator("#totals")).to_have_text("100 runs on this page")
    await page.get_by_role("button", name="Requests", exact=True).click()
    await expect(page.locator("#totals")).to_contain_text(re.compile(r"10 requests on this page · all 102.*\$25\.50"))
    await expect(page.locator("#chart-requests b, #chart-errors b")).to_have_text(["102", "1"])
