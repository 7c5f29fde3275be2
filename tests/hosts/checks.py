"""What must hold for the service of `apps.py`, wherever it runs."""

import httpx2
import openai

from asgi_recorder.client import Stream
from tests.support.asgi import FEED, text_of

TOKEN = {"authorization": "Bearer t0ken"}
ENV = {"ASGI_RECORDER_TOKEN": "t0ken"}


def chat(client, gate):
    messages = [{"role": "user", "content": "Hi"}]
    stream = client.chat.completions.create(model="m", messages=messages, stream=True, extra_body={"gate": str(gate)})
    return stream, (
        chunk.choices[0].delta.content for chunk in stream if chunk.choices and chunk.choices[0].delta.content
    )


def check_service(url, gate, feed=FEED):
    with (
        httpx2.Client(base_url=url, timeout=15, follow_redirects=True) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key="sk-private", max_retries=0, timeout=15) as client,
        http.stream("GET", f"{feed}/stream?live=true", headers=TOKEN) as response,
    ):
        events = Stream(response)
        assert next(events) == {"status": "connected"}

        def next_record():
            return next(data for data in events if events.event == "new_request")[0]["records"][0]

        # Client and watcher both have the first token while the host still holds the rest. Then the client leaves.
        stream, texts = chat(client, gate)
        assert next(texts) == next(data for data in events if events.event == "delta")["text"] == "Hello"
        stream.close()
        record = next_record()
        assert (record["state"], text_of(record)) == ("disconnected", "Hello")

        _, texts = chat(client, gate)
        assert next(texts) == "Hello"
        gate.touch()
        assert list(texts) == [" there"]
        record = next_record()
        assert (record["state"], text_of(record), record["model"]) == ("completed", "Hello there", "m")
        assert (record["usage"]["output_tokens"], record["annotations"]) == (2, {"user": "u1"})
        assert record["user_agent"].startswith("OpenAI/") and 0 < record["ttft_ms"] < record["duration_ms"]

        listing = http.get(feed, headers=TOKEN)
        assert listing.json()[0]["count"] == 2 and "sk-private" not in listing.text
        assert http.get(feed).status_code == http.delete(feed).status_code == 401
        page = http.get(feed, headers={"accept": "text/html"})
        assert str(page.url) == f"{url}{feed}/ui" and "<title>" in page.text
        assert http.get(page.url.join("ui/main.js")).status_code == 200
