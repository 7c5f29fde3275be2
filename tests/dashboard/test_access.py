"""The token, and the places where the dashboard can be served."""

import json
from urllib.parse import quote

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.dashboard.driver import (
    copied,
    delete_listed,
    expect_listed,
    exported,
    in_browser,
    in_firefox_too,
    rows,
    visit,
    watch_requests,
)
from tests.hosts.test_stacks import nginx
from tests.support.asgi import CHAT, FEED, question
from tests.support.docs import recipe

pytestmark = in_browser

TOKEN = "s3cret+/=&%"


@pytest.fixture
def closed(start, tolerated):
    tolerated.append("status of 401")
    return start(token=TOKEN, allow_local=False)


async def test_a_shared_link_asks_for_the_token_and_then_opens_its_exchange(page, closed):
    id = await closed.chat("private")
    await page.goto(f"{closed.ui}#id={id}")
    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text("ASGI_RECORDER_TOKEN")
    await expect(page.locator("#token-refused")).to_be_hidden()

    await page.keyboard.type("wrong 鍵")
    await page.keyboard.press("Enter")
    await expect(dialog.get_by_role("alert")).to_have_text("That token was refused.")
    assert "private" not in await page.content()

    await page.get_by_label("Token", exact=True).fill(f" {TOKEN} ")
    await page.keyboard.press("Enter")
    await expect(page.locator(".request .text")).to_have_text("private")
    await expect(dialog).to_have_count(0)
    assert await page.evaluate("localStorage.length") == 0


@in_firefox_too
async def test_the_token_in_the_logs_link_leaves_the_address_and_enters_no_link(page, closed):
    id = await closed.chat("private")
    asked = watch_requests(page)
    await visit(page, f"{closed.ui}#token={quote(TOKEN)}")
    assert page.url == closed.ui

    await rows(page).click()
    await page.get_by_role("button", name="Copy link").click()
    assert await copied(page, "Link") == f"{closed.ui}#view=runs&id={id}"
    await page.get_by_role("button", name="Open the exchange").click()
    await page.get_by_role("button", name="Copy as curl").click()
    assert "s3cret" not in await copied(page, "curl command")

    await page.evaluate("history.go(-2)")
    await expect(page.locator("#detail")).to_be_hidden()
    assert await page.evaluate("location.href") == closed.ui
    await page.reload()
    await expect_listed(page, "private")
    assert [url for url in asked if "s3cret" in url.partition("#")[0]] == []


async def test_the_logs_link_works_when_pasted_over_the_prompt(page, closed):
    await closed.chat("private")
    await page.goto(closed.ui)
    await expect(page.get_by_role("dialog")).to_be_visible()
    await page.goto(f"{closed.ui}#token={quote(TOKEN)}")
    await expect_listed(page, "private")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    assert page.url == closed.ui


async def test_a_remembered_token_serves_a_new_tab_until_it_is_forgotten(page, closed):
    await page.goto(closed.ui)
    await page.get_by_label("Token", exact=True).fill(TOKEN)
    await page.get_by_label("Remember in this browser").check()
    await page.get_by_role("button", name="Open").click()

    tab = await page.context.new_page()
    await visit(tab, closed.ui)
    await tab.get_by_role("button", name="Keys and search").click()
    await tab.get_by_role("button", name="Forget the token").click()
    await expect(tab.locator("#token-dialog")).to_be_visible()
    assert await tab.evaluate("localStorage.length + sessionStorage.length") == 0


@pytest.mark.parametrize(("remembered", "linked"), [(TOKEN, "stale"), ("stale", TOKEN)])
async def test_of_a_remembered_token_and_a_links_the_good_one_is_kept(page, closed, remembered, linked):
    await page.goto(closed.ui)
    await page.get_by_label("Token", exact=True).fill(remembered)
    await page.get_by_label("Remember in this browser").check()
    await page.get_by_role("button", name="Open").click()

    for url in (f"{closed.ui}#token={quote(linked)}", closed.ui):
        tab = await page.context.new_page()
        await visit(tab, url)
        await expect(tab.get_by_role("dialog")).to_have_count(0)
        assert await tab.evaluate("Object.values(localStorage)") == [TOKEN]


async def test_a_refusal_by_the_hosts_own_rule_is_shown(page, start, tolerated):
    tolerated.append("status of 403")
    await page.goto(start(authorize=lambda request: False).ui)
    await expect(page.locator("#notices")).to_contain_text("own rule refused")
    await expect(page.locator("#empty")).to_be_hidden()


def behind_a_proxy(recorder, app):
    """What `--root-path /api` expects: a proxy that takes the prefix off, and answers nothing outside it."""

    async def proxy(scope, receive, send):
        # uvicorn has put the root path in front of what the browser asked for.
        assert scope["path"].startswith("/api/api/")
        await app(scope | {"path": scope["path"].removeprefix("/api")}, receive, send)

    return proxy


