// What went wrong in a run, and what that wasted.

import { button, byId, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { patch } from "../detail/patch.js";

const KINDS = { loop: "Loop", cache_miss: "Cache miss", large_result: "Large result", unused_tools: "Unused tools", cut_off: "Cut off" };

export const findingTag = ({ kind }) => h("span.tag.finding", KINDS[kind] ?? kind);

export function wasteText({ cost, tokens }) {
  const known = [cost !== null && format.money(cost), tokens !== null && `${format.shortCount(tokens)} tokens`].filter(Boolean);
  if (!known.length) return h("span.aside", "waste unknown");
  return [h("b", `${known[0]} wasted`), known[1] && h("span.aside", known[1])];
}

/** `onStep(key)` goes to a step of the run. */
export function showFindings({ findings }, onStep) {
  byId("findings").hidden = !findings.length;
  setText(byId("findings-count"), format.plural(findings.length, "finding"));
  setText(byId("findings-kinds"), [...new Set(findings.map(({ kind }) => KINDS[kind] ?? kind))].join(" · "));
  const line = (finding) =>
    h(
      "li",
      findingTag(finding),
      h("p.evidence", finding.message),
      h("div.amount", wasteText(finding)),
      button(".link", "Go to its step", () => onStep(finding.step)),
    );
  patch(byId("findings-list"), findings.map(line));
}
