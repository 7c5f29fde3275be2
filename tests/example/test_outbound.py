import json

import httpx2

from example_app.app import create_app
from example_app.conversation import FOLLOW_UP
from tests.support.asgi import text_of
from tests.support.models import demo_model
from tests.support.servers import serve


async def test_two_step_conversation_shows_in_both_directions():
    app = create_app(demo_model())
    recorder = app.user_middleware[0].kwargs["recorder"]
    with serve(app) as url, httpx2.Client(trust_env=False, timeout=240) as http:
        assert [http.post(url + "/ask", content=body).status_code for body in (" ", "x" * 9999)] == [400, 413]
        reply = http.post(
            url + "/ask", content="What is the capital of France?", headers={"host": "localhost:1"}
        ).json()

    _, answer, follow_up, short = (message["content"] for message in reply["messages"])
    assert answer and follow_up == FOLLOW_UP
    for direction in ("outbound", "inbound"):
        records = await recorder.records(direction=direction, correlation_id=reply["correlation_id"])
        assert [(record.state, text_of(record)) for record in records] == [("completed", answer), ("completed", short)]
        assert json.loads(records[1].request)["messages"] == reply["messages"][:3]
