"""Exchanges recorded from real providers."""

import json
import re

import pytest

from asgi_recorder._apis import OTHER, dialect_for_path, dialect_named, facts
from asgi_recorder._apis.folding.stream import UNKNOWN_KEY
from tests.dialects.streams import feed, fold
from tests.support.parts import ROOT, shared

NAMES = sorted(path.stem for path in (ROOT.parent / "shared" / "traffic").glob("*.json")) or ["absent"]


def at(value, pointer):
    for step in pointer.split("/")[1:]:
        value = value[int(step)] if isinstance(value, list) else value[step.replace("~1", "/").replace("~0", "~")]
    return value


def last_count(response, *names):
    """From the text itself, for a case that does not list it."""
    counts = re.findall(rf'"(?:{"|".join(names)})": ?(\d+)', response)
    return int(counts[-1]) if counts else None


def strings_in(value):
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("name", NAMES)
def test_exchange_gives_its_expected_values(name):
    case = json.loads((shared("traffic") / f"{name}.json").read_text("utf-8"))
    api, body, expect = dialect_for_path(case["path"]).name, case["response"].encode(), case["expect"]
    assert api == case["api"]
    if case["streamed"]:
        folder = fold(api, body)
        reply = folder.reply()
        assert (folder.signals.error is not None) == case.get("expect_error", False)
        assert not folder.truncated
        assert UNKNOWN_KEY not in reply
        assert feed("other", [body]).reply() == reply
    else:
        reply = json.loads(body)
    assert {pointer: at(reply, pointer) for pointer in expect} == expect

    found = facts(dialect_named(api), reply)
    assert found.model == expect.get("/model", next(iter(re.findall(r'"model": ?"([^"]+)"', case["response"])), None))
    for ours, theirs in [("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")]:
        count = expect.get(f"/usage/{ours}", expect.get(f"/usage/{theirs}", last_count(case["response"], ours, theirs)))
        assert (found.usage or {}).get(ours) == count
    if case["request"] and case["status"] == 200:
        request = json.loads(case["request"])
        preview = OTHER.preview(request)
        assert preview and preview in [" ".join(text.split())[:200] for text in strings_in(request)]
