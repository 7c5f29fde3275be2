// The overview's six charts, each under its figure for the whole period.

import { Chart } from "../chart/chart.js";
import { swatch } from "../chart/series.js";
import { leadingTo, tableOf } from "../chart/table.js";
import { byId, fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { measuresOf } from "./measures.js";
import { periodName, timeTicks } from "./period.js";

export class Cards {
  #charts = new Map();

  /** `targets` are those of `targets.js`. */
  show(report, { latency, form }, targets) {
    const { total, rows, series, step } = report.figures;
    const keyLine = ({ look, name }, ...kinds) => h("li", swatch(look, ...kinds), h("bdi", { title: name }, name));
    fill(byId("series"), form === "charts" && rows.length > 0 && [series.map((one) => keyLine(one, "bars", "lines")), series.length > 1 && keyLine({ look: "all", name: "All" }, "lines")]);

    for (const [name, measure] of Object.entries(measuresOf(latency))) {
      const card = byId(`card-${name}`);
      const description = described(report, measure, targets);
      const hasValues = description.columns.some(({ total: { value } }) => (measure.kind === "bars" ? value > 0 : value !== null));
      const note = [measure.note(total), total.sample_rate < 1 && "of a sample"].filter(Boolean).join(" · ");
      const target = measure.value(total) ? targets.records({ more: measure.filters }) : null;
      fill(card.querySelector(".headline"), h("b", leadingTo(target, measure.text(total))), h("span.aside", note));

      if (!this.#charts.has(name)) this.#charts.set(name, new Chart());
      const chart = this.#charts.get(name);
      const body = !hasValues ? h("p.nothing", measure.empty(total)) : form === "tables" ? tableOf(description, step === "hour" ? "Hour" : "Day") : chart.element;
      fill(card.querySelector(".body"), body);
      if (body === chart.element) chart.show(description);
    }
  }
}

/** As `Chart` takes it. */
function described({ figures: { periods, parts, series, step }, since, until }, measure, targets) {
  const cell = (total, period, row) =>
    total && {
      value: measure.value(total),
      text: measure.text(total) + (total.sample_rate < 1 ? " (sampled)" : ""),
      target: measure.filters && !measure.value(total) ? null : targets.records({ period, row, more: measure.filters }),
    };
  const cutText = (period) => [since > period.since && `from ${format.minute(since)}`, until < period.until && `to ${format.minute(until)}`].filter(Boolean).join(" ");
  const columns = periods.map((period, index) => ({
    from: period.since,
    to: period.until,
    name: periodName(period) + (cutText(period) && ` (${cutText(period)})`),
    total: cell(period, period),
    cells: parts[index].map((part, place) => cell(part, period, series[place])),
  }));
  const from = Math.min(since ?? Infinity, periods[0]?.since);
  const to = Math.max(since === null ? -Infinity : until, periods.at(-1)?.until);
  const { label, kind, unit } = measure;
  return { label: `${label}, by ${step}`, kind, unit, series, columns, from, to, ticks: (most) => timeTicks(from, to, step, most) };
}
