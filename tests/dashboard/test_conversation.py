"""One exchange, in each API."""

import asyncio
import base64
import json
import re

import pytest
from playwright.async_api import expect

from asgi_recorder import RecorderMiddleware
from tests.dashboard.driver import copied, in_browser, show, visit, watch_requests
from tests.support.asgi import call, chat_reply, chat_stream, chunk, get, host, question
from tests.support.parts import shared

pytestmark = in_browser

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks outside."}
OSLO = '{"city": "Oslo"}'

# The same conversation in each API: its path, request and reply.
CONVERSATIONS = {
    "chat": (
        "/v1/chat/completions",
        {
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": [{"type": "text", "text": "Rain in Oslo?"}]},
                {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": OSLO}}]},
                {"role": "tool", "tool_call_id": "c1", "content": "drizzle"},
            ],
        },
        {"choices": [{"message": {"role": "assistant", "reasoning_content": "It counts.", "content": "Yes."}}]},
    ),
    "messages": (
        "/v1/messages",
        {
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                {"role": "user", "content": "Rain in Oslo?"},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "drizzle"}]},
            ],
        },
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "It counts."}, {"type": "text", "text": "Yes."}],
        },
    ),
    "responses": (
        "/v1/responses",
        {
            "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Rain in Oslo?"}]},
                {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": OSLO},
                {"type": "function_call_output", "call_id": "c1", "output": "drizzle"},
            ],
        },
        {
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "It counts."}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
            ]
        },
    ),
}


@pytest.mark.parametrize("api", CONVERSATIONS)
async def test_a_conversation_reads_the_same_in_each_api(page, service, api):
    path, request, reply = CONVERSATIONS[api]
    panel = await show(page, service, await service.send(request | {"temperature": 0.5}, reply, path=path))

    await expect(panel.locator(".chip")).to_have_text("temperature 0.5")
    await expect(panel.locator("[data-role=system] .text")).to_have_text("Be brief.")
    await expect(panel.locator("[data-role=user] .text")).to_have_text("Rain in Oslo?")
    await expect(panel.locator(".call header")).to_have_text(["Callweatherc1", "Resultweatherc1"])
    await expect(panel.locator(".call .code")).to_have_text(['{ "city": "Oslo" }', "drizzle"])
    await expect(panel.locator(".reply .reasoning .text")).to_have_text("It counts.")
    await expect(panel.locator(".reply .blocks > .text")).to_have_text("Yes.")

    await panel.get_by_text("1 tool").click()
    await expect(panel.get_by_text("Looks outside.")).to_be_visible()
    assert json.loads(await panel.locator(".definition .code").inner_text()) == SCHEMA


async def test_completions_embeddings_and_rerank_have_their_own_forms(page, service):
    choices = [{"index": 0, "text": " a time"}, {"index": 1, "text": " a hill", "finish_reason": "length"}]
    id = await service.send({"prompt": "Once upon"}, {"choices": choices}, path="/v1/completions")
    panel = await show(page, service, id)
    await expect(panel.locator("h3")).to_have_text(["prompt", "assistant · choice 0", "assistant · choice 1 · length"])
    await expect(panel.locator(".text")).to_have_text(["Once upon", "a time", "a hill"])

    vectors = [{"index": 0, "embedding": [0.5, -1]}, {"index": 1, "embedding": "AAAAAA=="}]
    await show(page, service, await service.send({"input": ["a", [7, 8]]}, {"data": vectors}, path="/v1/embeddings"))
    await expect(panel.locator(".request .blocks")).to_have_text(["a", "2 token ids[7, 8]"])
    await expect(panel.get_by_role("cell")).to_have_text(["0", "2", "0.5, -1", "1", "1", "AAAAAA=="])

    ranking = {"results": [{"index": 1, "relevance_score": 0.9}]}
    id = await service.send({"query": "pets", "documents": ["tax", "cats"]}, ranking, path="/v1/rerank")
    await show(page, service, id)
    await expect(panel.get_by_role("cell")).to_have_text(["1", "0.9", "cats"])


