"""The commands, over the records of Interactions, Cohere, Writer and OpenAI's media."""

import sys

import httpx2
import pytest

from asgi_recorder import Recorder, RecorderMiddleware, playback
from asgi_recorder.client import Client
from tests.dialects.provider import MP3, PNG, PROGRAMS, RESULTS, SAID, Sdks, provider, run_all
from tests.support.asgi import FEED
from tests.support.servers import free_port, serve, spawn, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # for variations


class Served:
    def __init__(self, folder):
        self.database, self.app = str(folder / "calls.db"), provider()
        self.recorder = Recorder(cost=True, keep_media=True, allow_local=True, database=self.database)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A service that has answered every program."""
    one = Served(tmp_path_factory.mktemp("calls"))
    app = RecorderMiddleware(one.app, recorder=one.recorder)
    with serve(app) as url:  # its shutdown writes all that waits
        run_all(url)
    with serve(app) as one.url, Client(one.url + FEED) as client:
        one.records = dict(zip(PROGRAMS, client.records(), strict=True))
        yield one


def test_replay_sends_each_form_again_with_its_files(served, cli):
    with serve(other := provider(), lifespan="off") as url:
        result = cli("replay", served.database, "--to", url)
    assert [line["outcome"] for line in result.lines] == ["same"] * len(PROGRAMS)
    assert sorted(other.state.forms, key=repr) == sorted(served.app.state.forms, key=repr) != []


def test_records_with_their_media_are_played(served):
    with playback(served.database):
        assert run_all(f"http://127.0.0.1:{free_port()}") == RESULTS


@pytest.mark.parametrize(
    ("name", "number", "content_type", "content"),
    [
        ("edit", 0, "image/png", PNG),
        ("edit, streamed", 3, "image/png", PNG),
        ("transcription", 0, "audio/mpeg", MP3),
        ("speech", 0, "audio/mpeg", MP3),
        ("speech, streamed", 0, "audio/mpeg", MP3),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_uploads_images_and_speech_can_be_fetched(served, name, number, content_type, content):
    reply = httpx2.get(f"{served.url}{FEED}/{served.records[name].id}/media/{number}", trust_env=False)
    assert (reply.headers["content-type"], reply.content) == (content_type, content)


def test_an_export_has_the_usage_in_its_own_unit_and_the_turns(served, cli):
    text = cli("export", "--file", served.database, "--api", "transcription", "--format", "markdown").out
    assert "seconds: 90" in text and "seconds: 7.5" in text and "call.mp3" in text and SAID in text


def test_a_file_is_priced_later_by_its_own_unit(served, cli, monkeypatch):
    monkeypatch.setenv("ASGI_RECORDER_PRICES", '{"dall-e-2": {"per_image": 0.02}}')
    total = cli("stats", "--file", served.database, "--model", "dall-e-2").lines[0]["total"]
    assert (total["cost"], total["unpriced"]) == (0.04, 0)


def test_speech_through_the_proxy_to_a_recorded_app_costs_once(tmp_path, cli):
    recorder = Recorder(cost=True, database=(database := str(tmp_path / "both.db")))
    speech, port = PROGRAMS["speech"], free_port()
    with serve(RecorderMiddleware(provider(), recorder=recorder), lifespan="off") as url:
        command = sys.executable, "-m", "asgi_recorder", "proxy", url, "--port", str(port), "--database", database
        with spawn(*command, port=port) as proxy, Sdks(proxy.url) as sdks:
            assert speech.run(sdks, speech.model) == MP3
            wait_until(lambda: len(cli("list", "--file", database).lines) == 2)
    assert cli("stats", "--file", database).lines[0]["total"]["cost"] == pytest.approx(speech.cost)
