"""Mocks of Realtime, Live and Responses over a WebSocket. Each takes a client's event and gives the server's.

What the user says decides the reply: "weather" calls a tool, "slowly" stops after the first words, "hang up" closes
there, and "fail" fails.
"""

import base64
import json
import random
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl

from tests.run.replies import responses_events

KEY = "sk-proj-0123456789abcdefghij"
LIVE = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
VOICE = [random.Random(number).randbytes(4801 + number) + b"\0" * (1 - number % 2) for number in range(3)]
"""The model's audio, in pieces whose base64 is padded."""
SPEECH = random.Random(9).randbytes(9600)
WORDS = ["Hello", " there", "."]
HEARD = "Good morning"
USAGE = {
    "total_tokens": 1500,
    "input_tokens": 1000,
    "output_tokens": 500,
    "input_token_details": {
        "text_tokens": 400,
        "audio_tokens": 600,
        "cached_tokens": 300,
        "cached_tokens_details": {"text_tokens": 100, "audio_tokens": 200},
    },
    "output_token_details": {"text_tokens": 100, "audio_tokens": 400},
}
HEARD_USAGE = {
    "type": "tokens",
    "total_tokens": 35,
    "input_tokens": 26,
    "output_tokens": 9,
    "input_token_details": {"text_tokens": 0, "audio_tokens": 26},
}
LIVE_USAGE = {
    "promptTokenCount": 600,
    "responseTokenCount": 60,
    "totalTokenCount": 660,
    "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 400}, {"modality": "AUDIO", "tokenCount": 200}],
    "responseTokensDetails": [{"modality": "AUDIO", "tokenCount": 60}],
}


class Close(NamedTuple):
    code: int
    reason: str = ""


def encoded(data):
    return base64.b64encode(data).decode()


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:21]}"


class Realtime:
    def __init__(self, query):
        self.session = {"type": "realtime", "id": new_id("sess"), "model": query.get("model", "gpt-realtime")}
        self.said, self.audio, self.open, self.heard = "", b"", None, []

    def greet(self):
        if self.session["model"] == "unknown":
            error = {"type": "invalid_request_error", "code": "model_not_found", "message": f"Not for {KEY}."}
            return [{"type": "error", "error": error}, Close(1008)]
        return [{"type": "session.created", "session": self.session}]

    def take(self, event):
        kind, given = event["type"], self.session.get("audio", {}).get("input", {})
        if kind == "session.update":
            self.session |= event["session"]
            yield {"type": "session.updated", "session": self.session}
        elif kind == "conversation.item.create":
            self.said = json.dumps(event["item"])[:1000]
            yield {"type": "conversation.item.added", "item": {"id": new_id("item")} | event["item"]}
        elif kind == "input_audio_buffer.append":
            self.audio += base64.b64decode(event["audio"])
            if given.get("turn_detection", True) and self.audio.endswith(SPEECH):
                start = (len(self.audio) - len(SPEECH)) // 48
                yield {"type": "input_audio_buffer.speech_started", "audio_start_ms": start}
                yield from self.commit(given)
                yield from self.respond({})
        elif kind == "input_audio_buffer.commit":
            yield from self.commit(given)
        elif kind == "response.cancel":
            yield from self.cancel()
        elif kind == "response.create" and self.open:
            error = {"type": "invalid_request_error", "code": "conversation_already_has_active_response"}
            yield {"type": "error", "error": error | {"message": "Busy.", "event_id": event.get("event_id")}}
        elif kind == "response.create":
            yield from self.respond(event.get("response", {}))

    def commit(self, given):
        place, self.said = {"item_id": new_id("item"), "content_index": 0}, ""
        yield {"type": "input_audio_buffer.committed", "item_id": place["item_id"]}
        if given.get("transcription"):
            kind = "conversation.item.input_audio_transcription"
            usage = {"type": "duration", "seconds": 30} if "whisper" in given["transcription"]["model"] else HEARD_USAGE
            self.heard = [
                {"type": f"{kind}.delta", **place, "delta": HEARD},
                {"type": f"{kind}.completed", **place, "transcript": HEARD, "usage": usage},
            ]

    def cancel(self):
        if not (response := self.open):
            error = {"type": "invalid_request_error", "code": "response_cancel_not_active", "message": "None."}
            yield {"type": "error", "error": error}
            return
        self.open, details = None, {"type": "cancelled", "reason": "client_cancelled"}
        ended = {"status": "cancelled", "status_details": details, "usage": USAGE}
        yield {"type": "response.done", "response": response | ended}

    def respond(self, params):
        said, self.said = self.said, ""
        response = {"object": "realtime.response", "id": new_id("resp"), "status": "in_progress", "output": []}
        response |= {"metadata": params.get("metadata"), "usage": None}
        yield {"type": "response.created", "response": response}
        yield from self.heard
        self.heard, place = [], {"response_id": response["id"], "output_index": 0}
        if "fail" in said:
            details = {"type": "failed", "error": {"type": "server_error", "message": "It broke."}}
            yield {"type": "response.done", "response": response | {"status": "failed", "status_details": details}}
            return
        item = {"id": new_id("item"), "object": "realtime.item", "status": "in_progress"}
        inner = place | {"item_id": item["id"]}
        if "weather" in said:
            item |= {"type": "function_call", "name": "weather", "call_id": new_id("call"), "arguments": ""}
            yield {"type": "response.output_item.added", **place, "item": item}
            yield {"type": "response.function_call_arguments.delta", **inner, "delta": '{"city":"Oslo"}'}
            item = item | {"arguments": '{"city":"Oslo"}'}
        else:
            item |= {"type": "message", "role": "assistant", "content": []}
            yield {"type": "response.output_item.added", **place, "item": item}
            inner["content_index"], is_text = 0, self.session.get("output_modalities") == ["text"]
            part = {"type": "text", "text": ""} if is_text else {"type": "audio", "transcript": ""}
            yield {"type": "response.content_part.added", **inner, "part": part}
            for word, audio in zip(WORDS, VOICE, strict=True):
                yield {
                    "type": f"response.output_{'text' if is_text else 'audio_transcript'}.delta",
                    **inner,
                    "delta": word,
                }
                if not is_text:
                    yield {"type": "response.output_audio.delta", **inner, "delta": encoded(audio)}
                if "slowly" in said or "hang up" in said:
                    self.open = response
                    yield from [Close(1011, "Overloaded.")] * ("hang up" in said)
                    return
            whole = "".join(WORDS)
            part = {"type": "output_text", "text": whole} if is_text else {"type": "output_audio", "transcript": whole}
            item = item | {"content": [part]}
        item = item | {"status": "completed"}
        yield {"type": "response.output_item.done", **place, "item": item}
        yield {
            "type": "response.done",
            "response": response | {"status": "completed", "output": [item], "usage": USAGE},
        }
        yield {"type": "rate_limits.updated", "rate_limits": []}


