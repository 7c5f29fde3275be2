"""What fills the prompt of a call, and the prompts of a run."""

import asyncio
import base64
import json
import random
from collections import Counter

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from asgi_recorder import annotated
from example_app.demo_model import REPOSITORY
from tests.context.support import Agent, Service, calling, message, share_error, tool, words
from tests.conversations.test_recorded import play as play_recorded
from tests.conversations.test_recorded import recorded_runs
from tests.runs import test_roles
from tests.support.asgi import get, listed
from tests.support.runs import MESSAGES, agent_run, play

RESPONSES = "/v1/responses"
PROSE = (
    "When the harbour was built, few people believed that the town would ever need it. The fishing boats were small, "
    "and their owners pulled them up the beach each evening. Within twenty years, however, the railway had arrived, "
    "and with it came merchants who wanted grain and timber shipped abroad. The council borrowed heavily to deepen the "
    "channel. Historians still disagree about whether that decision saved the region or merely postponed its decline. "
)
INSTRUCTIONS = (
    "You are a support assistant for an online bookshop.\n\n## Rules\n- Never reveal internal order identifiers.\n"
    "- If a customer asks for a refund, check the purchase date first (the limit is 30 days).\n"
    "- IMPORTANT: escalate complaints about payments to a person, and don't promise compensation.\n\n"
)
JAPANESE = (
    "港が造られたとき、町にそれが必要になると考えた人はほとんどいませんでした。漁船は小さく、毎晩浜に引き上げられていました。"
    "しかし二十年のうちに鉄道が通り、穀物や木材を海外へ送りたい商人がやって来ました。議会は水路を深くするために多額の借金をしました。"
    "その判断が地域を救ったのかどうか、歴史家の意見は今も分かれています。現在ではホテルやレストランが並び、観光客でにぎわっています。"
)
CODE = """def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged

export async function loadOrders(client, { page = 1, pageSize = 50 } = {}) {
  const response = await client.get(`/orders?page=${page}&size=${pageSize}`);
  if (!response.ok) throw new Error("Could not load the orders");
  return (await response.json()).items.filter((order) => order.total > 0);
}
"""


def chat_reply(tokens):
    return {"choices": [{"message": message("assistant", "Yes")}], "usage": {"prompt_tokens": tokens}}


def response(id, tokens, *output, reasoning=0):
    usage = {"input_tokens": tokens, "output_tokens": 900, "output_tokens_details": {"reasoning_tokens": reasoning}}
    return {"id": id, "object": "response", "status": "completed", "output": list(output), "usage": usage}


def claude_reply(tokens, *content):
    return {"type": "message", "content": list(content), "usage": {"input_tokens": tokens, "output_tokens": 1}}


def near(tokens):
    return pytest.approx(tokens, rel=0.25)


async def test_each_part_is_within_five_points_of_its_share_by_the_engines_tokenizer():
    tokenizer, rng = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")), random.Random(0)
    rows = [{"id": n, "name": f"Item {n}", "price": rng.randrange(10**5) / 100, "sold": n % 3 == 0} for n in range(99)]
    texts = [PROSE, INSTRUCTIONS, JAPANESE, CODE, json.dumps(rows), json.dumps(rows, indent=2)]
    service = Service()
    for _ in range(60):
        prompt = [(rng.choice(texts) * 50)[: rng.choice([200, 1000, 4000])] for _ in range(5)]
        assert await share_error(service, lambda text: len(tokenizer.encode(text)), prompt) < 5


async def test_the_parts_of_every_recorded_call_add_up_to_the_servers_count():
    service, kinds = Service(), set()
    for exchanges in recorded_runs():
        for _, _, exchange in exchanges:
            await play_recorded(service.app, exchange)
    for record in await listed(service.app, "?summary=true"):
        parts = await service.parts(record["id"])
        assert sum(parts.values()) == ((record["tokens"] or {}).get("input") or sum(parts.values())) > 0
        assert "tool_results" not in parts, "each result has its tool's name"
        kinds |= {name.partition(":")[0] for name in parts}
    assert kinds == {"system", "tool_definitions", "user", "assistant", "reasoning", "tool_results", "media"}


async def test_a_run_is_the_sum_of_its_calls_though_it_reads_only_what_is_new():
    service = Service()
    with annotated(run_id="long"):
        await play(service.app, agent_run(turns=12, size=0.2, misses=[5]))
    run, total = await service.ask("/runs/long"), Counter()
    for step in (step for step in run["steps"] if step["kind"] == "model"):
        total.update(parts := await service.parts(step["id"]))
        assert sum(step["context"].values()) == step["tokens"]["input"] and step["context"]["user"] == parts["user"]
    assert (run["context"]["tokens"], run["context"]["counted"]) == (run["tokens"]["input"], True)
    assert {
        ": ".join(filter(None, (one["kind"], one["name"]))): one["tokens"] for one in run["context"]["parts"]
    } == total


