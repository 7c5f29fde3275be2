"""Has whichever code is importable store varied traffic, and keeps what it stored with what its own feed answered.

To add a release's samples, unpack its `asgi_recorder/` in a folder, name the stores that it has, and run
`PYTHONPATH=FOLDER:. python -P -m tests.project.samples tests/project/released/COMMIT redis database`. Set
`ASGI_RECORDER_COST=true` for one that has prices.
"""

import asyncio
import contextlib
import gzip
import json
import lzma
import sys
import tempfile
from pathlib import Path

import httpx2

from asgi_recorder import Recorder, RecorderMiddleware, annotate
from asgi_recorder.transport import AsyncRecordingTransport
from tests.support.asgi import (
    CHAT,
    FEED,
    call,
    chat_reply,
    chat_stream,
    chunk,
    frame,
    get,
    host,
    listed,
    question,
    shut_down,
    subscribe,
)
from tests.support.valkey import Valkey

TURNS = 24
RULES = "".join(f"Rule {number}: keep naïve → 😀 and {number * 7919 % 10007} as they are.\n" for number in range(200))
FILTERS = (
    *("model=gpt-4o", "status=5xx", "state=disconnected", "annotation.user=ann", "direction=outbound", "limit=3"),
    *("q=NA%C3%8FVE", "q=line+7+of+file+20", "q=forget-me"),
)


