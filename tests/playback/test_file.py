"""The file: its modes, what it holds, and the other files that can be played."""

import codecs
import contextlib
import gzip
import json
import random
import uuid
from datetime import datetime
from pathlib import Path

import httpx2
import pytest
import vcr
from starlette.requests import Request
from starlette.responses import Response

from asgi_recorder import PlaybackMiss, Recorder, annotated, playback
from asgi_recorder._recordings import delta
from asgi_recorder._recordings.events import Packer
from tests.playback.echo import NOWHERE, say
from tests.support.asgi import CHAT, get, recorded, shut_down
from tests.support.servers import serve

KEY = "made-up-key-0123456789"


def test_update_sends_only_what_is_new_and_leaves_exactly_this_runs_calls(echo, file):
    with playback(file, "update"):
        say(echo.url, "count"), say(echo.url, "gone")
    with playback(file, "update"):
        assert (say(echo.url, "new"), say(echo.url, "count")) == ("You said: new", "You said: count 1")
    assert len(echo.requests) == 3 and "gone" not in file.read_text()
    with playback(file, "record"):
        assert say(echo.url, "count") == "You said: count 4"
    with playback(file):
        assert say(NOWHERE, "count") == "You said: count 4"


@pytest.mark.parametrize("stream", [False, True])
def test_the_same_run_gives_the_same_file_and_a_changed_line_is_a_changed_line(echo, file, stream):
    def record(rule):
        with playback(file, "record"):
            history = []
            for turn in range(4):
                history.append({"role": "user", "content": f"Turn {turn} of job {job}, which is one of several."})
                system = f"It is {datetime.now()}.\n{'Be brief. ' * 9}\n{rule}\n{'Be kind. ' * 9}"
                history.append({"role": "assistant", "content": say(echo.url, history, system, stream=stream)})
        return file.read_text()

    job = uuid.uuid4()
    first = record("Use metric units.")
    job = uuid.uuid4()
    assert record("Use metric units.") == first and first.count("Be brief") == 9 and first.count("Turn 0 of") <= 4
    assert [line.strip() for line in record("Use imperial units.").splitlines() if "units" in line] == [
        '"Use imperial units.",'
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_that_repeat_their_request_stand_once_and_play_byte_for_byte(file, stream):
    tools = [{"name": f"tool_{number}", "description": f"Does thing {number}. " * 20} for number in range(40)]

    async def provider(scope, receive, send):
        asked = await Request(scope, receive).json()
        whole = json.dumps({"id": f"resp_{asked['input']}", **asked, "output": []}, indent=None if stream else 2)
        body = "".join(f"event: {name}\ndata: {whole}\n\n" for name in "abc") if stream else whole
        await Response(body, media_type="text/event-stream" if stream else "application/json")(scope, receive, send)

    def run(url):
        with httpx2.Client() as client:
            return [client.post(f"{url}/v1/responses", json={"tools": tools, "input": n}).content for n in range(30)]

    with serve(provider, lifespan="off") as url, playback(file, "record"):
        bodies = run(url)
    with playback(file):
        assert run(NOWHERE) == bodies and file.stat().st_size < sum(map(len, bodies)) / 8


def test_it_has_no_credential(echo, file):
    other = "sk-" + "madeup00" * 5
    with playback(file, "record"):
        for stream in (False, True):
            headers = {"authorization": f"Bearer {KEY}", "cookie": "session=made-up-cookie-value"}
            say(echo.url, f"{KEY} and {other}", headers=headers, path=f"{CHAT}?key={KEY}", api_key=KEY, stream=stream)
    text = file.read_text()
    assert not any(secret in text for secret in (KEY, other, "cookie", "127.0.0.1", "madeup00", "0123"))
    with playback(file):
        assert say(NOWHERE, f"{KEY} and {other}", stream=True).startswith("You said: [")


@pytest.mark.parametrize("error", [AssertionError, KeyboardInterrupt])
def test_a_block_that_is_interrupted_leaves_the_file(echo, file, error):
    with playback(file, "record"):
        say(echo.url, "a"), say(echo.url, "b")
    before = file.read_bytes()
    with pytest.raises(error), playback(file, "record"):
        say(echo.url, "a")
        raise error
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_it_reads_as_editors_and_tools_save_it(echo, file):
    with playback(file, "record"):
        say(echo.url, "é\na\nb", stream=True)
    text = file.read_text()
    forms = [codecs.BOM_UTF8 + text.encode(), text.replace("\n", "\r\n").encode(), text.encode("utf-16")]
    for data in (*forms, json.dumps(json.loads(text), sort_keys=True).encode()):
        file.write_bytes(data)
        with playback(file):
            assert say(NOWHERE, "é\na\nb", stream=True) == "You said: é\na\nb"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (' "method"', '<<<<<<< HEAD\n "method"', "line 5: it has a merge conflict"),
        ('"POST",', '"POST"', "line 6: it is not valid JSON"),
        ('"reply"', '"answer"', "line 4: call 1 is damaged: it lacks 'reply'"),
        ('"method"', '"calls_back": 1, "method"', "line 4: call 1 is damaged: it refers to a call"),
        ('"playback_format": 1', '"playback_format": 2', "needs a newer asgi-recorder"),
    ],
)
def test_a_broken_file_gets_its_line_and_recording_mends_it(echo, file, old, new, words):
    with playback(file, "record"):
        say(echo.url, "a")
    file.write_text(file.read_text().replace(old, new))
    for mode in ("play", "update"):
        with pytest.raises(ValueError, match=words):
            playback(file, mode)
    with playback(file, "record"):
        say(echo.url, "a")
    with playback(file):
        assert say(NOWHERE, "a") == "You said: a"


