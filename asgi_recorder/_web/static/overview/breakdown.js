// The table of the whole period, with a row for each value of the key.

import { swatch } from "../chart/series.js";
import { leadingTo, scrolling } from "../chart/table.js";
import { button, byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { asTotal, cachedShare, unpricedText } from "../common/tokens.js";
import { inOneLine } from "../detail/json.js";
import { keyName, keyNoun, together } from "./groups.js";
import { spendText, tokensText } from "./measures.js";

const [FIRST_ROWS, MORE_ROWS] = [12, 200];
const HEADINGS = ["Spend", "Share", "Calls", "Errors", "Input", "Cached", "Output", "Median", "p95"];
const NO_FILTER = "No filter can name this, so it leads nowhere.";

export function showBreakdown(figures, targets, limit = FIRST_ROWS) {
  const { by, rows, series, total } = figures;
  byId("card-breakdown").hidden = !rows.length;
  if (!rows.length) return;
  const title = `By ${keyNoun(by)}`;
  setText(byId("breakdown-title"), title);

  const [measure, measured] = total.cost > 0 ? ["cost", "spend"] : ["count", "calls"];
  const line = (row, look) => {
    const [one, target] = [row.total, targets.records({ row })];
    const share = one[measure] === null ? null : one[measure] / total[measure];
    const bar = h("span.share", { "data-look": look });
    bar.style.setProperty("--share", `${100 * share}%`);
    const name = h("span.named", look !== undefined && swatch(look, "bars"), leadingTo(target, h("bdi", inOneLine(row.name))), one.sample_rate < 1 && h("span.tag", "Sampled"));
    const element = h(
      "tr",
      h("th", { scope: "row", title: target ? row.name : `${row.name}\n${NO_FILTER}` }, name),
      h("td", { title: unpricedText(one) || null }, spendText(one, "≥")),
      h("td.shared", { title: `Of all ${measured}` }, bar, h("span", format.percent(share))),
      h("td", format.count(one.count)),
      h("td", leadingTo(one.errors && targets.records({ row, more: [["state", "failed"]] }), format.count(one.errors))),
      h("td", tokensText(one.input_tokens, one, "≥")),
      h("td", format.percent(cachedShare(asTotal(one)))),
      h("td", tokensText(one.output_tokens, one, "≥")),
      ["p50", "p95"].map((rank) => h("td", format.duration(one.duration_ms?.[rank]))),
    );
    return opening(element, target);
  };

  const rest = rows.length > limit + 1 ? rows.slice(limit) : [];
  const lookOf = ({ value }) => (series.find((one) => one.value === value) ?? series.at(-1)).look;
  const body = [rows.slice(0, rows.length - rest.length).map((row) => line(row, lookOf(row))), rest.length > 0 && line(together(rest))];
  const head = h("tr", [keyName(by), ...HEADINGS].map((name) => h("th", { scope: "col" }, name)));
  const table = h("table.figures", { "aria-label": title }, h("thead", head), h("tbody", body), h("tfoot", line({ name: "All", total, filters: [] })));
  const showMore = () => {
    showBreakdown(figures, targets, limit + MORE_ROWS);
    byId("breakdown").querySelectorAll("tbody tr")[limit].querySelector("a")?.focus();
  };
  fill(
    byId("breakdown"),
    scrolling(title, table),
    rest.length > 0 && button(".link", `Show ${format.count(Math.min(rest.length, MORE_ROWS))} more`, showMore),
    (total.unpriced > 0 || total.uncounted > 0) && h("p.aside", "≥ marks a figure that leaves out calls with no price or no count of tokens."),
  );
}

/** A click anywhere on the element does what its link does, unless it ends a selection. */
export function opening(element, target) {
  if (!target) return element;
  element.classList.add("leads");
  element.onclick = (event) => !event.target.closest("a") && getSelection().isCollapsed && target.open();
  return element;
}
