"""What is found in a run, what is not, and what it is said to have wasted."""

import json
from collections import Counter

import pytest

from asgi_recorder import Record, annotated
from tests.cli.support import write_database
from tests.context.support import PRICES, Agent, Service, calling, tool, words
from tests.conversations.test_recorded import play as play_recorded
from tests.conversations.test_recorded import recorded_runs
from tests.runs import test_roles
from tests.support.asgi import get
from tests.support.runs import START, agent_run, play


def dollars(input=0, cached=0, output=0):
    return pytest.approx((3 * input + 0.3 * cached + 15 * output) / 1e6)


async def test_eight_identical_calls_are_one_loop_that_wasted_seven():
    agent = Agent(service := Service())
    for arguments in ['{"a": 1, "b": 2}', '{"b":2,"a":1}'] * 4:
        await agent.turn(calling("search", arguments), result="Nothing", input=1000)
    await agent.turn()
    run = await service.ask("/runs/run")
    (found,) = run["findings"]
    assert (found["kind"], found["id"], found["count"], found["tokens"]) == ("loop", agent.ids[2], 8, 7 * 1020)
    assert found["cost"] == dollars(7000, output=140) and "search was called 8 times" in found["message"]
    assert [(one["name"], one["called_by"]) for one in run["steps"] if one["key"] == found["step"]] == [
        ("search", agent.ids[2])
    ]


@pytest.mark.parametrize(
    ("turns", "is_loop"),
    [
        ("a1x a1x a1x", True),
        ("a1x a1x", False),
        ("a1x a1y a1z a1x", False),  # polling that gets a new result
        ("a1x a2x a3x", False),
        ("a1x b1x a1x b1x a1x", False),
        ("a1x a1x answer a1x", False),
        ("a1x refused refused a1x refused", False),
        ("a1x refused a1x refused a1x", True),
    ],
)
async def test_a_loop_has_one_tool_and_the_same_arguments_and_result_three_times_in_a_row(turns, is_loop):
    agent = Agent(Service())
    for turn in [*turns.split(), "answer"]:
        calls = [calling(turn[0], json.dumps({"n": turn[1]}))] if len(turn) == 3 else []
        await agent.turn(*calls, result=turn[2], status=429 if turn == "refused" else 200)
    assert [one["kind"] for one in await agent.findings()] == ["loop"] * is_loop


async def test_asking_again_for_the_same_turn_is_no_loop():
    agent = Agent(Service())
    await agent.turn(calling("search"))
    for _ in range(4):
        await agent.turn(calling("search"))
        del agent.history[-2:]
    assert await agent.findings() == []


@pytest.mark.parametrize("way", ["direct", "gateway", "itself"])
async def test_a_loop_is_found_once_where_each_call_is_recorded_twice(way):
    agent, history = test_roles.Agent(way, prices=PRICES), [test_roles.user("Hello")]
    for _ in range(5):
        history += [reply := await agent.send(*history, calls="ls"), test_roles.result(reply)]
    (found,) = (await Service(agent.app).ask("/findings"))["findings"]
    assert (found["kind"], found["count"], found["tokens"], found["cost"]) == ("loop", 4, 27, dollars(27))


async def test_the_time_that_codex_adds_to_a_result_does_not_hide_a_loop():
    agent = Agent(Service())
    for number in range(4):
        output = f'{{"chunk_id":"bc6a5{number}","wall_time_seconds":0.00{number},"exit_code":0,"output":"no"}}'
        await agent.turn(calling("exec"), result=f"Script completed\nWall time 0.{number} seconds\nOutput:\n{output}")
    assert [one["kind"] for one in await agent.findings()] == ["loop"]


async def with_a_clock(service, calls=4, **options):
    agent = Agent(service, **options)
    for minute in range(calls):
        agent.system = f"The time is 10:0{minute}."
        await agent.turn(input=5000 + 100 * minute, cached=0)
    return agent