async def test_numbers_are_shown_as_they_were_sent(page, service):
    call = b'{"type":"tool_use","id":"c","name":"f","input":{"20":1234567890123456789,"3":10.0}}'
    request = b'{"seed":12345678901234567890,"messages":[{"role":"assistant","content":[%s]}]}' % call
    panel = await show(page, service, await service.send(request, path="/v1/messages"))
    await expect(panel.locator(".chip")).to_have_text("seed 12345678901234567890")
    await expect(panel.locator(".call .code")).to_have_text('{ "20": 1234567890123456789, "3": 10.0 }')

    notes = {"user": 1234567890123456789, "20": 10.0, "3": {"9": 1.0, "1": 2**62}}
    await show(page, service, await service.chat(notes=notes))
    await page.get_by_role("tab", name="Details").click()
    await expect(panel).to_contain_text(f'user12345678901234567892010.03{{ "9": 1.0, "1": {2**62} }}')
    await panel.get_by_role("button", name="Copy the record").click()
    assert json.dumps(json.loads(await copied(page, "Record"))["annotations"]) == json.dumps(notes)
    await panel.get_by_role("button", name="1234567890123456789").click()
    await expect(page.locator(".row")).to_have_count(1)


async def test_strings_in_calls_and_results_are_readable_and_can_be_copied_as_sent(page, service):
    code = 'def f():\n\tprint("café \\n")\n'
    arguments = json.dumps({"path": r"C:\new", "content": code, "end": "\x1b\n"})
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "write", "arguments": arguments}}]},
        {"role": "tool", "content": json.dumps({"stdout": "one\ntwo"})},
        {"role": "tool", "content": r'[log] opened "C:\new"'},
    ]
    panel = await show(page, service, await service.send({"messages": messages}))
    assert await panel.locator(".lines").all_text_contents() == [code, "one\ntwo"]
    assert await panel.locator(".string").first.text_content() == r'"C:\new"'
    await expect(panel.locator(".call .code").first).to_contain_text('"end": "<U+001B>↵"')
    await expect(panel.locator(".call .code").last).to_have_text(messages[2]["content"])
    await panel.get_by_role("button", name="Copy the arguments").click()
    assert await copied(page, "Arguments") == arguments


async def test_a_tool_shows_its_other_members_and_a_failed_output_its_failure(page, service):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": True}, {"name": "bare", "strict": False}]
    output = {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "No such file"}
    panel = await show(page, service, await service.send({"tools": tools, "input": [output]}, path="/v1/responses"))
    await expect(panel.locator(".definition")).to_contain_text(["strict true", '"strict": false'])
    await expect(panel.locator(".call")).to_contain_text("FailedcNo such file")


async def test_errors_show_their_message_beside_what_had_arrived(page, service):
    error = {"error": {"message": "Too long.", "type": "invalid_request_error", "n_ctx": 64}}
    panel = await show(page, service, await service.send(question(), error, status=400))
    await expect(panel.locator(".error")).to_have_text('Error 400invalid_request_errorToo long.{ "n_ctx": 64 }')

    await show(page, service, await service.send(question(), chunk("Half"), RuntimeError("GPU fell off")))
    await expect(panel.locator(".reply .text")).to_have_text(["Half", "GPU fell off"])
    await expect(panel.locator(".error h3")).to_contain_text("after the reply began")

    await show(page, service, await service.send(question(), b"<h1>Bad gateway</h1>", status=502))
    await expect(panel.locator(".error .text")).to_have_text("<h1>Bad gateway</h1>")
    await expect(panel.locator(".error h3")).to_have_text("Error 502")


async def test_a_disconnect_is_told_apart_from_an_error(page, service):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": chunk("Half"), "more_body": True})
        leave.set()
        await receive()

    leave = asyncio.Event()
    await call(RecorderMiddleware(app, recorder=service.recorder), leave=leave)
    panel = await show(page, service, (await service.recorder.records())[0].id)
    await expect(panel.locator(".reply")).to_contain_text("HalfThe client disconnected")
    await expect(page.locator(".row .flag")).to_have_text("Disconnected")


