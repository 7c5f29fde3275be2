"""What a reply shows to be billable, by the tables in `billed`, and what it says that it cost."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asgi_recorder._apis import billed
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.billed import Rule, Tier, Unit, Unpriced
from asgi_recorder._apis.content import as_list, member
from asgi_recorder._apis.defaults import counts_in
from asgi_recorder._apis.folding.aws import INVOCATION_METRICS
from asgi_recorder._apis.folding.deltas import as_label, objects
from asgi_recorder._apis.gemini.fold import opened_reply
from asgi_recorder._apis.tokens import Tokens, as_amount, as_count, from_usage

_TICKS = 1e10
"""In a dollar, as xAI counts."""
_MOST_DOLLARS = 1e9
_MAX_DEPTH, _MAX_ITERATIONS = 6, 64
_NAME = re.compile(r"[\w.:/@-]{1,80}", re.ASCII)
_BESIDE_USAGE = tuple({path.partition(".")[0]: None for path in billed.BESIDE_USAGE})
_ENTRIES = (("modality", "tokens"), ("ttl", "inputTokens"), ("type", "count"))
"""The members of an entry of a list: the one that says what is counted, and the count."""
_ADDED = ("toolUse", "promptTokensDetails", "cacheDetails", "tool_use_tokens_by", "input_tokens_by")
_BILLED_BY_PROMPT = re.compile(r"gemini-(?:live-)?[12]\.")
"""Later models are billed for each query of a grounded prompt."""


class Cost(NamedTuple):
    dollars: float | None
    missing: tuple[str, ...] = ()
    """What it leaves out. With any, `dollars` is a lower bound."""


@dataclass
class Line:
    """The work of one model."""

    tokens: Tokens
    model: str = ""
    """Empty for the model of the exchange."""
    units: Counter[str] = field(default_factory=Counter)
    measures: Mapping[str, float] = field(default_factory=dict)
    """By the names in `billed.MEASURES`."""
    usual_unit: str = ""
    """As in `Dialect`."""


@dataclass
class Bill:
    lines: list[Line]
    """The first is that of the model that answered."""
    tiers: dict[str, str] = field(default_factory=dict)
    """Only those that are not the usual ones."""
    missing: list[str] = field(default_factory=list)


def read_bill(dialect: Dialect, reply: Json, tokens: Tokens, measures: Mapping[str, float], model: str) -> Bill:
    main = Line(tokens, measures=measures, usual_unit=dialect.usual_unit)
    reply, bill = opened_reply(reply), Bill([main])
    places = (reply.get("usage"), member(reply.get("x_groq"), "usage"), member(reply.get("meta"), "billed_units"))
    usage = next(filter(None, (*places, reply.get("usageMetadata"), reply.get(INVOCATION_METRICS))), None)
    # Cohere bills fewer tokens than its model reads.
    if units := member(usage, "billed_units") or member(reply.get("meta"), "billed_units"):
        main.tokens = from_usage(counts_in(units) or {}) or tokens
    _read_fields(bill, main, usage, billed.USAGE, "usage.")
    _read_fields(bill, main, {key: reply[key] for key in _BESIDE_USAGE if key in reply}, billed.BESIDE_USAGE)
    _read_iterations(bill, objects(member(usage, "iterations")))
    _read_images(bill, reply)
    _read_tool_calls(bill, reply, model)
    for candidate in objects(reply.get("candidates")):
        _read_grounding(bill, candidate.get("groundingMetadata"), model)
    _read_steps(bill, objects(reply.get("steps")), model)
    for name in measures:
        del main.units[name]
    # Without a breakdown, all of an image model's output is images, and all of a transcriber's input is audio.
    if side := main.usual_unit.partition("_")[0]:
        has_breakdown = member(usage, f"{side}_tokens_details") or member(usage, f"{side}_token_details")
        main.units[main.usual_unit] = main.units[main.usual_unit] if has_breakdown else tokens[side] or 0
    return bill


def measures_in(usage: Any) -> dict[str, float]:
    """Of a record's `usage`, which a file or `redact` may have put anything in."""
    return {name: count for name in billed.MEASURES if (count := as_amount(member(usage, name))) is not None}


