"""The list of runs, and one run as a waterfall above its conversation."""

import asyncio
import json
import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from asgi_recorder import annotate, annotated
from tests.cli.support import numbered, write_database
from tests.dashboard.agents import HOTELS, TRAINS, TRIP, Agent, handle, model_client, plan_trip, result, tool
from tests.dashboard.driver import copied, expect_listed, exported, in_browser, in_firefox_too, rows, visit
from tests.dashboard.test_appearance import FAINT_TEXTS, OVERFLOWING
from tests.dashboard.test_conversations_view import PRICES, RUN, record
from tests.dashboard.test_text_stays_text import MARKUP, expect_only_text
from tests.support.asgi import DONE, chunk

pytestmark = in_browser

OUTLINE = """lines => lines.map(line => "  ".repeat(line.ariaLevel - 1)
    + [...line.querySelectorAll(".name, .tag")].map(part => part.textContent).join(" / "))"""
IS_CUT = "element => element.scrollWidth > element.clientWidth"


@pytest.fixture
def service(start):
    return start(prices=PRICES, labels=["tenant"])


@pytest_asyncio.fixture(loop_scope="session")
async def client(service):
    async with model_client(service.recorder) as client:
        yield client


@pytest_asyncio.fixture(loop_scope="session")
async def trip(page, service, client):
    """As the feed gives it."""
    await handle(service.recorder, lambda: plan_trip(client), "/trips", {"x-request-id": "ticket-a7"})
    (last,) = await service.recorder.records(limit=1)
    return await (await page.request.get(service.ui.replace("/ui", f"/runs/{last.id}"))).json()


def lines(page, text=None):
    return page.get_by_role("treeitem").filter(has_text=text)


def chosen(page):
    return page.get_by_role("treeitem", selected=True)


async def open_run(page, service, id):
    await visit(page, f"{service.ui}#view=runs&id={id}")
    await expect(chosen(page)).to_have_count(1)


async def test_runs_are_the_way_in_and_one_is_a_waterfall_of_all_that_its_request_did(page, service, trip):
    await visit(page, service.ui)
    await expect_listed(page, TRIP)
    cells = page.locator(".row :is(.badge, .route, .flag, .labels, .calls)")
    await expect(cells).to_have_text(
        ["Failed", "POST /trips 500", "1 error", "1 failed tool", "tenant: acme", "12 calls"]
    )

    await rows(page).click()
    await expect(chosen(page)).to_contain_text("POST /trips")
    helper = ["    Sub-agent", "      claude-haiku-4-5", "      search", "      claude-haiku-4-5"]
    assert await lines(page).evaluate_all(OUTLINE) == [
        "POST /trips / 500 / Failed",
        "  claude-sonnet-4-5 / Error 429",
        "  claude-sonnet-4-5 / Retry",
        *["  delegate", *helper] * 2,
        "  claude-sonnet-4-5",
        "  book_hotel / Failed",
        "  claude-opus-4-5 / Model changed",
        "  book_hotel",
        "  claude-opus-4-5",
        "  claude-opus-4-5 / Compaction",
        "  claude-opus-4-5",
        "  claude-haiku-4-5 / Side call",
    ]
    facts = page.locator("#chosen")
    await expect(facts.locator(".problem")).to_have_text("RuntimeError: The itinerary could not be saved")
    await expect(facts.locator("dl > div")).to_contain_text(["Correlation idticket-a7", "tenantacme", "useru-42"])
    await expect(page.locator(".step .text").nth(1)).to_have_text(TRIP)
    await expect(page.locator("#timing dt")).to_contain_text(["Total", "Model", "Tools", "Other", "Calls", "Cost"])

    total = trip["time"]["total_ms"]
    meter = await page.locator("#timing .meter").bounding_box()
    for part in ("model", "tool", "other"):
        width = (await page.locator(f"#timing .meter .{part}").bounding_box())["width"]
        assert width / meter["width"] == pytest.approx(trip["time"][f"{part}_ms"] / total, abs=0.01)
    step = next(step for step in trip["steps"] if step["kind"] == "tool" and step["failed"])
    track, bar = [await lines(page, "book_hotel").first.locator(part).bounding_box() for part in (".track", ".span")]
    start = (step["started_at"] - trip["started_at"]) * 1000
    assert (bar["x"] - track["x"]) / track["width"] == pytest.approx(start / total, abs=0.02)
    assert bar["width"] / track["width"] == pytest.approx(step["duration_ms"] / total, abs=0.02)

    await lines(page, "Sub-agent").filter(has_text=TRAINS).click()
    await expect(page.locator("#caption")).to_have_text(f"Sub-agent2 exchanges{TRAINS}")
    await expect(page.locator(".answer .text")).to_have_text("The morning trains cost 62 euros there and back.")
    await lines(page, "book_hotel").first.click()
    await expect(page.locator(".call.failed")).to_be_in_viewport()
    await lines(page, "Retry").click()
    await facts.get_by_role("button", name="a call that failed").click()
    await expect(facts.locator(".problem")).to_contain_text("Too many requests")

    assert (await exported(page, "Markdown")).count("Porto in May") > 0
    assert len((await exported(page, "JSONL")).splitlines()) == trip["count"]


