"""Uploads, generated images and speech in the dashboard."""

import httpx2
import pytest
from playwright.async_api import expect

from asgi_recorder import Recorder, RecorderMiddleware
from tests.dashboard.driver import in_browser, rows
from tests.dashboard.test_media import expect_values
from tests.media.support import b64, png, wav
from tests.support.apis import compact
from tests.support.asgi import FEED, host
from tests.support.servers import serve

pytestmark = in_browser

REPLIES = {
    "/v1/images/edits": host(compact({"created": 1, "data": [{"b64_json": b64(png(1, 50))}]})),
    "/v1/audio/speech": host(wav(0.5), content_type="audio/wav"),
    "/v1/audio/transcriptions": host(b"Good morning.\n", content_type="text/plain"),
}


@pytest.fixture
def url():
    async def app(scope, receive, send):
        await REPLIES[scope["path"]](scope, receive, send)

    recorded = RecorderMiddleware(app, recorder=Recorder(keep_media=True, allow_local=True, cost=True))
    with serve(recorded, lifespan="off") as url, httpx2.Client(base_url=f"{url}/v1", trust_env=False) as http:
        http.post("/images/edits", data={"model": "dall-e-2", "prompt": "Add a hat"}, files={"image": png(0, 40)})
        http.post("/audio/speech", json={"model": "tts-1", "input": "Good evening."})
        http.post("/audio/transcriptions", data={"model": "whisper-1"}, files={"file": ("call.wav", wav(0.25))})
        yield url


async def test_they_are_filtered_seen_and_heard(page, url):
    await page.goto(f"{url}{FEED}/ui#view=requests")
    for api, words, element, name, values, figures in [
        ("images", "Add a hat", "img", "naturalWidth", [40, 50], "Images1Costnot priced"),
        ("speech", "Good evening.", "audio", "duration", [0.5], "Characters13Cost$0.0002"),
        ("transcription", "call.wav", "audio", "duration", [0.25], "Costnot priced"),
    ]:
        await page.get_by_label("API", exact=True).select_option(api)
        await expect(rows(page)).to_have_count(1)
        await rows(page).filter(has_text=words).click()
        await expect_values(page, f"#panel {element}", name, values)
        await expect(page.locator("dl").filter(has_text="Total")).to_contain_text(figures)
    await expect(page.locator("#panel .reply")).to_contain_text("Good morning.")
    await page.goto("about:blank")