def agent_turn(number):
    """The request and the reply of one turn of a run. Each request repeats all that came before it."""

    def tool_call(step):
        function = {"name": "read", "arguments": json.dumps({"path": f"file-{step}.txt"})}
        calls = [{"id": f"call_{step * 2654435761 % 2**32:08x}Zq{step}", "type": "function", "function": function}]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    clock = "10:00" if number < 12 else "10:01"
    messages = [
        {"role": "system", "content": f"It is {clock}.\n{RULES}"},
        {"role": "user", "content": "Read them all."},
    ]
    for step in range(number):
        text = "".join(f"Line {line} of file {step}: {line * step * 104729 % 99991}\n" for line in range(40))
        asked = tool_call(step)
        messages += [asked, {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": text}]
    cached = {"cached_tokens": 0 if number in (0, 12) else 2600 + 400 * number}
    usage = {"prompt_tokens": 3000 + 400 * number, "completion_tokens": 20, "prompt_tokens_details": cached}
    choice = {"index": 0, "message": tool_call(number), "finish_reason": "tool_calls"}
    reply = {"object": "chat.completion", "model": "gpt-4o", "choices": [choice], "usage": usage}
    return json.dumps({"model": "gpt-4o", "messages": messages}, ensure_ascii=False).encode(), json.dumps(
        reply
    ).encode()


async def play(recorder, body, *steps, target=CHAT, headers=None, **reply):
    """Records one exchange with a host that plays the steps."""
    app = RecorderMiddleware(host(*steps, **reply), recorder=recorder)
    with contextlib.suppress(RuntimeError):
        await call(app, target=target, body=body, headers=headers)


async def play_turns(recorder, numbers):
    for number in numbers:
        await play(recorder, *agent_turn(number), headers={"x-claude-code-session-id": "run-1"})


async def play_each_kind(recorder):
    async def annotating():
        annotate(user="ann", nested={"list": [1, 2.5, None, "é"]}, config={"threads": 2, "flags": ["-a"]})

    async def calling_out():
        provider = httpx2.MockTransport(lambda _: httpx2.Response(200, json=json.loads(chat_reply("From afar."))))
        async with httpx2.AsyncClient(transport=AsyncRecordingTransport(recorder, provider)) as client:
            await client.post(f"https://provider.example{CHAT}", content=question("Outbound"))

    async def left_by_its_client(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": chunk("Half"), "more_body": True})
        await receive()

    trace = f"00-{'ab' * 16}-{'cd' * 8}-01"
    headers = {"user-agent": "sample/2", "x-request-id": "r-1", "traceparent": trace, "authorization": "Bearer made-up"}
    await play(recorder, question("Stream", "small"), annotating, *chat_stream("a\u2028", "😀"), headers=headers)
    await play(recorder, question("Refused"), b'{"error":{"message":"Slow down"}}', status=429)
    await play(recorder, question("Not JSON"), b"<h1>Bad gateway \xff</h1>", status=502, content_type="text/html")
    await play(recorder, question("Raises"), chunk("So far"), RuntimeError("the model fell over"))
    await play(recorder, question("Fails late"), chunk("So far"), frame({"error": {"message": "Overloaded"}}))
    await play(recorder, b"caf\xe9 \x00\xff\xfe", b"\x80\x00\xc3(", content_type="application/octet-stream")
    await play(recorder, b"\xe9\x00" + RULES.encode("utf-16"), b"")
    await play(recorder, b'{"model":"half \\ud83d","messages":[{"role":"user","content":"\\udc00 \\u0000"}]}')
    await play(recorder, b"")
    await play(recorder, question("Too long " * 20_000))
    await play(recorder, question("Twice"), chat_reply("Twice"))
    await play(recorder, question("Twice"), chat_reply("Twice"))
    await play(recorder, question("Calls out"), calling_out, chat_reply(), content_type="application/json")
    app = RecorderMiddleware(
        host(gzip.compress(chat_reply()), headers=[(b"content-encoding", b"gzip")]), recorder=recorder
    )
    await call(app, target=f"{CHAT}?api-version=1", body=question("Packed"))
    (gone := asyncio.Event()).set()
    await call(RecorderMiddleware(left_by_its_client, recorder=recorder), body=question("Leaves"), leave=gone)

    vectors = {"data": [{"index": 0, "embedding": [0.1, -1e-7]}], "usage": {"prompt_tokens": 2}}
    await play(recorder, b'{"model":"e","input":"Embed"}', json.dumps(vectors).encode(), target="/v1/embeddings")
    message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Oslo."}]}
    message["usage"] = {"input_tokens": 5, "output_tokens": 2, "cache_creation_input_tokens": 7}
    await play(recorder, question("Where?", "claude-sonnet-4-5"), json.dumps(message).encode(), target="/v1/messages")
    for number, previous in enumerate([None, "resp_0a1b2c3d4e5f60718293a4b5c6d7e8f0"]):
        asked = {"model": "gpt-4o", "input": f"Step {number}", "previous_response_id": previous}
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}]
        reply = {"id": f"resp_0a1b2c3d4e5f60718293a4b5c6d7e8f{number}", "object": "response", "status": "completed"}
        await play(
            recorder, *(json.dumps(one).encode() for one in (asked, reply | {"output": output})), target="/v1/responses"
        )


async def answers(app):
    """What the feed says about the stored records, by route."""
    ids = [record["id"] for record in await listed(app)]
    routes = ["", "?summary=true", "/stats", *(f"/{id}" for id in ids), *(f"?summary=true&{one}" for one in FILTERS)]
    if (conversations := await get(app, "/conversations")).status == 200:
        routes += ["/conversations", *(f"/conversations/{one['id']}" for one in conversations.json())]
        routes += [f"?summary=true&{one}" for one in ("run_id=run-1", f"conversation={ids[0]}")]
    found = {route: (await get(app, route)).json() for route in routes}
    del found["/stats"]["recorder"]
    return found


async def store_traffic(**options):
    recorder = Recorder(allow_local=True, max_body_bytes=2**17, **options)
    app = RecorderMiddleware(host(), recorder=recorder)
    await play_turns(recorder, range(TURNS // 2))
    await play(recorder, question("forget-me " + RULES))
    await play_each_kind(recorder)
    await get(app, "/conversations")  # so that an index of them sees both additions and deletions
    await play_turns(recorder, range(TURNS // 2, TURNS))
    await play(recorder, question("forget-me, the newest"))
    await shut_down(app)
    exported = (await get(app, "/export")).body.splitlines()

    run = await listed(app, "?q=read+them+all")
    for query in ("q=forget-me", f"id={run[5]['id']}"):
        assert (await call(app, "DELETE", f"{FEED}?{query}")).status == 204
    async with subscribe(app, "?include_existing=true", connected=False) as subscriber:
        *events, _ = await subscriber.until("connected")
    found = await answers(app)
    await shut_down(app)
    return {
        "answers": found,
        "events": [{"id": event.id, "record": event.record["id"]} for event in events],
        "before_deletions": [json.loads(line) for line in exported],
    }


def commands_that_restore(client):
    for key in sorted(client.keys()):
        match client.type(key):
            case b"stream":
                yield from ([b"XADD", key, id, *sum(fields.items(), ())] for id, fields in client.xrange(key))
                yield [b"XSETID", key, client.xinfo_stream(key)["last-generated-id"]]
            case b"zset":
                scored = client.zrange(key, 0, -1, withscores=True, score_cast_func=lambda score: b"%d" % float(score))
                yield [b"ZADD", key, *(part for member, score in scored for part in (score, member))]
            case b"hash":
                yield [b"HSET", key, *sum(client.hgetall(key).items(), ())]
            case _:
                yield [b"SET", key, client.get(key)]


async def make(target, stores, folder):
    files = {}
    if "redis" in stores:
        with Valkey(folder) as valkey:
            files["redis-feed.json"] = await store_traffic(redis_url=valkey.url, save_to=folder / "history.jsonl")
            commands = commands_that_restore(valkey.client)
            files["redis.json"] = [[part.decode("latin-1") for part in command] for command in commands]
        files["history.jsonl"] = (folder / "history.jsonl").read_bytes()
    if "database" in stores:
        files["database-feed.json"] = await store_traffic(database=folder / "records.db")
        files["records.db"] = (folder / "records.db").read_bytes()
    target.mkdir()
    for name, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (target / f"{name}.xz").write_bytes(lzma.compress(data))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(make(Path(sys.argv[1]), sys.argv[2:], Path(scratch)))
