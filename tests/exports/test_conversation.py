"""A conversation as Markdown and as HTML."""

import asyncio
import json
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from playwright.async_api import async_playwright

from asgi_recorder import Record
from asgi_recorder._apis.turns import to_plain
from asgi_recorder._exports.json_turns import turn_from_json
from asgi_recorder._record.turns import turns_of
from tests.dashboard.driver import launch
from tests.exports.test_formats import AWKWARD, has_controls
from tests.support.asgi import CHAT, call, get, listed, recorded
from tests.support.runs import MESSAGES, agent_run, interleaved, play, provider

DOCUMENTS = ["markdown", "html"]
RULES = "Answer briefly, and say so when you do not know."
MARKUP = '</pre></dd></h3><script>document.title="ran"</script><img src="/x" onerror="alert(1)">&amp;<!--'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


async def export(app, format, **filters):
    query = "".join(f"&{name}={value}" for name, value in filters.items())
    reply = await get(app, f"/export?format={format}{query}")
    assert reply.status == 200
    return reply.body.decode()


async def read(app, format, **filters):
    """Its words, with no markup between them."""
    document = await export(app, format, **filters)
    return Page(document.replace("</dt>", ": ")).text if format == "html" else document.replace("`", "")


async def chat(app, messages, reply, status=200):
    body = {"choices": [{"message": reply, "finish_reason": "stop"}]} if status == 200 else reply
    request = json.dumps({"model": "m", "messages": messages}).encode()
    await call(app, "POST", CHAT, request, reply=(status, "application/json", json.dumps(body).encode()))


def message(role, text, **more):
    return {"role": role, "content": text, **more}


async def with_text(text):
    """A conversation that has this text in every place that a document shows."""
    recorder, app = recorded(provider)
    function = {"name": text, "arguments": json.dumps({"file": f"{text}\nend"})}
    asked, said = message("user", text), message("assistant", text, tool_calls=[{"id": text, "function": function}])
    await chat(app, [message("system", f"one {text} {RULES}"), asked], said)
    history = [message("system", f"two {text} {RULES}"), asked, said, message("tool", text, tool_call_id=text)]
    await chat(app, history, {"error": {"message": text}}, 500)
    return app, (await recorder.records())[0].id


@pytest.fixture(scope="module")
def long_run():
    recorder, app = recorded(provider, max_bytes=2**28)
    exchanges = list(agent_run(misses={40}))
    asyncio.run(play(app, interleaved([exchanges, agent_run(1, turns=3, size=0.1)])))
    last = asyncio.run(recorder.records(limit=1))[0]
    return app, last.id, exchanges


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_run_of_150_turns_has_each_once_in_order_in_under_1_5_mb(long_run, format):
    app, id, exchanges = long_run
    reply = await get(app, f"/export?format={format}&conversation={id}")
    assert len(reply.body) < 1_500_000 and max(map(len, reply.chunks)) <= 2**16
    assert re.fullmatch(r'attachment; filename="conversation\.\w+"', reply.headers["content-disposition"])

    text = await read(app, format, conversation=id)
    blocks = [block for one in json.loads(exchanges[-1].request)["messages"] for block in one["content"]]
    said = [block.get("text") or block["content"] for block in blocks if block["type"] != "tool_use"]
    assert len(said) == 299 and {text.count(one) for one in said} == {1}
    assert (places := [text.index(one) for one in said]) == sorted(places)
    assert "Task 1" not in text and "Cache misses: in exchange 41" in text


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_failure_its_retry_and_a_branch(format):
    recorder, app = recorded(provider)
    history = [message("user", "Plan a trip to Tromsø"), message("assistant", "Go in January, for the northern lights")]
    await chat(app, history[:1], history[1])
    await chat(app, [*history, message("user", "By train?")], {"error": {"message": "Overloaded", "code": 529}}, 529)
    await chat(app, [*history, message("user", "By train?")], message("assistant", "Only as far as Narvik"))
    await chat(app, [*history, message("user", "By boat?")], message("assistant", "Take the coastal ferry"))
    text = await read(app, format, conversation=(await recorder.records())[0].id)
    assert [text.count(words) for words in ("Plan a trip", "By train?", "Overloaded", "Narvik", "ferry")] == [1] * 5
    opening, _, failure, retry, branch = re.split(r"Exchange \d ", text)
    assert "Errors: in exchange 2" in opening and "Outcome: 529 failed" in failure
    assert "Prompt: repeated" in retry and "Continues: exchange 1" in retry and "Continues: exchange 1" in branch


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_file_in_a_tools_arguments_is_shown_once_as_text(format):
    app, id = await with_text("Harmless")
    text = await read(app, format, conversation=id)
    assert '"file": "[as text below]"' in text and text.count("Harmless\nend") == 1 and r"Harmless\nend" not in text


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_a_document_says_when_filters_leave_exchanges_out(format):
    app, id = await with_text("Harmless")
    text = await read(app, format, conversation=id, status="5xx")
    assert "Shown: only the 1 exchange that the filters keep" in text and "Length: 2 exchanges" in text
    assert re.findall(r"Exchange (\d) ", text) == ["2"]