async def test_any_id_finds_its_run_and_a_call_leads_to_its_run_and_request_and_back(page, service, trip):
    await service.chat("a stranger")
    call = next(step["id"] for step in trip["steps"] if step.get("title") == HOTELS)
    request = trip["requests"][0]["id"]
    await visit(page, service.ui)
    for text in ("ticket-a7", request, call, f"{service.ui}#view=runs&id={trip['id']}", "annotation.user:u-42"):
        await page.fill("#search", "stranger")
        await expect_listed(page, "a stranger")
        await page.fill("#search", text)
        await expect_listed(page, TRIP)
    await page.reload()
    await expect_listed(page, TRIP)
    await page.fill("#search", "pages found")
    await rows(page).click()
    await page.get_by_role("button", name="Found in a sub-agent").click()
    await expect(page.locator(".find [role=status]")).to_have_text("1 of 1")

    await page.goto(f"{service.ui}#id={call}")
    await page.get_by_role("button", name="Show in its run").click()
    await expect(page.locator("#chosen")).to_contain_text(re.compile(f"Model call.*{HOTELS}"))
    await expect(page.locator(".row[aria-selected=true]")).to_contain_text(TRIP)
    await page.get_by_role("button", name="Open the exchange").click()
    await expect(page.get_by_role("tab", name="Details")).to_be_visible()
    assert page.url.endswith(f"#id={call}")
    await page.get_by_role("button", name="Its request").click()
    await expect(chosen(page)).to_contain_text("POST /trips")
    await page.get_by_role("button", name="List its calls").click()
    await expect(page.locator("#totals")).to_contain_text("12 calls of POST /trips")
    await page.go_back()
    await expect(chosen(page)).to_contain_text("POST /trips")


@in_firefox_too
async def test_a_run_can_be_walked_from_the_keyboard(page, service, trip):
    press = page.keyboard.press
    await visit(page, service.ui)
    await expect(rows(page)).to_have_count(1)
    await press("j")
    await expect(chosen(page)).to_contain_text("POST /trips")
    await press("Enter")
    for key, text in [
        ("f", "Error 429"),
        ("f", "book_hotel"),
        ("]", "Model changed"),
        ("End", "Side call"),
        ("Home", "POST /trips"),
        ("ArrowRight", "Error 429"),
        ("ArrowDown", "Retry"),
        ("ArrowDown", "delegate"),
    ]:
        await press(key)
        await expect(chosen(page)).to_contain_text(text)
        await expect(chosen(page)).to_be_in_viewport()
    await expect(page.get_by_role("tree")).to_be_focused()
    await expect(page.get_by_role("tree")).to_have_attribute(
        "aria-activedescendant", await chosen(page).get_attribute("id")
    )
    await press("ArrowLeft")
    await expect(lines(page, "Sub-agent")).to_have_count(1)
    await press("ArrowUp")
    await press("l")
    retry = next(step["id"] for step in trip["steps"] if step.get("retry_of"))
    assert (await copied(page, "Link")).endswith(f"#view=runs&id={retry}")
    await expect(page.locator(".step")).not_to_have_count(0)
    await press("Enter")
    await expect(page.locator(".step").nth(1)).to_be_focused()
    await press("r")
    await expect(page.get_by_role("tab", name="Details")).to_be_visible()
    await press("r")
    await expect(chosen(page)).to_contain_text("Retry")
    await press("Escape")
    await expect(page.get_by_role("listbox", name="Runs")).to_be_focused()