async def test_unknown_shapes_show_as_text(page, service):
    panel = await show(page, service, await service.send(b"not {json", b"nor this", content_type="text/html"))
    await expect(panel.locator(".code")).to_have_text(["not {json", "nor this"])

    request = {"messages": [{"role": "user", "content": [{"type": "hologram", "size": 3}, None]}, 7]}
    await show(page, service, await service.send(request, {"verdict": "fine"}))
    expected = ['{ "type": "hologram", "size": 3 }', "null", "7", '{ "verdict": "fine" }']
    await expect(panel.locator(".code")).to_have_text(expected)


async def test_a_shortened_body_says_what_is_missing(page, start):
    service = start(max_body_bytes=2000)
    messages = [{"role": "user", "content": f"turn {number}"} for number in range(300)]
    panel = await show(page, service, await service.send({"messages": messages}))
    await expect(panel.locator(".warning")).to_contain_text("too large to keep")
    await panel.get_by_role("button", name="more turns").click()
    kept = await panel.locator("[data-role=user]").count()
    await expect(panel.locator("[data-role=gap]")).to_have_text(f"{300 - kept} items left out by the recorder")


async def test_media_is_described_and_never_loaded(page, service):
    inline = "data:image/png;base64," + base64.b64encode(bytes(3000)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (inline, f"{service.url}/cat.png")]
    id = await service.send({"messages": [{"role": "user", "content": parts}]})
    asked = watch_requests(page)
    panel = await show(page, service, id)
    await expect(panel.locator(".media span")).to_contain_text(["...[truncated", "/cat.png"])
    await expect(panel.locator("img, a")).to_have_count(0)
    assert [url for url in asked if not url.startswith(f"{service.url}/engines/requests/")] == []


async def test_long_text_is_folded_and_a_search_unfolds_its_match(page, service):
    text = "😀" * 3001 + " Needle " + "b" * 6000
    id = await service.chat(text)
    panel = await show(page, service, id)
    assert "Needle" not in await panel.inner_text()
    await panel.get_by_role("button", name="more characters").click()
    assert await panel.locator(".request .text").text_content() == text

    await visit(page, f"{service.ui}?q=needle#id={id}")
    await expect(panel).to_contain_text("Needle")
    assert await page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["Needle"]


async def test_fenced_code_is_set_apart_with_every_character_kept(page, service):
    text = "Try **this**:\n```py\nx = {}\n```\nor\n```\nunfinished"
    panel = await show(page, service, await service.chat(answer=text))
    assert await panel.locator(".reply .text").text_content() == text
    assert await panel.locator(".reply code").all_text_contents() == ["```py\nx = {}\n```", "```\nunfinished"]


async def test_tabs_show_the_templated_prompt_the_json_as_sent_and_the_details(page, service):
    sent = b'{"seed":12345678901234567890,"a":1.0,"a":"q\\"\\\\","e":[],"messages":[{"role":"user","content":"hi"}]}'
    prompt = "<|im_start|>user\nhi<|im_end|>\n"
    await service.chat("someone else")
    id = await service.send(sent, *chat_stream("a", "b"), notes={"prompt": prompt, "user": "u1"})
    panel = await show(page, service, id)

    await page.get_by_role("tab", name="Templated prompt").click()
    assert await panel.locator(".code").text_content() == prompt
    await page.get_by_role("tab", name="Request").click()
    shown = await panel.locator(".code").text_content()
    assert "".join(shown.split()) == sent.decode()
    assert '\n  "seed": 12345678901234567890,\n' in shown
    await panel.get_by_role("button", name="Copy").click()
    assert await copied(page, "Text") == sent.decode()
    await page.get_by_role("tab", name="Response").click()
    assert json.loads(await panel.locator(".code").text_content())["choices"][0]["message"]["content"] == "ab"

    await page.get_by_role("tab", name="Details").click()
    await expect(page.locator(".row")).to_have_count(2)
    await panel.get_by_role("button", name="u1").click()
    await expect(page.locator("#search")).to_have_value("annotation.user:u1")
    await expect(page.locator(".row")).to_have_count(1)


