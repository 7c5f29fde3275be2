"""A HAR file that a real browser has saved."""

import asyncio
import json

from tests.dashboard.driver import in_browser
from tests.support.asgi import CHAT, chat_stream, host, question
from tests.support.servers import serve

pytestmark = in_browser

FETCH = """async ([url, body]) => {
    const reply = await fetch(url, { method: "POST", body, headers: { authorization: "Bearer sk-made-up-0123" } });
    return reply.text();
}"""


async def test_its_streamed_call_is_read_back(browsers, cli, tmp_path):
    async def site(scope, receive, send):
        is_call = scope["path"] == CHAT
        app = host(*chat_stream("Hé", "llo")) if is_call else host()
        await app(scope, receive, send)

    with serve(site, lifespan="off") as url:
        context = await (await browsers("chromium")).new_context(record_har_path=(file := tmp_path / "page.har"))
        await (page := await context.new_page()).goto(url)
        await page.evaluate(FETCH, [CHAT, question("from a page").decode()])
        await context.close()
    assert "sk-made-up" in file.read_text()
    result = await asyncio.to_thread(cli, "list", "--file", file)
    (line,) = result.lines
    assert json.loads(line["response"])["choices"][0]["message"]["content"] == "Héllo"
    assert "from a page" in line["request"] and "sk-made-up" not in result.out
