// The feed's routes. They are found from the page's own address, so any mount, root path or proxy prefix holds.

import { withZone } from "./times.js";
import { acceptToken, authorization, currentToken, tryNextToken } from "./token.js";
import { asText, parse } from "./values.js";

const FEED = new URL(".", location);
const ID = /^(?!(?:stream|stats|export|metrics|conversations|runs|findings|ui)$)\w[\w.~-]*$/;
const SERVED_PATH = document.querySelector("meta[name=served-path]").content;

/** Of one request. */
export const MAX_FILTERS = 64;

/** What stands before a record's path: the origin, and any prefix that a proxy takes off. */
export const SERVICE = location.origin + strippedPrefix();

// The Date header counts whole seconds and servers cache it, so a smaller difference is not a wrong clock.
const MIN_SKEW_MS = 3000;
let skewMs = 0;

/** Unix seconds by the server's clock. */
export const now = () => (Date.now() + skewMs) / 1000;

export class Refusal extends Error {
  constructor(status, message, param = null) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

/** `parameters` is a list of pairs. Resolves to a response with a good status, or throws. */
export async function request(route, parameters = [], { headers, ...options } = {}) {
  const url = new URL(`./${route}`, FEED);
  url.search = new URLSearchParams(parameters.map(withZone));
  let token, response;
  do {
    token = currentToken();
    response = await fetch(url, { ...options, headers: { ...headers, ...authorization(token) }, cache: "no-store" });
  } while ([401, 403].includes(response.status) && tryNextToken(token));
  if (response.ok) acceptToken(token);
  const skew = Date.parse(response.headers.get("date")) - Date.now();
  skewMs = Math.abs(skew) > MIN_SKEW_MS ? skew : 0;
  if (response.ok) return response;
  const error = parse(await response.text())?.error;
  throw new Refusal(response.status, asText(error?.message) || `The service answered ${response.status}.`, error?.param);
}

export async function getJson(route, parameters, signal) {
  return (await request(route, parameters, { signal })).json();
}

/** Oldest first. An id ends in a serial number, which orders those that began together. */
export async function getSummaries(filters, signal) {
  const groups = await getJson("", [...filters, ["summary", "true"]], signal);
  const order = (a, b) => a.started_at - b.started_at || a.id.localeCompare(b.id, "en", { numeric: true });
  return groups.flatMap((group) => group.records).sort(order);
}

/** The lines that each read of a reply completes, which may be none. What follows the last line break is left out. */
export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines;
  }
}

/** An id comes from a link that anyone can write. It must not name another route, or a path outside the feed. */
export function checkedId(id) {
  if (ID.test(id)) return id;
  throw new Refusal(404, "No record has this id.");
}

export function getExport(format, filters) {
  return request("export", [...filters, ["format", format], ["base_url", SERVICE]]);
}

export function explain(error) {
  return error instanceof Refusal ? error.message : "The service cannot be reached.";
}

function strippedPrefix() {
  const [reached, served] = [location.pathname, SERVED_PATH].map((path) => path.split("/").slice(1));
  const extra = reached.length - served.length;
  const isSame = (part, index) => decodeURIComponent(part) === decodeURIComponent(reached[extra + index]);
  return extra > 0 && served.every(isSame) ? `/${reached.slice(0, extra).join("/")}` : "";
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
