// The tokens and cost of a record, a conversation or several of them.

import * as format from "./format.js";
import { asNumber, asText } from "./values.js";

const sum = (values) => values.reduce((all, value) => (asNumber(value) === null ? all : (all ?? 0) + value), null);

export const allTokens = ({ tokens }) => sum([tokens?.input, tokens?.output]);

/** The share of the input that was read from a cache, or null where the server did not say. */
export function cachedShare({ tokens }) {
  const [cached, input] = [asNumber(tokens?.cached), asNumber(tokens?.input)];
  return cached === null || !input ? null : cached / input;
}

/** A total of the stats, with `tokens` as a record has them. */
export const asTotal = (total) => ({ ...total, tokens: { input: total.input_tokens, output: total.output_tokens, cached: total.cached_tokens } });

/** `{tokens, cost, unpriced, uncounted, sample_rate}` of runs or conversations, each of which has its totals from the feed. */
export function totalOf(rows) {
  const of = (name) => [name, sum(rows.map((row) => row.tokens?.[name]))];
  return {
    tokens: Object.fromEntries(["input", "output", "cached"].map(of)),
    cost: sum(rows.map((row) => row.cost)),
    cost_missing: rows.some((row) => row.cost_missing),
    unpriced: sum(rows.map((row) => row.unpriced)) ?? 0,
    unread: rows.some((row) => row.unread) && { count: sum(rows.map((row) => row.unread?.count)), paths: [] },
    uncounted: sum(rows.map((row) => row.uncounted)) ?? 0,
    sample_rate: Math.min(...rows.map((row) => row.sample_rate ?? 1)),
  };
}

/** Nothing is billed for one whose counts are all 0, or for one that failed with no counts. */
function isUnpriced({ cost, cost_missing: missing, state, tokens, tool }) {
  if (state === "in_flight" || tool) return false;
  if (missing || asNumber(cost) !== null) return Boolean(missing);
  const reported = sum(Object.values(tokens ?? {}));
  return reported === null ? state !== "failed" : reported > 0;
}

/** Whether a total of tokens leaves out this record, or its output. A whole reply may have no output. */
export function isUncounted(record) {
  const [input, output] = [asNumber(record.tokens?.input), asNumber(record.tokens?.output)];
  return output === null && (input === null || record.state !== "completed") && isUnpriced(record);
}

export function inAndOut({ tokens }) {
  const { input, output } = tokens ?? {};
  return (output == null ? [input] : [input, output]).map(format.shortCount).join(" → ");
}

/** Each of these is "" where there is nothing to say. */
export const cachedText = (row) => (cachedShare(row) === null ? "" : `${format.percent(cachedShare(row))} cached`);

/** "at least" marks a cost that leaves something out. A narrow cell may give a shorter `mark`. */
export function costText(row, mark = "at least") {
  if (asNumber(row.cost) === null) return row.cost_missing ? "not priced" : "";
  if (!row.cost_missing && !row.unpriced && !row.unread?.count) return format.money(row.cost);
  return `${mark} ${format.money(row.cost).replace(/^<.*/, format.money(0))}`;
}

/** What the cost of a record, or of a total, leaves out. */
export function unpricedText({ cost, cost_missing: missing, unpriced, unread }) {
  if (missing) return `leaves out ${asText(missing)}`;
  const counts = [unpriced && `${format.count(unpriced)} not fully priced`, unread?.count && `${format.count(unread.count)} not read`];
  return asNumber(cost) === null ? "" : counts.filter(Boolean).join(", ");
}

/** The calls that a total leaves out since the recorder cannot read them, with at most so many of their paths. */
export function unreadText({ unread }, maxPaths = 5) {
  if (!unread) return "";
  if (!unread.count) return "any earlier calls that could not be read";
  const shown = unread.paths.slice(0, maxPaths);
  const rest = unread.count - sum(shown.map(({ count }) => count));
  const paths = shown.map(({ upstream, path, count }) => `${format.count(count)} to ${asText(upstream).replace(/:443$/, "")}${asText(path)}`);
  const where = paths.length ? ` (${[...paths, ...(rest ? [`${format.count(rest)} more`] : [])].join(", ")})` : "";
  return `${unread.partial ? "at least " : ""}${format.plural(unread.count, "call")} that could not be read${where}`;
}