class Live:
    def __init__(self):
        self.setup, self.audio, self.is_open = {}, b"", False

    def greet(self):
        return []

    def take(self, event):
        said, realtime = json.dumps(event)[:1000], event.get("realtime_input", {})
        if "setup" in event:
            self.setup = event["setup"]
            yield Close(1008, f"No such model for {KEY}.") if "unknown" in said else {"setupComplete": {}}
        elif "audio" in realtime:
            self.audio += base64.urlsafe_b64decode(realtime["audio"]["data"])
            if self.audio.endswith(SPEECH) and "realtimeInputConfig" not in self.setup:
                yield {"voiceActivity": {"type": "ACTIVITY_END"}}
                yield from self.respond("", HEARD)
        elif "activityEnd" in realtime or "activity_end" in realtime:
            yield from self.respond("", HEARD)
        elif "tool_response" in event:
            yield from self.respond("")
        elif "client_content" in event or "text" in realtime:
            if self.is_open:
                yield {"serverContent": {"interrupted": True}}
                yield {"serverContent": {"turnComplete": True}, "usageMetadata": LIVE_USAGE}
            yield from self.respond(said)

    def respond(self, said, heard=""):
        self.is_open = False
        yield {}
        if "weather" in said:
            yield {"toolCall": {"functionCalls": [{"id": new_id("call"), "name": "weather", "args": {"city": "Oslo"}}]}}
            return
        for word, audio in zip(WORDS, VOICE, strict=True):
            part = {"inlineData": {"mimeType": "audio/pcm;rate=24000", "data": encoded(audio)}}
            if self.setup["generationConfig"]["responseModalities"] == ["TEXT"]:
                yield {"serverContent": {"modelTurn": {"parts": [{"text": word}]}}}
            else:
                yield {"serverContent": {"modelTurn": {"parts": [part]}, "outputTranscription": {"text": word}}}
            if heard and word == WORDS[0]:
                yield {"serverContent": {"inputTranscription": {"text": heard}}}
            if "slowly" in said or "hang up" in said:
                self.is_open = True
                yield from [Close(1011, "Overloaded.")] * ("hang up" in said)
                return
        yield {"serverContent": {"generationComplete": True}}
        yield {"serverContent": {"turnComplete": True}, "usageMetadata": LIVE_USAGE}


def voice_model(path, query):
    """`None` on another path."""
    if path.endswith("/realtime"):
        return Realtime(dict(parse_qsl(query)))
    return Live() if path.endswith("BidiGenerateContent") else None


class Responses:
    def greet(self):
        return []

    def take(self, event):
        return responses_events(event, uuid.uuid4().hex)


class Echo(Responses):
    def take(self, event):
        return [event]


class Provider:
    """An ASGI app with them all. Live's frames are binary and indented, as Google's are."""

    def __init__(self):
        self.sockets = 0
        self.received, self.sent = [], []
        self.quoted = ""
        """What an error says besides."""

    async def __call__(self, scope, receive, send):
        model = voice_model(scope["path"], scope["query_string"].decode())
        model = model or (Responses if scope["path"].endswith("/responses") else Echo)()
        self.sockets += 1
        await receive()
        await send({"type": "websocket.accept", "subprotocol": next(iter(scope.get("subprotocols") or ()), None)})
        events = model.greet()
        while True:
            for event in events:
                if isinstance(event, Close):
                    return await send({"type": "websocket.close", **event._asdict()})
                text = json.dumps(event, indent=2 if isinstance(model, Live) else None)
                self.sent.append(text := text.replace("It broke.", f"It broke.{self.quoted}"))
                data = {"bytes": text.encode()} if isinstance(model, Live) else {"text": text}
                await send({"type": "websocket.send", **data})
            if (message := await receive())["type"] != "websocket.receive":
                return None
            self.received.append(message.get("text") or message["bytes"])
            events = model.take(json.loads(self.received[-1]))
