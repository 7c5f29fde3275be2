"""A tool server of the official SDK, and a model that calls its tools. As a program, it serves over stdio."""

import contextlib
import json
import secrets

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.requests import Request
from starlette.responses import JSONResponse

PROTOCOLS = {"2025": "legacy", "2026": "auto"}
PATH = "/any/where"
HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}


def tool_server(name="shop"):
    server = MCPServer(name, log_level="CRITICAL")

    @server.tool()
    def get_price(item: str) -> str:
        """The price of an item."""
        return f"{item} costs {len(item)} in {name}"

    @server.tool()
    def refund(order: int) -> str:
        """Refunds an order."""
        raise ToolError(f"order {order} is unknown")

    @server.tool()
    async def restock(ctx: Context) -> str:
        """Takes two steps."""
        for step in (1, 2):
            await ctx.report_progress(step, 2)
            await anyio.sleep(0.01)
        return "restocked"

    @server.resource("shop://hours/monday")
    def hours() -> str:
        return "9 to 5"

    @server.prompt()
    def greet(who: str) -> str:
        return f"Greet {who}"

    return server


def tool_app(server=None, **options):
    return (server or tool_server()).streamable_http_app(streamable_http_path=PATH, **options)


@contextlib.asynccontextmanager
async def connected(url, protocol="2026", http=None, **options):
    async with http or httpx2.AsyncClient() as http:
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode=PROTOCOLS[protocol], **options) as client:
            yield client


def call(name, id=1, **arguments):
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


async def model(scope, receive, send):
    """The user's message is a JSON list of the tools to call, each a name and its arguments."""
    messages = (await Request(scope, receive).json())["messages"]
    message = {
        "role": "assistant",
        "content": " | ".join(str(one["content"]) for one in messages if one["role"] == "tool"),
    }
    if messages[-1]["role"] == "user":
        functions = [
            {"name": name, "arguments": json.dumps(given)} for name, given in json.loads(messages[-1]["content"])
        ]
        calls = [{"id": f"call_{secrets.token_hex(9)}", "type": "function", "function": one} for one in functions]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
    reply = {"id": secrets.token_hex(9), "object": "chat.completion", "created": 1, "model": "m"}
    reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
    usage = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 105}
    await JSONResponse(reply | {"usage": usage})(scope, receive, send)


async def agent(llm, client, *wanted, failure="{}", **options):
    """Calls the tools together. Those without the prefix `shop__` are its own. `failure` words a failed result."""

    async def use(asked):
        name, arguments = asked.function.name, json.loads(asked.function.arguments)
        text = "Error: not on a server"
        if name.startswith("shop__"):
            result = await client.call_tool(name.removeprefix("shop__"), arguments)
            text = result.content[0].text
            text = failure.format(text) if result.is_error else text
        results[asked.id] = {"role": "tool", "tool_call_id": asked.id, "content": text}

    messages, results = [{"role": "user", "content": json.dumps(wanted)}], {}
    asked = (await llm.chat.completions.create(model="m", messages=messages, **options)).choices[0].message
    async with anyio.create_task_group() as tasks:
        for one in asked.tool_calls:
            tasks.start_soon(use, one)
    messages += [asked.model_dump(exclude_none=True), *(results[one.id] for one in asked.tool_calls)]
    return (await llm.chat.completions.create(model="m", messages=messages, **options)).choices[0].message.content


if __name__ == "__main__":
    tool_server().run()
