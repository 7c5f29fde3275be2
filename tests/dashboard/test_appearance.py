"""Keyboard, themes and narrow screens."""

import re

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import copied, expect_listed, in_browser, in_firefox_too, rows, show, visit
from tests.dashboard.test_conversation import CONVERSATIONS
from tests.support.asgi import chat_stream, question
from tests.support.servers import eventually

pytestmark = in_browser

# Each visible text's contrast with what is behind it, by WCAG's formula. A canvas blends the layers.
FAINT_TEXTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map(v => v <= 10 ? v / 3294 : ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = element => {
        if (element !== document.body) behind(element.parentElement);
        return luminance(getComputedStyle(element).backgroundColor);
    };
    const hasText = element => [...element.childNodes].some(node => node.data?.trim());
    return [...document.body.querySelectorAll("*")].filter(e => hasText(e) && e.checkVisibility()).filter(element => {
        const ratio = behind(element) / luminance(getComputedStyle(element).color);
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map(element => element.textContent);
}"""
OVERFLOWING = """() => [...document.querySelectorAll("button, select, input, figure, .row, .text, .code")]
    .filter(element => element.checkVisibility({visibilityProperty: true}) && !element.closest("#tabs"))
    .filter(element => element.getBoundingClientRect().right > innerWidth + 0.5)
    .map(element => element.outerHTML.slice(0, 80))"""

CUT_OFF = """() => [...document.querySelectorAll("header select, header input")].filter(control => {
    if (!control.checkVisibility()) return false;
    const style = getComputedStyle(control), canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.font = `${style.fontSize} ${style.fontFamily}`;
    const room = control.clientWidth - parseFloat(style.paddingLeft) - parseFloat(style.paddingRight);
    return canvas.measureText(control.selectedOptions?.[0].text ?? control.placeholder).width > room + 1;
}).map(control => control.ariaLabel)"""


async def is_dark(page):
    colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
    return int(re.findall(r"\d+", colour)[0]) < 128


@in_firefox_too
async def test_everything_can_be_done_from_the_keyboard(page, service):
    ids = [await service.chat(text) for text in ("apple", "pear", "plum")]
    await visit(page, service.requests)
    await expect(rows(page)).to_have_count(3)
    press, question = page.keyboard.press, page.locator(".request .text")

    for key, text in [("ArrowDown", "plum"), ("j", "pear"), ("End", "apple"), ("k", "pear")]:
        await press(key)
        await expect(question).to_have_text(text)
    await press("l")
    assert (await copied(page, "Link")).endswith(ids[1])
    await press("]")
    await expect(page.get_by_role("tab", selected=True)).to_have_text("Request")
    await press("Enter")
    await expect(page.get_by_role("tabpanel", name="Request")).to_be_focused()
    await press("Shift+Tab")
    await press("ArrowLeft")
    await expect(page.get_by_role("tab", name="Conversation", selected=True)).to_be_focused()
    await press("Escape")
    await expect(page.locator("#detail")).to_be_hidden()
    await expect(page.get_by_role("listbox", name="Requests")).to_be_focused()

    await press("/")
    await page.keyboard.type("apple")
    await expect_listed(page, "apple")
    await expect(page.locator("#connection")).to_have_text("Live")
    await press("Enter")
    await press("Enter")
    await expect(question).to_have_text("apple")
    await expect(page.locator("#list")).to_have_attribute("aria-activedescendant", await rows(page).get_attribute("id"))
    await press("p")
    await expect(page.locator("#connection")).to_have_text("Paused")
    await press("?")
    await expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    await press("Escape")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await expect(question).to_be_visible()


@in_firefox_too
async def test_the_keys_scroll_an_exchange_that_was_opened_by_its_link(page, service):
    id = await service.chat("long", "a line\n" * 60 + "the end")
    await service.chat("another")
    await page.set_viewport_size({"width": 1400, "height": 600})
    panel = await show(page, service, id)
    await expect(rows(page)).to_have_count(2)
    await page.keyboard.press("ArrowDown")
    await eventually(lambda: panel.evaluate("panel => panel.scrollTop > 0"))
    await page.locator("#title h2").click()
    await page.keyboard.press("End")
    await eventually(lambda: panel.evaluate("panel => panel.scrollHeight - panel.scrollTop - panel.clientHeight < 2"))
    assert page.url.endswith(id)


@in_firefox_too
async def test_on_a_phone_search_is_there_beside_an_open_exchange(page, service):
    await page.set_viewport_size({"width": 390, "height": 700})
    panel = await show(page, service, await service.chat("a plot"))
    await page.keyboard.press("/")
    await page.keyboard.type("plot")
    await expect(page.locator("#search")).to_have_value("plot")
    await expect(page.locator("#connection")).to_have_text("Live")
    await page.keyboard.press("ArrowDown")
    await expect(panel).to_be_focused()


@pytest.mark.parametrize(("width", "height"), [(667, 375), (844, 390), (932, 430)])
async def test_a_phone_on_its_side_gives_most_of_its_height_to_the_text(page, service, width, height):
    await page.set_viewport_size({"width": width, "height": height})
    box = await (await show(page, service, await service.send(question(), *chat_stream("a", "b")))).bounding_box()
    assert box["height"] > 0.65 * height and box["width"] == width


@pytest.mark.parametrize("system", ["light", "dark"])
async def test_the_theme_follows_the_system_is_legible_and_can_be_switched(page, service, system):
    await page.emulate_media(color_scheme=system)
    await service.send({}, b"down", status=500)
    path, request, reply = CONVERSATIONS["chat"]
    await show(page, service, await service.send(request, reply, path=path))
    await expect(rows(page)).to_have_count(2)
    assert await is_dark(page) == (system == "dark")
    assert await page.evaluate(FAINT_TEXTS) == []

    await page.get_by_role("button", name="light and dark").click()
    await page.reload()
    assert await is_dark(page) == (system == "light")


@pytest.mark.parametrize("width", [320, 768])
async def test_on_a_narrow_screen_the_exchange_covers_the_list_and_nothing_overflows(page, service, width):
    await page.set_viewport_size({"width": width, "height": 700})
    await service.chat("w" * 500, "x" * 500, model="y" * 200)
    await visit(page, service.requests)
    await expect(page.locator("select[name=model] option")).to_have_count(2)
    assert await page.evaluate(OVERFLOWING) == []

    await rows(page).click()
    await expect(page.locator(".reply .text")).to_be_visible()
    await expect(page.locator("#list")).to_be_hidden()
    assert (await page.locator("#detail").bounding_box())["width"] == width
    assert await page.evaluate(OVERFLOWING) == []
    await page.go_back()
    await expect(rows(page)).to_be_visible()


async def test_no_control_is_cut_off_and_every_width_shows_the_time(page, service):
    await service.chat(model="a-model-with-a-very-long-name-indeed")
    await visit(page, service.requests)
    await expect(page.locator("select[name=model] option")).to_have_count(2)
    await page.keyboard.press("p")
    for width in (390, 768, 1024, 1280, 1366, 1400, 1440, 1920):
        await page.set_viewport_size({"width": width, "height": 700})
        assert await page.evaluate(CUT_OFF) == [], width
        await expect(page.locator(".row .time")).to_be_visible()


async def test_the_divider_moves_and_is_remembered(page, service):
    await show(page, service, await service.chat())
    await page.get_by_role("separator").drag_to(page.locator("body"), target_position={"x": 700, "y": 400})
    await page.reload()
    assert (await page.locator("#traffic").bounding_box())["width"] == pytest.approx(700, abs=2)
