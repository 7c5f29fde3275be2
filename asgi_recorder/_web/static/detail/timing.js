// The timing bar of one exchange, and its figures.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { patch } from "./patch.js";
import { elapsed, isCutShort } from "../list/row.js";
import { cachedShare, costText, isUncounted, unpricedText } from "../common/tokens.js";
import { asNumber } from "../common/values.js";

export function showTiming(element, record) {
  const total = elapsed(record);
  const first = asNumber(record.ttft_ms);
  const isLive = record.state === "in_flight";
  const phases =
    first === null
      ? [[isLive ? "waiting" : "working", total]]
      : [
          ["waiting", first],
          ["working", Math.max(0, total - first)],
        ];

  const figures = [
    first !== null && figure("First token", format.duration(first), "waiting"),
    first !== null && figure("Generating", format.duration(phases[1][1]), "working"),
    figure(record.pausedAt ? "Until last heard" : isLive ? "So far" : "Total", format.duration(total)),
    record.tokens_per_second != null && figure("Tokens a second", format.speed(record.tokens_per_second)),
    measures(record).map(([name, amount]) => figure(name[0].toUpperCase() + name.slice(1), format.count(amount))),
    tokenFigures(record),
    !record.tokens && !measures(record).length && record.state === "completed" && figure("Tokens", "not reported"),
    record.finish_reason && figure("Finish", record.finish_reason, isCutShort(record) && "short"),
  ];
  const bar = phases.map(([name, ms]) => {
    const phase = h(`span.${name}`);
    phase.style.width = `${total > 0 ? (100 * ms) / total : 100}%`;
    return phase;
  });
  patch(element, h("div.meter", { "aria-hidden": "true" }, bar), h("dl", figures)).dataset.state = record.state;
}

export function figure(name, value, mark) {
  return h("div", { "data-mark": mark }, h("dt", name), h("dd", value));
}

/** Of a record, or of a total. */
export function tokenFigures(counted) {
  const isOutputCut = counted.uncounted ?? isUncounted(counted);
  const { input, output, cached, cache_write: written, reasoning } = counted.tokens ?? {};
  const share = cachedShare(counted);
  const part = (count, name) => count > 0 && `${format.count(count)} ${name}`;
  return [
    input != null && figure("Input", noted(format.count(input), part(written, "written to the cache"))),
    share !== null && figure("Cached", noted(format.percent(share), cached > 0 && format.count(cached))),
    output != null && figure("Output", noted(`${isOutputCut ? "at least " : ""}${format.count(output)}`, part(reasoning, "reasoning"))),
    output == null && isOutputCut && !measures(counted).length && figure("Output", "unknown"),
    costWithNote(counted) && figure("Cost", costWithNote(counted), "cost"),
  ];
}

/** With what it leaves out. "" if there is nothing to say. */
export const costWithNote = (counted) => costText(counted) && noted(costText(counted), unpricedText(counted));

/** What a call used in a unit of its own, such as images or seconds. */
const measures = ({ usage }) => Object.entries(usage ?? {}).filter(([name, amount]) => /^[a-z]+$/.test(name) && asNumber(amount) !== null);

const noted = (value, note) => [value, note && h("small", ` (${note})`)];
