// The tokens and cost of a record, a conversation or several of them.

import * as format from "./format.js";
import { asNumber } from "./values.js";

const sum = (values) => values.reduce((all, value) => (asNumber(value) === null ? all : (all ?? 0) + value), null);

export const allTokens = ({ tokens }) => sum([tokens?.input, tokens?.output]);

/** The share of the input that was read from a cache, or null where the server did not say. */
export function cachedShare({ tokens }) {
  const [cached, input] = [asNumber(tokens?.cached), asNumber(tokens?.input)];
  return cached === null || !input ? null : cached / input;
}

/** `{tokens, cost, unpriced}` over records or conversations, as the feed's stats count them. */
export function totalOf(rows) {
  const of = (name) => [name, sum(rows.map((row) => row.tokens?.[name]))];
  return {
    tokens: Object.fromEntries(["input", "output", "cached"].map(of)),
    cost: sum(rows.map((row) => row.cost)),
    unpriced: sum(rows.map((row) => row.unpriced ?? Number(isUnpriced(row)))) ?? 0,
  };
}

/** Nothing is billed for one whose counts are all 0, or for one that failed with no counts. */
function isUnpriced({ cost, state, tokens }) {
  if (state === "in_flight" || asNumber(cost) !== null) return false;
  const reported = sum(Object.values(tokens ?? {}));
  return reported === null ? state !== "failed" : reported > 0;
}

export function inAndOut({ tokens }) {
  const { input, output } = tokens ?? {};
  return (output == null ? [input] : [input, output]).map(format.shortCount).join(" → ");
}

/** Each of these is "" where there is nothing to say. */
export const cachedText = (row) => (cachedShare(row) === null ? "" : `${format.percent(cachedShare(row))} cached`);
export const costText = ({ cost }) => (asNumber(cost) === null ? "" : format.money(cost));
export const unpricedText = ({ cost, unpriced }) =>
  unpriced && asNumber(cost) !== null ? `leaves out ${format.count(unpriced)} with no price` : "";
