import asyncio
import json
import re

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asgi_recorder import Record, RecorderMiddleware
from asgi_recorder._exports.figures import cached_share, dollars
from tests.cli.support import terminal, write_records
from tests.outputs.test_prometheus import scrape, total
from tests.support.asgi import CHAT, chat_reply, host, question, recorded, shut_down
from tests.support.runs import MODEL, Exchange, play, provider
from tests.support.servers import serve, wait_until

# 50 turns of 232,000 tokens. By Anthropic's own `input_tokens` they are 450.
USAGE = {"input_tokens": 9, "cache_read_input_tokens": 230_000, "cache_creation_input_tokens": 1991, "output_tokens": 8}
TOKENS = {"input": 232_000, "output": 8, "cached": 230_000, "cache_write": 1991, "reasoning": None}
PRICES = {"claude-*": {"input": 3, "output": 15, "cached": 0.3, "cache_write": 3.75}}
COST = (9 * 3 + 230_000 * 0.3 + 1991 * 3.75 + 8 * 15) / 1e6


@pytest.fixture(scope="module")
def run():
    spans, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    reply = json.dumps({"type": "message", "content": [], "stop_reason": "end_turn", "usage": USAGE}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_TRACER_PROVIDER", tracing)
        recorder, app = recorded(provider, metrics=True, otel=True, prices=PRICES)
        asyncio.run(play(app, [Exchange(question("Fix the failing test", MODEL), reply, TOKENS, [])] * 50))
        asyncio.run(shut_down(RecorderMiddleware(host(), recorder=recorder)))
    with serve(app, lifespan="off") as url:
        yield app, url, spans.get_finished_spans()


def sum_of(pattern, text):
    return sum(int(number.replace(",", "")) for number in re.findall(pattern, text))


def test_cached_input_counts_in_every_command(cli, run):
    def output(*arguments):
        return cli(*arguments, "--url", run[1]).out

    stats = json.loads(output("stats"))["total"]
    assert (stats["input_tokens"], stats["cached_tokens"], stats["unpriced"]) == (11_600_000, 11_500_000, 0)
    assert (stats["cache_write_tokens"], stats["cost"]) == (99_550, pytest.approx(50 * COST))
    assert re.search(r" 11,600,000 .* 11,500,000 +99% +99,550 +\$3\.83 ", output("stats", "--text"), re.DOTALL)
    assert sum_of(r" ([\d,]+) +99% +8 +\$0\.0766 ", output("list", "--text")) == 11_600_000
    assert sum_of(r"([\d,]+) input \(99% cached\)", output("export", "--format", "markdown")) == 11_600_000
    entries = json.loads(output("export", "--format", "har"))["log"]["entries"]
    assert sum(entry["_record"]["tokens"]["input"] for entry in entries) == 11_600_000
    facts = r"Tokens +232,000 input \(99% cached\), 8 output\nCache +230,000 read, 1,991 written\nCost +\$0\.0766\n"
    assert re.search(facts, output("show", "last", "--text"))


def test_cached_input_counts_in_tail(run):
    with terminal("tail", "--include-existing", "--url", run[1], columns=120) as screen:
        wait_until(lambda: screen.text.count("\n") > 50, 60)
    assert sum_of(r" ([\d,]+) +99% +8 +\$0\.0766 ", screen.text) == 11_600_000


async def test_cached_input_counts_in_metrics_and_spans(run):
    app, _, spans = run
    found = await scrape(app)
    assert total(found, "asgi_recorder_tokens_total", type="input") == 11_600_000
    assert total(found, "asgi_recorder_tokens_total") == 11_600_400
    names = ("cached_tokens", "cache_write_tokens", "cost_dollars", "unpriced")
    figures = [total(found, f"asgi_recorder_{name}_total", model=MODEL) for name in names]
    assert figures == [11_500_000, 99_550, pytest.approx(50 * COST), 0]
    names = ("input_tokens", "cache_read.input_tokens", "cache_write.input_tokens")
    sums = [sum(span.attributes[f"gen_ai.usage.{name}"] for span in spans) for name in names]
    assert sums == [11_600_000, 11_500_000, 99_550]
    assert spans[0].attributes["asgi_recorder.cost"] == pytest.approx(COST)


def test_cached_input_counts_in_a_replays_comparison(cli, tmp_path):
    record = Record(id="r", url=CHAT, api="chat", request=question().decode(), tokens=TOKENS, cost=COST)
    file = write_records(tmp_path / "f", record)
    usage = {"prompt_tokens": 232_000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
    with serve(host(json.dumps(json.loads(chat_reply()) | {"usage": usage}).encode())) as url:
        text, (line,) = cli("replay", file, "--to", url, "--text").out, cli("replay", file, "--to", url).lines
    assert re.search(r"tokens in +232,000 +232,000 *\ncached +99% +0% *\n.*\ncost +\$0\.0766 *\n", text)
    assert (line["recorded"]["tokens"], line["replayed"]["cost"]) == (TOKENS, None)


@pytest.mark.parametrize("command", ["list", "stats", "show last"])
def test_cost_and_share_fit_80_columns(run, command):
    with terminal(*command.split(), "--url", run[1], columns=80) as screen:
        assert screen.finish() == 0
    assert max(map(len, screen.text.splitlines())) <= 80
    assert all(words in screen.text for words in ("99%", "$3.83" if command == "stats" else "$0.0766"))
    # Whether a list has room for its counts depends on the length of the ids, which earlier tests have numbered.
    assert command == "list" or ("11,600,000" if command == "stats" else "232,000") in screen.text


def test_a_total_says_what_it_leaves_out_and_unknown_is_never_0(cli, tmp_path):
    file = write_records(
        tmp_path / "f",
        Record(id="priced", model="a", status_code=200, tokens=TOKENS, cost=0.0000042),
        Record(id="unknown", model="b", status_code=200, tokens=TOKENS),
        Record(id="uncounted", model="b", status_code=200),
        Record(id="refused", model="b", status_code=429, state="failed"),
        Record(id="fetched again", model="b", status_code=200, tokens=dict.fromkeys(TOKENS, 0)),
        Record(id="running", model="b", state="in_flight"),
    )
    (stats,) = cli("stats", "--file", file).lines
    assert [(row["cost"], row["unpriced"]) for row in stats["models"]] == [(0.0000042, 0), (None, 2)]
    out = cli("stats", "--file", file, "--text").out
    assert "Total cost: at least $0.0000042, with 2 records not priced in full." in out
    assert re.search(r"^b .* \? +2$", out, re.MULTILINE)
    assert "unknown: 2 records with no price" in cli("stats", "--file", file, "--text", "--model", "b").out
    rows = cli("list", "--file", file, "--text").out.splitlines()[1:]
    assert [re.findall(r"\$\S+|\?", row) for row in rows] == [["$0.0000042"], ["?"], ["?"], [], [], []]
    assert re.search("^Cost +unknown$", cli("show", "unknown", "--file", file, "--text").out, re.MULTILINE)


@pytest.mark.parametrize("tokens", [{"input": "9", "cached": -1, "output": [1]}, {"input": 0, "cached": 5}, {}])
@pytest.mark.parametrize("command", ["list --text", "stats --text", "show last --text", "export --format markdown"])
def test_counts_of_any_type_are_no_crash(cli, tmp_path, command, tokens):
    file = write_records(tmp_path / "f", Record(id="r", tokens=tokens, cost=-1.0))
    result = cli(*command.split(), "--file", file)
    assert (result.code, result.err) == (0, "") and "$" not in result.out


def test_a_refusal_shows_its_headers_and_reads_back_from_har(cli, tmp_path):
    headers = {"retry-after": "20", "x-ratelimit-remaining-tokens": "0", "x-request-id": "req_1"}
    fields = {"status_code": 429, "state": "failed", "error": "{}", "reply_headers": headers, "run_id": "night"}
    file = write_records(tmp_path / "f", record := Record(id="r", url="/v1/x", request="{}", **fields))
    for command in ("show r --text", "export --format markdown"):
        out = cli(*command.split(), "--file", file).out
        assert all(f"{name}: {value}" in out for name, value in headers.items()) and re.search("Run.* `?night", out)
    cli("export", "--file", file, "-o", tmp_path / "f.har")
    (entry,) = json.loads((tmp_path / "f.har").read_text())["log"]["entries"]
    assert headers.items() <= {pair["name"]: pair["value"] for pair in entry["response"]["headers"]}.items()
    assert cli("list", "--file", tmp_path / "f.har").lines == [record.to_dict()]


def test_figures_as_people_read_them():
    costs = [None, 0, 0.00000012, 0.000234567, 0.0999999, 0.5, 0.9999, 12.345, 1234.5]
    shown = ["", "$0.00", "$0.00000012", "$0.000235", "$0.10", "$0.50", "$1.00", "$12.35", "$1,234.50"]
    assert list(map(dollars, costs)) == shown
    shares = [cached_share({"input": 1000, "cached": cached}) for cached in (None, 0, 1, 504, 999, 1000)]
    assert shares == ["", "0%", "<1%", "50%", "99%", "100%"]
