"""Conversations through the official SDKs. As a program, it holds some of them with the server at each URL."""

import asyncio
import base64
import json
import sys

import aiohttp
import openai
from google import genai
from websockets.asyncio.client import connect

from tests.sockets.models import KEY, SPEECH, encoded

LIVE_MODEL = "gemini-2.5-flash-native-audio-preview-12-2025"
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def realtime(url, model="gpt-realtime"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY).realtime.connect(model=model)


def user_item(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


async def until(socket, kind="response.done"):
    events = []
    while not events or events[-1].type != kind:
        events.append(await socket.recv())
    return events


async def say(socket, text, kind="response.done", **create):
    await socket.conversation.item.create(item=user_item(text))
    await socket.response.create(**create)
    return await until(socket, kind)


async def speak(socket, silence=b""):
    for piece in (silence, SPEECH[:4000], SPEECH[4000:]):
        await socket.input_audio_buffer.append(audio=encoded(piece))


def deltas_in(events):
    """The text, and the audio."""
    deltas = [event for event in events if event.type.endswith(".delta")]
    audio = b"".join(base64.b64decode(one.delta) for one in deltas if one.type == "response.output_audio.delta")
    return "".join(one.delta for one in deltas if one.type != "response.output_audio.delta"), encoded(audio)


async def realtime_talk(url, question="Hi", modality="audio"):
    """A typed turn, one with a tool, and a spoken one that the client ends. Returns what came."""
    heard = {"turn_detection": None, "transcription": {"model": "gpt-4o-transcribe"}}
    settings = {
        "instructions": "Be brief.",
        "tools": [TOOL],
        "output_modalities": [modality],
        "audio": {"input": heard},
    }
    async with realtime(url) as socket:
        await until(socket, "session.created")
        await socket.session.update(session={"type": "realtime", **settings})
        await until(socket, "session.updated")
        events = await say(socket, question) + await say(socket, "And the weather?")
        result = {"type": "function_call_output", "call_id": events[-1].response.output[0].call_id, "output": "Rain"}
        await socket.conversation.item.create(item=result)
        await socket.response.create()
        events += await until(socket)
        await speak(socket)
        await socket.input_audio_buffer.commit()
        await socket.response.create()
        events += await until(socket)
    return deltas_in(events), [one.response.usage.to_dict() for one in events if one.type == "response.done"]


def live(url, model=LIVE_MODEL, vertexai=False, **config):
    client = genai.Client(api_key=KEY, vertexai=vertexai, http_options={"base_url": url})
    return client.aio.live.connect(model=model, config={"response_modalities": ["AUDIO"]} | config)


async def ask(session, text):
    await session.send_client_content(turns={"role": "user", "parts": [{"text": text}]})


async def speak_live(session):
    for piece in (SPEECH[:4000], SPEECH[4000:]):
        await session.send_realtime_input(audio={"data": piece, "mime_type": "audio/pcm;rate=16000"})


async def turn(session):
    messages = []
    async for message in session.receive():
        messages.append(message)
        for call in message.tool_call.function_calls if message.tool_call else ():
            result = {"id": call.id, "name": call.name, "response": {"sky": "Rain"}}
            await session.send_tool_response(function_responses=result)
    return messages


async def live_talk(url, question="Hi", modality="AUDIO", **options):
    """As `realtime_talk`."""
    config = {"system_instruction": "Be brief.", "tools": [{"function_declarations": [{"name": "weather"}]}]}
    config |= {"realtime_input_config": {"automatic_activity_detection": {"disabled": True}}}
    async with live(url, **config, input_audio_transcription={}, response_modalities=[modality], **options) as session:
        messages = []
        for text in (question, "And the weather?"):
            await ask(session, text)
            messages += await turn(session)
        await session.send_realtime_input(activity_start={})
        await speak_live(session)
        await session.send_realtime_input(activity_end={})
        messages += await turn(session)
    parts = [
        part
        for one in messages
        if (said := one.server_content and one.server_content.model_turn)
        for part in said.parts
    ]
    contents = [one.server_content for one in messages if one.server_content]
    said = (
        "".join(part.text or "" for part in parts),
        "".join(one.output_transcription.text for one in contents if one.output_transcription),
        encoded(b"".join(part.inline_data.data for part in parts if part.inline_data)),
    )
    return said, [one.usage_metadata.response_token_count for one in messages if one.usage_metadata]


def responses_talk(url, question="Hi"):
    """With the sync client."""
    texts, previous = [], {}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client, client.responses.connect() as socket:
        for text in (question, "Go on"):
            socket.response.create(model="gpt-5", input=text, **previous)
            response = next(event.response for event in socket if event.type == "response.completed")
            texts, previous = [*texts, response.output_text], {"previous_response_id": response.id}
    return texts


async def aiohttp_talk(url, question="Hi"):
    async with aiohttp.ClientSession() as client, client.ws_connect(f"{url}/v1/realtime?model=gpt-realtime") as socket:
        await socket.send_json({"type": "conversation.item.create", "item": user_item(question)})
        await socket.send_bytes(b'{"type": "response.create"}')
        events = []
        while not events or events[-1]["type"] != "response.done":
            events.append(await socket.receive_json())
    return [event["delta"] for event in events if "delta" in event]


async def detected_by_realtime(url):
    async with realtime(url) as socket:
        await speak(socket)
        await until(socket)


async def detected_by_live(url):
    async with live(url) as session:
        await speak_live(session)
        await turn(session)


async def unread(url):
    async with connect(f"wss{url[5:]}/v1/live/sessions") as socket:
        await socket.recv()


async def in_thread(url, question="Hi"):
    return await asyncio.to_thread(responses_talk, url, question)


TALKS = {"realtime": realtime_talk, "live": live_talk, "responses": in_thread, "aiohttp": aiohttp_talk}
CALLS = {"realtime": 5, "live": 4, "responses": 2, "aiohttp": 1}

if __name__ == "__main__":
    print(json.dumps([asyncio.run(talk(url)) for url in sys.argv[1:] for talk in TALKS.values()]))
