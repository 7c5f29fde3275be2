"""Searching in the open exchange."""

import json

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import in_browser, rows, show, visit
from tests.support.asgi import chat_reply, chunk

pytestmark = in_browser

# The current match, if the browser really paints it inside the panel.
SEEN_MATCH = """() => {
    const [range] = CSS.highlights.get("current");
    const box = range.getClientRects()[0];
    const hit = document.elementFromPoint(box.left + 1, box.top + box.height / 2);
    return range.intersectsNode(hit) && hit.closest("#panel") ? String(range) : null;
}"""


def conversation(said, turns=120):
    """`said` has the texts of some turns, by number."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": said.get(n, f"Turn {n}\n" * 9)} for n in range(turns)]}


def counter(page):
    return page.get_by_role("group", name="Matches").get_by_role("status")


async def search(page, phrase, count):
    await page.locator("#search").fill(phrase)
    await expect(page.locator(".find .phrase")).to_have_text(phrase)
    await expect(counter(page)).to_have_text(count)


async def test_search_goes_to_each_match_in_turn_by_mouse_and_keyboard(page, service):
    said = {30: "first needle", 60: "x" * 3000 + " second NEEDLE " + "y" * 3000, 118: "third Needle"}
    panel = await show(page, service, await service.send(conversation(said)))
    await panel.evaluate("panel => panel.scrollTop = panel.scrollHeight")
    await search(page, "needle", "1 of 3")
    assert await page.evaluate(SEEN_MATCH) == "needle"
    assert "NEEDLE" not in await panel.inner_text()

    press = page.keyboard.press
    steps = [
        (lambda: press("Enter"), 2),
        (lambda: press("Shift+Enter"), 1),
        (page.get_by_role("button", name="Previous match").click, 3),
        (page.get_by_role("button", name="Next match").click, 1),
        (lambda: press("n"), 2),
        (lambda: press("Shift+N"), 1),
    ]
    for step, number in steps:
        await step()
        await expect(counter(page)).to_have_text(f"{number} of 3")
        assert await page.evaluate(SEEN_MATCH) == ["needle", "NEEDLE", "Needle"][number - 1]


async def test_only_a_new_phrase_moves_the_reader(page, service):
    panel = await show(page, service, await service.send(conversation({30: "needle"})))
    await search(page, "needle", "1 of 1")
    await panel.evaluate("panel => panel.scrollTop = 100")
    top = (await panel.bounding_box())["y"]
    await page.get_by_label("State", exact=True).select_option("completed")
    for tab in ("Request", "Conversation"):
        await page.get_by_role("tab", name=tab).click()
    await page.locator("#search").fill("")
    await expect(counter(page)).to_be_hidden()
    assert (await panel.evaluate("panel => panel.scrollTop"), (await panel.bounding_box())["y"]) == (100, top)
    assert await page.evaluate("CSS.highlights.get('found').size") == 0


PHRASES = {
    'KeyError: "user_id"': 'KeyError: "user_id"',
    r"C:\Users\x": r"c:\users\X",
    "café": "CAFÉ",
    "one\n\t two": "one two",
    "a <b> & 😀/c": "a <b> & 😀/c",
    "(1+1)*[2]?": "(1+1)*[2]?",
    "Straße": "STRASSE",
    "naïve": r"na\u00efve",
}


@pytest.mark.parametrize("place", ["text", "arguments"])
async def test_a_phrase_is_found_in_folded_text_however_it_was_escaped(page, service, place):
    text = "x" * 5000 + " ; ".join(["", *PHRASES, ""]) + "y" * 5000
    call = {"id": "c", "function": {"name": "write", "arguments": json.dumps({"content": text})}}
    request = conversation({})
    request["messages"][31] = {"role": "assistant"} | ({"content": text} if place == "text" else {"tool_calls": [call]})
    await show(page, service, await service.send(request))
    for said, typed in PHRASES.items():
        await search(page, typed, "1 of 1")
        assert await page.evaluate(SEEN_MATCH) == said
        await page.get_by_role("tab", name="Request").click()
        await expect(counter(page)).to_have_text("1 of 1")
        written = await page.evaluate(SEEN_MATCH)
        for _ in range(1 if place == "text" else 2):
            written = json.loads(f'"{written}"')
        assert written == said
        await page.get_by_role("tab", name="Conversation").click()


async def test_a_match_may_cross_a_fold_or_code_or_lie_in_what_is_closed(page, service):
    crossing = "a" * 1196 + " left right " + "b" * 3000
    request = conversation({0: crossing, 1: "see\n```\ncode\n```"}, 2)
    request["tools"] = [{"name": f"f{number}", "description": f"Tool {number}."} for number in range(60)]
    await show(page, service, await service.send(request))
    for typed, said in [("left right", "left right"), ("see ``` code", "see\n```\ncode"), ("tool 55.", "Tool 55.")]:
        await search(page, typed, "1 of 1")
        assert await page.evaluate(SEEN_MATCH) == said
    await search(page, "more characters", "No matches in this tab")


async def test_every_tab_is_searched_and_leads_to_one_that_has_the_match(page, service):
    reply = json.loads(chat_reply()) | {"numbers": list(range(3000)), "fingerprint": "fp_9"}
    notes = {"prompt": "p" * 30_000 + " inside " + "p" * 30_000, "team": "blue"}
    await show(page, service, await service.send({"messages": [{"content": "hi"}]}, reply, notes=notes))
    for phrase, tab in [('"fingerprint":"fp_9"', "Response"), ("inside", "Templated prompt"), ("blue", "Details")]:
        await search(page, phrase, "No matches in this tab")
        await page.get_by_role("button", name=f"Found in {tab}").click()
        await expect(counter(page)).to_have_text("1 of 1")
        assert (await page.evaluate(SEEN_MATCH)).replace(" ", "") == phrase


async def test_new_matches_in_a_stream_are_counted_and_the_current_one_stays(page, service):
    await visit(page, service.requests)
    async with service.streaming() as say:
        await rows(page).click()
        await search(page, "hit", "No matches in this tab")
        await say(chunk("a hit, "))
        await expect(counter(page)).to_have_text("1 match")
        await page.keyboard.press("Enter")
        await say(chunk("a h"), chunk("it" + "\n." * 200), chunk(finish="stop"))
        await expect(counter(page)).to_have_text("1 of 2")
    await expect(page.locator(".pending")).to_have_count(0)
    await expect(counter(page)).to_have_text("1 of 2")
    assert await page.evaluate(SEEN_MATCH) == "hit"


async def test_long_phrases_runs_of_backslashes_and_countless_matches_are_searched(page, service):
    long = 'é "ß" \\ [1,2] ' * 20 + "abc def " * 450 + "end"
    await show(page, service, await service.chat("\\" * 200_000 + " \n" * 100_000 + long))
    found = await page.evaluate(
        """async phrases => {
            const {Matches} = await import("./ui/detail/matches.js");
            const {patternFor} = await import("./ui/detail/pattern.js");
            return phrases.map(phrase => new Matches(document.querySelector("#panel"), patternFor([phrase])).count);
        }""",
        [long, '\\\\\\"x', "\\ x", "\\"],
    )
    assert found == [1, 0, 0, 10_000]