def stated_cost(reply: Json) -> Cost | None:
    """As OpenRouter, Vercel, Perplexity and xAI state it. With the user's own key, a gateway states only its fee."""
    usage = reply.get("usage")
    stated = member(usage, "cost")
    cost = _dollars(stated.get("total_cost") if type(stated) is dict else stated)
    if cost is None and (ticks := as_count(member(usage, "cost_in_usd_ticks"))) is not None:
        cost = ticks / _TICKS
    if cost is None or member(usage, "is_byok") is not True:
        return None if cost is None else Cost(cost)
    upstream = _dollars(member(member(usage, "cost_details"), "upstream_inference_cost"))
    return Cost(cost + upstream) if upstream else Cost(cost, ("what the provider bills to your own key",))


def cost_in_headers(headers: Mapping[bytes, bytes]) -> float | None:
    """LiteLLM's, which says 0 where it does not know."""
    if header := headers.get(b"x-litellm-response-cost"):
        with contextlib.suppress(ValueError):
            return _dollars(float(header)) or None
    return None


def named(text: str) -> str:
    """A reason is kept where bodies are not, so it takes only a name from a reply."""
    return text if _NAME.fullmatch(text) else "(unnamed)"


def _dollars(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < _MOST_DOLLARS else None


def _leaves(value: Any, table: dict[str, Rule], path: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """The values that are not empty or zero, each at a path of the table or else at its own."""
    if not value:
        return
    if path in table or not depth or not isinstance(value, dict | list):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, table, path, depth - 1)
    else:
        if value.keys() <= {"modality", "tokenCount"}:
            value = {str(value.get("modality") or "TEXT"): value.get("tokenCount")}
        for label, count in _ENTRIES:
            value = {str(value[label]): value[count]} if value.keys() == {label, count} else value
        for key, item in value.items():
            yield from _leaves(item, table, f"{path}.{key}" if path else key, depth - 1)


def _read_fields(bill: Bill, line: Line, fields: Any, table: dict[str, Rule], prefix: str = "") -> None:
    for path, value in _leaves(fields if type(fields) is dict else None, table):
        rule = table.get(path)
        if isinstance(rule, Tier):
            tier = str(value).lower().removeprefix("on_demand_").removeprefix("traffic_type_")
            if tier not in billed.USUAL_TIERS:
                bill.tiers[rule.name] = named(tier)
        elif isinstance(rule, Unit) and (amount := as_amount(value)) is not None:
            # A gateway may give one count in two spellings. But Gemini's tool results are beside its prompt.
            is_added, count = path.startswith(_ADDED), math.ceil(amount)
            line.units[rule.name] = line.units[rule.name] + count if is_added else max(line.units[rule.name], count)
        elif isinstance(rule, Unpriced):
            bill.missing.append(rule.what)
        elif not isinstance(rule, str):
            bill.missing.append(f"the field {named(prefix + path)}")


def _read_iterations(bill: Bill, iterations: list[Json]) -> None:
    """Anthropic's own counts are those of the model that answered, without its compactions and its advisor."""
    fallback = next((as_label(one.get("model")) for one in iterations if one.get("type") == "fallback_message"), "")
    bill.lines[0].model = fallback
    for iteration in iterations:
        kind, model = as_label(iteration.get("type")), as_label(iteration.get("model"))
        if kind in ("message", "fallback_message"):
            if fallback and model != fallback and iteration.get("output_tokens"):
                bill.missing.append("the attempt of a model that declined")
            continue
        tokens = from_usage(counts_in(iteration) or {}, is_cache_apart=True)
        is_known = kind == "compaction" or (kind == "advisor_message" and model)
        if is_known and tokens and len(bill.lines) <= _MAX_ITERATIONS:
            bill.lines.append(line := Line(tokens, model or fallback))
            counts = {key: value for key, value in iteration.items() if key not in ("type", "model")}
            _read_fields(bill, line, counts, billed.USAGE, "usage.iterations.")
        else:
            bill.missing.append(f"the iteration {named(kind)}")


def _read_images(bill: Bill, reply: Json) -> None:
    """The image tool runs a model of its own, which the Response names among its tools."""
    usage = member(reply.get("tool_usage"), "image_gen")
    tokens = from_usage(counts_in(usage) or {})
    if not tokens or not any(tokens.values()):
        return
    tools = [tool for tool in objects(reply.get("tools")) if tool.get("type") == "image_generation"]
    if not (model := as_label(tools[0].get("model")) if len(tools) == 1 else ""):
        bill.missing.append(billed.IMAGES.what)
        return
    cached = usage.get("cached_tokens_details")
    cached_images, cached_text = (as_count(member(cached, f"cached_{kind}_tokens")) or 0 for kind in ("image", "text"))
    bill.lines.append(line := Line(tokens | {"cached": tokens["cached"] or cached_images + cached_text}, model))
    counts = {key: value for key, value in usage.items() if key != "cached_tokens_details"}
    _read_fields(bill, line, counts, billed.USAGE, "tool_usage.image_gen.")
    line.units[billed.CACHED_IMAGE.name] = cached_images
    if not usage.get("output_tokens_details"):
        line.units[billed.IMAGE_OUT.name] = tokens["output"] or 0


def _read_tool_calls(bill: Bill, reply: Json, model: str) -> None:
    units, searches = bill.lines[0].units, billed.WEB_SEARCHES.name
    has_own_line = any(line.model for line in bill.lines[1:])
    calls = Counter[str]()
    for name in _tool_calls(reply):
        rule = billed.TOOL_CALLS.get(name, Unpriced(f"the tool {named(name)}"))
        if isinstance(rule, Unit):
            calls[rule.name] += 1
        elif isinstance(rule, Unpriced) and not (has_own_line and name in ("advisor", "image_generation_call")):
            bill.missing.append(rule.what)
    # Where the provider counts its billable searches, that count stands, even at 0.
    counts = member(reply.get("tool_usage"), "web_search"), member(reply.get("usage"), "server_tool_use")
    if searches in units or member(counts[0], "num_requests") == 0 or member(counts[1], "web_search_requests") == 0:
        del calls[searches]
    units.update(calls)
    is_preview = any(as_label(one.get("type")).startswith("web_search_preview") for one in objects(reply.get("tools")))
    if "-search-" in model or (units[searches] and is_preview and "gpt-4" in model):
        bill.missing.append("the fee for a search")


def _tool_calls(reply: Json) -> Iterator[str]:
    for item in objects(reply.get("output")):
        kind, action = as_label(item.get("type")), member(item.get("action"), "type")
        is_local_shell = kind == "shell_call" and member(item.get("environment"), "type") in (None, "local")
        is_reading = kind == "web_search_call" and action in ("open_page", "find_in_page", "find")
        if kind.endswith("_call") and item.get("status") != "failed" and not (is_local_shell or is_reading):
            yield kind
        if item.get("svg_usage"):
            yield "svg_generation"
    converse = objects(member(member(reply.get("output"), "message"), "content"))
    for block in (*objects(reply.get("content")), *(block.get("toolUse") for block in converse)):
        if member(block, "type") == "server_tool_use":
            yield as_label(member(block, "name"))
    for choice in objects(reply.get("choices")):
        for tool in objects(member(choice.get("message"), "executed_tools")):
            yield as_label(tool.get("type"))


def _read_steps(bill: Bill, steps: list[Json], model: str) -> None:
    """Where the usage counts the searches, that count stands."""
    units, name, queries = bill.lines[0].units, billed.WEB_SEARCHES.name, set[str]()
    for step in steps:
        if (kind := as_label(step.get("type"))).endswith("_call"):
            rule = billed.STEPS.get(kind, Unpriced(f"the tool {named(kind)}"))
            if isinstance(rule, Unit):
                queries.update(map(as_label, as_list(member(step.get("arguments"), "queries"))))
            elif isinstance(rule, Unpriced):
                bill.missing.append(rule.what)
    if steps and (count := units[name] or len(queries - {""})):
        units[name] = 1 if _BILLED_BY_PROMPT.search(model) else count


def _read_grounding(bill: Bill, metadata: Any, model: str) -> None:
    queries: set[tuple[str, str]] = set()
    for path, value in _leaves(metadata if type(metadata) is dict else None, billed.GROUNDING):
        rule = billed.GROUNDING.get(path, Unpriced(f"the field {named(f'groundingMetadata.{path}')}"))
        if isinstance(rule, Unit) and type(value) is list:
            queries.update((path, query) for query in map(as_label, value) if query)
        elif isinstance(rule, Unpriced):
            bill.missing.append(rule.what)
    if queries:
        units, name = bill.lines[0].units, billed.WEB_SEARCHES.name
        units[name] = 1 if _BILLED_BY_PROMPT.search(model) else units[name] + len(queries)
