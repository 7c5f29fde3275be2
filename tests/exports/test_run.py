"""A run in every format, and the request of a call in every export."""

import asyncio
import json
import re
import subprocess

import pytest
from markdown_it import MarkdownIt
from playwright.async_api import async_playwright

from asgi_recorder import annotate
from tests.dashboard.driver import launch
from tests.exports.service import SUMMARY, agent, ask, chat, loop, said, service, tool
from tests.exports.test_conversation import DOCUMENTS, MARKUP, Page, export, read
from tests.exports.test_formats import AWKWARD, has_controls
from tests.support.asgi import CHAT, call, get, listed, read_request, recorded
from tests.support.runs import MESSAGES, agent_run, play, provider

HELLO = [chat([said("user", "Hello there")], said("assistant", "Good morning"))]


async def played(script, options=None, **request):
    recorder, app = service(**options or {})
    await ask(recorder, app, script, **request)
    return app, (await get(app, f"/runs/{(await listed(app))[0]['id']}")).json()


@pytest.fixture(scope="module")
def crashed():
    return asyncio.run(played(agent(), notes={"tenant": "acme"}, error="the handler broke"))


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_document_has_each_text_of_a_run_once(crashed, format):
    app, run = crashed
    text = await read(app, format, run=run["id"])
    turns = [
        "arctic harbours",
        "0.123456",
        "Give this chat",
        "Northern holiday",
        "Plan a trip",
        "Slow down",
        "hotel.txt",
    ]
    turns += ["Nine in the morning", "It sails at", "no such file", "Take the boat", "Summarize our", "Bon voyage"]
    setup = ["You plan journeys.", "money is short.", "Starts a helper.", "from the disk.", "from the network."]
    request = ["RuntimeError: the handler broke", "ticket-1", '{"tenant":"acme"}']
    assert {one: text.count(one) for one in turns + setup + request} == dict.fromkeys(turns + setup + request, 1)
    assert text.count(SUMMARY) == 2  # as a reply, and as the question that took the place of the history


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_document_has_the_totals_and_says_what_each_step_is(crashed, format):
    app, run = crashed
    opening, timeline = (await read(app, format, run=run["id"])).split("Conversation 1")[0].split("Timeline")
    assert "State: failed" in opening and "Outcome: 500 failed" in opening and "Length: 8 exchanges" in opening
    assert f"Cost: ${run['cost']:.3g}" in opening and f"Tokens: {run['tokens']['input']:,} input" in opening
    assert re.search(r"Time: model [\d.]+ m?s, tools [\d.]+ m?s, other [\d.]+ m?s", opening)
    steps = [
        "Request 1 POST /ask .?500 failed",
        "Exchange 1 embedder",
        "Exchange 2 small .?side call",
        "Exchange 3 large .?429 failed",
        "Exchange 4 large .?retry of exchange 3",
        "Tool delegate",
        "Exchange 5 large .?sub-agent",
        "Tool read_file .?failed",
        "Exchange 6 small .?model changed from large",
        "Exchange 7 small .?compaction",
        "Exchange 8 small",
    ]
    assert re.search(".*\n.*".join(steps), timeline), timeline


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_document_has_the_findings_and_what_filled_the_context(format):
    app, run = await played(loop(name := "<b>read</b>"))
    (finding,) = run["findings"]
    findings, context = (
        (await read(app, format, run=run["id"])).split("Timeline")[0].split("Findings")[1].split("Context")
    )
    number = [step["id"] for step in run["steps"] if step["kind"] == "model"].index(finding["id"]) + 1
    assert "loop" in findings and name in finding["message"] and finding["message"] in findings
    assert f"See exchange {number}" in findings and f"Wasted: about ${finding['cost']:.3g}" in findings
    assert f"{run['tokens']['input']:,} input tokens over all calls" in context and "parts are estimates" in context
    assert re.search(f"Tool results.*{re.escape(name)}", context, re.DOTALL)
    assert all(f"{part['tokens']:,}" in context for part in run["context"]["parts"])


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_totals_say_what_they_leave_out(format):
    script = [*HELLO, chat([said("user", "And you?")], said("assistant", "Fine"), "of-no-list"), *agent()[:1]]
    app, run = await played(script, {"sample_rate": 0.25, "max_records": 2}, error="failures are kept")
    text = await read(app, format, run=run["id"])
    assert "Partial: some of this run is not stored" in text and "of which 25% was kept" in text
    assert re.search(r"Cost: at least \$[\d.]+, with 1 exchange not priced in full, for the stored part", text)


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_gateway_has_each_turn_once_and_shows_what_it_changed(format):
    recorder, app = service()
    history = [said("user", "First question"), said("assistant", "First answer"), said("user", "Call me on [phone]")]
    for messages, answer in ((history[:1], history[1]), (history, said("assistant", "Second answer"))):
        call = chat([said("system", "House rules"), *messages], answer, tools=[tool("dial", "Rings a number.")])
        body = json.dumps(call.request).replace("[phone]", "555-0100").encode()
        await ask(recorder, app, [call], {"run_id": "chat"}, path=CHAT, body=body)
    text = await read(app, format, run="chat")
    once = ["House rules", "Rings a number", "First question", "First answer", "[phone]", "Second answer", "555-0100"]
    assert [text.count(one) for one in once] == [1] * 7
    assert (places := [text.index(one) for one in once[2:]]) == sorted(places)
    assert text.count("all as in its calls") == 1 and "[as in" not in text


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_conversation_has_its_tools_a_replaced_prompt_and_its_request(crashed, format):
    app, run = crashed
    text = await read(app, format, conversation=run["steps"][3]["id"])
    once = ["You plan journeys.", "money is short.", "Starts a helper.", "from the disk.", "from the network."]
    assert [text.count(one) for one in once] == [1] * 5 and "[as in" not in text
    assert len(re.findall(r"POST /ask, 500 failed, [\d.]+ m?s, RuntimeError: the handler broke", text)) == 1


