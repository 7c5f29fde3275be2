import gc
from types import FunctionType, ModuleType

from tests.support.asgi import call, get, listed, question
from tests.support.servers import eventually


async def written(app):
    """Waits until this worker has nothing left for its shared store."""

    async def is_written():
        return not (await get(app, "/stats?id=none")).json()["recorder"].get("queued")

    await eventually(is_written)


async def send(app, models, text="hi"):
    """One call for each letter, which names its model."""
    for model in models:
        assert (await call(app, body=question(text, model))).status == 200


async def models(app, query=""):
    return "".join(one["model"] for one in sorted(await listed(app, query), key=lambda one: one["started_at"]))


def all_bytes_in(root):
    """The text of every object that it leads to."""
    found, waiting = {}, [root]
    while waiting:
        if id(item := waiting.pop()) not in found and not isinstance(item, type | ModuleType | FunctionType):
            found[id(item)] = item
            waiting += [*gc.get_referents(item), *(list(item) if isinstance(item, dict) else ())]
    texts = (item.encode(errors="replace") if isinstance(item, str) else item for item in found.values())
    return b" ".join(text for text in texts if isinstance(text, bytes))
