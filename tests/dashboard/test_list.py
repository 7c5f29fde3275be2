"""The list: what it shows, filters, pause, charts, and a full store."""

import json
import re
import time
from email.utils import formatdate

import pytest
from playwright.async_api import expect

from asgi_recorder import RecorderMiddleware
from tests.dashboard.driver import copied, expect_listed, in_browser, in_firefox_too, rows, visit, watch_requests
from tests.support.asgi import CHAT, FEED, call, chat_stream, chunk, frame, host, question

pytestmark = in_browser


@in_firefox_too
async def test_the_empty_state_gives_a_command_and_yields_to_the_first_request(page, service):
    await visit(page, service.requests)
    await expect(page.get_by_role("heading", name="No requests yet")).to_be_visible()
    await page.get_by_role("button", name="Copy command").click()
    command = await copied(page, "Command")
    url, *_, body = re.findall(r"'([^']*)'", command)
    assert url == service.url + CHAT

    await page.request.post(url, data=json.loads(body))
    await expect_listed(page, "Hello")
    await expect(page.locator("#empty")).to_be_hidden()


async def test_rows_are_newest_first_and_tell_each_outcome(page, service):
    await service.send(question("fine", "small"), *chat_stream("a", "b"))
    await visit(page, service.requests)
    await service.send(question("refused"), {"error": {"message": "no"}}, status=429)
    await service.send(question("broke"), chunk("a"), frame({"error": {"message": "overloaded"}}))
    await service.send(question("cut"), chunk("a"), chunk(finish="length"))

    await expect_listed(page, "cut", "broke", "refused", "fine")
    await expect(page.locator(".row .badge")).to_have_text(["200", "200", "429", "200"])
    await expect(page.locator(".row .flag")).to_have_text(["length", "Failed"])
    await expect(page.locator(".row .tokens")).to_have_text(["–", "–", "–", "3 → 2"])
    await expect(rows(page).last.locator("> .model")).to_have_text("small")


@in_firefox_too
async def test_search_and_menus_filter_old_and_new_rows_and_survive_a_reload(page, service):
    await service.chat("capital of Peru", "It is Lima", model="a")
    await service.chat("capital of Chad", "N'Djamena", model="b")
    await visit(page, service.requests)

    await page.get_by_label("Search", exact=True).fill("is LIMA")
    await expect_listed(page, "capital of Peru")
    await service.chat("unrelated", model="b")
    await service.chat("a bean", "That is lima", model="b")
    await expect_listed(page, "a bean", "capital of Peru")
    await page.get_by_label("Model", exact=True).select_option("b")
    await expect_listed(page, "a bean")

    await page.reload()
    await expect_listed(page, "a bean")
    await expect(page.locator("#search")).to_have_value("is LIMA")
    await page.get_by_label("State", exact=True).select_option("failed")
    await page.get_by_role("button", name="Clear filters").click()
    await expect(rows(page)).to_have_count(4)


async def test_terms_in_the_search_box_are_filters_and_a_bad_one_is_named(page, service, tolerated):
    tolerated.append("status of 400")
    await service.send(question("boom"), b"down", status=503)
    await service.chat("mine", notes={"user": "Ada L"})
    await service.chat('say "status:ok"')
    await visit(page, service.requests)
    search = page.locator("#search")

    await search.fill("status:5xx")
    await expect_listed(page, "boom")
    await search.fill('annotation.user:"Ada L" min')
    await expect_listed(page, "mine")
    await search.fill("status:ok")
    await expect(page.get_by_role("alert")).to_contain_text("status must be a code")
    await search.fill("q:status:ok")
    await expect_listed(page, 'say "status:ok"')
    await expect(page.locator("#bad-filter")).to_be_hidden()
    await page.reload()
    await expect(search).to_have_value("q:status:ok")


async def test_a_pasted_id_a_quoted_phrase_and_a_term_with_a_space_are_found(page, service):
    await service.send(question("boom"), b"down", status=500)
    id = await service.chat("a lima bean", headers={"x-request-id": "ticket"})
    await service.chat("the log says status: 500", model="logs")
    await visit(page, service.requests)
    for text, *found in [
        (f" {id} ", "a lima bean"),
        ("status: 500", "boom"),
        ('"lima bean"', "a lima bean"),
        ('"status: 500"', "the log says status: 500"),
        ("ticket", "a lima bean"),
        ("model: logs", "the log says status: 500"),
        ("“a lima” bean", "a lima bean"),
        ('"content": "boom"', "boom"),
        (f"{service.ui}#id={id}", "a lima bean"),
    ]:
        await page.locator("#search").fill(text)
        await expect_listed(page, *found)
    await expect(page.locator("#search")).to_have_value(f"id:{id}")