async def test_misses_with_one_reason_are_one_finding_that_costs_what_hits_would_have_saved():
    agent = await with_a_clock(Service())
    (found,) = await agent.findings()
    assert (found["kind"], found["id"], found["count"], found["tokens"]) == ("cache_miss", agent.ids[1], 3, 15_300)
    assert found["cost"] == dollars(15_300, cached=-15_300) and "a clock" in found["message"]


async def test_a_hit_and_a_miss_with_no_reason_are_no_findings():
    agent = Agent(service := Service())
    for cached in (0, 5000, 0):
        await agent.turn(input=5000, cached=cached)
    assert (await service.ask("/runs/run"))["misses"] == 1 and await agent.findings() == []


@pytest.mark.parametrize(("options", "rate"), [({"prices": None, "cost": True}, 3.45), ({"prices": None}, None)])
async def test_a_miss_is_priced_by_the_list_and_with_the_write_that_it_caused(options, rate):
    service, exchanges = Service(**options), list(agent_run(turns=4, misses=[2]))
    with annotated(run_id="run"):
        await play(service.app, exchanges)
    (found,) = (await service.ask("/runs/run"))["findings"]
    assert found["tokens"] == exchanges[1].tokens["input"]
    assert found["cost"] == (rate and pytest.approx(found["tokens"] * rate / 1e6))


async def test_a_reader_with_other_prices_uses_those_that_priced_the_record(tmp_path):
    found = await (await with_a_clock(Service(database=tmp_path / "records.db"))).findings()
    other = Service(prices={"*": {"input": 99, "output": 99}}, database=tmp_path / "records.db")
    assert (await other.ask("/runs/run"))["findings"] == found and found[0]["cost"]


@pytest.mark.parametrize(("rest", "size", "is_large"), [(7000, 7000, True), (700, 7000, False), (28_000, 7000, False)])
async def test_a_large_result_is_found_once_with_all_the_calls_that_sent_it(rest, size, is_large):
    agent = Agent(service := Service())
    agent.system = words(rest)
    await agent.turn(calling("list"), calling("read"), result="a.txt", input=rest + 20)
    agent.history[-1]["content"] = words(size)
    for number in range(3):
        await agent.turn(input=rest + size + 200, cached=rest + size + 200 if number else rest + 20)
    run = await service.ask("/runs/run")
    assert [one["kind"] for one in run["findings"]] == ["large_result"] * is_large
    for found in run["findings"]:
        assert (found["id"], found["step"], found["count"]) == (agent.ids[1], f"{agent.ids[0]}/1", 3)
        assert found["tokens"] == pytest.approx(3 * size, rel=0.02) and "One result of read" in found["message"]
        assert found["cost"] == pytest.approx(size * (3 + 2 * 0.3) / 1e6, rel=0.02)


@pytest.mark.parametrize("query", ["", "?since=1h", "?model=m"])
async def test_a_conversation_that_spans_runs_has_each_finding_in_the_run_where_it_arose(query):
    agent = Agent(service := Service())
    for number in range(4):
        agent.run, agent.system = f"request-{number}", f"The time is 10:0{number // 3}."
        calls, input = [calling("read")] * (number == 0), 14_000 if number else 20
        await agent.turn(*calls, result=words(14_000), input=input, cached=0 if number == 3 else input)
    found = (await service.ask(f"/findings{query}"))["findings"]
    assert {(one["kind"], one["run"]) for one in found} == {("large_result", "request-1"), ("cache_miss", "request-3")}


@pytest.mark.parametrize(("calls", "size", "is_found"), [(5, 700, True), (4, 700, False), (5, 70, False)])
async def test_unused_tools_take_over_a_quarter_of_the_input_of_five_calls(calls, size, is_found):
    agent = Agent(service := Service(), [tool("used", words(700)), tool("idle", words(size)), tool("spare")])
    await agent.turn(status=429)
    for number in range(calls):
        await agent.turn(*[calling("used")] * (number == calls - 1))
    run = await service.ask("/runs/run")
    assert [one["kind"] for one in run["findings"]] == ["unused_tools"] * is_found
    for found in run["findings"]:
        tokens = sum(part["tokens"] for part in run["context"]["parts"] if part["name"] in ("idle", "spare"))
        assert (found["tokens"], found["cost"]) == (tokens, dollars(tokens))
        assert found["message"].startswith("2 of 3 tools") and found["message"].endswith(": idle, spare.")


