"""A reader that keeps to the rules of `docker model requests`, with all their sharp edges."""

import json

import httpx2

from tests.support.asgi import CHAT, FEED, chat_stream, host, question, recorded, text_of
from tests.support.servers import serve

SCANNER_BYTES = 65_536


def printed(response):
    """It knows `event: ` and `data: ` with their spaces, never forgets a name, and quits at a long line."""
    assert response.status_code == 200
    name, rest = b"", b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if len(line) >= SCANNER_BYTES:
                return
            if line.startswith(b"event: "):
                name = line[7:]
            elif line.startswith(b"data: ") and name in (b"new_request", b"existing_request"):
                yield json.loads(line[6:])


def test_it_follows_large_records_with_the_token_in_the_url():
    _, app = recorded(host(*chat_stream(*['"long"\u2028'] * 20_000)), allow_local=False, token="t0ken", keepalive=0.01)
    with serve(app) as url, httpx2.Client(base_url=url.replace("//", "//:t0ken@"), timeout=30) as docker:
        assert docker.get(FEED, headers={"accept": "application/json"}).text == "[]"
        for model in ("ai/other", "ai/smollm2:360M"):
            httpx2.post(url + CHAT, content=question("x" * 200_000, model))
        query = {"model": "ai/smollm2:360M", "include_existing": "true"}
        headers = {"accept": "text/event-stream", "cache-control": "no-cache"}
        with docker.stream("GET", FEED, params=query, headers=headers) as response:
            lines = printed(response)
            existing = next(lines)
            httpx2.post(url + CHAT, content=question("short", "ai/smollm2:360M"))
            for (group,) in (existing, next(lines)):
                assert (group["count"], group["model"], group["config"]) == (1, "ai/smollm2:360M", {})
                (record,) = group["records"]
                assert record.keys() >= {"id", "model", "method", "url", "request", "timestamp", "status_code"}
                assert text_of(record).startswith('"long"\u2028')
