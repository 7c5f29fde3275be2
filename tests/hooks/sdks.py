"""Calls a mock through each SDK as its own manual would, with nothing of ours but one `capture()` block.

It is a program, since the SDKs are then imported after the hooks are on, and some of them start threads for good.
It prints what each call returned and what was recorded during it.
"""

import asyncio
import inspect
import json
import os
import sys

from asgi_recorder import Recorder
from tests.support import apis
from tests.support.asgi import chat_reply, chat_stream, frame, host, read_request
from tests.support.servers import serve

TEXTS = ("Hel", "lo ", "wörld")
TEXT = "".join(TEXTS)
MESSAGES = [{"role": "user", "content": "hi"}]
CASES = {}
requests_seen = []


def reply_to(path, is_stream):
    for stream in apis.STREAMS.values():
        end = stream.target.partition("?")[0].removeprefix("/v1beta")
        if path.endswith(end) and (is_stream or stream.api != "ollama"):
            return host(*stream.chunks(*TEXTS), content_type=stream.content_type)
    if path.endswith("/chat/completions"):
        whole = json.loads(chat_reply(TEXT)) | {"id": "c1", "created": 1}
        return host(*chat_stream(*TEXTS)) if is_stream else host(apis.compact(whole))
    if path.endswith("/messages"):
        events = apis.claude_events(*TEXTS)
        whole = events[0]["message"] | {"content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn"}
        frames = [f"event: {event['type']}\n".encode() + frame(event) for event in events]
        return host(*frames) if is_stream else host(apis.compact(whole))
    if path.endswith(":generateContent"):
        return host(apis.compact(apis.gemini_events(TEXT)[0]))
    if path == "/api/chat":
        return host(apis.compact(apis.ollama_events(TEXT)[1] | apis.ollama_event(content=TEXT)))
    assert path.endswith("/converse"), path
    *_, stop, metadata = apis.converse_events(TEXT)
    output = {"output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}}}
    return host(apis.compact(output | stop["messageStop"] | metadata["metadata"]))


async def provider(scope, receive, send):
    requests_seen.append(scope["path"])
    asked = json.loads(await read_request(receive))
    await reply_to(scope["path"], asked.get("stream"))(scope, lambda: asyncio.sleep(0, {}), send)


def case(function):
    CASES[function.__name__] = function
    return function


def delta(chunk):
    return "".join(choice.delta.content or "" for choice in chunk.choices)


@case
def openai_sync(url, stream):
    import openai

    reply = openai.OpenAI(base_url=url).chat.completions.create(model="m", messages=MESSAGES, stream=stream)
    return "".join(map(delta, reply)) if stream else reply.choices[0].message.content


@case
async def openai_async(url, stream):
    import openai

    async with openai.AsyncOpenAI(base_url=url) as client:
        reply = await client.chat.completions.create(model="m", messages=MESSAGES, stream=stream)
        return "".join([delta(chunk) async for chunk in reply]) if stream else reply.choices[0].message.content


@case
def anthropic_sync(url, stream):
    import anthropic

    messages = anthropic.Anthropic(base_url=url).messages
    if not stream:
        return messages.create(model="m", messages=MESSAGES, max_tokens=9).content[0].text
    with messages.stream(model="m", messages=MESSAGES, max_tokens=9) as reply:
        return reply.get_final_text()


@case
async def anthropic_async(url, stream):
    import anthropic

    async with anthropic.AsyncAnthropic(base_url=url) as client:
        if not stream:
            return (await client.messages.create(model="m", messages=MESSAGES, max_tokens=9)).content[0].text
        async with client.messages.stream(model="m", messages=MESSAGES, max_tokens=9) as reply:
            return await reply.get_final_text()


@case
def genai_sync(url, stream):
    from google import genai

    with genai.Client(api_key="none", http_options={"base_url": url}) as client:
        if not stream:
            return client.models.generate_content(model="gemini-2.5-flash", contents="hi").text
        return "".join(
            one.text for one in client.models.generate_content_stream(model="gemini-2.5-flash", contents="hi")
        )


@case
async def genai_async(url, stream):
    from google import genai

    whole = genai.Client(api_key="none", http_options={"base_url": url})
    async with whole.aio as client:
        if not stream:
            return (await client.models.generate_content(model="gemini-2.5-flash", contents="hi")).text
        chunks = await client.models.generate_content_stream(model="gemini-2.5-flash", contents="hi")
        return "".join([chunk.text async for chunk in chunks])


@case
def ollama_sync(url, stream):
    import ollama

    reply = ollama.Client(url).chat("llama3.2", MESSAGES, stream=stream)
    return "".join(chunk.message.content for chunk in (reply if stream else [reply]))


@case
async def ollama_async(url, stream):
    import ollama

    reply = await ollama.AsyncClient(url).chat("llama3.2", MESSAGES, stream=stream)
    return "".join([chunk.message.content async for chunk in reply]) if stream else reply.message.content


@case
def boto3_sync(url, stream):
    import boto3

    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url)
    if not stream:
        return client.converse(modelId=apis.CLAUDE, **apis.ASK_CONVERSE)["output"]["message"]["content"][0]["text"]
    events = client.converse_stream(modelId=apis.CLAUDE, **apis.ASK_CONVERSE)["stream"]
    return "".join(event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event)


@case
def litellm_sync(url, stream, model="openai/m"):
    import litellm

    reply = litellm.completion(model, MESSAGES, api_base=url, stream=stream, max_tokens=9)
    return "".join(map(delta, reply)) if stream else reply.choices[0].message.content


@case
async def litellm_async(url, stream, model="openai/m"):
    """It sends through an httpx transport that runs on aiohttp."""
    import litellm

    reply = await litellm.acompletion(model, MESSAGES, api_base=url, stream=stream, max_tokens=9)
    return "".join([delta(chunk) async for chunk in reply]) if stream else reply.choices[0].message.content


@case
def litellm_anthropic_sync(url, stream):
    return litellm_sync(url, stream, "anthropic/m")


@case
async def litellm_anthropic_async(url, stream):
    return await litellm_async(url, stream, "anthropic/m")


@case
def langchain_sync(url, stream):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url)
    return "".join(chunk.content for chunk in model.stream("hi")) if stream else model.invoke("hi").content


@case
async def langchain_async(url, stream):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url)
    return (
        "".join([one.content async for one in model.astream("hi")]) if stream else (await model.ainvoke("hi")).content
    )


@case
async def pydantic_ai_async(url, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=url)))
    if not stream:
        return (await agent.run("hi")).output
    async with agent.run_stream("hi") as result:
        return await result.get_output()


def refuse_other_addresses(event, arguments):
    """Keeps the SDKs off the network, whatever they would look up or report."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if address[0] not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"only loopback may be reached, not {address[0]}")


def main():
    sys.addaudithook(refuse_other_addresses)
    results = {}
    with serve(provider, lifespan="off") as url, Recorder().capture() as calls, asyncio.Runner() as runner:
        for name, function in CASES.items():
            for stream in (False, True):
                before, requests_seen[:] = len(calls), []
                try:
                    text = function(url, stream)
                    text = runner.run(text) if inspect.iscoroutine(text) else text
                except Exception as error:
                    text = repr(error)
                records = [
                    {"url": one.url, "state": one.state, "streamed": one.streamed, "said": apis.said(one)}
                    | {"asked": "hi" in one.request, "input_tokens": (one.tokens or {}).get("input")}
                    for one in calls[before:]
                ]
                results[f"{name} {stream}"] = {"text": text, "paths": requests_seen.copy(), "records": records}
        print(json.dumps(results), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main()