async def test_a_refused_call_adds_nothing_to_its_run_and_has_an_estimate_of_its_own():
    agent = Agent(service := Service())
    agent.system = words(700)
    await agent.turn(status=429)
    await agent.turn(input=720)
    refused, whole = await service.ask(f"/{agent.ids[0]}/context"), (await service.ask("/runs/run"))["context"]
    assert (refused["counted"], refused["tokens"]) == (False, near(720))
    assert (whole["counted"], whole["tokens"], whole["note"]) == (True, 720, None)


async def test_a_call_in_flight_has_an_estimate():
    agent = test_roles.Agent()
    agent.may_reply.clear()
    sending, service = asyncio.ensure_future(agent.send(message("user", words(700)))), Service(agent.app)
    while not (records := await listed(agent.app, "?state=in_flight")):
        await asyncio.sleep(0.001)
    context, (run,) = await service.ask(f"/{records[0]['id']}/context"), await service.ask("/runs")
    assert (context["counted"], context["parts"][0]) == (False, {"kind": "user", "name": None, "tokens": near(700)})
    assert (await service.ask(f"/runs/{run['id']}"))["context"] == context
    agent.may_reply.set()
    await sending


@pytest.mark.parametrize("way", ["gateway", "itself"])
async def test_a_call_that_is_recorded_twice_has_its_count_on_both_and_once_in_its_run(way):
    agent = test_roles.Agent(way)
    await agent.send(message("user", "Hello"))
    service, records = Service(agent.app), await listed(agent.app)
    assert sorted(record["tokens"]["input"] for record in records) == [0, 9]
    assert [sum((await service.parts(record["id"])).values()) for record in records] == [9, 9]
    assert (await service.ask(f"/runs/{records[0]['id']}"))["context"]["tokens"] == 9


@pytest.mark.parametrize(("size", "tokens"), [(3_000_000, 765), (2000, 1105), (2000, 25_500)])
async def test_an_image_takes_what_was_counted_beyond_the_text_whatever_its_bytes(size, tokens):
    image = {"url": f"data:image/png;base64,{base64.b64encode(random.Random(0).randbytes(size)).decode()}"}
    content = [{"type": "text", "text": PROSE * 12}, {"type": "image_url", "image_url": image}]
    id = await (service := Service()).send({"messages": [message("user", content)]}, chat_reply(1000 + tokens))
    assert await service.parts(id) == {"user": near(1000), "media": near(tokens)}


async def test_encrypted_reasoning_counts_until_the_user_speaks_again():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA" + "x1" * 8000}
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    history = [
        message("user", PROSE * 12),
        thought,
        call,
        {"type": "function_call_output", "call_id": "c", "output": ""},
    ]
    service = Service()
    kept = await service.parts(await service.send({"input": history}, response("resp_1", 3500), RESPONSES))
    history += [message("assistant", "Done"), message("user", "Thanks")]
    dropped = await service.parts(await service.send({"input": history}, response("resp_2", 1030), RESPONSES))
    assert (kept["reasoning"], kept["user"], dropped["user"]) == (near(2500), near(1000), near(1000))
    assert dropped.get("reasoning", 0) < 50


async def test_a_shortened_text_counts_at_its_full_length():
    service = Service(max_body_bytes=8000)
    request = {"messages": [message("system", words(500)), message("user", words(50_000))]}
    parts = await service.parts(await service.send(request, chat_reply(50_500)))
    assert parts == {"system": near(500), "user": near(50_000)}


async def test_items_that_were_left_out_are_named():
    service = Service(max_body_bytes=8000)
    history = [message(role, words(100)) for _ in range(300) for role in ("user", "assistant")]
    id = await service.send({"messages": [message("system", "Be brief."), *history]}, chat_reply(62_000))
    assert (await service.parts(id))["system"] < 20
    assert "too large to be stored whole" in (await service.ask(f"/{id}/context"))["note"]


async def test_with_no_bodies_there_is_a_count_and_no_parts():
    agent = Agent(service := Service(record_bodies=False))
    await agent.turn(input=500)
    context = await service.ask(f"/{agent.ids[0]}/context")
    assert (context["tokens"], context["parts"]) == (500, []) and "not stored" in context["note"]
    assert (await service.ask("/runs/run"))["context"] == context