async def test_the_timing_bar_divides_at_the_first_token(page, start):
    def with_known_times(record):
        record.ttft_ms, record.duration_ms = 500, 2000
        return record

    service = start(redact=with_known_times)
    await show(page, service, await service.send(question(), *chat_stream("a", "b")))
    await expect(page.locator("#timing dl > div")).to_contain_text(
        ["First token500 ms", "Generating1.50 s", "Total2.00 s", "Input3", "Output2", "Finishstop"]
    )
    waiting, working = [await page.locator(f"#timing .{name}").bounding_box() for name in ("waiting", "working")]
    assert working["width"] / waiting["width"] == pytest.approx(3, abs=0.05)
    await expect(page.get_by_role("tab", name="Templated prompt")).to_have_count(0)


async def test_an_exchange_is_copied_as_curl_and_markdown(page, service):
    await service.chat("another")
    await show(page, service, await service.send(question("the question"), chat_reply("the answer")))

    await page.get_by_role("button", name="Copy as curl").click()
    command = await copied(page, "curl command")
    assert command.startswith(f"curl {service.url}/v1/chat/completions")
    assert "the question" in command and "another" not in command

    # As on a page that is served over plain HTTP.
    await page.evaluate("navigator.clipboard.writeText = undefined")
    await page.get_by_role("button", name="Copy as Markdown").click()
    markdown = await copied(page, "Markdown")
    assert "the answer" in markdown and "another" not in markdown


async def test_a_record_without_bodies_or_no_longer_stored_says_so(page, start, tolerated):
    tolerated.append("status of 404")
    service = start(record_bodies=False)
    panel = await show(page, service, await service.chat())
    await expect(panel).to_have_text("No bodies were recorded for this exchange.")
    await show(page, service, "gone-1")
    await expect(panel).to_contain_text("not in the store")


# Whether any of an exchange has no known shape, whether it has a reply, and each of its texts, folded or not.
DRAWN = """async ([record, turns]) => {
    const {requestView, replyView} = await import("./ui/detail/transcript.js");
    const {drawHidden} = await import("./ui/detail/folding.js");
    const {h} = await import("./ui/common/dom.js");
    const view = h("div", requestView(turns), h("div.reply", replyView(turns, record)));
    drawHidden(view);
    view.querySelectorAll(".more").forEach(button => button.remove());
    const all = selector => [...view.querySelectorAll(selector)];
    const pieces = ".text, li, .chip, [role=cell], .media span, .definition b, header :is(b, code), h3 code, .code";
    return [
        all("[data-role=other], :is(.request, .turns, .blocks) > .code").length,
        all(".reply :is(.turn, .error)").length,
        all(pieces).flatMap(piece => piece.matches(".code:has(span)") ? [...piece.children] : piece)
            .map(piece => piece.textContent),
    ];
}"""


def letters(text):
    """Views differ in punctuation, white space and escapes."""
    text = re.sub(r"\\+u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), text)
    return re.sub(r"\\+[nrt]|\W", "", text)


async def test_exchanges_of_real_providers_are_understood_and_markdown_and_show_have_all_of_them(page, service, cli):
    cases = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(shared("traffic").glob("*.json"))}
    await visit(page, service.requests)
    unread, missing, compared = [], [], 0
    for name, case in cases.items():
        reply = host(case["response"].encode(), status=case["status"], content_type=case["content_type"])
        app = RecorderMiddleware(reply, recorder=service.recorder)
        await call(app, target=case["path"], body=case["request"].encode())
        (record,) = await service.recorder.records(limit=1)
        turns = (await get(app, f"/{record.id}/turns?settings=true")).json()
        unknown, replies, texts = await page.evaluate(DRAWN, [record.to_dict(), turns])
        if unknown or not replies:
            unread.append(name)
        shown = await asyncio.to_thread(cli, "show", record.id, "--text", "--url", service.url)
        for written in (shown.out, (await get(app, f"/export?format=markdown&id={record.id}")).body.decode()):
            found = letters(written)
            missing += [(name, text) for text in texts if letters(text) not in found]
        compared += len(texts)
    assert (unread, missing) == ([], [])
    assert compared > 1000
