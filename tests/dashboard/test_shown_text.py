"""What the page shows of hidden characters, differences, places, numbers and costs."""

import json

from playwright.async_api import expect

from tests.dashboard.driver import copied, in_browser, in_firefox_too, show
from tests.dashboard.test_conversations_view import history, read, step
from tests.exports.hidden import HIDDEN, ORDINARY
from tests.exports.test_shown_text import NUMBERS
from tests.support.asgi import FEED, chat_reply
from tests.support.runs import MESSAGES

pytestmark = in_browser

NAME, SHOWN_NAME = "report\u202efdp.exe", "report<U+202E>fdp.exe"
ALL_THAT_IS_READ = """() => [document.title, document.body.textContent, ...[...document.querySelectorAll("*")].flatMap(
    element => [element.getAttribute("title"), element.ariaLabel])].join()"""


def reply(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}


@in_firefox_too
async def test_hidden_characters_are_named_and_a_selection_is_copied_as_it_was_sent(page, service):
    panel = await show(page, service, await service.chat("\n".join([*HIDDEN, *ORDINARY]), f"Open {NAME}\nnow"))
    assert await panel.locator(".request .text").text_content() == "\n".join([*HIDDEN.values(), *ORDINARY])
    await panel.locator(".reply .text").select_text()
    await page.keyboard.press("ControlOrMeta+c")
    assert await page.evaluate("navigator.clipboard.readText()") == f"Open {NAME}\nnow"
    assert await page.evaluate("String(getSelection())") == f"Open {SHOWN_NAME}\nnow"


async def test_no_view_tab_row_or_tooltip_hides_a_character(page, service):
    request = history(NAME) | {"model": NAME, NAME: NAME, "tools": [{"name": NAME, "description": NAME}]}
    body = json.dumps(request, ensure_ascii=False).encode()
    id = await service.send(body, chat_reply(NAME), notes={"run_id": NAME, "prompt": NAME, NAME: NAME})
    await show(page, service, id)
    await expect(page.locator(".row .preview")).to_have_text(SHOWN_NAME)
    await expect(page.locator("select[name=model]")).to_contain_text(SHOWN_NAME)
    for tab in ("Conversation", "Templated prompt", "Details", "Request"):
        await page.get_by_role("tab", name=tab).click()
        await expect(page.locator("#panel")).to_contain_text(SHOWN_NAME)
        assert "\u202e" not in await page.evaluate(ALL_THAT_IS_READ)
    await page.get_by_role("button", name="Copy", exact=True).click()
    assert await copied(page, "Text") == body.decode()
    await read(page, service, id, 1)
    await expect(page.locator(".row .preview")).to_have_text(SHOWN_NAME)
    assert "\u202e" not in await page.evaluate(ALL_THAT_IS_READ)


async def test_a_phrase_is_found_around_and_inside_what_is_hidden(page, service):
    await show(page, service, await service.chat(f"Open {NAME} \u200b\u200b now"))
    current, status = "String([...CSS.highlights.get('current')][0])", page.locator(".find [role=status]")
    for phrase, shown in [(NAME, SHOWN_NAME), ("fdp.exe", "fdp.exe")]:
        await page.fill("#search", phrase)
        await expect(page.locator(".find .phrase")).to_have_text(shown)
        assert (await status.text_content(), await page.evaluate(current)) == ("1 of 1", shown)
    await page.fill("#search", "\u200b")
    await expect(status).to_have_text("1 of 2")
    for place in ("2 of 2", "1 of 2"):
        await page.get_by_role("button", name="Next match").click()
        await expect(status).to_have_text(place)


async def test_a_line_break_differs_from_a_backslash_and_n_and_numbers_keep_their_digits(page, service):
    values = {"one": "a\n", "two": "a\\n"}
    calls = [{"id": "c", "function": {"name": "f", "arguments": text}} for text in (json.dumps(values), NUMBERS)]
    request = values | {"messages": [{"role": "assistant", "tool_calls": calls}]}
    panel = await show(page, service, await service.send(request, notes=values | {"iccid": 89014103211118510720}))
    await expect(panel.locator(".chip")).to_have_text(["one a↵", "two a\\n"])
    await expect(panel.locator(".string")).to_have_text(['"a↵"', '"a\\n"'])
    await expect(panel.locator(".literal")).to_have_text(["89014103211118510720", "19.90"])
    await page.get_by_role("tab", name="Details").click()
    await expect(panel.locator("[data-key=Annotations] dd")).to_have_text(["a↵", "a\\n", "89014103211118510720"])


async def test_a_conversation_marks_only_what_changed_and_numbers_its_turns(page, service):
    rules = [f"Rule {number}." for number in range(400)]
    longer = "\n".join([*rules[:9], "今日は晴れ", *rules[9:]])
    systems = ["\n".join(rules), longer, longer.replace("晴れ", "雨"), longer.replace("晴れ", "雨 ")]
    texts = []
    for number, system in enumerate([*systems, systems[-1]]):
        texts += [f"Question {number}", f"The answer to number {number}"]
        tools = [{"name": name} for name in ["read", "write"][: 1 + number // 4]]
        id = await service.send(
            history(*texts[:-1]) | {"system": system, "tools": tools}, reply(texts[-1]), path=MESSAGES
        )
    await read(page, service, id, 5)
    for number, expected in enumerate([["今日は晴れ"], ["晴れ", "雨"], ["·"], ["write"]], 2):
        assert await step(page, number).locator("del, ins").all_text_contents() == expected
    await expect(step(page, 5).locator(".cache summary")).to_have_text("The tools changed. Added: write.")
    await expect(page.locator(".place")).to_have_text([f"messages[{index}]" for index in range(0, 10, 2)])
    panel = await show(page, service, id)
    await expect(panel.locator(".place")).to_have_text([f"messages[{index}]" for index in range(9)])


async def test_what_a_cost_leaves_out_and_why_a_reply_failed_are_said(page, start):
    def partly_priced(record):
        record.cost, record.cost_missing = (0.5 if record.model == "m" else None), "2 web searches"
        record.state, record.finish_reason = "failed", "MALFORMED_FUNCTION_CALL"
        return record

    service = start(redact=partly_priced)
    for model, total in (("m", "at least $0.50 (1 not fully priced)"), ("other", "Exchanges1")):
        panel = await show(page, service, id := await service.chat(f"ask {model}", model=model))
        await expect(page.locator("#timing")).to_contain_text("leaves out 2 web searches")
        await expect(panel.locator(".error")).to_contain_text("MALFORMED_FUNCTION_CALL")
        await read(page, service, id, 1)
        await expect(step(page, 1).locator("> header")).to_contain_text("leaves out 2 web searches")
        await expect(page.locator("#timing")).to_contain_text(total)


async def test_the_message_of_a_reply_that_failed_with_200_is_shown(page, service):
    failure = {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": "Malformed: f(x"}]}
    request = {"contents": [{"role": "user", "parts": [{"text": "Call f"}]}]}
    id = await service.send(request, failure, path="/v1beta/models/gemini-2.5-pro:generateContent")
    await expect((await show(page, service, id)).locator(".error")).to_contain_text("Malformed: f(x")
    await read(page, service, id, 1)
    await expect(step(page, 1).locator(".error")).to_contain_text("Malformed: f(x")
    for format in ("markdown", "html"):
        exported = await page.request.get(f"{service.url}{FEED}/export?format={format}&conversation={id}")
        assert "Malformed: f(x" in await exported.text()
