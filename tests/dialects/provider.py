"""A mock of Interactions, Cohere, Writer and OpenAI's media, and a call of each through its official SDK."""

import base64
import contextlib
import json
import random
from collections.abc import Callable
from typing import NamedTuple

import httpx
import openai
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

KEY = "made-up-key-0123456789abcdef"
PNG = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(3000)
MP3 = b"ID3\x04\0\0" + random.Random(2).randbytes(6000)
WORDS = ["It", " is", " sunny", " in", " Zürich", "."]
SAID = "".join(WORDS)
ASKED = "What is the weather?"
MESSAGES = [{"role": "user", "content": ASKED}]


def b64(data):
    return base64.b64encode(data).decode()


def events(items, name=None, done=False):
    named = (f"event: {item[name]}\n" if name else "" for item in items)
    frames = [f"{head}data: {json.dumps(item)}\n\n" for head, item in zip(named, items, strict=True)]
    return StreamingResponse(iter(frames + ["data: [DONE]\n\n"] * done), media_type="text/event-stream")


INTERACTION_USAGE = {
    "total_input_tokens": 100,
    "total_output_tokens": 10,
    "total_thought_tokens": 20,
    "total_cached_tokens": 40,
    "total_tokens": 130,
    "input_tokens_by_modality": [{"modality": "text", "tokens": 100}],
}
THOUGHT = {"type": "thought", "summary": [{"type": "text", "text": "Look it up."}], "signature": "c2ln"}
OUTPUT = {"type": "model_output", "content": [{"type": "text", "text": SAID}]}
CALL = {"type": "function_call", "id": "call_1", "name": "weather", "arguments": {"city": "Zürich"}}


def interaction(*steps, id="v1_one", status="completed", **more):
    head = {"id": id, "object": "interaction", "model": "gemini-2.5-flash", "status": status}
    return head | {"steps": list(steps), "usage": INTERACTION_USAGE} | more


