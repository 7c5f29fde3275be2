"""Real SDKs and frameworks against a mock on loopback: each call is recorded once, with no change to their code."""

import json
import os
import subprocess
import sys

import pytest

from tests.hooks.sdks import CASES, TEXT
from tests.support.parts import ROOT

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
}


def test_each_call_is_recorded_once(tmp_path):
    env = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "PYTHON", "XDG_STATE"))}
    env |= dict.fromkeys(KEYS, "none") | OFFLINE | {"HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tests.hooks.sdks"]
    ended = subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if ended.returncode or "asgi-recorder:" in ended.stderr:
        pytest.fail(ended.stderr)
    results = json.loads(ended.stdout.splitlines()[-1])
    assert len(results) == 2 * len(CASES)

    # It closes the stream once it has the stop reason, one event before the end.
    for record in results["litellm_anthropic_sync True"]["records"]:
        record["state"] = record["state"].replace("disconnected", "completed")

    def expected(name, path):
        record = {"url": path, "state": "completed", "streamed": name.endswith("True"), "said": TEXT}
        return {"text": TEXT, "paths": [path], "records": [record | {"asked": True, "input_tokens": 3}]}

    assert {name: seen for name, seen in results.items() if seen != expected(name, "".join(seen["paths"]))} == {}