async def test_a_live_run_grows_and_ends_with_the_reader_where_they_were(page, service, client):
    orders, agent = asyncio.Queue(), Agent(client)

    async def work():
        asked = "Count slowly"
        while count := await orders.get():
            for _ in range(count):
                await agent.say(asked, "word " * 100, called := tool("search"))
                asked = [result(called, "more")]

    await visit(page, service.ui)
    handling = asyncio.create_task(handle(service.recorder, work))
    try:
        orders.put_nowait(12)
        await rows(page).filter(has_text="Live").click()
        await expect(page.locator(".step")).to_have_count(12)
        await lines(page, "Model call").nth(7).click()
        await page.get_by_role("tree").evaluate("tree => tree.scrollTop = 130")
        places = [chosen(page), page.locator(".step").nth(7)]
        before = [(await place.bounding_box())["y"] for place in places]
        orders.put_nowait(3)
        await expect(page.locator("#timing")).to_contain_text("Calls15")
        await expect(page.locator(".step")).to_have_count(15)
        await expect(lines(page, "POST /ask")).to_contain_text("In flight")
    finally:
        orders.put_nowait(0)
        await handling
    # No event tells of the request's end.
    await expect(page.locator(":is(.row, #title) .badge")).to_have_text(["Done", "Done"])
    assert [(await place.bounding_box())["y"] for place in places] == pytest.approx(before, abs=1)
    await expect(page.get_by_role("tree")).to_be_focused()


async def test_a_call_in_flight_shows_its_text_in_the_list_and_in_its_run(page, service):
    await visit(page, service.ui)
    async with service.streaming("Name a colour") as send:
        await rows(page).filter(has_text="Live").click()
        await send(chunk("Blue"))
        await expect(page.locator(".row .tail, .answer .text")).to_have_text(["Blue", "Blue"])
        await expect(chosen(page)).to_contain_text("In flight")
        await send(chunk(finish="stop"), DONE)
    await expect(chosen(page)).not_to_contain_text("In flight")
    await expect(page.locator(".step .text")).to_have_text(["Name a colour", "Blue"])


async def test_a_conversation_over_several_requests_says_which_exchanges_are_of_this_run(page, service, client):
    agent = Agent(client)
    await handle(service.recorder, lambda: agent.say("Pick a city", "Porto"), "/first")
    await handle(service.recorder, lambda: agent.say("Why?", "The river"), "/second")
    await visit(page, service.ui)
    await rows(page).filter(has_text="/second").click()
    await expect(page.locator("#caption")).to_contain_text("1 of its 2 exchanges in this run")
    await page.locator(".step").first.get_by_role("button", name="another run").click()
    await expect(chosen(page)).to_contain_text("Pick a city")
    await expect(lines(page).first).to_contain_text("POST /first")


async def test_a_long_run_draws_the_lines_in_view_and_one_that_lost_its_start_says_so(page, start):
    service = start(prices=PRICES, max_records=38)
    ids = await record(service, RUN, {"x-litellm-session-id": "job"})
    await open_run(page, service, ids[-1])
    await expect(page.locator("#steps-count")).to_have_text(re.compile(r"7\d steps"))
    await expect(chosen(page)).to_be_in_viewport()
    await expect(page.locator(".step").last).to_be_in_viewport()
    assert await lines(page).count() < 40
    await expect(page.locator(".row .flag").first).to_have_text("Partial")
    await expect(page.locator("#timing")).to_contain_text(re.compile(r"at least \$.*Partial\. Some of this run"))
    await expect(page.locator("#totals")).to_contain_text(re.compile(r"at least \$.*1 partial"))


