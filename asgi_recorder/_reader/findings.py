"""The findings that wasted most, among many runs.

No finding wastes more than its run cost. So runs are read dearest first, until the next one is too cheap to matter.
"""

import time

from asgi_recorder._conversations.findings import waste_order
from asgi_recorder._conversations.views import Json
from asgi_recorder._reader.runs import MAX_EXCHANGES, Runs

_DEFAULT_LIMIT, _MAX_LIMIT = 20, 1000
_MAX_RUNS, _MAX_RECORDS = 500, 4000
_SECONDS = 1.5
"""For reading runs, once they are ranked. None is begun after this long."""


async def dearest_findings(runs: Runs, limit: int | None, is_indexing: bool) -> Json:
    dearest = await runs.dearest(_MAX_RUNS + 1, _MAX_RECORDS)
    deadline, limit = time.monotonic() + _SECONDS, min(limit or _DEFAULT_LIMIT, _MAX_LIMIT)
    found, count, is_complete = list[Json](), 0, dearest.is_of_all and not is_indexing
    for totals in dearest.totals:
        if len(found) == limit and (least := found[-1]["cost"]) and least >= (totals["cost"] or 0):
            break
        if count == _MAX_RUNS or time.monotonic() > deadline:
            is_complete = False
            break
        if totals["count"] > MAX_EXCHANGES:
            is_complete = False
            continue
        count += 1
        if run := await runs.run(totals["id"]):
            found += [one | {"run": totals["id"], "title": totals["title"]} for one in run.json["findings"]]
            found = sorted(found, key=waste_order)[:limit]
    return {"findings": found, "runs": count, "complete": is_complete}