async def test_pause_holds_the_list_and_resume_loses_nothing(page, service):
    await service.chat("before")
    await visit(page, service.requests)
    await expect_listed(page, "before")
    await page.get_by_role("button", name="Pause").click()
    await service.chat("during")
    await expect(page.locator("#connection")).to_have_text("Paused · 1 new")
    await expect_listed(page, "before")
    await page.get_by_role("button", name="Resume").click()
    await expect_listed(page, "during", "before")


async def test_charts_show_the_listed_records_and_columns_sort(page, start):
    figures = iter([(300, 10.0), (100, 50.0), (200, 30.0), (1, 999.0)])

    def with_known_figures(record):
        record.ttft_ms, record.tokens_per_second = next(figures)
        record.started_at = 1_700_000_000 + record.ttft_ms
        return record

    service = start(redact=with_known_figures)
    for text in ("slow", "quick", "middle"):
        await service.chat(text)
    await service.send(question("failed"), b"down", status=500)
    await visit(page, service.requests)

    await expect(page.locator("#charts b")).to_have_text(["4", "1", "200 ms", "30.0"])
    await expect(page.locator("#charts small")).to_have_text(["", "25%", "median · p95 300 ms", "median · p5 10.0"])
    await expect(page.locator("#chart-requests .bar")).to_have_count(4)
    await expect(page.locator("#chart-errors .bar")).to_have_count(1)
    await expect(page.locator("#chart-ttft .line")).to_have_attribute("d", re.compile(r"^M[^L]+L[^L]+L[^L]+$"))
    await page.locator("#chart-requests .bar").last.hover()
    await expect(page.locator("#charts b")).to_have_text(["1", "0", "300 ms", "10.0"])

    await page.get_by_role("button", name="Sort by Tok/s").click()
    await expect_listed(page, "failed", "quick", "middle", "slow")
    await page.get_by_role("button", name="Sort by Tok/s").click()
    await expect_listed(page, "slow", "middle", "quick", "failed")


async def test_a_full_store_of_large_records_loads_summaries_only(page, start):
    service = start(max_bytes=2**27)
    vector = json.dumps({"data": [{"index": 0, "embedding": [0.123456789] * 7000}]}).encode()
    app = RecorderMiddleware(host(vector), recorder=service.recorder)
    for number in range(1000):
        await call(app, target="/v1/embeddings", body=json.dumps({"model": "e", "input": f"text {number}"}).encode())
    network, received = await page.context.new_cdp_session(page), []
    network.on("Network.dataReceived", lambda event: received.append(event["dataLength"]))
    await network.send("Network.enable")

    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_have_text("1,000 requests")
    await expect(page.locator("#memory")).to_contain_text("1,000 of 1,000 stored")
    assert 1000 * len(vector) > 80 * 2**20
    assert 200_000 < sum(received) < 1.5 * 2**20
    assert await rows(page).count() < 50

    await page.keyboard.press("End")
    await expect(page.get_by_role("option", selected=True).locator(".preview")).to_have_text("text 0")
    await expect(page.locator("#panel").get_by_role("cell")).to_contain_text(["0", "7,000", "0.123456789, 0.123456789"])


async def test_new_rows_do_not_move_a_list_that_is_scrolled(page, service):
    for number in range(60):
        await service.chat(f"old {number}")
    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_contain_text("60 requests")
    await page.locator("#list").evaluate("list => list.scrollTop = 900")
    row = rows(page).filter(has_text="old 35")
    before = await row.bounding_box()
    await service.chat("new")
    await expect(page.locator("#totals")).to_contain_text("61 requests")
    assert await row.bounding_box() == before


async def test_evicted_rows_leave_without_listing_the_store_again(page, start):
    service = start(max_records=2)
    await visit(page, service.requests)
    asked = watch_requests(page)
    for text in ("one", "two", "three"):
        await service.chat(text)
        await expect(page.locator(".row .preview").first).to_have_text(text)
    await expect_listed(page, "three", "two")
    await expect(page.locator("#memory")).to_contain_text("1 evicted")
    assert [url for url in asked if "summary" in url and "in_flight" not in url] == []