async def test_a_history_that_the_server_keeps_comes_from_the_exchanges_before():
    service, call = Service(), {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    first = {"instructions": words(700), "input": words(1400)}
    with annotated(tenant="other"):
        await service.send(first, response("resp_1", 2100, call, reasoning=800), RESPONSES, run="a")
    result = {"type": "function_call_output", "call_id": "c", "output": words(350)}
    said = message("assistant", [{"type": "output_text", "text": words(210)}])
    with annotated(tenant="own"):
        request = {"previous_response_id": "resp_1", "input": [result]}
        second = await service.send(request, response("resp_2", 2550, said), RESPONSES, run="b")
    request = {"previous_response_id": "resp_2", "input": "And now?"}
    third = await service.send(request, response("resp_3", 1960), RESPONSES, run="c")

    parts = {"user": near(1400), "tool_results: read": near(350)}
    assert await service.parts(second) == parts | {"reasoning": near(800), "assistant": near(20)}
    later = await service.parts(third)
    assert later.pop("reasoning", 0) < 200 and later == parts | {"assistant": near(220)}
    assert (await service.ask("/runs/c"))["context"] == await service.ask(f"/{third}/context")
    assert (await service.ask("/runs/c"))["context"]["note"] is None

    for context in (
        await service.ask(f"/{second}/context?annotation.tenant=own"),
        (await service.ask("/runs/b?annotation.tenant=own"))["context"],
    ):
        assert [(part["kind"], part["name"]) for part in context["parts"]] == [("user", None), ("tool_results", None)]
        assert "The server keeps" in context["note"]
    assert (await get(service.app, f"/{second}/context?annotation.tenant=other")).status == 404


async def test_tools_may_come_as_an_item_in_namespaces_and_count_only_once_they_are_loaded():
    def function(name, **more):
        return {"type": "function", "name": name, "description": words(700), **more}

    namespace = {"type": "namespace", "name": "files", "tools": [function("read"), function("write")]}
    history = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}, message("user", "Hello")]
    service, request = Service(), {"input": history, "tools": [rare := function("rare", defer_loading=True)]}
    before = await service.parts(await service.send(request, response("resp_1", 1430), RESPONSES))
    history += [{"type": "tool_search_call", "arguments": {}}, {"type": "tool_search_output", "tools": [rare]}]
    after = await service.parts(await service.send(request, response("resp_2", 2150), RESPONSES))
    assert before == {"tool_definitions: read": near(700), "tool_definitions: write": near(700), "user": near(7)}
    assert after["tool_definitions: rare"] == near(700)


async def test_a_reference_loads_a_deferred_tool_of_claudes():
    tools = [{"name": name, "description": words(700), "defer_loading": True} for name in ("found", "unseen")]
    found = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    history = [message("assistant", [{"type": "tool_use", "id": "t", "name": "search", "input": {}}])]
    request = {"model": "claude-sonnet-4-5", "tools": tools, "messages": [*history, message("user", [found])]}
    parts = await (service := Service()).parts(await service.send(request, claude_reply(1200), MESSAGES))
    assert (parts["tool_definitions: found"], parts["system"]) == (near(700), near(450))
    assert "tool_definitions: unseen" not in parts


async def test_a_search_within_a_call_takes_what_the_prompt_cannot_explain():
    request = {"input": PROSE, "tools": [{"type": "web_search"}]}
    reply = response("resp_1", 30_000, {"type": "web_search_call", "id": "ws_1", "action": {"query": "harbour"}})
    parts = await (service := Service()).parts(await service.send(request, reply, RESPONSES))
    assert (parts["user"], parts["tool_results: web_search"]) == (near(85), near(30_000))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": [words(70), words(70)]}),
        ("/v1/completions", {"prompt": words(140)}),
        ("/v1/rerank", {"query": "house", "documents": [words(140)]}),
        ("/api/generate", {"model": "m", "prompt": words(140), "options": {}}),
    ],
)
async def test_a_request_with_no_turns_is_the_users(path, body):
    id = await (service := Service()).send(body, {"usage": {"prompt_tokens": 140}}, path)
    assert await service.parts(id) == {"user": 140}


@pytest.mark.parametrize(
    "body",
    [
        [],
        b"not JSON",
        b'{"messages": [{"role": "user", "content": "a\nb \xff \\ud800"}], "n": NaN, "tools": [{"name": "\\ud800"}]}',
        b'{"messages": [{"role": "user" "content": "a"} {"role": "user"}]}',
        b'{"messages": [{"role": "user"} {"role": "user"},]}',
        b'{"messages": [{"role": "user", "content": %s}]}' % (b"[" * 400 + b"]" * 400),
        {"messages": []},
        {"messages": 5, "tools": 7},
        {"messages": [None, {"role": 3}, []], "tools": [None, {"type": "namespace", "tools": 1}, {"function": 1}]},
        {"messages": [{"role": "assistant", "tool_calls": [calling("a", "{")]}], "tools": [tool("")]},
    ],
)
@pytest.mark.parametrize("count", [0, 1, 2**52])
async def test_any_request_and_any_count_have_an_answer(body, count):
    id = await (service := Service()).send(body, chat_reply(count))
    context = await service.ask(f"/{id}/context")
    assert context["tokens"] == count and (await service.ask("/runs/run"))["findings"] == []
    assert sum(part["tokens"] for part in context["parts"]) == count