async def test_runs_come_in_pages_and_totals_say_that_a_file_was_sampled(page, start, tmp_path):
    records = numbered(102)
    records[-1].sample_rate = 0.25
    service = start(database=write_database(tmp_path / "db", *records))
    await visit(page, service.ui)
    await expect(page.locator("#totals")).to_contain_text(re.compile("100 runs on this page.*up to 75% not sampled"))
    await expect(rows(page).first).to_contain_text("Sampled at 25%")
    await page.get_by_role("button", name="Older").click()
    await expect_listed(page, "question 2", "question 1")
    await page.get_by_role("button", name="Newer").click()
    await expect(rows(page).first).to_contain_text("question 102")
    await page.get_by_role("button", name="Requests", exact=True).click()
    await expect(page.locator("#totals")).to_contain_text(re.compile("102 requests.*up to 75% not sampled"))


async def test_a_service_with_only_embeddings_points_to_its_requests(page, service, tolerated):
    tolerated.append("404")
    await visit(page, service.ui)
    await expect(page.get_by_role("heading", name="No requests yet")).to_be_visible()
    await service.send({"model": "m", "input": "a phrase"}, {"data": []}, path="/v1/embeddings")
    await page.get_by_role("button", name="Show the requests").click()
    await rows(page).click()
    await page.get_by_role("button", name="Show in its run").click()
    await expect(page.locator("#panel")).to_contain_text("This run has no conversation")
    await page.goto(f"{service.ui}#view=runs&id=unknown")
    await expect(page.locator("#panel")).to_contain_text("No run in the store has this id")


@pytest.mark.parametrize("run_id", ["..", "a/b c?d#é%2F"])
async def test_a_run_opens_whatever_its_id(page, service, client, run_id):
    with annotated(run_id=run_id):
        await Agent(client).say("Pick a city", "Porto")
    await visit(page, service.ui)
    await rows(page).click()
    await page.reload()
    await expect(page.locator(".answer .text")).to_have_text("Porto")
    assert json.loads(await exported(page, "JSONL"))["run_id"] == run_id


async def test_labels_stay_text_and_can_be_read_in_full_on_a_phone(page, service, client):
    long = f"{MARKUP}\u202e{'w' * 60}"

    async def work():
        annotate(tenant=long, account=2**63 + 1)
        agent, called = Agent(client, model=long), tool(long, value=long)
        await agent.say(long, called)
        await agent.say([result(called, "no", True)], "Sorry")
        raise RuntimeError(long)

    await page.set_viewport_size({"width": 390, "height": 780})
    await handle(service.recorder, work, f"/{MARKUP}")
    await visit(page, service.ui)
    for place in (".row .route", ".row .labels"):
        await expect_only_text(page, place)
    await rows(page).click()
    for place in (".line .name", "#title p", "#chosen h3", "#chosen .problem", "#chosen dd"):
        await expect_only_text(page, place)
    await expect(page.locator("#chosen")).to_contain_text(str(2**63 + 1))
    for kind in ("model", "tool"):
        await page.locator(f".line[data-kind={kind}]").first.click()
        await expect(page.locator("#chosen h3")).to_contain_text(long.replace("\u202e", "<U+202E>"))
        assert await chosen(page).locator(".name").evaluate(IS_CUT)
        assert not await page.locator("#chosen").evaluate(IS_CUT)
    assert await page.locator("#title p").evaluate(IS_CUT)
    await page.locator("#title").get_by_role("button").click()
    assert not await page.locator("#title p").evaluate(IS_CUT)
    assert await page.evaluate(OVERFLOWING) == []


@pytest.mark.parametrize(("width", "height", "theme"), [(390, 780, "dark"), (1400, 900, "light")])
async def test_all_is_legible_and_the_waterfall_gives_way_to_the_text(page, service, trip, width, height, theme):
    await page.set_viewport_size({"width": width, "height": height})
    await page.emulate_media(color_scheme=theme)
    await visit(page, service.ui)
    await expect(rows(page)).to_have_count(1)
    assert await page.evaluate(OVERFLOWING) == await page.evaluate(FAINT_TEXTS) == []
    await rows(page).click()
    await lines(page, "Retry").click()
    await expect(page.locator(".step").nth(1).locator("> header")).to_be_in_viewport()
    assert await page.evaluate(OVERFLOWING) == await page.evaluate(FAINT_TEXTS) == []

    await page.get_by_role("separator", name="Height of the waterfall").drag_to(page.locator("#title"))
    assert (await page.locator("#panel").bounding_box())["height"] > 0.5 * height
