"""Real files, and the calls that carry them."""

import base64
import io
import json
import math
import random
import struct
import wave
import zlib

from tests.support.asgi import CHAT, DONE, call, chunk, get, listed

MESSAGES = "/v1/messages"
GEMINI = "/v1beta/models/gemini:generateContent"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><script>localStorage.ran = 1</script><!--%b--></svg>' % (b"x" * 200)
HTML = b"<!doctype html><script>localStorage.ran = 1</script>" + b" " * 200
PDF = b"%PDF-1.4\n" + bytes(range(256))


def png(seed=0, width=40, height=30):
    """Uncompressed, and blank at its start, so that all of one size have the same marker."""
    rng = random.Random(seed)
    rows = b"".join(b"\0" + (rng.randbytes(3 * width) if row else bytes(3 * width)) for row in range(height))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows, 0),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks
    )


def pcm(seconds=0.5, rate=24000):
    return b"".join(struct.pack("<h", int(8000 * math.sin(at / 9))) for at in range(int(seconds * rate)))


def wav(seconds=0.5):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 24000, 0, "NONE", ""))
        file.writeframes(pcm(seconds))
    return data.getvalue()


def b64(content):
    return base64.b64encode(content).decode()


def image_url(content, media_type="image/png"):
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{b64(content)}"}}


def asking(*blocks, **more):
    content = [{"type": "text", "text": "What is this?"}, *blocks]
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": content}], **more}).encode()


def gemini_asking(*files):
    """Of pairs of a type and a content. Google's SDK writes base64 that is safe in a URL."""
    parts = [
        {"inlineData": {"data": base64.urlsafe_b64encode(data).decode(), "mimeType": kind}} for kind, data in files
    ]
    return json.dumps({"contents": [{"role": "user", "parts": parts}]}).encode()


def spoken(sound):
    """A chat's stream of audio."""
    fragments = [chunk(audio={"data": b64(sound[at : at + 4000])}) for at in range(0, len(sound), 4000)]
    return [chunk(role="assistant", audio={"id": "a1", "transcript": "Hello."}), *fragments, chunk(finish="stop"), DONE]


def computer_use(screenshots):
    """An agent's requests and replies, with each screenshot in a tool's result."""
    history = [{"role": "user", "content": "Book a table."}]
    for turn, screenshot in enumerate([*screenshots, None]):
        use = {"type": "tool_use", "id": f"t{turn}", "name": "computer", "input": {"action": "screenshot", "n": turn}}
        content = [use if screenshot else {"type": "text", "text": "It is booked."}]
        reply = {
            "id": f"m{turn}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "stop_reason": "end_turn",
        }
        yield {"model": "m", "max_tokens": 9, "messages": list(history)}, reply
        image = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": b64(screenshot or b"")},
        }
        history.append({"role": "assistant", "content": content})
        history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"t{turn}", "content": [image]}]}
        )


async def sent(app, body, path=CHAT, **more):
    """Returns the record's id."""
    await call(app, target=path, body=body, **more)
    return (await listed(app, "?limit=1"))[0]["id"]


async def contents(app, id):
    """Each of a record's media, or why it was not kept."""
    entries = (await get(app, f"/{id}/media")).json()
    replies = [await get(app, f"/{id}/media/{entry['n']}") for entry in entries]
    assert [reply.status for reply in replies] == [200 if entry["kept"] else 404 for entry in entries]
    return [entry.get("reason") or reply.body for entry, reply in zip(entries, replies, strict=True)]
