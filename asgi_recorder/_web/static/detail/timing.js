// The timing bar of one exchange, and its figures.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { patch } from "./patch.js";
import { elapsed, isCutShort } from "../list/row.js";
import { asNumber } from "../common/values.js";

export function showTiming(element, record) {
  const total = elapsed(record);
  const first = asNumber(record.ttft_ms);
  const isLive = record.state === "in_flight";
  const { input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens } = record.usage ?? {};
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
    input_tokens != null &&
      figure("Input", tokens(input_tokens, { cached: cached_tokens, "cache write": cache_write_tokens })),
    output_tokens != null && figure("Output", tokens(output_tokens, { reasoning: reasoning_tokens })),
    !record.usage && record.state === "completed" && figure("Tokens", "not reported"),
    record.finish_reason && figure("Finish", record.finish_reason, isCutShort(record) && "short"),
  ];
  const bar = phases.map(([name, ms]) => {
    const phase = h(`span.${name}`);
    phase.style.width = `${total > 0 ? (100 * ms) / total : 100}%`;
    return phase;
  });
  patch(element, h("div.meter", { "aria-hidden": "true" }, bar), h("dl", figures)).dataset.state = record.state;
}

function figure(name, value, mark) {
  return h("div", { "data-mark": mark }, h("dt", name), h("dd", value));
}

function tokens(count, others) {
  const notes = Object.entries(others).flatMap(([name, other]) => (other > 0 ? `${format.count(other)} ${name}` : []));
  return [format.count(count), notes.length > 0 && h("small", ` (${notes.join(", ")})`)];
}
