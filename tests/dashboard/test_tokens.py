"""Tokens, cost and the reply's headers."""

from playwright.async_api import expect

from tests.dashboard.driver import copied, expect_listed, in_browser, rows, show, visit
from tests.support.asgi import question
from tests.support.runs import MESSAGES

pytestmark = in_browser


def setting(**fields):
    """A `redact` that gives each exchange the next value of each field. A request that caused one has no body."""
    values = {name: iter(each) for name, each in fields.items()}

    def redact(record):
        for name, each in values.items() if record.request else ():
            setattr(record, name, next(each))
        return record

    return redact


async def test_cached_input_is_counted_in_the_list_the_totals_and_the_exchange(page, start):
    service = start(redact=setting(cost=[0.0123]))
    usage = {"input_tokens": 10, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90, "output_tokens": 7}
    reply = {"type": "message", "role": "assistant", "content": [], "stop_reason": "end_turn", "usage": usage}
    await service.send(question(), reply, path=MESSAGES)
    await visit(page, service.requests)

    await expect(page.locator(".row > :is(.tokens, .cached, .cost)")).to_have_text(["1,000 → 7", "90%", "$0.0123"])
    await expect(page.locator("#totals")).to_have_text(
        "1 request · 1,000 tokens in · 90% cached · 7 tokens out · $0.0123"
    )
    await rows(page).click()
    await expect(page.locator("#timing dl > div")).to_contain_text(
        ["Input1,000 (90 written to the cache)", "Cached90% (900)", "Output7", "Cost$0.0123"]
    )
    await expect(page.locator(".row .api")).to_have_text("90% cached · $0.0123")


async def test_an_unknown_cost_is_never_zero_and_a_tiny_one_is_legible(page, start):
    costs = {"none": None, "free": 0.0, "dust": 2e-9, "tiny": 0.0000042, "half": 0.5, "large": 1234.567}
    shares = [None, 0, 1, 5000, 9999, 10_000]
    tokens = [{"input": 10_000, "cached": cached} for cached in shares]
    service = start(redact=setting(cost=[*costs.values(), None], tokens=[*tokens, None]))
    await service.chat("none")
    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_have_text("1 request · 10K tokens in")
    await expect(page.get_by_role("button", name="Sort by Cost")).to_be_hidden()

    for text in list(costs)[1:]:
        await service.chat(text)
    await service.send(question("refused"), b"no", status=400)
    await expect(rows(page)).to_have_count(7)
    await page.get_by_role("button", name="Sort by Cost").click()
    await expect_listed(page, "large", "half", "tiny", "dust", "free", "refused", "none")
    shown = ["$1,234.57", "$0.50", "$0.0000042", "<$0.0000001", "$0", "–", "–"]
    await expect(page.locator(".row > .cost")).to_have_text(shown)
    await expect(page.locator(".row > .cached")).to_have_text(["100%", "99%", "50%", "<1%", "0%", "–", "–"])
    await expect(page.locator("#totals")).to_contain_text("at least $1,235.07 (1 not fully priced)")


async def test_a_cost_that_leaves_something_out_is_marked_wherever_it_is_shown(page, start):
    service = start(redact=setting(cost=[0.5, None, 0.25], cost_missing=["web searches", "the output", None]))
    for text in ("searched", "cut", "plain"):
        await service.chat(text)
    await visit(page, service.requests)
    await expect(page.locator(".row > .cost")).to_have_text(["$0.25", "not priced", "≥ $0.50"])
    await expect(page.locator(".row > .cost").last).to_have_attribute("title", "leaves out web searches")
    await expect(page.locator("#totals")).to_contain_text("at least $0.75 (2 not fully priced)")
    await rows(page).last.click()
    await expect(page.locator("#timing")).to_contain_text("at least $0.50 (leaves out web searches)")
    await page.keyboard.press("v")
    await expect(page.locator("#timing")).to_contain_text("at least $0.50 (1 not fully priced)")


async def test_a_total_says_what_was_evicted_dropped_or_not_sampled(page, start):
    service = start(max_records=1, sample_rate=1 - 1e-12, redact=lambda record: 1 / (record.model == "m") and record)
    for model in ("m", "m", "m", "breaks redact"):
        await service.chat(model=model)
    await visit(page, service.requests)
    await expect(page.locator("#totals")).to_contain_text("leaves out 2 evicted, 1 dropped, and the <1% not sampled")


async def test_a_conversation_of_which_a_filter_hides_exchanges_says_so(page, service):
    opening, reply = "Plan a week of meals for four people.", "Here is the plan, with soup and bread."
    await service.chat(opening, reply, notes={"team": "rival"})
    turns = [("user", opening), ("assistant", reply), ("user", "No soup.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    await service.send(question(messages=messages), notes={"team": "acme"})
    await visit(page, f"{service.ui}?annotation.team=acme#view=conversations")
    await expect(page.locator("#totals")).to_contain_text("of the matching exchanges only")
    await rows(page).click()
    await expect(page.locator(".step")).to_have_count(2)
    await expect(page.get_by_role("option", selected=True).locator(".flag")).to_have_text("In part")


async def test_a_429_says_when_to_try_again_and_its_request_id_can_be_copied(page, start):
    headers = {"retry-after": "20", "x-ratelimit-remaining-tokens": "0", "x-request-id": "req_123"}
    service = start(redact=setting(reply_headers=[headers, headers]))
    for body in ({"error": {"message": "Slow down"}}, b""):
        await show(page, service, await service.send(question(), body, status=429))
        await expect(page.locator(".error h3")).to_have_text("Error 429Retry after 20 s")
        await expect(page.locator(".error dd")).to_have_text(list(headers.values()))
    await expect(page.locator(".row .flag")).to_have_text(["Retry after 20 s"] * 2)
    await page.get_by_role("tab", name="Details").click()
    await page.get_by_role("button", name="Copy x-request-id").click()
    assert await copied(page, "Request id") == "req_123"
