"""An engine under uvicorn with the recorder on, and the official clients for it."""

import contextlib
import json
from functools import cached_property

import anthropic
import httpx2
import openai
import psutil

from asgi_recorder import RecorderMiddleware
from gguf_engine import create_app
from tests.engine.scripted import say
from tests.support.servers import serve, wait_until

HI = [{"role": "user", "content": "Hi"}]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": CITY}}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Served:
    def __init__(self, url, http):
        self.url = url
        self.http = http

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, http_client=self.http)

    def post(self, path, headers=None, **body):
        return self.http.post(path, json={"model": "m"} | body, headers=headers)

    def answer(self, path, headers=None, **body):
        response = self.post(path, headers, **{"temperature": 0} | body)
        assert response.status_code == 200, response.text[:500]
        return frames(response.text) if body.get("stream") else response.json()

    def chat(self, headers=None, **body):
        return self.answer(CHAT, headers, **{"messages": HI} | body)

    def complete(self, headers=None, **body):
        return self.answer(COMPLETIONS, headers, **{"prompt": "Hi"} | body)

    def refusal(self, path, status=400, **body):
        response = self.post(path, **body)
        assert response.status_code == status, response.text[:500]
        return response.json()["error"]

    @contextlib.contextmanager
    def endless(self, path=COMPLETIONS, **body):
        """Holds a slot of the scripted model until the block ends. Yields the lines after the first."""
        start = {"prompt": "Hi", "logit_bias": say("forever")} if path == COMPLETIONS else {}
        body = {"model": "m", "temperature": 0, "stream": True} | start | body
        with self.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200
            lines = response.iter_lines()
            next(lines)
            yield lines

    def health(self):
        return self.http.get("/health").json()

    def model(self):
        return self.health()["models"][0]

    def states(self):
        return {model["id"]: model["state"] for model in self.health()["models"]}

    def wait_for_queue(self, *, waiting, running):
        wanted = {"waiting": waiting, "running": running}
        wait_until(lambda: wanted.items() <= self.health()["queue"].items())

    def last_record(self):
        [group] = self.http.get("/engines/requests", params={"limit": 1}).json()
        return group["records"][0]

    def last_prompt(self):
        return self.last_record()["annotations"]["prompt"]


@contextlib.contextmanager
def connect(url):
    with httpx2.Client(base_url=url, timeout=200, limits=httpx2.Limits(max_keepalive_connections=0)) as http:
        yield Served(url, http)


@contextlib.contextmanager
def engine(model, **options):
    # One thread, since llama.cpp's threads wait for each other by spinning, which crawls on a busy machine.
    app = create_app(model, **{"threads": 1, "gpu_layers": 0} | options)
    with serve(RecorderMiddleware(app, allow_local=True), lifespan="on") as url, connect(url) as served:
        yield served


def frames(text):
    """The chunks of a chat or completion stream, which must hold unnamed data frames only and end in [DONE]."""
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(chunk.startswith("data: {") and len(chunk.splitlines()) == 1 for chunk in chunks)
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def text_of(reply, index=0):
    """The text of one choice of a chat or a completion, streamed or not."""
    chunks = reply if isinstance(reply, list) else [reply]
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices)


def reasons(reply):
    chunks = reply if isinstance(reply, list) else [reply]
    ends = [(c["index"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"] if c["finish_reason"]]
    return [reason for _, reason in sorted(ends)]


def runners(model, parent=None):
    """The processes, below this one or `parent`, that have the model file loaded."""
    found = []
    for process in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            if str(model) in process.cmdline():
                found += process.children()
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
