"""Recorded text is never markup, and no shape of it breaks the page."""

import json

from playwright.async_api import expect

from asgi_recorder import Record
from asgi_recorder._apis.turns import to_plain
from asgi_recorder._record.turns import turns_of
from tests.dashboard.driver import in_browser, rows, show, visit, watch_requests
from tests.dashboard.test_conversation import CONVERSATIONS
from tests.support.asgi import FEED, chunk, get, recorded

MARKUP = "</pre></option>\"'><img src=x class=planted onerror=alert(1)><script>alert(1)</script>"
STRUCTURE = ("type", "role")
ODD_VALUES = [None, True, 7, "", "__proto__", "constructor", "...[truncated 3 items]", [], [None], {"toString": 1}]


def with_markup(value):
    """Every text in a JSON value replaced, but for those that decide how it is read."""
    if isinstance(value, dict):
        return {key: item if key in STRUCTURE else with_markup(item) for key, item in value.items()}
    return [with_markup(item) for item in value] if isinstance(value, list) else MARKUP


def variants(value):
    """The value with each of its parts in turn replaced by each odd value."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in variants(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in variants(item))


async def expect_only_text(page, place):
    await expect(page.locator(place).first).to_contain_text(MARKUP)
    assert await page.locator(".planted, body script, main img, main a").count() == 0


@in_browser
async def test_markup_in_every_field_stays_text(page, start):
    def in_every_label(record):
        labels = "model method url user_agent origin instance upstream finish_reason correlation_id trace_id run_id"
        for name in labels.split():
            setattr(record, name, MARKUP)
        record.direction = "outbound"
        record.headers = record.query = record.usage = record.tokens = {MARKUP: MARKUP, "input": MARKUP}
        record.reply_headers = {MARKUP: MARKUP, "retry-after": MARKUP, "request-id": MARKUP}
        return record

    service = start(redact=in_every_label)
    notes = {"prompt": MARKUP, MARKUP: MARKUP, "nested": {MARKUP: [MARKUP]}}
    for path, request, reply in CONVERSATIONS.values():
        request = with_markup(request) | {MARKUP: MARKUP}
        await show(page, service, await service.send(request, with_markup(reply), path=path, notes=notes))
        await expect_only_text(page, ".reply")
    for tab in ("Templated prompt", "Request", "Response", "Details"):
        await page.get_by_role("tab", name=tab).click()
        await expect(page.locator("#panel")).to_contain_text("<img src=x class=planted")
        await expect_only_text(page, "#title")
    for place in (".row .preview", ".row .model", ".row .endpoint", "#timing", "select[name=model]"):
        await expect_only_text(page, place)

    await page.get_by_role("tab", name="Conversation").click()
    error = {"error": dict.fromkeys(("message", "type", "code", "param", MARKUP), MARKUP)}
    await show(page, service, await service.send({"messages": [{"role": MARKUP, "content": "x"}]}, error, status=400))
    await expect_only_text(page, ".error")
    await expect_only_text(page, ".turn h3")


@in_browser
async def test_markup_in_live_tokens_and_in_the_address_stays_text(page, service):
    await visit(page, service.requests)
    async with service.streaming() as say:
        await rows(page).click()
        await say(chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": MARKUP}}]), chunk(MARKUP))
        for place in (".row .tail", ".reply .text", ".reply .call b"):
            await expect_only_text(page, place)

    asked = watch_requests(page)
    await visit(page, f"{service.ui}?model={MARKUP}&q={MARKUP}#id={MARKUP}")
    await expect_only_text(page, "select[name=model]")
    await page.goto(f"{service.ui}#id=..")
    await expect(page.locator("#panel")).to_contain_text("not in the store")
    assert [url for url in asked if not url.startswith(f"{service.url}{FEED}/")] == []


@in_browser
async def test_a_value_of_the_wrong_type_anywhere_leaves_the_rest_readable(page, service):
    requests = [request for _, request, _ in CONVERSATIONS.values()]
    replies = [reply for _, _, reply in CONVERSATIONS.values()]
    replies += [{"data": [{"index": 0, "embedding": [1]}]}, {"results": [{"index": 0, "score": 1, "document": "d"}]}]
    records = [{"request": json.dumps(odd)} for request in requests for odd in variants(request)]
    records += [{"response": json.dumps(odd)} for reply in replies for odd in variants(reply)]
    records += [{"error": json.dumps(odd)} for odd in variants({"error": {"message": "m", "code": 1}})]
    await visit(page, service.requests)
    given_up = await page.evaluate(
        """async records => {
            const {requestView, replyView} = await import("./ui/detail/transcript.js");
            const {h} = await import("./ui/common/dom.js");
            return JSON.parse(records).filter(turns => {
                const view = h("div", requestView(turns), replyView(turns, {}));
                const isRaw = view.querySelector(":is(.request, .turns) > .code");
                return isRaw || /\\[object |undefined/.test(view.textContent);
            });
        }""",
        json.dumps([to_plain(turns_of(Record(id="r", **fields), with_settings=True)) for fields in records]),
    )
    assert len(records) > 1000
    assert given_up == []


@in_browser
async def test_nesting_deeper_than_the_stack_is_shown_as_it_is(page, service):
    deep = b'{"messages":[{"role":"user","content":' + b'[{"type":"tool_result","content":' * 20_000
    panel = await show(page, service, await service.send(deep + b'"core"' + b"}]" * 20_000 + b"}]}"))
    await expect(panel.locator(".request > .code")).to_contain_text('{"messages":[{"role":"user"')
    await expect(panel.locator(".reply .text")).to_have_text("hello")


@in_browser
async def test_the_policy_refuses_markup_and_other_origins(page, start, tolerated):
    tolerated += ["TrustedHTML", "CSP: ", "Content Security Policy"]
    service, other = start(), start()
    await visit(page, service.requests)
    outcomes = await page.evaluate(
        """async url => {
            const attempts = [async () => document.body.innerHTML = "<b>", () => fetch(url, {mode: "no-cors"})];
            return (await Promise.allSettled(attempts.map(attempt => attempt()))).map(outcome => outcome.status);
        }""",
        other.ui,
    )
    assert outcomes == ["rejected", "rejected"]


async def test_the_files_need_no_token_and_carry_the_policy():
    _, app = recorded(allow_local=False, token="secret")
    for route, kind in [("/ui", "text/html"), ("/ui/main.js", "text/javascript"), ("/ui/base.css", "text/css")]:
        reply = await get(app, route)
        assert (reply.status, reply.headers["content-type"].partition(";")[0]) == (200, kind)
        assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert "unsafe" not in reply.headers["content-security-policy"]
    for route in ("/ui/../dashboard.py", "/ui/nothing.js"):
        assert (await get(app, route)).status == 404
