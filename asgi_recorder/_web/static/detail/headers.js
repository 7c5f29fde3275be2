// What a reply's headers say: when to try again, the limits, and the id that a provider's support asks for.

import { copyButton } from "../common/clipboard.js";
import { h } from "../common/dom.js";
import { duration } from "../common/format.js";
import { asText, isObject } from "../common/values.js";

const REQUEST_ID = /request-?id$/;
const LIMIT = /rate-?limit|retry/;

const headersOf = ({ reply_headers: headers }) =>
  Object.entries(isObject(headers) ? headers : {}).map(([name, value]) => [name, asText(value)]);

/** Pairs of a name and what to show for it. */
export function replyHeaders(record) {
  const shown = (name, value) =>
    REQUEST_ID.test(name) ? h("span.copyable", value, copyButton(value, "Request id", `Copy ${name}`)) : value;
  return headersOf(record).map(([name, value]) => [name, shown(name, value)]);
}

/** "Retry after 20 s", or "". The header may also be a date. */
export function retryAfter(record) {
  const headers = new Map(headersOf(record));
  const asWait = (value, unitMs) => (/^\d+(\.\d+)?$/.test(value) ? duration(value * unitMs).replace(/\.0+ /, " ") : value);
  const wait = asWait(headers.get("retry-after-ms"), 1) ?? asWait(headers.get("retry-after"), 1000);
  return wait ? `Retry after ${wait}` : "";
}

/** The headers that belong with an error. Limits do only where they were the cause. */
export function errorHeaders(record) {
  const isLimited = record.status_code === 429 || retryAfter(record);
  const shown = replyHeaders(record).filter(([name]) => REQUEST_ID.test(name) || (isLimited && LIMIT.test(name)));
  const entries = shown.map(([name, value]) => [h("dt", name), h("dd", value)]);
  return shown.length > 0 && h("dl.headers", entries);
}
