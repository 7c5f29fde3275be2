// Every Node below `asgi-recorder run` loads this as it starts. Node's `fetch` ignores proxy variables by default, so
// its model calls are reported to `run` from undici's diagnostics channels. See ../handover.py for the events.
"use strict";

const SEND_MILLISECONDS = 2000;
const folder = process.env._ASGI_RECORDER_RUN;
const reports = new WeakMap();
let plan;

function event(kind, content) {
  const data = Buffer.concat([Buffer.alloc(5, kind), Buffer.from(content)]);
  data.writeUInt32BE(data.length - 5, 1);
  return data;
}

class Report {
  constructor() {
    this.socket = require("net").connect(`${folder}/socket`);
    this.socket.on("error", () => {}).unref();
    this.isSent = this.isWrapped = false;
  }

  // Not through the socket's own queue, which `process.exit()` would drop.
  send(kind, content = "") {
    const data = event(kind, content);
    const deadline = Date.now() + SEND_MILLISECONDS;
    for (let sent = 0; sent < data.length && !this.socket.destroyed; ) {
      try {
        sent += require("fs").writeSync(this.socket._handle.fd, data, sent);
      } catch (error) {
        if (error.code !== "EAGAIN" || Date.now() > deadline) this.socket.destroy();
        else Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 0.2);
      }
    }
  }

  end(error) {
    // A caller that aborts may give any reason, and only the network's errors have a code in words.
    const hasFailed = error && typeof error.code === "string" && !/ABORT/.test(error.code);
    if (!this.isSent) this.send("C");
    this.send("E", JSON.stringify([!error, hasFailed ? [error.name, error.message] : null]));
    this.socket.destroy();
  }
}

function pairs(headers) {
  const lines = () => headers.split("\r\n").flatMap((line) => (line ? line.split(/: (.*)/, 2) : []));
  const flat = typeof headers === "string" ? lines() : Array.isArray(headers) ? headers : Object.entries(headers).flat();
  return flat.flatMap((name, at) => (at % 2 ? [] : [[name.toString("latin1"), flat[at + 1].toString("latin1")]]));
}

function readPlan() {
  return (plan = plan || JSON.parse(require("fs").readFileSync(`${folder}/plan.json`)));
}

function mayBeRecorded(path) {
  return new RegExp(readPlan().paths).test(path);
}

function hasMark(headers) {
  const isMark = ([name, value]) => readPlan().marks.some(([own, text]) => own === name.toLowerCase() && `${value}`.includes(text));
  return headers.some(isMark);
}

function originOf(url) {
  const scheme = url.protocol.slice(0, -1);
  return [scheme, url.hostname.replace(/^\[|\]$/g, ""), Number(url.port) || (scheme === "https" ? 443 : 80)];
}

function isProxied(socket) {
  return Boolean(socket.isRerouted) || (socket.remotePort === plan.port && socket.remoteAddress === "127.0.0.1");
}

function begin({ request, socket }) {
  const url = new URL((request.path.startsWith("/") ? new URL(request.origin).origin : "") + request.path);
  const path = decodeURIComponent(url.pathname);
  if (request.upgrade || reports.has(request)) return;
  if (!mayBeRecorded(path) && !(request.method === "POST" && hasMark(pairs(request.headers)))) return;

  const report = new Report();
  const rest = [url.search.slice(1), pairs(request.headers), isProxied(socket)];
  reports.set(request, report);
  report.send("H", JSON.stringify([request.method, ...originOf(url), path, ...rest]));

  // Only later versions of undici have channels for bodies. The earlier ones all have these two methods.
  report.isWrapped = typeof request.onData === "function";
  for (const [name, kind] of report.isWrapped ? Object.entries({ onBodySent: "q", onData: "r" }) : []) {
    const original = request[name];
    request[name] = function (chunk) {
      guarded(() => report.send(kind, chunk));
      return original.call(this, chunk);
    };
  }
}

// The `http` module has no channel for bodies.
function noteMissed({ request, response }) {
  if (request.method !== "POST" || !mayBeRecorded(request.path.split("?")[0]) || isProxied(response.socket)) return;
  const report = new Report();
  report.send("L", `calls to ${request.host} through Node's http module were not recorded: set NODE_USE_ENV_PROXY=1`);
  report.socket.destroy();
}

const STEPS = {
  bodyChunkSent: (report, { chunk }) => report.isWrapped || report.send("q", chunk),
  bodySent: (report) => {
    report.isSent = true;
    report.send("Q");
  },
  headers: (report, { response: { statusCode, headers } }) => {
    if (statusCode >= 200) report.send("S", JSON.stringify([statusCode, pairs(headers)]));
  },
  bodyChunkReceived: (report, { chunk }) => report.isWrapped || report.send("r", chunk),
  trailers: (report) => report.end(null),
  error: (report, { error }) => report.end(error || {}),
};

// An exception in a subscriber would end the program.
function guarded(step) {
  try {
    step();
  } catch (error) {}
}

module.exports = { Report, event, folder, guarded, hasMark, isProxied, originOf, readPlan };

guarded(() => {
  if (!folder) return;
  const { subscribe } = require("diagnostics_channel");
  subscribe("undici:client:sendHeaders", (message) => guarded(() => begin(message)));
  subscribe("http.client.response.finish", (message) => guarded(() => noteMissed(message)));
  for (const [name, step] of Object.entries(STEPS)) {
    subscribe(`undici:request:${name}`, (message) => {
      if (reports.has(message.request)) guarded(() => step(reports.get(message.request), message));
    });
  }
});