PLACES = {
    "default": (FEED, {}),
    "own-path": ("/debug", {"path": "/debug"}),
    "mounted-host": (f"/llm{FEED}", {"wrap": lambda recorder, app: Starlette(routes=[Mount("/llm", app)])}),
    "mounted-feed": (
        "/admin/llm",
        {"path": None, "wrap": lambda recorder, app: Starlette(routes=[Mount("/admin/llm", recorder.app)])},
    ),
    "root-path": (f"/api{FEED}", {"wrap": behind_a_proxy, "config": {"root_path": "/api"}}),
}


@pytest.mark.parametrize("place", PLACES)
async def test_it_works_wherever_the_feed_is(page, start, place, tolerated):
    tolerated.append("status of 404")  # the page asks whether the open record is still stored
    not_found = []
    page.on("response", lambda response: response.status == 404 and not_found.append(response.url))
    path, options = PLACES[place]
    service = start(**options)
    id = await service.chat("found", model="m")
    feed = service.url + path
    await visit(page, f"{feed}?model=m")
    assert page.url == f"{feed}/ui?model=m"

    await rows(page).click()
    await expect(page.locator(".reply .text")).to_have_text("hello")
    await page.get_by_role("button", name="Copy link").click()
    assert await copied(page, "Link") == f"{feed}/ui#id={id}"
    assert not_found == []
    await delete_listed(page)
    await expect_listed(page)
    assert all(url.startswith(feed) and id in url for url in not_found)


@pytest.mark.parametrize("root_path", ["", "/llm"])
async def test_behind_an_nginx_that_strips_a_prefix_addresses_have_it_once(page, start, tmp_path, root_path, tolerated):
    tolerated.append("status of 404")  # for the open record, once it is deleted
    service = start(token=TOKEN, config={"root_path": root_path})
    with nginx(tmp_path, recipe("Behind a proxy", "nginx").replace("http://127.0.0.1:8000", service.url)) as url:
        await visit(page, f"{url}/llm{FEED}/ui#view=requests&token={quote(TOKEN)}")
        await expect(page.locator("#first-request")).to_contain_text(f"'{url}/llm{CHAT}'")
        await page.request.post(f"{url}/llm{CHAT}", data=question("through nginx"))
        await rows(page).click()
        await page.get_by_role("button", name="Copy as curl").click()
        assert (await copied(page, "curl command")).startswith(f"curl {url}/llm{CHAT} ")
        (entry,) = json.loads(await exported(page, "HAR"))["log"]["entries"]
        assert entry["request"]["url"] == f"{url}/llm{CHAT}"
        await delete_listed(page)
        await expect(page.locator("#toast")).to_have_text("1 record deleted")
        await page.close()


async def test_other_spellings_of_the_address_lead_to_the_page(page, service):
    for spelling in (f"{FEED}/", f"{FEED}/ui/", f"{FEED}/ui/index.html"):
        await visit(page, service.url + spelling)
        assert page.url == service.ui


async def test_a_reader_is_not_offered_delete(page, start):
    service = start(token=TOKEN, read_token="reads", allow_local=False)
    await service.chat("private")
    await visit(page, f"{service.requests}&token=reads")
    await expect_listed(page, "private")
    await expect(page.locator("#memory")).to_contain_text("1 of 1,000 stored")
    await expect(page.locator("#delete")).to_be_hidden()


async def test_a_tenant_follows_its_own_records_and_is_told_nothing_of_the_store(page, start):
    service = start(authorize=lambda request: {"annotation.tenant": "acme"}, max_records=4)
    await service.chat("rival's", model="rival-model", notes={"tenant": "rival"})
    await visit(page, service.requests)
    await expect(page.locator("#empty-own")).to_be_visible()
    for text in ("acme one", "rival two", "acme three"):
        await service.chat(text, notes={"tenant": text.split()[0]})
    await expect_listed(page, "acme three", "acme one")
    for _ in range(2):
        await service.chat("rival's", model="rival-model", notes={"tenant": "rival"})
    await expect_listed(page, "acme three")
    await expect(page.locator("#totals")).to_contain_text("leaves out any that were evicted")
    await expect(page.locator("#scope")).to_have_text("Your records, read-only")
    await expect(page.locator("#delete")).to_be_hidden()
    await expect(page.locator("#memory")).to_be_empty()
    for view in ("Runs", "Conversations", "Overview"):
        await page.locator("#views").get_by_text(view).click()
        shown = "records that you may see" if view == "Overview" else "acme three"
        await expect(page.get_by_text(shown).filter(visible=True).first).to_be_visible()
        assert "rival" not in await page.content()
