"""The example's agent, played from a recording of the engine. It needs no model.

To record it again, start `python -m example_app`, and run this file with `--playback=record`. If the example is not on
port 8000, give its URL as `EXAMPLE_URL`.
"""

import json
import os

import httpx2
import pytest

from example_app import agent

URL = os.environ.get("EXAMPLE_URL", "http://127.0.0.1:8000")


@pytest.mark.playback
async def test_the_agent_calls_a_failed_tool_again(playback_calls, monkeypatch):
    monkeypatch.setattr(agent, "PAUSE_SECONDS", 0)
    async with httpx2.AsyncClient(base_url=URL, timeout=300, trust_env=False) as client:
        await agent.plan_trip(client, "demo")

    assert [call.finish_reason == "tool_use" for call in playback_calls] == [
        True,
        False,
        True,
        True,
        False,
        True,
        False,
    ]
    messages = json.loads(playback_calls[-1].request)["messages"]
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    tools = [block["name"] for block in blocks if block["type"] == "tool_use"]
    assert tools == ["get_weather", "book_hotel", "book_hotel", "find_train"]
    assert [block["is_error"] for block in blocks if block["type"] == "tool_result"] == [False, True, False, False]
