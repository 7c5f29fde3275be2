import contextlib

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.cli.conftest import cli
from tests.dashboard.driver import Service, launch
from tests.support.asgi import recorded
from tests.support.servers import serve

__all__ = ["cli"]

PATIENCE_MS = 30_000
# The policy's reports reach the console too. This is for one that a future browser keeps out of it.
REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', e => console.error('CSP: ' + e.violatedDirective))"


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browsers():
    """Gives a browser by its name, and starts it when it is first wanted."""
    expect.set_options(timeout=PATIENCE_MS)
    started = {}
    async with async_playwright() as playwright:

        async def named(name):
            started[name] = started.get(name) or await launch(playwright, name)
            return started[name]

        yield named
        for browser in started.values():
            await browser.close()


@pytest.fixture
def browser_name():
    return "chromium"


@pytest.fixture
def timezone():
    """The browser's, if it is not this machine's."""


@pytest.fixture
def start():
    """Serves a recorded host. `wrap(recorder, app)` may put it somewhere else, and `config` is uvicorn's."""
    with contextlib.ExitStack() as stack:

        def start(wrap=None, config=None, **options):
            recorder, app = recorded(**options)
            url = stack.enter_context(serve(wrap(recorder, app) if wrap else app, lifespan="off", **config or {}))
            return Service(recorder, url)

        yield start


@pytest.fixture
def service(start):
    return start()


@pytest.fixture
def tolerated():
    """Texts of console errors that a test expects: the browser logs every refused or broken request."""
    return []


@pytest_asyncio.fixture(loop_scope="session")
async def page(browsers, browser_name, start, tolerated, timezone):
    """Any test fails if its pages throw, break their policy or log an error. They close before the servers stop."""
    permissions = ["clipboard-read", "clipboard-write"] if browser_name == "chromium" else []
    browser = await browsers(browser_name)
    context = await browser.new_context(
        viewport={"width": 1400, "height": 900}, permissions=permissions, timezone_id=timezone
    )
    context.set_default_timeout(PATIENCE_MS)
    await context.add_init_script(REPORT_VIOLATIONS)
    problems = []
    context.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    context.on("weberror", lambda error: problems.append(str(error.error)))
    yield await context.new_page()
    await context.close()
    assert [problem for problem in problems if not any(text in problem for text in tolerated)] == []
