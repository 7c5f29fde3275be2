"""Realtime, Live and Responses under `run`, through the official SDKs and through aiohttp, which uses no proxy."""

import json
from collections import Counter

from tests.sockets.talks import CALLS
from tests.support.parts import ROOT

OPENAI, GATEWAY = "https://api.openai.com", "https://gateway.corp.example"
PYTHON = f"PYTHONPATH={ROOT}:$PYTHONPATH python"


def test_each_call_is_recorded_once_by_the_proxy_or_a_hook_and_is_played(shell, offline, tmp_path):
    """The proxy only tunnels the gateway."""
    file, talks = tmp_path / "calls.json", ("sh", "-c", f"{PYTHON} -m tests.sockets.talks {OPENAI} {GATEWAY}")
    out, _ = shell.run("--playback", file, "--mode", "record", *talks)
    records = shell.records()
    assert Counter(one.api for one in records) == {"responses": 14, "gemini": 8, "transcription": 2}
    assert {(one.transport, one.state) for one in records} == {("websocket", "completed")}
    assert len(json.loads(file.read_text())["calls"]) == 2 * sum(CALLS.values())

    played, said = offline.run("--playback", file, *talks)
    assert played == out and f"played {len(records)} calls" in said


def test_a_miss_is_not_sent(shell, tmp_path):
    script = f"""
import asyncio
from tests.sockets import talks

for talk in (talks.realtime_talk, talks.live_talk, talks.aiohttp_talk, talks.detected_by_realtime, talks.unread):
    try:
        asyncio.run(talk({OPENAI!r}))
    except Exception:
        print("failed")
"""
    command = f"{PYTHON} {shell.write('script.py', script)}"
    out, said = shell.run("--playback", tmp_path / "calls.json", "sh", "-c", command, code=1)
    assert (out, shell.network.take_seen()) == ("failed\n" * 5, [])
    assert "lacks 5 calls" in said and "when a turn ends" in said and "are not recorded" in said
