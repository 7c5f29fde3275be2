"""Matching is strict about meaning, and about nothing else."""

import contextlib
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx2
import openai
import pytest

from asgi_recorder import PlaybackMiss, Recorder, playback
from tests.playback.echo import NOWHERE, say
from tests.support.asgi import CHAT, chat_reply, question

LONG_AGO = datetime(2025, 3, 14, 9, 26, 53).astimezone()


def plays(file, *arguments, ignore=(), **keywords):
    with contextlib.suppress(PlaybackMiss), playback(file, ignore=ignore):
        return say(NOWHERE, *arguments, **keywords)
    return None


def from_production(tmp_path, *texts, at=LONG_AGO):
    """A file of records, each of which says its question back."""
    records = [
        {"id": f"r{number}", "url": CHAT, "status_code": 200, "started_at": at.timestamp() + number}
        | {"request": question(text).decode(), "response": chat_reply(text).decode()}
        for number, text in enumerate(texts)
    ]
    (path := tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def test_calls_match_by_content_in_any_order_and_equal_ones_in_the_order_recorded(echo, file):
    with playback(file, "record"):
        recorded = [
            say(echo.url, text, headers={"authorization": "Bearer one"}) for text in ("count", "a", "b", "count")
        ]
    with playback(file) as calls, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda text: say(NOWHERE, text, path=f"/gateway{CHAT}"), "ba")) == recorded[2:0:-1]
        backwards = '{"messages": [{"content": "count", "role": "user"}], "api_key": "sk-another", "model": "m"}'
        assert httpx2.post(NOWHERE + CHAT, content=backwards).json()["choices"][0]["message"]["content"] == recorded[0]
        assert say(NOWHERE, "count") == recorded[3] != recorded[0]
    assert (len(calls), len(echo.requests)) == (4, 4)
    with pytest.raises(PlaybackMiss, match="more often than was recorded"), playback(file):
        say(NOWHERE, "a"), say(NOWHERE, "a")


