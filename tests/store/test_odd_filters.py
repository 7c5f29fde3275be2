"""Filters whose text has a NUL or a lone surrogate find the same records in every store."""

from asgi_recorder import annotated
from tests.support.asgi import get
from tests.tenants.support import ask


async def test_a_filter_finds_its_record_and_no_other(on_each_store):
    app = on_each_store()
    (recorder,) = on_each_store.recorders
    texts = ["plain", "plain\0end", "plain\ud800end", "plain\\end"]
    for text in texts:
        with annotated(user=text, run_id=text, **{text: 1}):
            await ask(recorder, f"<{text}>", model=text)
    for text, record in zip(texts, await recorder.records(), strict=True):
        by_field = [{name: value} for name in ("model", "run_id") for value in (text, [text, "other"])]
        for filters in (*by_field, {"q": f"<{text}>"}, {"annotation": {"user": text}}, {"annotation": {text: 1}}):
            assert [one.id for one in await recorder.records(**filters)] == [record.id], ascii(filters)
    assert (await get(app, "/runs?run_id=plain%00end")).json()[0]["id"] == "plain\0end"
    assert [await recorder.delete(annotation={"user": text}) for text in texts] == [1, 1, 1, 1]
