// What the list, the waterfall and the chosen step all say of a run and its parts.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { asNumber, asText, isObject, isText, parse } from "../common/values.js";

export const PARTIAL = "Some of this run was evicted, deleted, not sampled or filtered out, and is not in its figures.";

const STATES = { in_flight: "Live", completed: "Done", failed: "Failed" };
const ROLES = { side: "Side call", compaction: "Compaction" };

export const stateBadge = ({ state }) => h("span.badge.worded", { "data-state": state }, STATES[state]);
export const labelsOf = ({ labels }) => Object.entries(labels ?? {}).map(([name, value]) => `${name}: ${asText(value)}`);
export const sampledText = ({ sample_rate: rate }) => (rate < 1 ? `Sampled at ${format.percent(rate)}` : "");

/** A path that `exclude` names has no URL. */
export const requestName = ({ method, url }) => `${asText(method)} ${url == null ? "an excluded path" : asText(url)}`.trim();

/** Its tokens and cost, marked as lower bounds if it is partial. */
export function totalsOf(run) {
  if (!run.partial || asNumber(run.cost) === null) return run;
  return { ...run, cost_missing: `what is missing${run.unpriced ? `, and ${format.count(run.unpriced)} not fully priced` : ""}` };
}

/** What sets a line of the waterfall apart: each a `text`, with a `state` if it has one. */
export function tagsOf({ kind, item }) {
  const { state, status_code: status } = item;
  const isBroken = state === "failed" || item.failed;
  const tags = [
    kind === "request" && status > 0 && { text: `${status}`, state: status >= 400 ? "failed" : "completed" },
    kind === "model" && ROLES[item.role] && { text: ROLES[item.role] },
    item.retry_of && { text: "Retry" },
    item.previous_model && { text: "Model changed" },
    item.by_provider && { text: "By the provider" },
    state === "disconnected" && { text: "Disconnected", state },
    state !== "disconnected" && isBroken && { text: kind === "model" && status >= 400 ? `Error ${status}` : "Failed", state: "failed" },
    state === "in_flight" && { text: "In flight", state },
  ];
  return tags.filter(Boolean).map(({ text, state }) => h("span.tag", { "data-state": state }, text));
}

/** An exception as its type and message. Any other error is shown as it was recorded. */
export function errorText(json) {
  const given = parse(json);
  const error = isObject(given?.error) ? given.error : given;
  return isText(error?.message) ? [error.type, error.message].filter((part) => part && isText(part)).join(": ") : json;
}
