"""The view of conversations: the list, and one run from top to bottom."""

import contextlib
import json
import re

import pytest
from playwright.async_api import expect

from asgi_recorder import RecorderMiddleware
from tests.dashboard.driver import copied, expect_listed, exported, in_browser, in_firefox_too, rows, show, visit
from tests.dashboard.test_appearance import FAINT_TEXTS, OVERFLOWING
from tests.dashboard.test_text_stays_text import MARKUP, expect_only_text
from tests.support.asgi import DONE, chat_reply, chunk
from tests.support.runs import MESSAGES, agent_run, play, provider
from tests.support.servers import eventually

pytestmark = in_browser

PRICES = {"*": {"input": 3, "cached": 0.3, "output": 15}}
MISSES = (10, 25)
RUN = list(agent_run(turns=40, size=0.15, misses=MISSES))
FAILURES = [number for number, exchange in enumerate(RUN, 1) if exchange.failed_tools]
AT_THE_END = "panel => panel.scrollHeight - panel.scrollTop - panel.clientHeight < 2"


@pytest.fixture
def service(start):
    return start(prices=PRICES)


async def record(service, exchanges=RUN, headers=None):
    """Returns the ids of all that is stored."""
    await play(RecorderMiddleware(provider, recorder=service.recorder), exchanges, headers)
    return [stored.id for stored in await service.recorder.records()]


