"""MCP's streams that are resumed, and its housekeeping on a path that `include` names."""

import pytest
from mcp.server.mcpserver import Context
from mcp.server.streamable_http import EventMessage, EventStore

from asgi_recorder import DEFAULT_INCLUDE, Recorder, RecorderMiddleware
from tests.support import asgi
from tests.support.servers import eventually, serve
from tests.support.tools import PATH, agent, connected, tool_app, tool_server


class Events(EventStore):
    def __init__(self):
        self.all = []

    async def store_event(self, stream_id, message):
        self.all.append((stream_id, message))
        return str(len(self.all))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.all[int(last_event_id) - 1][0]
        for number, (stream_id, message) in enumerate(self.all, 1):
            if number > int(last_event_id) and stream_id == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


def resuming_app():
    server = tool_server()

    @server.tool()
    async def slow(ctx: Context) -> str:
        await ctx.close_sse_stream()
        return "at last"

    return tool_app(server, event_store=Events(), retry_interval=10)


async def test_a_call_that_is_resumed_has_not_failed(llm):
    (server, served), (client, app) = asgi.recorded(resuming_app()), asgi.recorded()
    with serve(served) as url, client.capture():
        async with connected(url + PATH, "2025") as tools:
            assert await agent(llm, tools, ("shop__slow", {})) == "at last"
    for recorder in (server, client):
        (record,) = await recorder.records(api="mcp", direction="inbound" if recorder is server else "outbound")
        assert (record.tool, record.state, record.error) == ("slow", "disconnected", None)
    (run,) = [one for one in (await asgi.get(app, "/runs")).json() if one["count"] == 3]
    assert (run["state"], run["errors"], run["tool_errors"]) == ("completed", 0, 0)


@pytest.mark.parametrize("include", [[PATH], [*DEFAULT_INCLUDE, "/any/*"], lambda scope: True])
async def test_a_path_that_is_included_has_the_calls_and_all_that_is_not_mcp(protocol, include):
    server, client = Recorder(include=include), Recorder(include=include)
    with serve(RecorderMiddleware(tool_app(), recorder=server)) as url, client.capture() as sent:
        async with connected(url + PATH, protocol) as tools:
            await tools.list_tools()
            await tools.call_tool("get_price", {"item": "tea"})
            assert len(await eventually(server.records)) == 1
    other = RecorderMiddleware(asgi.host(), recorder=server)
    await asgi.call(other, "PUT", PATH, b'{"jsonrpc": "2.0", "id": 1, "method": "initialize"}')
    assert [(one.api, one.tool) for one in sent] == [("mcp", "get_price")]
    assert [(one.api, one.method) for one in await server.records()] == [("mcp", "POST"), ("other", "PUT")]
