// What fills a prompt, or all the prompts of a run, as a table of kinds and tools.

import { swatch } from "../chart/series.js";
import { scrolling } from "../chart/table.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { inOneLine } from "../detail/json.js";

/** In the order of a prompt. A kind's look is its place here. */
export const KINDS = {
  system: "System prompt",
  tool_definitions: "Tool definitions",
  user: "User",
  assistant: "Assistant",
  reasoning: "Reasoning",
  tool_results: "Tool results",
  media: "Media",
};
const MAX_TOOLS = 100;

export const lookOf = (kind) => Object.keys(KINDS).indexOf(kind);

/** Of the feed's context. `what` says whose tokens they are. */
export function partsView({ tokens, counted, parts, note }, what) {
  const sumOf = (some) => some.reduce((sum, part) => sum + part.tokens, 0);
  const line = (selector, kind, name, size) => {
    const bar = h("span.share", { "data-look": lookOf(kind) });
    bar.style.setProperty("--share", `${(100 * size) / tokens}%`);
    return h(selector, h("th", { scope: "row" }, h("span.named", name)), h("td", bar), h("td", format.count(size)), h("td", format.percent(size / tokens)));
  };
  const kinds = [...Map.groupBy(parts, (part) => part.kind)].sort(([, a], [, b]) => sumOf(b) - sumOf(a));
  const lines = kinds.map(([kind, own]) => {
    const [tools, rest] = own.some(({ name }) => name !== null) ? [own.slice(0, MAX_TOOLS), own.slice(MAX_TOOLS)] : [[], []];
    return [
      line("tr.kind", kind, [swatch(lookOf(kind), "bars"), KINDS[kind]], sumOf(own)),
      tools.map(({ name, tokens: size }) => line("tr.tool", kind, name === null ? "Of no one tool" : h("bdi", { title: name }, inOneLine(name)), size)),
      rest.length > 0 && line("tr.tool", kind, format.plural(rest.length, "other"), sumOf(rest)),
    ];
  });
  const head = h("tr", h("th", { scope: "col" }, "Part"), h("td"), ["Tokens", "Share"].map((name) => h("th", { scope: "col" }, name)));
  const estimates = counted ? "The parts are estimates, which add up to the server’s own count." : "The parts are estimates, and so is the total, since the server did not count all of it.";
  return h(
    "div.parts",
    h("p.headline", h("b", counted ? format.count(tokens) : tokens ? `about ${format.count(tokens)}` : "–"), h("span.aside", `input tokens ${what}`)),
    parts.length > 0 && h("p.aside", estimates),
    note && h("p.warning", note),
    parts.length > 0 && scrolling("Parts", h("table.figures", { "aria-label": "What fills the context" }, h("thead", head), h("tbody", lines))),
  );
}
