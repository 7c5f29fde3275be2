"""What version 1 stored keeps opening, and tables of a later version are left alone.

`version-1.sql.xz` is a dump of a database that the first release with PostgreSQL wrote, and `version-1.json.xz` has
what that release answered. Never make them anew with later code.
"""

import json
import lzma
from pathlib import Path

from tests.media.support import png
from tests.store.support import models, send, written
from tests.support.asgi import FEED, call, get, listed, memory
from tests.support.postgres import all_text, query
from tests.support.servers import eventually


def sample(suffix):
    return lzma.decompress(Path(__file__).with_name(f"version-1.{suffix}.xz").read_bytes()).decode()


def known_part(found, released):
    """Without the keys that later releases added."""
    return [{key: one[key] for key in other} for one, other in zip(found, released, strict=True)]


async def test_version_1_opens_whole_and_takes_more(url, worker):
    query(url, sample("sql"))
    released, app = json.loads(sample("json")), worker()
    assert known_part(await listed(app), released["records"]) == released["records"]
    assert known_part((await get(app, "/runs")).json(), released["runs"]) == released["runs"]
    with_image = next(record["id"] for record in released["records"] if "cause" in record)
    assert (await get(app, f"/{with_image}/media/0")).body == png()
    assert [one["url"] for one in (await get(app, f"/runs/{with_image}")).json()["requests"]] == ["/ask"]
    assert (await get(app, "/stats")).json()["total"]["unread"]["count"] == 1
    await send(app, "z")
    await written(app)
    assert (await models(worker()))[-1] == "z"
    await call(app, "DELETE", FEED)
    assert query(url, "SELECT records, bytes FROM asgi_recorder.store") == [(0, 0)] and "Task" not in all_text(url)


async def test_a_later_version_is_refused_by_a_worker_that_runs_and_by_one_that_starts(url, worker, cli):
    await send(running := worker(), "a")
    await written(running)
    await get(running, "/runs")
    query(url, "INSERT INTO asgi_recorder.migrations (version) VALUES (2)")
    before = all_text(url)
    for app in (running, worker()):
        await send(app, "b")

        async def has_dropped_it(app=app):
            return (await memory(app))["dropped"]["database"] == 1

        await eventually(has_dropped_it)
        assert "later release" in (await memory(app))["database"]["problem"]
        assert (await call(app, "DELETE", FEED)).status == 503
    assert all_text(url) == before
