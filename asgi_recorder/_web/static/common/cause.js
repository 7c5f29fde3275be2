// The inbound request during which a call was made.

import * as format from "./format.js";
import { asText, isText } from "./values.js";

/** `{ id, name }`, or null. A path that `exclude` names has no URL. */
export function causeOf({ cause }) {
  if (!isText(cause?.id)) return null;
  return { id: cause.id, name: cause.url == null ? "an excluded path" : `${asText(cause.method)} ${asText(cause.url)}` };
}

/** Calls may run side by side, or with other work between them, so their sum is not the time that passed. */
export function timeText(calls) {
  const ended = calls.filter((call) => Number.isFinite(call.duration_ms));
  if (!ended.length) return "";
  const sum = ended.reduce((total, call) => total + call.duration_ms, 0);
  const start = ended.reduce((first, call) => Math.min(first, call.started_at * 1000), Infinity);
  const end = ended.reduce((last, call) => Math.max(last, call.started_at * 1000 + call.duration_ms), 0);
  return `${format.duration(sum)} in calls${ended.length > 1 ? `, ${format.duration(end - start)} from first to last` : ""}`;
}
