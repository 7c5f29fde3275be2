"""Screenshots and audio in the dashboard and in the HTML export, and files that must not run."""

import json

import pytest
from playwright.async_api import expect

from tests.dashboard.driver import in_browser, in_firefox_too, show, watch_requests
from tests.media.support import (
    GEMINI,
    HTML,
    MESSAGES,
    PDF,
    SVG,
    asking,
    b64,
    computer_use,
    gemini_asking,
    image_url,
    pcm,
    png,
    spoken,
    wav,
)
from tests.support.asgi import FEED, chat_reply

pytestmark = in_browser

SCREENS = [png(0, 40), png(1, 50), png(0, 40), png(2, 900)]
SOUNDS = [("audio/wav", wav(0.25)), ("audio/pcm;rate=16000", pcm(1, 16000))]
SOUNDS += [("audio/pcmu", b"\xff\x10" * 8000), ("audio/pcma", b"\xd5\x10" * 12000)]


async def book_a_table(service):
    calls = computer_use(SCREENS)
    return [await service.send(request, reply, path=MESSAGES, notes={"run_id": "r"}) for request, reply in calls]


async def expect_values(page, selector, name, values):
    """It brings each near the window, as a reader would."""
    await page.wait_for_function(
        """([selector, name, values]) => {
            document.querySelector(".media .content:empty")?.scrollIntoView();
            return String([...document.querySelectorAll(selector)].map((one) => one[name])) === String(values);
        }""",
        arg=[selector, name, values],
        polling=50,
    )


async def export(page, service, query, path):
    path.write_bytes(await (await page.request.get(f"{service.url}{FEED}/export?format=html{query}")).body())
    await page.goto(path.as_uri())
    return path.read_text()


async def test_a_record_a_conversation_and_a_run_show_their_screenshots_with_a_token(page, start, tolerated):
    tolerated.append("status of 401")
    service = start(keep_media=True, token="t", allow_local=False)
    ids, asked = await book_a_table(service), watch_requests(page)
    await page.set_viewport_size({"width": 390, "height": 800})
    for place in (f"id={ids[-1]}", f"view=conversations&id={ids[0]}", "view=runs&id=r"):
        await page.goto("about:blank")
        asked.clear()
        await page.goto(f"{service.ui}#token=t&{place}")
        await expect_values(page, "#panel img", "naturalWidth", [40, 50, 40, 900])
        assert sum("/media/" in url for url in asked) == 3
        assert await page.evaluate("[...document.images].every((one) => one.x + one.width <= innerWidth)")


async def test_a_long_conversation_loads_only_near_screenshots_and_keeps_the_readers_place(page, start):
    service, calls = start(keep_media=True), computer_use([png(seed, 9, 400) for seed in range(40)])
    ids = [await service.send(request, reply, path=MESSAGES) for request, reply in calls]
    await page.goto(f"{service.ui}#view=conversations&id={ids[20]}")
    steps = page.locator(".step")
    for number in (19, 20, 21):
        await expect(steps.nth(number).locator("img")).to_have_count(1)
    await expect(steps.nth(20).locator("header").first).to_be_in_viewport()
    assert await page.locator("#panel img").count() < 30
    await page.locator("#newest").click()
    await expect(steps.last.locator("img")).to_have_count(1)
    await expect(steps.last.get_by_text("It is booked.")).to_be_in_viewport()


@in_firefox_too
async def test_audio_plays_also_where_it_is_raw(page, start):
    service = start(keep_media=True)
    await page.goto(f"{service.ui}#id={await service.send(gemini_asking(*SOUNDS), {}, path=GEMINI)}")
    await expect_values(page, "#panel audio", "duration", [0.25, 1, 2, 3])
    await page.goto(f"{service.ui}#id={await service.send(asking(audio={'format': 'pcm16'}), *spoken(pcm()))}")
    await expect_values(page, "#panel audio", "duration", [0.5])
    await expect(page.locator(".reply .media")).to_contain_text("Hello.")


async def test_without_keep_media_the_pages_say_what_stood_there_and_how_to_keep_it(page, service, tmp_path):
    panel = await show(page, service, await service.send(asking(image_url(png())), chat_reply()))
    for words in ("image/png · 3.6 KiB", "keep_media=True"):
        await expect(panel.locator(".media")).to_contain_text(words)
    await export(page, service, "", tmp_path / "page.html")
    for words in ("image/png · 3.6 KiB", "keep_media=True"):
        await expect(page.locator(".media")).to_contain_text(words)


async def test_media_of_an_exchange_in_flight_is_shown_when_it_ends(page, start):
    service = start(keep_media=True)
    async with service.streaming(json.loads(asking(image_url(png())))) as say:
        await say(*spoken(b""))
        panel = await show(page, service, (await service.recorder.records())[0].id)
        await expect(panel.locator(".request .media")).to_contain_text("when the exchange has ended")
    await expect_values(page, "#panel img", "naturalWidth", [40])


async def test_the_export_embeds_each_content_once_and_fetches_nothing(page, start, tmp_path):
    service = start(keep_media=True)
    await book_a_table(service)
    await service.send(gemini_asking(*SOUNDS, ("application/pdf", PDF)), {}, path=GEMINI, notes={"run_id": "r"})
    asked = watch_requests(page)
    for query in ("", "&run=r"):
        text = await export(page, service, query, tmp_path / "page.html")
        assert [text.count(b64(content)) for content in (*SCREENS, PDF)] == [1] * 5
        await expect_values(page, "img", "naturalWidth", [40, 50, 900])
        await expect_values(page, "audio", "duration", [0.25, 1, 2, 3])
        await page.get_by_role("link", name="The same image as above").click()
        assert await page.locator(":target img").evaluate("one => one.naturalWidth") == 40
    assert all(url.startswith(("file:", "data:")) for url in asked)


@pytest.mark.parametrize(("stated", "content"), [("image/svg+xml", SVG), ("text/html", HTML)], ids=["svg", "html"])
async def test_a_file_with_a_script_is_saved_and_never_run(page, start, tolerated, stated, content):
    tolerated.append("sandboxed")
    service = start(keep_media=True)
    id = await service.send(asking(*(image_url(content, kind) for kind in (stated, "image/png", "text/plain"))), {})
    panel = await show(page, service, id)
    await expect(panel.get_by_text("This browser cannot read it.")).to_be_visible()
    for act in (panel.get_by_role("button", name="Save the").first.click, lambda: go_to(page, f"{id}/media/0")):
        async with page.expect_download() as saving:
            await act()
        saved = await saving.value
        assert (saved.suggested_filename, (await saved.path()).read_bytes()) == ("media-0.bin", content)
    await page.goto(f"{service.url}{FEED}/{id}/media/1")
    assert await page.evaluate("[document.scripts.length, origin]") == [0, "null"]
    await page.goto(service.ui)
    assert await page.evaluate("localStorage.ran") is None

    # The same file does run where it is served under the type that it came with.
    await page.route("**/unsafe", lambda route: route.fulfill(body=content, content_type=stated))
    await page.goto(f"{service.url}/unsafe")
    assert await page.evaluate("localStorage.ran") == "1"


def go_to(page, route):
    return page.evaluate("route => { location = route }", route)
