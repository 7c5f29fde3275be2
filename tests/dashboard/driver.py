"""A browser, and traffic for it to look at."""

import asyncio
import contextlib
import json
import shutil
from dataclasses import dataclass

import pytest
from playwright.async_api import expect

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from tests.support.asgi import CHAT, FEED, call, chat_reply, host, question, read_request
from tests.support.parts import program

in_browser = pytest.mark.asyncio(loop_scope="session")
"""One browser serves every test, so they all run on its event loop."""
in_firefox_too = pytest.mark.parametrize("browser_name", ["chromium", "firefox"])

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def launch(playwright, name="chromium"):
    if name == "firefox":
        # This channel drives a stock Firefox, over WebDriver BiDi. A page may read the clipboard only with this flag.
        preferences = {"dom.events.testing.asyncClipboard": True, "network.dns.disabled": True}
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=program("firefox-esr"), firefox_user_prefs=preferences
        )
    # The headless build opens a page for half the CPU.
    chromium = shutil.which("chromium-headless-shell") or program("chromium")
    return playwright.chromium.launch(executable_path=chromium, args=[*_QUIET, "--disable-gpu"])


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


@dataclass
class Service:
    recorder: Recorder
    url: str

    @property
    def ui(self):
        return f"{self.url}{FEED}/ui"

    @property
    def requests(self):
        return f"{self.ui}#view=requests"

    async def send(self, request, *steps, path=CHAT, headers=None, notes=None, **reply):
        """Records one exchange and returns its id. The steps are those of `host`, or JSON values."""
        played = host(*[as_bytes(step) if isinstance(step, dict | list) else step for step in steps], **reply)

        async def app(scope, receive, send):
            annotate(**notes or {})
            await played(scope, receive, send)

        with contextlib.suppress(RuntimeError):
            await self._call(app, target=path, body=as_bytes(request), headers=headers)
        newest = await self.recorder.records(limit=1)
        return newest[0].id if newest else None

    async def chat(self, text="hi", answer="hello", model="m", **more):
        return await self.send(question(text, model), chat_reply(answer), **more)

    @contextlib.asynccontextmanager
    async def streaming(self, request="hi", path=CHAT, content_type=b"text/event-stream"):
        """An exchange in flight, of a question or a whole body. It yields a function that sends chunks."""
        chunks = asyncio.Queue()

        async def app(scope, receive, send):
            await read_request(receive)
            start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]}
            while True:
                chunk = await chunks.get()
                if start:
                    start = await send(start)
                await send({"type": "http.response.body", "body": chunk, "more_body": bool(chunk)})
                chunks.task_done()
                if not chunk:
                    return

        async def say(*more):
            for chunk in more:
                chunks.put_nowait(chunk)
            await chunks.join()

        body = question(request) if isinstance(request, str) else as_bytes(request)
        task = asyncio.create_task(self._call(app, target=path, body=body))
        try:
            yield say
        finally:
            chunks.put_nowait(b"")
            await task

    def _call(self, app, **request):
        return call(RecorderMiddleware(app, recorder=self.recorder), **request)


async def visit(page, url):
    await page.goto(url)
    await expect(page.locator("#connection")).to_have_text("Live")


async def show(page, service, id):
    """Opens one exchange by its link, and returns the panel that shows it."""
    async with page.expect_response(lambda response: response.url.endswith(f"/{id}")):
        await page.goto(f"{service.ui}#id={id}")
    await expect(page.locator("#panel")).to_have_attribute("aria-busy", "false")
    return page.locator("#panel")


def rows(page):
    return page.locator("#list").get_by_role("option")


async def expect_listed(page, *prompts):
    await expect(page.locator(".row .preview")).to_have_text(list(prompts))


async def copied(page, what):
    await expect(page.locator("#toast")).to_have_text(f"{what} copied")
    return await page.evaluate("navigator.clipboard.readText()")


async def delete_listed(page):
    await page.get_by_role("button", name="Delete records").click()
    await page.get_by_role("button", name="Delete", exact=True).click()


async def export_listed(page, format="JSONL"):
    await page.get_by_role("button", name="Export").click()
    await page.get_by_role("dialog").get_by_role("button", name=format).click()


async def exported(page, format="JSONL"):
    async with page.expect_download() as saving:
        await export_listed(page, format)
    return (await (await saving.value).path()).read_text()


def watch_requests(page):
    """The URLs that the page asks for from now on."""
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    return urls
