// The overview's slow parts: the dearest and the slowest runs, and the findings that wasted most.

import { leadingTo } from "../chart/table.js";
import { explain } from "../common/api.js";
import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { allTokens, costText, unpricedText } from "../common/tokens.js";
import { findingTag, wasteText } from "../run/findings.js";
import { labelsOf, PARTIAL, sampledText, stateBadge, totalsOf } from "../run/words.js";
import { opening } from "./breakdown.js";
import { tokensText } from "./measures.js";

const durationText = (run) => `${run.partial ? "≥ " : ""}${format.duration((run.ended_at - run.started_at) * 1000)}`;
const spentText = (run) => costText(totalsOf(run), "≥") || "not priced";
const sizeText = (run) => `${tokensText(allTokens(run), { uncounted: run.uncounted || run.partial }, "≥")} tokens`;

/** `name` is one of a report's `lists`. */
export function showRanking(name, { lists, figures, isIndexing }, targets) {
  const [element, { answer, problem } = {}] = [byId(`ranking-${name}`), lists[name]];
  const isPriced = figures.total.cost !== null;
  setText(byId("largest-title"), isPriced ? "Dearest runs" : "Largest runs");
  element.ariaBusy = String(!answer && !problem);
  if (!answer) return fill(element, problem ? h("p.warning", explain(problem)) : h("p.nothing", "Loading…"));
  if (name === "findings") return fill(element, findings(answer, targets));

  const size = isPriced ? spentText : sizeText;
  const [first, second] = name === "largest" ? [size, durationText] : [durationText, size];
  const line = (run) => {
    const facts = [format.dayAndClock(run.started_at), format.plural(run.count, "call"), sampledText(run), ...labelsOf(run)];
    const about = h("p.aside", run.partial && h("span.flag", { title: PARTIAL }, "Partial "), facts.filter(Boolean).join(" · "));
    const figures = h("div.amount", { title: unpricedText(totalsOf(run)) || null }, h("b", first(run)), h("span.aside", second(run)));
    return opening(h("li", stateBadge(run), h("div.what", titleOf(run, targets.run(run.id)), about), figures), targets.run(run.id));
  };
  fill(
    element,
    answer.length ? h("ol", answer.map(line)) : h("p.nothing", "These calls are in no run."),
    isIndexing && h("p.warning", "The database is still being indexed, so a run may be listed in parts."),
  );
}

function findings({ findings: found, runs, complete }, targets) {
  const line = (finding) => {
    const target = targets.run(finding.id, finding.step);
    const what = h("div.what", h("p.evidence", finding.message), titleOf(finding, target));
    return opening(h("li", findingTag(finding), what, h("div.amount", wasteText(finding))), target);
  };
  return [
    found.length ? h("ol", found.map(line)) : h("p.nothing", `Nothing was found in ${format.plural(runs, "run")}.`),
    !complete && h("p.warning", `The search stopped after ${format.plural(runs, "run")}, dearest first, so others may have wasted more. Choose a shorter period, or add a filter.`),
  ];
}

const titleOf = ({ title }, target) => h("p.name", leadingTo(target, h("bdi", title || "No prompt text")));