async def test_a_tool_is_not_called_unused_where_a_filter_hides_a_part_of_the_run():
    agent = Agent(service := Service(), [tool("rare", words(700))])
    for number in range(6):
        with annotated(tenant="own" if number < 5 else "other"):
            await agent.turn(*[calling("rare")] * (number == 5))
    assert (await service.ask("/runs/run?annotation.tenant=own"))["findings"] == []


@pytest.mark.parametrize("record_bodies", [True, False])
async def test_a_reply_that_ends_at_its_limit_is_found(record_bodies):
    agent = Agent(Service(record_bodies=record_bodies))
    for finish in ("stop", "length"):
        await agent.turn(finish=finish, input=100, max_tokens=20)
    (found,) = await agent.findings()
    assert (found["kind"], found["id"], found["cost"]) == ("cut_off", agent.ids[1], dollars(100, output=20))
    assert "20" in found["message"]


async def test_a_probe_for_one_token_is_not_cut_off():
    await (agent := Agent(Service())).turn(finish="length", max_tokens=1)
    assert await agent.findings() == []


async def test_the_findings_that_wasted_most_come_from_the_dearest_runs_that_match():
    service = Service()
    for run, input in (("small", 100), ("large", 9000), ("middle", 5000), ("fine", 99_000)):
        with annotated(tenant=run):
            await Agent(service, run=run).turn(finish="stop" if run == "fine" else "length", input=input)
    top = await service.ask("/findings?limit=2")
    assert ([one["run"] for one in top["findings"]], top["runs"], top["complete"]) == (["large", "middle"], 3, True)
    (own,) = (await service.ask("/findings?annotation.tenant=small"))["findings"]
    run = await service.ask("/runs/small")
    assert own == run["findings"][0] | {"run": "small", "title": run["title"]}
    assert (await get(service.app, f"/findings?before={own['id']}")).status == 400


async def test_among_many_calls_it_looks_at_the_runs_of_the_dearest_and_says_so(tmp_path):
    records = [
        Record(id=f"r-{n}", model="m", api="chat", started_at=START + n, cost=n / 1000, finish_reason="length")
        for n in range(4100)
    ]
    write_database(tmp_path / "records.db", *records)
    found = await Service(database=tmp_path / "records.db").ask("/findings?limit=1")
    assert ([one["id"] for one in found["findings"]], found["complete"]) == (["r-4099"], False)


async def test_a_confined_reader_gets_no_finding_of_another_tenant_in_a_shared_run():
    service = Service(authorize=lambda request: request.query_params.get("annotation.tenant") == "own")
    agent = Agent(service)
    for tenant in ("own", "other", "other", "other", "other", "own"):
        with annotated(tenant=tenant):
            await agent.turn(*[calling("secret")] * (tenant == "other"), finish="length", model=tenant)
        agent.history = agent.history if tenant == "other" and len(agent.ids) < 5 else Agent(service).history
    found = await service.ask("/findings?annotation.tenant=own")
    assert [(one["kind"], one["count"]) for one in found["findings"]] == [("cut_off", 2)]
    assert "secret" not in json.dumps(await service.ask("/runs/run?annotation.tenant=own"))
    assert (await get(service.app, "/findings")).status == (await get(service.app, "/x/context")).status == 403


async def test_recorded_traffic_has_few_findings():
    service = Service()
    for exchanges in recorded_runs():
        for _, _, exchange in exchanges:
            await play_recorded(service.app, exchange)
    kinds = Counter()
    for run in await service.ask("/runs"):
        kinds.update(one["kind"] for one in (await service.ask(f"/runs/{run['id']}"))["findings"])
    assert kinds == {"cache_miss": 4, "cut_off": 2}