@pytest.mark.parametrize("format", DOCUMENTS)
async def test_an_exchange_in_flight_does_not_repeat_the_history(format):
    async def waits(scope, receive, send):
        async def held(message):
            await send(message)
            if scope.get("is_held"):
                has_begun.set()
                await asyncio.Event().wait()

        await provider(scope, receive, held)

    (recorder, app), has_begun = recorded(waits), asyncio.Event()
    *finished, last = agent_run(turns=3, size=0.02)
    await play(app, finished)
    reply = 200, "application/json", last.response
    in_flight = asyncio.create_task(call(app, "POST", MESSAGES, last.request, reply=reply, is_held=True))
    await has_begun.wait()
    records = await recorder.records()
    text = await read(app, format, conversation=records[-1].id)
    in_flight.cancel()
    assert records[-1].state == "in_flight" and text.count("Task 0") == 1 and "Length: 2 exchanges" in text


async def test_html_groups_by_conversation_and_markdown_only_when_asked():
    _, app = recorded(provider)
    await play(app, interleaved([agent_run(seed, turns, size=0.02) for seed, turns in enumerate((3, 2, 1))]))
    html, markdown = await read(app, "html"), await read(app, "markdown")
    assert [html.count(f"Task {seed}") for seed in range(3)] == [1, 1, 1] and html.count("Conversation ") == 2
    assert [markdown.count(f"Task {seed}") for seed in range(3)] == [3, 2, 1]


@pytest.mark.parametrize("text", [*AWKWARD, MARKUP])
async def test_recorded_text_never_becomes_markup(text):
    async def shapes(text):
        app, id = await with_text(text)
        markdown, html = [await export(app, format, conversation=id) for format in DOCUMENTS]
        assert not has_controls(markdown.encode()) and not has_controls(html.encode())
        tokens = [(one.type, [child.type for child in one.children or ()]) for one in MarkdownIt().parse(markdown)]
        return tokens, [(tag, [name for name, _ in attributes]) for tag, attributes in Page(html).tags]

    # A difference is shown with the line after it.
    assert await shapes(text) == await shapes("Harm\nless" if "\n" in text else "Harmless")


async def test_turns_come_back_from_their_json():
    app, _ = await with_text("Harmless")
    for record in map(Record.from_dict, await listed(app)):
        plain = to_plain(turns_of(record, with_settings=True))
        assert to_plain([turn_from_json(turn) for turn in plain]) == plain
    (part,) = turn_from_json({"role": "user", "parts": [{"type": "of a later release"}]}).parts
    assert "of a later release" in part.text


async def test_in_a_browser_the_page_loads_nothing_and_shows_text_as_text(long_run, tmp_path):
    app, id = await with_text(MARKUP)
    (tmp_path / "markup.html").write_text(await export(app, "html", conversation=id), "utf-8")
    (tmp_path / "run.html").write_text(await export(long_run[0], "html", conversation=long_run[1]), "utf-8")
    async with async_playwright() as playwright, await launch(playwright) as browser:
        page, requests, complaints = await browser.new_page(viewport={"width": 360, "height": 700}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))

        await page.goto((tmp_path / "markup.html").as_uri())
        assert await page.locator(".user pre").all_inner_texts() == [MARKUP]
        assert await page.locator("del, ins").all_text_contents() == ["one ", "two "]

        await page.goto((tmp_path / "run.html").as_uri())
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        system = page.locator(".system")
        folded = (await system.bounding_box())["height"]
        await system.locator("summary").click()
        assert folded < 300 and (await system.bounding_box())["height"] > 3000
        await page.locator("header .warn a").click()
        assert re.fullmatch(r"Exchange 41 \S+ cache miss", await page.locator(":target h2").inner_text())
        assert (requests, complaints) == ([(tmp_path / name).as_uri() for name in ("markup.html", "run.html")], [])

        # Should markup ever get in, the policy still stops it.
        await page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
        assert await page.evaluate("window.ran") is None
