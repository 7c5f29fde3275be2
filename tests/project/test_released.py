"""What a release offered keeps working, and what it stored keeps opening.

Each release adds its lines to `released/surface.txt`, and none is ever removed. The code of release 5f09e25 made the
other files there, so never make them anew with later code. One recorder wrote `history.jsonl` and a Redis stream
together, and `redis.jsonl` holds the commands that put the stream's keys back. `models.jsonl` is what that release read
from `models.yaml`. The databases' samples and their tests are in `tests/store/sqlite` and `tests/store/postgres`.
"""

import json
from pathlib import Path

from gguf_engine._models.config import read_configs
from tests.project.surface import describe
from tests.support.asgi import call, listed

RELEASED = Path(__file__).with_name("released")


def lines(name):
    return (RELEASED / name).read_text("utf-8").splitlines()


def values(name):
    return [json.loads(line) for line in lines(name)]


def known_part(found, released):
    """Without the keys that later releases added."""
    return {key: found[key] for key in released if key in found}


def assert_has_the_released_records(found):
    released = [
        {key: value for key, value in line.items() if key != "format_version"} for line in values("history.jsonl")
    ]
    assert [known_part(*pair) for pair in zip(found, released, strict=True)] == released


async def test_the_names_keywords_flags_and_routes_remain():
    assert sorted(set(lines("surface.txt")) - await describe()) == []


def test_a_history_file_opens_whole(cli):
    result = cli("list", "--file", RELEASED / "history.jsonl")
    assert (result.code, result.err) == (0, "")
    assert_has_the_released_records(result.lines)


async def test_a_redis_stream_opens_whole_and_takes_more(valkey, worker):
    for command in values("redis.jsonl"):
        valkey.client.execute_command(*command)
    app = worker()
    await call(app)
    *old, new = sorted(await listed(app), key=lambda record: (record["model"] == "m", record["id"]))
    assert_has_the_released_records(old)
    assert new["model"] == "m" and valkey.client.xlen("asgi-recorder:v1:records") == len(old) + 1


def test_a_model_config_means_what_it_meant():
    for config, released in zip(read_configs(RELEASED / "models.yaml"), values("models.jsonl"), strict=True):
        found = json.loads(json.dumps(config.model_dump(warnings=False), default=lambda template: template.source))
        found |= {name: known_part(found[name], released[name]) for name in ("parameters", "template")}
        assert known_part(found, released) == released
