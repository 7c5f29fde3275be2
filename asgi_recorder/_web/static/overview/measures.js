// What the overview charts. Each takes a total of the stats: `value` is drawn, `text` is read, and `note` goes with it.

import * as format from "../common/format.js";
import { asTotal, cachedShare, costText } from "../common/tokens.js";

const COUNT = { text: format.compact, isWhole: true };
const DOLLARS = { text: (value) => format.money(value).replace(/\.00$/, "") };
const SHARE = { text: format.percent, top: 1 };
const TIME = { text: (ms) => (ms && ms < 1000 ? `${Number(ms.toPrecision(3))} ms` : `${Number((ms / 1000).toPrecision(4))} s`) };

export const LATENCIES = {
  p50: { name: "Median", field: "duration_ms", rank: "p50" },
  p95: { name: "p95", field: "duration_ms", rank: "p95" },
  p99: { name: "p99", field: "duration_ms", rank: "p99" },
  "ttft-p50": { name: "First token, median", field: "ttft_ms", rank: "p50" },
  "ttft-p95": { name: "First token, p95", field: "ttft_ms", rank: "p95" },
};

const joined = (...parts) => parts.filter(Boolean).join(" · ");
const tokensOf = ({ input_tokens: input, output_tokens: output }) => (input === null && output === null ? null : input + output);

/** `mark` stands before a figure that leaves something out. */
export const spendText = (total, mark) => costText(asTotal(total), mark) || (total.unpriced ? "not priced" : "–");
export const tokensText = (count, { uncounted }, mark = "at least") => (uncounted && count !== null ? `${mark} ` : "") + format.shortCount(count);

/** `filters` are added to those of a bar. `empty` is said in place of a chart that has nothing to draw. */
export function measuresOf(latency) {
  const { name, field, rank } = LATENCIES[latency];
  const time = (total, at = rank) => total[field]?.[at] ?? null;
  const others = ["p50", "p95", "p99"].filter((other) => other !== rank);
  return {
    spend: {
      title: "Spend",
      label: "Spend in US dollars",
      kind: "bars",
      unit: DOLLARS,
      value: (total) => total.cost,
      text: (total) => spendText(total),
      note: ({ cost, unpriced, count }) => (unpriced ? `${format.plural(unpriced, "call")} not fully priced` : cost > 0 && `${format.money(cost / count)} a call`),
      empty: ({ cost }) => (cost === null ? "No call has a price. The settings cost and prices give them one." : "Nothing was spent."),
    },
    tokens: {
      title: "Tokens",
      label: "Tokens in and out",
      kind: "bars",
      unit: COUNT,
      value: tokensOf,
      text: (total) => tokensText(tokensOf(total), total),
      note: (total) => joined(`${format.shortCount(total.input_tokens)} in`, `${format.shortCount(total.output_tokens)} out`, total.uncounted && `${format.count(total.uncounted)} not fully counted`),
      empty: () => "No tokens were reported.",
    },
    calls: {
      title: "Calls",
      label: "Calls",
      kind: "bars",
      unit: COUNT,
      value: (total) => total.count,
      text: (total) => format.count(total.count),
      note: (total) => joined(total.in_flight && `${format.count(total.in_flight)} in flight`, total.disconnected && `${format.count(total.disconnected)} disconnected`),
      empty: () => "No call has a time.",
    },
    errors: {
      title: "Errors",
      label: "Failed calls",
      kind: "bars",
      unit: COUNT,
      filters: [["state", "failed"]],
      value: (total) => total.errors,
      text: (total) => format.count(total.errors),
      note: ({ errors, count }) => errors && `${Number(((100 * errors) / count).toPrecision(errors > 0.99 * count ? 6 : 2))}% of calls`,
      empty: () => "No call failed.",
    },
    cache: {
      title: "Cache hits",
      label: "Share of the input that was read from a cache",
      kind: "lines",
      unit: SHARE,
      value: (total) => cachedShare(asTotal(total)),
      text: (total) => format.percent(cachedShare(asTotal(total))),
      note: (total) => total.cached_tokens !== null && `${format.shortCount(total.cached_tokens)} of ${format.shortCount(total.input_tokens)} input tokens`,
      empty: () => "No server reported its cache.",
    },
    latency: {
      title: "Latency",
      label: `Latency of completed calls: ${name}`,
      kind: "lines",
      unit: TIME,
      value: (total) => time(total),
      text: (total) => format.duration(time(total)),
      note: (total) => total[field] && joined(...others.map((other) => `${other === "p50" ? "median" : other} ${format.duration(time(total, other))}`)),
      empty: () => (field === "ttft_ms" ? "No completed call was streamed." : "No call was completed."),
    },
  };
}