def test_values_and_events_come_back_as_they_were():
    rng, writer, reader = random.Random(0), Packer(), Packer()
    texts = ["", "a", "x" * 70, "one\ntwo\n" + "y" * 70, "one\n" + "y" * 70 + "\nthree\n"]

    def value(depth):
        kind = rng.randrange(6 if depth else 2)
        keys = rng.sample(["a", "b", "$same", "$lines", "$is"], rng.randrange(3))
        if kind < 2:
            return rng.choice([*texts, None, True, 1, [0, 1]])
        return (
            {key: value(depth - 1) for key in keys} if kind < 4 else [value(depth - 1) for _ in range(rng.randrange(5))]
        )

    for _ in range(2000):
        base = value(3)
        new = rng.choice([value(3), base, [value(1), *base, value(2)] if isinstance(base, list) else [base]])
        assert json.dumps(delta.decode(json.loads(json.dumps(delta.encode(new, base))), base)) == json.dumps(new)
        shapes = ['data: {"a":"%s","n":1}\n\n', 'data: {"a": "x", "n": %s}', '"%s']
        stream = [shape % rng.choice(["1", "-2.5", "\\"]) for shape in rng.sample(shapes, 2) for _ in range(4)]
        stream += [json.dumps([value(2), {f"k{at}": "z" * 40 for at in range(rng.randrange(40))}]) for _ in range(2)]
        assert reader.unpack(writer.pack(stream)) == stream


@pytest.mark.parametrize("kind", ["playback", "jsonl", "har", "gzip", "database"])
async def test_a_production_run_plays(echo, tmp_path, kind):
    recorder, app = recorded(database=tmp_path / "database")
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "iVBORw0KGgo" * 99}}]
    asked = [{"role": "user", "content": image}, {"role": "user", "content": "Rain?"}]
    with recorder.capture(), annotated(run_id="bad"):
        say(echo.url, "a"), say(echo.url, asked, stream=True)
    await shut_down(app)
    if kind != "database":
        exported = (await get(app, f"/export?run=bad&format={'jsonl' if kind == 'gzip' else kind}")).body
        (tmp_path / kind).write_bytes(gzip.compress(exported) if kind == "gzip" else exported)
    with playback(tmp_path / kind):
        assert (say(NOWHERE, asked, stream=True), say(NOWHERE, "a")) == ("You said: Rain?", "You said: a")
    if kind != "playback":
        with pytest.raises(ValueError, match="not written over"):
            playback(tmp_path / kind, "record")


def hide(text):
    return text.replace("ada", "[name]")


@pytest.mark.parametrize(
    ("options", "text", "words"),
    [
        ({"record_bodies": False}, "a", "record_bodies=False"),
        ({"max_body_bytes": 300}, "word " * 200, "A limit cut its record"),
        ({"max_body_bytes": 330}, "word " * 45, "A limit cut its reply"),
        ({"redact_text": hide}, "I am ada", "redact_text"),
    ],
)
async def test_a_record_that_was_cut_or_redacted_says_why_it_cannot_play(echo, tmp_path, options, text, words):
    recorder, app = recorded(**options)
    with recorder.capture():
        say(echo.url, text)
    (path := tmp_path / "records.jsonl").write_bytes((await get(app, "/export")).body)
    with pytest.raises(PlaybackMiss, match=words), playback(path):
        say(NOWHERE, text)
    if "redact_text" in options:
        with Recorder(**options).playback(path):
            assert say(NOWHERE, text) == "You said: I am [name]"


@pytest.mark.parametrize("serializer", ["yaml", "json"])
def test_a_cassette_plays(echo, tmp_path, serializer):
    with vcr.use_cassette(str(path := tmp_path / "cassette"), serializer=serializer):
        say(echo.url, "a"), say(echo.url, "é", stream=True), say(echo.url, "b", path="/search")
    with playback(path):
        assert (say(NOWHERE, "é", stream=True), say(NOWHERE, "a")) == ("You said: é", "You said: a")
    with contextlib.suppress(httpx2.HTTPError), pytest.raises(PlaybackMiss), playback(path):
        say(NOWHERE, "b")


def sample_run(url):
    history = [{"role": "user", "content": "It is 2026-12-31. " + "Is it raining in Oslo? " * 4}]
    for stream in (True, False):
        history.append({"role": "assistant", "content": say(url, history, "Be brief.\nBe kind.\n" * 4, stream=stream)})
    return [turn["content"] for turn in history]


def test_a_file_of_format_1_plays():
    """Never record it anew: it stands for the files that users have."""
    with playback(Path(__file__).with_name("format-1.json")):
        question, *replies = sample_run(NOWHERE)
    assert replies == [f"You said: {question}", f"You said: You said: {question}"]
