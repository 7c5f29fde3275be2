// The groups of the stats by one key: their names, the filters that give each, and their sums. No I/O, and no elements.

import { MAX_SERIES } from "../chart/series.js";
import * as format from "../common/format.js";
import { asText, isText } from "../common/values.js";

export const NO_KEY = "nothing";
export const FIELDS = { model: "Model", route: "Route", upstream: "Upstream", api: "API", state: "State", direction: "Direction", run_id: "Run id" };

const ADDED = ["count", "errors", "in_flight", "input_tokens", "output_tokens", "cached_tokens", "cost", "unpriced", "uncounted"];
const MAY_BE_MISSING = ["route", "upstream", "run_id"];
const CUT = /\.\.\.\[\d+ bytes, [0-9a-f]{8}\]$/;
const MAX_FIELD_CHARS = 256;
// The feed takes 64 filters, and a server takes an address of limited length.
const [MAX_VALUES, MAX_VALUES_CHARS] = [48, 3000];

export const isAnnotation = (key) => /^annotation\../s.test(key);
export const keyName = (key) => FIELDS[key] ?? key.slice("annotation.".length);
/** For inside a sentence. */
export const keyNoun = (key) => (isAnnotation(key) || key === "api" ? keyName(key) : keyName(key).toLowerCase());

/** A group's value as a filter has it, or null. The number 1 and the text "1" are one value for a filter. */
export const valueOf = (group, key) => (group.key[key] === null ? null : asText(group.key[key]));

/** In the server's order, dearest first. Each has its `value`, `name`, `total`, and `filters`, or null if none gives it. */
export function rowsOf(groups, key) {
  return [...Map.groupBy(groups, (group) => valueOf(group, key))].map(([value, same]) => ({
    value,
    name: value === null ? `No ${keyNoun(key)}` : value || '""',
    total: added(same),
    filters: filtersFor(key, same[0].key[key]),
  }));
}

function filtersFor(key, value) {
  if (value === null) return isAnnotation(key) || MAY_BE_MISSING.includes(key) ? [["without", key]] : null;
  // Parsing may have changed how a number inside a list or an object is written.
  const isExact = isAnnotation(key) ? (isText(value) ? !CUT.test(value) : !/\d/.test(asText(value))) : value && value.length <= MAX_FIELD_CHARS;
  return isExact ? [[key, asText(value)]] : null;
}

/** The rows that get a series of their own, each with a `look`, and last one that `isOther` if there are more. */
export function seriesOf(rows) {
  const [none, named] = [rows.filter(({ value }) => value === null), rows.filter(({ value }) => value !== null)];
  const own = named.length <= MAX_SERIES ? named : named.filter(({ filters }) => filters).slice(0, MAX_SERIES - 1);
  const others = named.filter((row) => !own.includes(row));
  return [
    ...own.map((row, look) => ({ ...row, look })),
    ...none.map((row) => ({ ...row, look: "none" })),
    ...(others.length ? [{ ...together(others), look: "other", isOther: true }] : []),
  ];
}

/** As one row. It has filters only if they can name every one of its values. */
export function together(rows) {
  const filters = rows.flatMap((row) => row.filters ?? []);
  const isNamed = rows.every((row) => row.filters && row.value !== null) && rows.length <= MAX_VALUES && `${new URLSearchParams(filters)}`.length <= MAX_VALUES_CHARS;
  return { name: format.plural(rows.length, "other"), total: added(rows.map((row) => row.total)), filters: isNamed ? filters : null };
}

/** Percentiles cannot be added, so a sum has none. */
export function added(totals) {
  if (totals.length < 2) return totals[0] ?? null;
  const sumOf = (name) => totals.reduce((sum, total) => (total[name] === null ? sum : (sum ?? 0) + total[name]), null);
  const lowestRate = totals.reduce((rate, total) => Math.min(rate, total.sample_rate ?? 1), 1);
  return { ...Object.fromEntries(ADDED.map((name) => [name, sumOf(name)])), sample_rate: lowestRate };
}

/** What a period has besides these parts, or null. `whole` is that rest over all periods, and tells what is unknown. */
export function restOf(period, parts, whole) {
  const less = (name) => parts.reduce((left, part) => left - (part?.[name] ?? 0), period[name]);
  const rest = Object.fromEntries(ADDED.map((name) => [name, period[name] === null || whole[name] === null ? null : Math.max(0, Number(less(name).toFixed(10)))]));
  // A difference of 0 does not tell a server that reports no cached tokens from one that does not report them.
  return rest.count ? { ...rest, cached_tokens: rest.cached_tokens || null, sample_rate: period.sample_rate && whole.sample_rate } : null;
}

/** A repeated filter holds for any of its values, so those that are added take the place of others of their name. */
export function narrowed(filters, more) {
  const names = new Set(more.map(([name]) => name));
  const isReplaced = ([name, value]) => (name === "without" ? more.some((filter) => filter[0] === name && filter[1] === value) : names.has(name));
  return [...filters.filter((filter) => !isReplaced(filter)), ...more];
}