SPELLINGS = [
    lambda now: now.isoformat(),
    lambda now: f"{now.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
    lambda now: f"{now:%Y-%m-%d %H:%M}",
    lambda now: f"{now:%A, %B %d, %Y at %I:%M %p}",
    lambda now: f"{now:%a, %d %b %Y %H:%M:%S}",
    lambda now: f"{now:%m/%d/%Y}",
    lambda now: f"{now:%B %Y}",
    lambda now: f"{now + timedelta(days=1):%Y-%m-%d}",
    lambda now: str(int(now.timestamp() * 1000)),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_time_near_the_moment_of_recording_stands_for_this_runs(tmp_path, spell):
    path, now = from_production(tmp_path, f"It is {spell(LONG_AGO)}. Go."), datetime.now().astimezone()
    assert plays(path, f"It is {spell(now)}. Go.").replace(f"{now:%a}", "", 1).endswith(f"{spell(now)[4:]}. Go.")
    assert plays(path, f"It is {spell(LONG_AGO)}. Go.") == f"It is {spell(LONG_AGO)}. Go."
    assert plays(path, f"It is {spell(now + timedelta(days=40, hours=3))}. Go.") is None
    other = from_production(tmp_path, f"It is {spell(LONG_AGO - timedelta(days=400, hours=3))}. Go.")
    assert plays(other, f"It is {spell(now)}. Go.") is None


def test_a_date_in_the_question_counts_also_when_it_is_near(echo, file, tmp_path):
    today = datetime.now().date()
    with playback(file, "record"):
        say(echo.url, f"Rain on {today}?")
    assert plays(file, f"Rain on {today + timedelta(1)}?") is None
    yesterday = datetime.now().astimezone() - timedelta(1)
    path = from_production(tmp_path, f"First, {yesterday:%Y-%m-%d}", f"First, {today}", at=yesterday)
    path.write_text(
        path.read_text().replace("First, ", "On ").replace(f'On {today}\\"}}, \\"fin', 'second\\"}, \\"fin')
    )
    assert plays(path, f"On {today}") == "second"


@pytest.mark.parametrize("stream", [False, True])
def test_a_fresh_value_that_comes_back_in_a_reply_is_this_runs(echo, file, stream):
    def run(url):
        text = f"Job {uuid.uuid4()} in /tmp/pytest-of-ci/pytest-{time.time_ns()}/a.txt, "
        text += f"{uuid.uuid4().hex} /tmp/tmp{uuid.uuid4().hex[:8]}/b at {datetime.now().isoformat()}"
        said = say(url, text, stream=stream)
        assert said == f"You said: {text}"
        history = [{"role": "user", "content": text}, {"role": "assistant", "content": said}]
        assert say(url, [*history, {"role": "user", "content": text[:40]}], stream=stream) == f"You said: {text[:40]}"

    with playback(file, "record"):
        run(echo.url)
    with playback(file):
        run(NOWHERE)


def test_names_that_are_not_fresh_or_not_consistent_count(echo, file):
    one, two, fresh = (uuid.uuid4() for _ in range(3))
    with playback(file, "record"):
        say(echo.url, f"Join {one} and {two}"), say(echo.url, f"Copy {one} to {one}")
        say(echo.url, "Read /tmp/notes_monday.txt"), say(echo.url, f"Of {uuid.uuid5(one, 'a')}")
    changed = [f"Join {two} and {one}", f"Join {fresh} and {fresh}", f"Copy {fresh} to {uuid.uuid4()}"]
    changed += ["Read /tmp/notes_sunday.txt", "Read /tmp/other_monday.txt", f"Of {uuid.uuid5(one, 'b')}"]
    assert [plays(file, text) for text in changed] == [None] * 6
    assert plays(file, f"Copy {fresh} to {fresh}") == f"You said: Copy {fresh} to {fresh}"


def test_parallel_results_may_come_in_any_order_unless_that_says_whose_they_are(echo, file):
    def results(*pairs):
        return [{"role": "tool", "content": text} | ({"tool_call_id": id} if id else {}) for id, text in pairs]

    with playback(file, "record"):
        say(echo.url, results(("a", "1"), ("b", "2"))), say(echo.url, results(("", "1"), ("", "2")))
    assert plays(file, results(("b", "2"), ("a", "1")))
    assert not plays(file, results(("b", "1"), ("a", "2"))) and not plays(file, results(("", "2"), ("", "1")))


def model_says(*parts):
    return {"role": "model", "parts": list(parts)}


@pytest.mark.parametrize(
    ("recorded", "same", "other"),
    [
        ({"content": "", "tool_calls": [1]}, {"content": None, "tool_calls": [1]}, {"content": "a", "tool_calls": [1]}),
        (
            {"input": [{"type": "reasoning", "summary": [], "id": "rs_1", "encrypted_content": "a"}]},
            {"input": [{"type": "reasoning", "summary": [], "id": "rs_2", "encrypted_content": "b"}]},
            {"input": [{"type": "reasoning", "summary": ["c"], "id": "rs_1", "encrypted_content": "a"}]},
        ),
        (
            {"contents": [model_says({"text": "Hel"}), model_says({"text": "lo"}), model_says({"text": ""})]},
            {"contents": [model_says({"text": "Hello"})]},
            {"contents": [model_says({"text": "Hel", "thought": True}, {"text": "lo"})]},
        ),
    ],
)
def test_how_a_reply_was_streamed_does_not_count_when_it_is_sent_back(echo, file, recorded, same, other):
    with playback(file, "record"):
        say(echo.url, "a", earlier=recorded)
    assert plays(file, "a", earlier=same) and not plays(file, "a", earlier=other)


def test_ignore_takes_patterns_and_pointers(echo, file):
    with playback(file, "record"):
        say(echo.url, "Order ORD-11111", user="ada", metadata={"tags": [{"at": 1}]})
    ignore = [r"ORD-\d+", "/user", "/metadata/tags/*/at"]
    assert plays(file, "Order ORD-22222", ignore=ignore, metadata={"tags": [{"at": 2}]}) == "You said: Order ORD-22222"
    assert not plays(file, "Cancel ORD-22222", ignore=ignore, metadata={"tags": [{"at": 2}]})
    with pytest.raises(ValueError, match="no regular expression"):
        playback(file, ignore=["("])
    with pytest.raises(ValueError, match="mode must be"):
        playback(file, "once")


def test_a_miss_shows_the_nearest_call_and_fails_at_once_whatever_is_caught(echo, file, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with playback(file, "record"):
        say(echo.url, "Unrelated"), say(echo.url, "Rain in Oslo?", "You are terse.\nUse metric units.\nBe kind.")
    system = {"role": "system", "content": "You are terse.\nUse imperial units.\nBe kind."}
    with (
        pytest.raises(PlaybackMiss) as raised,
        playback(file) as calls,
        openai.OpenAI(base_url=f"{echo.url}/v1") as model,
        contextlib.suppress(BaseException),
    ):
        model.chat.completions.create(model="m", messages=[system, {"role": "user", "content": "Rain in Oslo?"}])
    lines = str(raised.value).splitlines()
    assert lines[1] == "The nearest is call 2. They first differ at /messages/0/content:"
    assert {"  - Use metric units.", "  + Use imperial units."} <= {*lines} and 'mode="update"' in lines[-1]
    assert len(calls) <= 1 and len(echo.requests) == 2


def test_other_requests_pass_and_a_missing_file_is_a_miss(echo, file):
    with playback(file):
        assert say(echo.url, "a", path="/search") == "You said: a"
        assert httpx2.post(f"{echo.url}/api/chat", json={"messages": [{"content": "b"}]}).status_code == 200
    with pytest.raises(PlaybackMiss, match="does not exist"), playback(file):
        say(echo.url, "a")
    assert len(echo.requests) == 2 and not file.parent.exists()


def test_a_call_that_redact_makes_is_not_sent_either(echo, file):
    with playback(file, "record"):
        say(echo.url, "a")
    recorder = Recorder(redact=lambda record: say(echo.url, "Is this private?") and record)
    with pytest.raises(PlaybackMiss), recorder.playback(file) as calls:
        say(NOWHERE, "a"), len(calls)
    assert len(echo.requests) == 1
