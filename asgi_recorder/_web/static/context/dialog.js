// What fills the context of a run, and how that grows; or of one of its calls.

import { Chart } from "../chart/chart.js";
import { swatch } from "../chart/series.js";
import { tableOf } from "../chart/table.js";
import { checkedId, explain, getJson } from "../common/api.js";
import { ask, byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { KINDS, lookOf, partsView } from "./parts.js";

const [dialog, body] = [byId("context-dialog"), byId("context-body")];
const chart = new Chart();

/** `onStep(key)` goes to a step of the run. */
export function showRunContext(run, onStep) {
  const calls = run.steps.filter(({ kind }) => kind === "model");
  const growth = growthOf(calls, (key) => {
    dialog.close();
    onStep(key);
  });
  const hasGrowth = growth.columns.length > 1;
  fill(
    body,
    hasGrowth && [
      h("h3", "Input tokens, from call to call"),
      h("ul.series-key", growth.series.map(({ look, name }) => h("li", swatch(look, "bars"), name))),
      chart.element,
      h("details", h("summary", "As a table"), tableOf(growth, "Call")),
      h("h3", "All calls together"),
    ],
    partsView(run.context, calls.length > 1 ? "in all prompts, where a text counts each time that it is sent" : "in its prompt"),
    run.partial && h("p.warning", "Some of this run is missing, and is not in these figures."),
  );
  open("What fills the context of this run");
  if (hasGrowth) chart.show(growth);
}

export async function showCallContext(id) {
  const waiting = h("p.missing", "Loading…");
  fill(body, waiting);
  open("What fills the context of this call");
  waiting.replaceWith(callContextView(await fetchContext(id)));
}

/** Resolves to the context, or to the error. */
export async function fetchContext(id, signal) {
  try {
    return await getJson(`${checkedId(id)}/context`, [], signal);
  } catch (error) {
    return error;
  }
}

export const callContextView = (context) => (context instanceof Error ? h("p.warning", explain(context)) : partsView(context, "in this prompt"));

function open(title) {
  setText(byId("context-title"), title);
  ask(dialog);
  body.scrollTop = 0;
}

/** As `Chart` takes it. A call whose prompt is unknown keeps its number, and has no bar. */
function growthOf(calls, onStep) {
  const kinds = Object.keys(KINDS).filter((kind) => calls.some(({ context }) => context?.[kind]));
  const columns = calls.map(({ context, key, name, role, depth }, index) => {
    const target = { action: "Go to this call", open: () => onStep(key) };
    const cell = (value) => (value ? { value, text: format.count(value), target } : null);
    const about = [`Call ${index + 1}`, name, depth > 0 || role === "subagent" ? "sub-agent" : role !== "main" && role];
    const total = cell(kinds.reduce((sum, kind) => sum + (context?.[kind] ?? 0), 0));
    return { from: index, to: index + 1, name: about.filter(Boolean).join(" · "), total, cells: kinds.map((kind) => cell(context?.[kind])) };
  });
  const ticks = (most) => {
    const every = Math.ceil(calls.length / most);
    return calls.flatMap((_, index) => (index % every ? [] : [{ at: index + 0.5, text: index ? `${index + 1}` : "Call 1" }]));
  };
  return {
    label: "Estimated input tokens of each call",
    kind: "bars",
    unit: { text: format.compact, isWhole: true },
    series: kinds.map((kind) => ({ name: KINDS[kind], look: lookOf(kind) })),
    columns: columns.filter(({ total }) => total),
    from: 0,
    to: calls.length,
    ticks,
  };
}