async def test_a_clock_does_not_repeat_a_long_system_prompt():
    history, script = [], []
    for turn, opening in enumerate(["It is 10:00.", "It is 10:01.", "Stop at once.", "It is 10:00."]):
        history += [said("user", f"Question number {turn}"), said("assistant", f"Answer number {turn}")]
        script.append(chat([said("system", f"{opening} {'Obey. ' * 200}The end."), *history[:-1]], history[-1]))
    app, run = await played(script)
    _, first, clock, replaced, back = (await read(app, "markdown", run=run["id"])).split("### Exchange")
    assert ["The end." in one for one in (first, clock, replaced, back)] == [True, False, True, False]
    assert "+ It is 10:01." in clock and "[as in exchange 1]" in back


@pytest.mark.parametrize("whole_run", [True, False])
async def test_jsonl_har_and_curl_have_the_request(crashed, whole_run):
    app, run = crashed
    chosen = {"run": run["id"]} if whole_run else {}
    lines = list(map(json.loads, (await export(app, "jsonl", **chosen)).splitlines()))
    entries = json.loads(await export(app, "har", **chosen))["log"]["entries"]
    assert [line["id"] for line in lines] == [step["id"] for step in run["steps"] if step["kind"] == "model"]
    expected = {name: value for name, value in run["requests"][0].items() if name != "is_exchange"}
    for record in [*lines, *(entry["_record"] for entry in entries)]:
        assert record["cause_request"].items() >= expected.items() and "request" not in record["cause_request"]
    assert (await export(app, "curl", **chosen)).count("RuntimeError: the handler broke\ncurl ") == 8


async def test_other_filters_choose_a_run_and_do_not_cut_it(crashed):
    app, run = crashed
    assert await export(app, "jsonl", run=run["id"], status="4xx") == await export(app, "jsonl", run=run["id"])