def interaction_events(whole):
    head = {key: value for key, value in whole.items() if key != "steps"}
    created = {"id": head["id"], "object": "interaction", "model": head["model"], "status": "in_progress"}
    found = [{"event_type": "interaction.created", "interaction": created}]
    for index, step in enumerate(whole["steps"]):
        start = {"type": step["type"]}
        if step["type"] == "thought":
            deltas = [{"type": "thought_summary", "content": step["summary"][0]}]
            deltas.append({"type": "thought_signature", "signature": step["signature"]})
        elif step["type"] == "function_call":
            start = step | {"arguments": {}}
            deltas = [{"type": "arguments_delta", "arguments": one} for one in json.dumps(step["arguments"])]
        else:
            deltas = [{"type": "text", "text": word} for word in WORDS]
        found.append({"event_type": "step.start", "index": index, "step": start})
        found += [{"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas]
        found.append({"event_type": "step.stop", "index": index})
    found.append({"event_type": "interaction.completed", "interaction": head})
    return [event | {"event_id": f"e{number}"} for number, event in enumerate(found)]


async def interactions(request):
    asked = await request.json()
    whole = interaction(THOUGHT, CALL, status="requires_action") if asked.get("tools") else interaction(THOUGHT, OUTPUT)
    return events(interaction_events(whole), "event_type", True) if asked.get("stream") else JSONResponse(whole)


COHERE_USAGE = {
    "billed_units": {"input_tokens": 10, "output_tokens": 6},
    "tokens": {"input_tokens": 500, "output_tokens": 8},
    "cached_tokens": 448,
}
COHERE_CALL = {"id": "weather_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich"}'}}


def cohere_reply(**message):
    reason = "TOOL_CALL" if "tool_calls" in message else "COMPLETE"
    message = message or {"content": [{"type": "text", "text": SAID}]}
    return {"id": "c-1", "finish_reason": reason, "message": {"role": "assistant"} | message, "usage": COHERE_USAGE}


def cohere_events(is_call=False, **end):
    def event(kind, **message):
        return {"type": kind, "index": 0, "delta": {"message": message}}

    if is_call:
        parts = [event("tool-plan-delta", tool_plan=word) for word in ("I will", " look.")]
        parts.append(
            event("tool-call-start", tool_calls=COHERE_CALL | {"function": {"name": "weather", "arguments": ""}})
        )
        arguments = COHERE_CALL["function"]["arguments"]
        parts += [event("tool-call-delta", tool_calls={"function": {"arguments": one}}) for one in arguments]
        parts.append({"type": "tool-call-end", "index": 0})
    else:
        parts = [event("content-start", content={"type": "text", "text": ""})]
        parts += [
            *(event("content-delta", content={"text": word}) for word in WORDS),
            {"type": "content-end", "index": 0},
        ]
    end = end or {"finish_reason": "TOOL_CALL" if is_call else "COMPLETE", "usage": COHERE_USAGE}
    return [{"id": "c-1"} | event("message-start", role="assistant"), *parts, {"type": "message-end", "delta": end}]


async def cohere_v2(request):
    asked = await request.json()
    if asked.get("stream"):
        return events(cohere_events(bool(asked.get("tools"))), "type", True)
    call = {"tool_plan": "I will look.", "tool_calls": [COHERE_CALL]}
    return JSONResponse(cohere_reply(**call if asked.get("tools") else {}))


async def v1_chat(request):
    asked = await request.json()
    if "message" in asked:
        whole = {"text": SAID, "generation_id": "g-1", "finish_reason": "COMPLETE", "meta": COHERE_USAGE}
        lines = [{"event_type": "stream-start", "generation_id": "g-1"}]
        lines += [{"event_type": "text-generation", "text": word} for word in WORDS]
        lines.append({"event_type": "stream-end", "finish_reason": "COMPLETE", "response": whole})
        stream = StreamingResponse((json.dumps(line) + "\n" for line in lines), media_type="application/stream+json")
        return stream if asked.get("stream") else JSONResponse(whole)
    head = {"id": "w-1", "model": asked["model"], "created": 1}
    usage = {"usage": {"prompt_tokens": 12, "completion_tokens": 6, "total_tokens": 18}}
    if asked.get("stream"):
        choices = [{"index": 0, "delta": {"content": word}} for word in WORDS]
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
        chunks = [head | {"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
        return events([*chunks[:-1], chunks[-1] | usage])
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": SAID}}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice]} | usage)


async def embed(request):
    await request.body()
    vectors = {"id": "e-1", "response_type": "embeddings_by_type", "embeddings": {"float": [[0.5, 0.25]]}}
    return JSONResponse(vectors | {"texts": [ASKED], "meta": {"billed_units": {"input_tokens": 5}}})


async def rerank(request):
    await request.body()
    results = [{"index": 0, "relevance_score": 0.9}]
    return JSONResponse({"id": "r-1", "results": results, "meta": {"billed_units": {"search_units": 1}}})


async def fields_of(request):
    """A form is read by Starlette's parser, and noted in `app.state.forms`."""
    if not request.headers["content-type"].startswith("multipart/"):
        return await request.json()
    async with request.form() as form:
        pairs = [
            (name, one if type(one) is str else (one.filename, await one.read())) for name, one in form.multi_items()
        ]
    request.app.state.forms.append(pairs)
    return dict(pairs)


IMAGE_USAGE = {
    "input_tokens": 50,
    "output_tokens": 4160,
    "total_tokens": 4210,
    "input_tokens_details": {"text_tokens": 10, "image_tokens": 40},
}


async def images(request):
    asked = await fields_of(request)
    if asked["model"].startswith("dall-e"):
        return JSONResponse({"created": 1, "data": [{"url": "https://example.com/a.png"}] * int(asked.get("n", 1))})
    if not asked.get("stream"):
        return JSONResponse({"created": 1, "data": [{"b64_json": b64(PNG)}], "usage": IMAGE_USAGE})
    kind = "image_edit" if request.url.path.endswith("edits") else "image_generation"
    head = {"created_at": 1, "output_format": "png", "size": "1024x1024"}
    draft = {"type": f"{kind}.partial_image", "b64_json": b64(PNG[:1500]), "partial_image_index": 0}
    return events(
        [head | draft, head | {"type": f"{kind}.completed", "b64_json": b64(PNG), "usage": IMAGE_USAGE}], "type"
    )


async def speech(request):
    pieces = [MP3[start : start + 1000] for start in range(0, len(MP3), 1000)]
    if (await request.json()).get("stream_format") != "sse":
        return StreamingResponse(iter(pieces), media_type="audio/mpeg")
    done = {"type": "speech.audio.done", "usage": {"input_tokens": 6, "output_tokens": 100, "total_tokens": 106}}
    return events([*({"type": "speech.audio.delta", "audio": b64(piece)} for piece in pieces), done], done=True)


async def transcription(request):
    asked = await fields_of(request)
    if asked.get("response_format") == "text":
        return PlainTextResponse(SAID + "\n")
    if asked.get("response_format") == "verbose_json":
        return JSONResponse({"text": SAID, "language": "english", "duration": 7.5})
    if asked["model"] == "whisper-1":
        return JSONResponse({"text": SAID, "usage": {"type": "duration", "seconds": 90}})
    usage = {"type": "tokens", "input_tokens": 70, "output_tokens": 8, "total_tokens": 78}
    whole = {"text": SAID, "usage": usage | {"input_token_details": {"text_tokens": 10, "audio_tokens": 60}}}
    deltas = [{"type": "transcript.text.delta", "delta": word} for word in WORDS]
    stream = events([*deltas, {"type": "transcript.text.done"} | whole], done=True)
    return stream if asked.get("stream") else JSONResponse(whole)


async def moderation(request):
    await request.body()
    result = {"flagged": True, "categories": {"hate": False, "violence": True}, "category_scores": {"violence": 0.9}}
    return JSONResponse({"id": "modr-1", "model": "omni-moderation-latest", "results": [result]})


def provider(*more):
    """`more` are routes that come before its own."""
    handlers = {
        "/v1beta/interactions": interactions,
        "/v2/chat": cohere_v2,
        "/v1/chat": v1_chat,
        "/v2/embed": embed,
        "/v2/rerank": rerank,
        "/v1/images/{verb}": images,
        "/v1/audio/speech": speech,
        "/v1/audio/{verb}": transcription,
        "/v1/moderations": moderation,
    }
    app = Starlette(routes=[*more, *(Route(path, handler, methods=["POST"]) for path, handler in handlers.items())])
    app.state.forms = []
    return app


class Sdks(contextlib.ExitStack):
    def __init__(self, url):
        # Tests that use only the mock also run at the oldest dependencies, where these cannot be installed.
        import cohere
        import writerai
        from google import genai

        super().__init__()
        http = self.enter_context(httpx.Client(trust_env=False))
        self.cohere = cohere.ClientV2(KEY, base_url=url, httpx_client=http)
        self.cohere_v1 = cohere.Client(KEY, base_url=url, httpx_client=http)
        self.writer = self.enter_context(writerai.Writer(api_key=KEY, base_url=url, max_retries=0))
        self.openai = self.enter_context(openai.OpenAI(api_key=KEY, base_url=f"{url}/v1", max_retries=0))
        options = {"base_url": url, "api_version": "v1beta"}
        self.interactions = self.enter_context(genai.Client(api_key=KEY, http_options=options)).interactions


class Program(NamedTuple):
    api: str
    model: str
    run: Callable[[Sdks, str], object]
    """Gives what the program makes of the reply."""
    result: object
    tokens: tuple[int | None, int | None] | None
    """Its input and output."""
    cost: float | None
    """At list prices."""
    measures: dict[str, float] | None = None


def _interaction_stream(sdks, model, **more):
    stream = sdks.interactions.create(model=model, input=ASKED, stream=True, **more)
    deltas = [event.delta for event in stream if event.event_type == "step.delta"]
    text = "".join(getattr(delta, "text", None) or getattr(delta, "arguments", "") for delta in deltas)
    return json.loads(text) if more else text


def _cohere_stream(sdks, model, **more):
    stream = list(sdks.cohere.chat_stream(model=model, messages=MESSAGES, **more))
    assert stream[-1].delta.usage.billed_units.input_tokens == 10
    texts = [one.delta.message.content.text for one in stream if one.type == "content-delta"]
    return "".join(
        texts + [one.delta.message.tool_calls.function.arguments for one in stream if one.type == "tool-call-delta"]
    )


def _speech_stream(sdks, model):
    lines = sdks.openai.audio.speech.create(model=model, voice="ash", input=SAID, stream_format="sse").text.splitlines()
    return b"".join(base64.b64decode(json.loads(line[6:]).get("audio", "")) for line in lines if line[6:7] == "{")


def _transcribe(sdks, model, **more):
    return sdks.openai.audio.transcriptions.create(model=model, file=("call.mp3", MP3), **more)


def _edit(sdks, model, **more):
    pictures = [("a.png", PNG), ("b.png", PNG[::-1])]
    return sdks.openai.images.edit(model=model, prompt=ASKED, image=pictures, mask=("mask.png", PNG[:900]), **more)


_TOOL = {"name": "weather", "parameters": {"type": "object"}}
_GEMINI = "interactions", "gemini-2.5-flash"
_GEMINIS_USE = (100, 30), (60 * 0.3 + 40 * 0.03 + 30 * 2.5) / 1e6
_COHERE, _COHERES_USE = ("cohere", "command-a-03-2025"), ((500, 8), (10 * 2.5 + 6 * 10) / 1e6)
_IMAGES_USE = (50, 4160), (10 * 5 + 40 * 10 + 4160 * 40) / 1e6, {"images": 1}
_HEARD = SAID, (70, 8), (10 * 2.5 + 60 * 6 + 8 * 10) / 1e6
PROGRAMS = {
    "interaction": Program(
        *_GEMINI,
        lambda sdks, model: sdks.interactions.create(model=model, input=ASKED).output_text,
        SAID,
        *_GEMINIS_USE,
    ),
    "interaction, streamed": Program(*_GEMINI, _interaction_stream, SAID, *_GEMINIS_USE),
    "interaction, streamed call": Program(
        *_GEMINI,
        lambda sdks, model: _interaction_stream(sdks, model, tools=[{"type": "function"} | _TOOL]),
        CALL["arguments"],
        *_GEMINIS_USE,
    ),
    "cohere": Program(
        *_COHERE,
        lambda sdks, model: sdks.cohere.chat(model=model, messages=MESSAGES).message.content[0].text,
        SAID,
        *_COHERES_USE,
    ),
    "cohere, streamed": Program(*_COHERE, _cohere_stream, SAID, *_COHERES_USE),
    "cohere, streamed call": Program(
        *_COHERE,
        lambda sdks, model: _cohere_stream(sdks, model, tools=[{"type": "function", "function": _TOOL}]),
        COHERE_CALL["function"]["arguments"],
        *_COHERES_USE,
    ),
    "cohere 1": Program(
        *_COHERE, lambda sdks, model: sdks.cohere_v1.chat(model=model, message=ASKED).text, SAID, *_COHERES_USE
    ),
    "cohere 1, streamed": Program(
        *_COHERE,
        lambda sdks, model: "".join(
            getattr(one, "text", "") for one in sdks.cohere_v1.chat_stream(model=model, message=ASKED)
        ),
        SAID,
        *_COHERES_USE,
    ),
    "embed": Program(
        "embeddings",
        "embed-v4.0",
        lambda sdks, model: sdks.cohere.embed(model=model, texts=[ASKED], input_type="search_query").embeddings.float_,
        [[0.5, 0.25]],
        (5, None),
        5 * 0.12 / 1e6,
    ),
    "rerank": Program(
        "rerank",
        "rerank-v3.5",
        lambda sdks, model: sdks.cohere.rerank(model=model, query=ASKED, documents=[SAID]).results[0].relevance_score,
        *(0.9, None, None, {"searches": 1}),
    ),
    "writer": Program(
        "chat",
        "palmyra-x5",
        lambda sdks, model: sdks.writer.chat.chat(model=model, messages=MESSAGES).choices[0].message.content,
        *(SAID, (12, 6), None),
    ),
    "writer, streamed": Program(
        "chat",
        "palmyra-x5",
        lambda sdks, model: "".join(
            one.choices[0].delta.content or ""
            for one in sdks.writer.chat.chat(model=model, messages=MESSAGES, stream=True)
        ),
        *(SAID, (12, 6), None),
    ),
    "image": Program(
        "images",
        "gpt-image-1",
        lambda sdks, model: sdks.openai.images.generate(model=model, prompt=ASKED).data[0].b64_json,
        *(b64(PNG), *_IMAGES_USE),
    ),
    "image, streamed": Program(
        "images",
        "gpt-image-1",
        lambda sdks, model: list(sdks.openai.images.generate(model=model, prompt=ASKED, stream=True))[-1].b64_json,
        *(b64(PNG), *_IMAGES_USE),
    ),
    "edit": Program("images", "gpt-image-1", lambda *both: _edit(*both).data[0].b64_json, b64(PNG), *_IMAGES_USE),
    "edit, streamed": Program(
        "images", "gpt-image-1", lambda *both: list(_edit(*both, stream=True))[-1].b64_json, b64(PNG), *_IMAGES_USE
    ),
    "variations": Program(
        "images",
        "dall-e-2",
        lambda sdks, model: len(sdks.openai.images.create_variation(model=model, image=("a.png", PNG), n=2).data),
        *(2, None, None, {"images": 2}),
    ),
    "speech": Program(
        "speech",
        "tts-1",
        lambda sdks, model: sdks.openai.audio.speech.create(model=model, voice="ash", input=SAID).content,
        *(MP3, None, len(SAID) * 15 / 1e6, {"characters": len(SAID)}),
    ),
    "speech, streamed": Program(
        "speech",
        "gpt-4o-mini-tts",
        _speech_stream,
        MP3,
        (6, 100),
        (6 * 0.6 + 100 * 12) / 1e6,
        {"characters": len(SAID)},
    ),
    "transcription": Program("transcription", "gpt-4o-transcribe", lambda *both: _transcribe(*both).text, *_HEARD),
    "transcription, streamed": Program(
        "transcription",
        "gpt-4o-transcribe",
        lambda *both: "".join(getattr(one, "delta", "") for one in _transcribe(*both, stream=True)),
        *_HEARD,
    ),
    "transcription by the second": Program(
        "transcription", "whisper-1", lambda *both: _transcribe(*both).text, SAID, None, 0.009, {"seconds": 90}
    ),
    "transcription as text": Program(
        "transcription", "whisper-1", lambda *both: _transcribe(*both, response_format="text"), SAID + "\n", None, None
    ),
    "translation": Program(
        "transcription",
        "whisper-1",
        lambda sdks, model: (
            sdks.openai.audio.translations.create(model=model, file=("a.mp3", MP3), response_format="verbose_json").text
        ),
        *(SAID, None, 0.00075, {"seconds": 7.5}),
    ),
    "moderation": Program(
        "moderation",
        "omni-moderation-latest",
        lambda sdks, model: sdks.openai.moderations.create(model=model, input=ASKED).results[0].flagged,
        *(True, None, 0, {"moderations": 1}),
    ),
}


def run_all(url):
    """What each program makes of its reply."""
    with Sdks(url) as sdks:
        return {name: program.run(sdks, program.model) for name, program in PROGRAMS.items()}


RESULTS = {name: program.result for name, program in PROGRAMS.items()}