def history(*texts):
    """A chat request whose turns are the user's and the assistant's by turns."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"model": "m", "messages": messages}


async def say(service, *texts, **more):
    """The last text is the reply."""
    return await service.send(history(*texts[:-1]), chat_reply(texts[-1]), **more)


async def read(page, service, id, count):
    await visit(page, f"{service.ui}#view=conversations&id={id}")
    await expect(page.locator(".step")).to_have_count(count)


def step(page, number):
    return page.locator(".step").nth(number - 1)


async def expect_at(page, number):
    await expect(page.locator("[role=slider]")).to_have_attribute("aria-valuenow", str(number))
    await expect(step(page, number).locator("> header")).to_be_in_viewport()


async def test_a_run_is_one_row_and_reads_top_to_bottom_with_each_turn_once(page, service):
    await record(service)
    await visit(page, service.requests)
    await page.get_by_role("button", name="Conversations").click()
    await expect(page.locator(".row .badge")).to_have_text("40 exchanges")
    await expect(page.locator(".row .flag")).to_have_text([f"{len(FAILURES)} failed tools", "2 cache misses"])
    await rows(page).click()
    await expect(page.locator(".step")).to_have_count(40)

    roles = await page.locator(".turn").evaluate_all("turns => turns.map(turn => turn.dataset.role)")
    assert roles == ["system", "user", "assistant", *["tool", "assistant"] * 39]
    replies = [json.loads(exchange.response)["content"][0]["text"] for exchange in RUN]
    assert await page.locator(".answer .text").all_text_contents() == replies

    total, cost = sum(one.tokens["input"] for one in RUN), sum(one.cost for one in await service.recorder.records())
    await expect(page.locator("#timing")).to_contain_text(re.compile(rf"Exchanges40.*Input{total:,}.*Cost\${cost:.2f}"))
    figures = rf"\d\d:\d\d:\d\d .* ms {RUN[1].tokens['input']:,} → {RUN[1].tokens['output']} \d\d% cached \$0\.\d+"
    await expect(step(page, 2).locator("> header p")).to_have_text(re.compile(rf"^{figures} Cache hit$"))
    await expect(page.locator(".step .failure")).to_have_text(
        [f"{RUN[n - 1].failed_tools[0]} failed" for n in FAILURES]
    )


async def test_the_chart_shows_cached_against_fresh_and_a_click_on_a_miss_shows_the_difference(page, service):
    await read(page, service, (await record(service))[0], 40)
    heights = "bars => bars.map(bar => bar.height.baseVal.value)"
    cached, missed = [await page.locator(f"#context rect.{kind}").evaluate_all(heights) for kind in ("cached", "miss")]
    scale = missed[0] / RUN[MISSES[0]].tokens["input"]
    assert missed == pytest.approx([RUN[index].tokens["input"] * scale for index in MISSES], rel=0.001)
    assert cached == pytest.approx([one.tokens["cached"] * scale for one in RUN if one.tokens["cached"]], rel=0.001)

    await page.locator("#context rect.miss").last.click()
    await expect_at(page, 26)
    await expect(step(page, 26).locator(".cache summary")).to_contain_text(
        re.compile("Cache miss.*system prompt.*clock")
    )
    for side, text in (("del", "01"), ("ins", "02")):
        await expect(step(page, 26).locator(side)).to_have_text(text)
        await expect(step(page, 26).locator(side)).to_be_in_viewport()


@in_firefox_too
async def test_a_run_can_be_read_from_the_keyboard(page, service):
    ids, press = await record(service), page.keyboard.press
    await visit(page, service.requests)
    await press("v")
    await expect(rows(page)).to_have_count(1)
    await press("j")
    await expect_at(page, 1)
    for key, number in [("x", 11), ("x", 26), ("x", 11), ("Shift+X", 26), ("]", 27), ("[", 26), ("e", 40)]:
        await press(key)
        await expect_at(page, number)
        await expect(step(page, number)).to_be_focused()
    for number in FAILURES:
        await press("f")
        await expect_at(page, number)
        await expect(step(page, number).locator(".failed")).to_be_in_viewport()

    await page.get_by_role("slider").focus()
    for key, number in [("Home", 1), ("PageUp", 11), ("ArrowRight", 12)]:
        await press(key)
        await expect_at(page, number)
    await press("l")
    assert (await copied(page, "Link")).endswith(f"#view=conversations&id={ids[11]}")
    await press("Escape")
    await expect(page.get_by_role("listbox", name="Conversations")).to_be_focused()


async def test_an_exchange_leads_to_its_place_in_its_run_and_back(page, service):
    await service.chat("another")
    ids = (await record(service))[1:]
    await show(page, service, ids[20])
    await page.get_by_role("button", name="Show in its conversation").click()
    await expect_at(page, 21)
    await expect(page.locator(".row[aria-selected=true] .badge")).to_have_text("40 exchanges")

    await page.get_by_role("button", name="Open exchange 22", exact=True).click()
    await expect(page.get_by_role("tab", name="Request")).to_be_visible()
    assert page.url.endswith(f"#id={ids[21]}")
    await page.go_back()
    await expect_at(page, 22)
    await page.locator("#timing").get_by_role("button", name="40").click()
    await expect(page.locator("#totals")).to_contain_text("40 matching requests")


@in_firefox_too
async def test_a_search_narrows_the_list_and_finds_folded_text_in_the_run(page, service):
    await service.chat("another")
    texts = []
    for number in range(30):
        texts += [
            f"question {number} " + "word " * 300 + "needle " * (number in (3, 22)) + "word " * 300,
            f"no. {number}",
        ]
        id = await say(service, *texts)
    await read(page, service, id, 30)
    await page.fill("#search", "needle")
    await expect(rows(page)).to_have_count(1)
    current = """() => {
        const [range] = CSS.highlights.get("current");
        const [box, view] = [range, document.getElementById("panel")].map(thing => thing.getBoundingClientRect());
        const step = range.startContainer.parentElement.closest(".step");
        return box.top >= view.top && box.bottom <= view.bottom && step.querySelector("h2").textContent;
    }"""
    for place, number in [("1 of 2", 4), ("2 of 2", 23)]:
        await expect(page.locator(".find [role=status]")).to_have_text(place)
        await page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        assert await page.evaluate(current) == f"Exchange {number}"
        await page.get_by_role("button", name="Next match").click()


@in_firefox_too
async def test_a_run_grows_as_it_happens_from_its_first_token(page, service):
    await visit(page, f"{service.ui}#view=conversations")
    texts = []
    for question, answer in [("Name a colour", "Blue"), ("Another", "Green")]:
        async with service.streaming(history(*texts, question)) as send:
            await expect(page.locator(".row[data-state=in_flight] .preview")).to_have_text("Name a colour")
            if not texts:
                await rows(page).click()
            await send(chunk(answer[:2]))
            await expect(page.locator(".step .text")).to_have_text([*texts, question, answer[:2]])
            await expect(page.locator(".row .tail")).to_have_text(answer[:2])
            await send(chunk(answer[2:]), chunk(finish="stop"), DONE)
        texts += [question, answer]
        await expect(page.locator(".pending, .row[data-state=in_flight]")).to_have_count(0)
        await expect(page.locator(".step .text")).to_have_text(texts)
    await expect(page.locator(".row .badge")).to_have_text("2 exchanges")


async def test_a_page_opened_beside_many_stalled_requests_lists_them_all(page, service):
    async with contextlib.AsyncExitStack() as stack:
        for number in range(8):
            await stack.enter_async_context(service.streaming(f"question {number}"))
        await visit(page, f"{service.ui}#view=conversations")
        await expect(page.locator(".row[data-state=in_flight]")).to_have_count(8)


async def test_a_prompt_that_is_too_short_to_cache_is_no_miss(page, service):
    usage = {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 0}}
    for *texts, answer in [("Pick a city", "Porto"), ("Pick a city", "Porto", "Why?", "The river")]:
        reply = json.loads(chat_reply(answer)) | {"model": "gpt-4o", "usage": usage}
        id = await service.send(history(*texts) | {"model": "gpt-4o"}, reply)
    await read(page, service, id, 2)
    await expect(step(page, 2).locator("> header")).to_contain_text("Too short to cache")
    await expect(page.locator("#next-miss")).to_be_hidden()


async def test_new_turns_are_followed_only_by_a_reader_at_the_end(page, service):
    ids, panel = await record(service, RUN[:20]), page.locator("#panel")
    await read(page, service, ids[8], 20)
    await expect_at(page, 9)
    before = await step(page, 9).bounding_box()
    await record(service, RUN[20:25])
    await expect(page.locator(".step")).to_have_count(25)
    assert (await step(page, 9).bounding_box())["y"] == pytest.approx(before["y"], abs=1)

    await page.get_by_role("button", name="Go to the end").click()
    for count in (26, 36, 40):
        await record(service, RUN[await page.locator(".step").count() : count])
        await expect(page.locator(".step")).to_have_count(count)
        await expect(step(page, count).locator(".answer")).to_be_in_viewport()
        await eventually(lambda: panel.evaluate(AT_THE_END))


async def test_retries_errors_and_branches_say_where_they_belong(page, service):
    first = await say(service, "Pick a city", "Porto")
    await service.send(history("Pick a city", "Porto", "Why?"), {"error": {"message": "Slow down"}}, status=429)
    await say(service, "Pick a city", "Porto", "Why?", "The river")
    await say(service, "Pick a city", "Porto", "Where?", "Portugal")
    await read(page, service, first, 4)
    texts = ["Pick a city", "Porto", "Why?", "Slow down", "The river", "Where?", "Portugal"]
    await expect(page.locator(".step .text")).to_have_text(texts)
    await expect(step(page, 2).locator(".failure")).to_have_text("Error 429")
    await expect(step(page, 3).locator(".thread").first).to_have_text("↻ The same request as exchange 2")
    await expect(step(page, 4).locator(".thread")).to_have_text("↳ Continues exchange 1")
    await page.get_by_role("button", name="1 failure").click()
    await expect_at(page, 2)


async def test_the_conversations_of_one_run_stand_together(page, service):
    await say(service, "main agent", "one", notes={"run_id": "job-7"})
    await say(service, "a stranger", "two")
    await say(service, "sub-agent", "three", notes={"run_id": "job-7"})
    await visit(page, f"{service.ui}#view=conversations")
    await expect_listed(page, "main agent", "sub-agent", "a stranger")
    await rows(page).first.click()
    await page.get_by_role("button", name="Run job-7").click()
    await expect_listed(page, "main agent", "sub-agent")


async def test_what_leaves_the_store_stays_readable_and_says_so(page, start, tolerated):
    tolerated.append("404")
    service = start(max_records=4)
    await read(page, service, (await record(service, RUN[:4]))[0], 4)
    await expect(rows(page)).to_have_count(1)
    await record(service, RUN[4:6])
    await expect(page.locator(".step")).to_have_count(6)
    await expect(page.locator("#title")).to_contain_text("2 no longer stored")
    await expect(page.get_by_role("button", name="Open exchange")).to_have_text(["Open"] * 4)
    await expect(page.locator(".row[aria-selected=true] .badge")).to_have_text("4 exchanges")

    await page.reload()
    await expect(page.locator("#panel")).to_contain_text("This conversation is not in the store")
    await rows(page).click()
    await expect(step(page, 1)).to_contain_text("came with a history, of which no exchange is stored")


async def test_a_run_goes_on_after_more_than_the_store_holds_came_at_once(page, start, tolerated):
    tolerated.append("404")
    service = start(max_records=4)
    await read(page, service, (await record(service, RUN[:2]))[0], 2)
    await page.get_by_role("button", name="Open exchange 2").wait_for()
    await record(service, RUN[2:12])
    await expect(page.locator("#title")).to_contain_text(re.compile("no longer stored", re.IGNORECASE))
    await expect(page.locator(".row .badge")).to_have_text("4 exchanges")


@pytest.mark.parametrize(("format", "start_of_file"), [("Markdown", "#"), ("HTML", "<!doctype html>")])
async def test_a_run_is_exported_with_each_turn_once(page, service, format, start_of_file):
    await service.chat("a stranger")
    await say(service, "Pick a city", "Porto")
    await read(page, service, await say(service, "Pick a city", "Porto", "Why?", "The river"), 2)
    text = await exported(page, format)
    assert text.lower().startswith(start_of_file)
    assert [text.count(words) for words in ("Porto", "The river", "a stranger")] == [1, 1, 0]
    await expect(page.locator("#toast")).to_have_text("2 exchanges exported")


async def test_markup_in_a_run_stays_text(page, service):
    call = {"type": "tool_use", "id": "1", "name": MARKUP, "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": MARKUP, "is_error": True}
    usage = {"input_tokens": 5000, "cache_read_input_tokens": 0, "output_tokens": 1}
    reply = {"type": "message", "role": "assistant", "content": [call], "usage": usage}
    for system, texts in [("plain", [MARKUP]), (MARKUP, [MARKUP, [call], [result]])]:
        request = history(*texts) | {"system": [{"type": "text", "text": system}], "model": MARKUP}
        id = await service.send(request, reply, path=MESSAGES, notes={"run_id": MARKUP})
    await read(page, service, id, 2)
    await page.locator("#context rect.miss").hover()
    for place in (".row .preview", ".row .model", "#title h2", ".step .failure", ".difference", ".failed", ".reading"):
        await expect_only_text(page, place)


@pytest.mark.parametrize(("width", "height", "theme"), [(320, 640, "light"), (390, 780, "dark"), (844, 390, "light")])
async def test_on_a_phone_most_of_the_screen_is_the_run_and_all_is_legible(page, service, width, height, theme):
    await page.set_viewport_size({"width": width, "height": height})
    await page.emulate_media(color_scheme=theme)
    await record(service, headers={"x-claude-code-session-id": "5b1c2d3e-0000-4000-8000-0123456789ab"})
    await visit(page, f"{service.ui}#view=conversations")
    await expect(rows(page)).to_have_count(1)
    assert await page.evaluate(OVERFLOWING) == await page.evaluate(FAINT_TEXTS) == []

    await rows(page).click()
    await page.get_by_role("button", name="2 misses").click()
    await expect_at(page, 11)
    await expect(page.locator("header.bar")).to_be_in_viewport(ratio=1)
    assert (await page.locator("#panel").bounding_box())["height"] > 0.55 * height
    assert await page.evaluate(OVERFLOWING) == await page.evaluate(FAINT_TEXTS) == []
