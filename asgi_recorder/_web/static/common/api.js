// The feed's routes. They are found from the page's own address, so any mount, root path or proxy prefix holds.

import { authorization } from "./token.js";
import { asText, parse } from "./values.js";

export const FEED = new URL(".", location);

const ROUTES = ["stream", "stats", "export", "metrics", "ui"];
// The Date header counts whole seconds and servers cache it, so a smaller difference is not a wrong clock.
const MIN_SKEW_MS = 3000;
let skewMs = 0;

/** Unix seconds by the server's clock. */
export const now = () => (Date.now() + skewMs) / 1000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** `parameters` is a list of pairs. Resolves to a response with a good status, or throws. */
export async function request(route, parameters = [], { headers, ...options } = {}) {
  const url = new URL(`./${route}`, FEED);
  url.search = new URLSearchParams(parameters);
  const response = await fetch(url, { ...options, headers: { ...headers, ...authorization() }, cache: "no-store" });
  const skew = Date.parse(response.headers.get("date")) - Date.now();
  skewMs = Math.abs(skew) > MIN_SKEW_MS ? skew : 0;
  if (response.ok) return response;
  const message = asText(parse(await response.text())?.error?.message);
  throw new Refusal(response.status, message || `The service answered ${response.status}.`);
}

export async function getStats(signal) {
  return (await request("stats", [], { signal })).json();
}

/** The record, then its turns, which are therefore no older than it is. */
export async function getExchange(id, signal) {
  // An id comes from a link that anyone can write. It must not name another route, or a path outside the feed.
  if (!/^\w[\w.~-]*$/.test(id) || ROUTES.includes(id)) throw new Refusal(404, "No record has this id.");
  const record = await (await request(id, [], { signal })).json();
  const turns = await (await request(`${id}/turns`, [["settings", "true"]], { signal })).json();
  return { record, turns };
}

export async function getSummaries(filters, signal) {
  const groups = await (await request("", [...filters, ["summary", "true"]], { signal })).json();
  return groups.flatMap((group) => group.records);
}

export function getExport(format, filters) {
  const base = format === "curl" ? [["base_url", location.origin]] : [];
  return request("export", [...filters, ["format", format], ...base]);
}

export function explain(error) {
  return error instanceof Refusal ? error.message : "The service cannot be reached.";
}

/** Resolves after the time, or as soon as the signal aborts. */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", wake);
  });
}