@pytest.mark.parametrize("format", [*DOCUMENTS, "jsonl", "har", "curl"])
async def test_a_confined_caller_gets_no_request_of_another_tenant(format):
    async def change_tenant():
        annotate(tenant="other")
        raise RuntimeError("secret")

    recorder, app = service(authorize=lambda request: "annotation.tenant" in request.query_params)
    await ask(recorder, app, HELLO, {"tenant": "acme", "run_id": "r"}, "secret", change_tenant)
    await ask(recorder, app, HELLO, {"tenant": "acme", "run_id": "r"}, "ours")
    for chosen in ({}, {"run": "r"}):
        text = await export(app, format, **chosen, **{"annotation.tenant": "acme"})
        assert "ours" in text and "secret" not in text


async def test_a_run_in_flight_is_exported_as_such():
    recorder, app = service()
    exported = {}

    async def look():
        id = (await listed(app))[0]["id"]
        exported.update({format: await read(app, format, run=id) for format in ("markdown", "jsonl")})

    await ask(recorder, app, HELLO, then=look)
    assert "State: in flight" in exported["markdown"] and re.search(r"Cost: \S+, so far", exported["markdown"])
    assert json.loads(exported["jsonl"])["cause_request"]["state"] == "in_flight"


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_call_in_flight_repeats_no_history(format):
    has_begun = asyncio.Event()

    async def waits(scope, receive, send):
        if "reply" in scope:
            return await provider(scope, receive, send)
        await read_request(receive)
        has_begun.set()
        await asyncio.Event().wait()

    (_, app), (*finished, last) = recorded(waits), agent_run(turns=3, size=0.02)
    await play(app, finished)
    in_flight = asyncio.create_task(call(app, "POST", MESSAGES, last.request))
    await has_begun.wait()
    text = await read(app, format, run=(await listed(app))[0]["id"])
    in_flight.cancel()
    newest = json.loads(last.request)["messages"][-1]["content"][0]["content"]
    assert (text.count("Task 0"), text.count(newest)) == (1, 1) and re.search(r"Exchange 3 \S+ .?in flight", text)


@pytest.mark.parametrize("text", [*AWKWARD, MARKUP])
async def test_recorded_text_never_becomes_markup_or_a_command(text):
    async def shapes(text):
        script = [one._replace(request=one.request | {"model": f"m{text}"}) for one in agent(f"Go {text}", text)[2:6]]
        app, run = await played(script, notes={"run_id": f"r{text}", text: text}, error=text)
        markdown, html, curl = [await export(app, one, run=run["last_id"]) for one in (*DOCUMENTS, "curl")]
        assert not any(has_controls(one.encode()) for one in (markdown, html, curl))
        ran = subprocess.run(["sh"], input="curl() { echo ran; }\n" + curl, capture_output=True, text=True)
        assert (ran.stdout, ran.stderr) == ("ran\n" * 4, "")
        kinds = {child.type for one in MarkdownIt().parse(markdown) for child in (one, *(one.children or ()))}
        return kinds, {(tag, name) for tag, attributes in Page(html).tags for name, _ in [("", ""), *attributes]}

    assert await shapes(text) == await shapes("Harmless")


async def test_in_a_browser_the_waterfall_is_to_scale_and_leads_to_the_turns(crashed, tmp_path):
    app, run = crashed
    (tmp_path / "run.html").write_text(await export(app, "html", run=run["id"]), "utf-8")
    async with async_playwright() as playwright, await launch(playwright) as browser:
        page, complaints = await browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("console", lambda message: complaints.append(message.text))
        await page.goto((tmp_path / "run.html").as_uri())
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

        row = page.locator(".timeline li", has_text="sub-agent")
        step = next(one for one in run["steps"] if one.get("role") == "subagent")
        track, bar = [await row.locator(name).bounding_box() for name in ("svg", "rect")]
        scale = track["width"] / run["time"]["total_ms"]
        assert bar["x"] - track["x"] == pytest.approx((step["started_at"] - run["started_at"]) * 1000 * scale, abs=2)
        assert bar["width"] == pytest.approx(step["duration_ms"] * scale, abs=2)
        await row.locator("a").click()
        assert "Nine in the morning" in await page.locator(":target").inner_text() and complaints == []