async def test_rows_that_go_above_do_not_move_a_list_that_is_scrolled(page, service):
    for number in range(60):
        await service.chat(f"old {number}", model="kept" if number < 38 else "deleted")
    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_contain_text("60 requests")
    await page.locator("#list").evaluate("list => list.scrollTop = 48 * 21")
    row = rows(page).filter(has_text="old 30")
    before = await row.bounding_box()
    await page.request.delete(f"{service.url}{FEED}?model=deleted&q=old 3")
    await expect(page.locator("#totals")).to_contain_text("58 requests")
    assert await row.bounding_box() == before


@in_firefox_too
async def test_rows_that_another_tab_deletes_leave_a_filtered_list_while_the_store_evicts(page, start):
    service = start(max_records=20)
    for number in range(20):
        await service.chat(f"old {number}", model="b" if number >= 18 else "a")
    await visit(page, f"{service.ui}?model=b")
    await expect_listed(page, "old 19", "old 18")
    asked = watch_requests(page)
    await page.request.delete(f"{service.url}{FEED}?q=old 19")
    for _ in range(3):
        await service.chat(model="a")
    await expect_listed(page, "old 18")
    assert [url for url in asked if "summary" in url] == []


async def test_a_row_leaves_when_it_is_deleted_in_flight(page, service):
    await visit(page, service.requests)
    async with service.streaming("busy"):
        await expect_listed(page, "busy")
        await page.request.delete(service.url + FEED)
        await expect_listed(page)


async def test_a_row_leaves_when_it_is_older_than_since_allows(page, start):
    def an_hour_ago(record):
        record.started_at -= 3600
        return record

    service = start(redact=an_hour_ago)
    await service.chat("ageing")
    await page.route("**/stats", lambda route: route.fulfill(status=200, json={}, headers={"date": dates[-1]}))
    dates = [formatdate()]
    await visit(page, f"{service.ui}?since=2h")
    await expect_listed(page, "ageing")
    dates.append(formatdate(time.time() + 3700))
    await expect_listed(page)


@in_firefox_too
async def test_a_filter_is_in_any_case_and_half_of_one_gets_a_hint(page, service, tolerated):
    tolerated.append("status of 400")
    await service.send(question("down\nagain", "a"), b"down", status=503)
    await service.chat("fine", model="a")
    await service.chat("other", model="b")
    await visit(page, service.requests)
    search, hint = page.locator("#search"), page.get_by_role("search").get_by_role("alert")

    await search.fill("Model:a Status:")
    await expect(hint).to_have_text("Add a value to filter by Status.")
    await search.fill("Model:a Status:5")
    await expect(hint).to_contain_text("status must be a code such as 404")
    await expect(page.locator("#connection")).to_have_text("Live")
    await expect_listed(page, "fine", "down again")
    await search.fill("Model:a Status:503 STATE:Failed DOWN again")
    await expect_listed(page, "down again")
    await expect(hint).to_have_count(0)


@in_firefox_too
async def test_back_undoes_one_step(page, service):
    for text, model in (("apple", "a"), ("pear", "a"), ("plum", "b")):
        await service.chat(text, model=model)
    await visit(page, service.requests)
    await page.get_by_label("Model", exact=True).select_option("a")
    await expect_listed(page, "pear", "apple")
    await rows(page).first.click()
    await expect(page.locator(".request .text")).to_have_text("pear")
    await page.keyboard.press("/")
    for letters, listed in (("e", ("pear", "apple")), ("ar", ("pear",))):
        await page.keyboard.type(letters)
        await expect(page).to_have_url(re.compile(f"{letters}#"))
        await expect_listed(page, *listed)

    await page.evaluate("history.back()")
    await expect_listed(page, "pear", "apple")
    await expect(page.locator("#search")).to_have_value("")
    await expect(page.locator("#detail")).to_be_visible()
    await page.evaluate("history.back()")
    await expect(page.locator("#detail")).to_be_hidden()
    await expect(page.get_by_label("Model", exact=True)).to_have_value("a")
    await page.evaluate("history.back()")
    await expect_listed(page, "plum", "pear", "apple")


@pytest.mark.parametrize("width", [390, 1400])
async def test_the_end_of_a_long_model_name_shows(page, service, width):
    await page.set_viewport_size({"width": width, "height": 700})
    await service.chat(model="hf.co/some-organisation/A-Very-Long-Model-Name-30B-A3B-Instruct-2507-GGUF:Q4_K_M")
    await visit(page, service.requests)
    hidden_at_each_end = """cell => {
        const [box, text] = [cell, cell.firstChild].map(element => element.getBoundingClientRect());
        return [text.left < box.left, text.right > box.right + 0.5];
    }"""
    assert await page.locator(".row .model:visible").evaluate(hidden_at_each_end) == [True, False]
