"""`show --run --summary`: a run's totals and what went wrong in it, in a size that does not grow with the run."""

from collections import Counter

from rich.console import Console

from asgi_recorder._cli import run_views
from asgi_recorder._cli.cutting import shortened
from asgi_recorder._cli.views import print_facts, print_title
from asgi_recorder._exports import figures
from asgi_recorder._exports.figures import Facts, Json, counted, listed
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._exports.timeline import route_of
from asgi_recorder._record.record import Record

_LISTS = ("requests", "conversations", "steps", "exchanges", "findings", "context")
_FAILURES, _FINDINGS_OF_A_KIND, _PARTS, _STEPS = 3, 2, 8, 5
_TEXT_CHARS = 240
_STEP_KEYS = ("kind", "name", "key", "duration_ms", "tokens", "cost", "cost_missing", "state")


def summary_of(run: Json, ranked_steps: list[Json] | None) -> Json:
    """It needs its `exchanges`. Of failures it has the last, since those are nearest to how the run ended."""
    kinds = Counter[str]()
    whole = {
        "failed_requests": [_request(one) for one in run["requests"] if one["state"] == "failed"],
        "failed_calls": _failed_calls(run["steps"]),
        "failed_tools": _failed_tools(run),
    }
    summary = {name: value for name, value in run.items() if name not in _LISTS}
    summary |= {name: failures[-_FAILURES:] for name, failures in whole.items()}
    summary["findings"] = []
    for finding in run["findings"]:
        kinds[finding["kind"]] += 1
        summary["findings"] += [finding] * (kinds[finding["kind"]] <= _FINDINGS_OF_A_KIND)
    summary["context"] = run["context"] | {"parts": run["context"]["parts"][:_PARTS]}
    if ranked_steps is not None:
        summary["steps"] = [{key: step[key] for key in _STEP_KEYS if key in step} for step in ranked_steps[:_STEPS]]
        whole["steps"] = ranked_steps
    left_out = {
        name: len(all_of) - len(summary[name]) for name, all_of in (whole | {"findings": run["findings"]}).items()
    }
    left_out["context"] = len(run["context"]["parts"][_PARTS:])
    return summary | {"left_out": {name: count for name, count in left_out.items() if count}}


def print_summary(out: Console, run: Json, summary: Json) -> None:
    outline = RunOutline(run | {"findings": summary["findings"]})
    run_views.print_totals(out, outline, run, [("Errors", f"{run['errors']:,}")] if run["errors"] else [])
    failures: Facts = [
        *(("Request", _line(one["id"], one["route"], one["error"])) for one in summary["failed_requests"]),
        *(("Call", _call_in_words(one)) for one in summary["failed_calls"]),
        *(("Tool", _tool_in_words(one)) for one in summary["failed_tools"]),
    ]
    if failures:
        print_title(out, "Failures")
        print_facts(out, failures, {})
    run_views.print_findings(out, outline)
    run_views.print_context(out, run["context"], _PARTS)
    if steps := summary.get("steps"):
        print_title(out, "Largest steps")
        print_facts(out, [(step["kind"].capitalize(), _step_in_words(step)) for step in steps], {})


def _request(request: Json) -> Json:
    error = shortened(figures.exception_in_words(request["error"]), _TEXT_CHARS)
    return {"id": request["id"], "route": route_of(request), "status_code": request["status_code"], "error": error}


def _failed_calls(steps: list[Json]) -> list[Json]:
    """Those that were not tried again come last."""
    retried = {step.get("retry_of") for step in steps}
    calls = [
        {
            "id": step["id"],
            "model": step["name"],
            "status_code": step["status_code"],
            "error": shortened(step["error"] or "", _TEXT_CHARS),
            "retried": step["id"] in retried,
        }
        for step in steps
        if step["kind"] == "model" and step["failed"]
    ]
    return sorted(calls, key=lambda call: not call["retried"])


def _failed_tools(run: Json) -> list[Json]:
    """One for each name, with its last failure, in the order of those."""
    failed = [step for step in run["steps"] if step["kind"] == "tool" and step["failed"]]
    counts, exchanges = Counter(step["name"] for step in failed), {one["id"]: one for one in run["exchanges"]}
    last = {step["name"]: step for step in failed}
    return [
        {
            "name": step["name"],
            "count": counts[step["name"]],
            "id": step.get("id") or step["result_in"],
            "arguments": shortened(step["arguments"], _TEXT_CHARS),
            "result": shortened(
                step.get("error")
                or step.get("result")
                or _failed_result(exchanges.get(step["result_in"], {}), step["name"]),
                _TEXT_CHARS,
            ),
        }
        for step in failed
        if last[step["name"]] is step
    ]


def _failed_result(exchange: Json, name: str) -> str:
    parts = [part for turn in exchange.get("turns", ()) for part in turn["parts"]]
    failed = [part for part in parts if part["type"] == "tool_result" and part["is_error"]]
    if not (results := [part for part in failed if part["name"] == name] or [one for one in failed if not one["name"]]):
        return ""
    return "\n".join(one["text"] for one in results[-1]["parts"] if "text" in one) or results[-1].get("details", "")


def _line(*words: str | None) -> str:
    return "  ".join(filter(None, words))


def _call_in_words(call: Json) -> str:
    outcome = listed(call["model"], str(call["status_code"] or ""), call["retried"] and "tried again")
    return _line(call["id"], outcome, call["error"])


def _tool_in_words(tool: Json) -> str:
    name = f"{tool['name'] or '(unnamed)'}, {counted(tool['count'], 'time')}, last in {tool['id']}:"
    return _line(name, tool["arguments"], tool["result"] and f"gave {tool['result']}")


def _step_in_words(step: Json) -> str:
    cost = figures.cost_of(Record.from_dict(step | {"id": step["key"]})) if step["kind"] == "model" else ""
    sizes = figures.duration(step["duration_ms"]), figures.tokens_in_words(step.get("tokens")), cost
    return _line(step["key"], listed(step["name"], *sizes))
