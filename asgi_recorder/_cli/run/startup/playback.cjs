// Every Node below `asgi-recorder run --playback` loads this. Its clients ignore proxy variables by default, and a
// diagnostics channel cannot answer a call. See ../handover.py for the events.
"use strict";

const http = require("http");
const net = require("net");
const { Report, event, folder, guarded, hasMark, isProxied, originOf, readPlan } = require("./preload.cjs");

const NO_BODY = [204, 205, 304];

function isModelCall(path, pattern = "model_paths") {
  try {
    return new RegExp(readPlan()[pattern]).test(decodeURIComponent(path.split("?")[0]));
  } catch (error) {
    return false;
  }
}

function isMarked(headers) {
  try {
    // Reading an iterator would use it up.
    return typeof headers?.next !== "function" && hasMark([...new Headers(headers)]);
  } catch (error) {
    return false;
  }
}

function isRead([scheme, host, port]) {
  return scheme === "http" || [host, `${host}:${port}`].some((name) => new RegExp(readPlan().read_hosts).test(name));
}

async function ask(head, body) {
  const socket = net.connect(`${folder}/socket`);
  socket.write(Buffer.concat([event("A", head), event("Q", body)]));
  const pieces = [];
  for await (const piece of socket) pieces.push(piece);
  return JSON.parse(Buffer.concat(pieces));
}

function respond(request, report, [status, headers, texts, failure]) {
  const chunks = texts.map((text) => new Uint8Array(Buffer.from(text, "latin1")));
  const cause = Object.assign(new Error("other side closed"), { name: "SocketError", code: "UND_ERR_SOCKET" });
  if (status) report.send("S", JSON.stringify([status, headers]));
  for (const chunk of chunks) report.send("r", chunk);
  report.end(failure && cause);
  if (!status) throw new TypeError("fetch failed", { cause });

  function pull(stream) {
    if (request.signal.aborted) stream.error(request.signal.reason);
    else if (chunks.length) stream.enqueue(chunks.shift());
    else if (failure) stream.error(new TypeError("terminated", { cause }));
    else stream.close();
  }
  const body = NO_BODY.includes(status) ? null : new ReadableStream({ pull }, { highWaterMark: 0 });
  return Object.defineProperty(new Response(body, { status, headers }), "url", { value: request.url });
}

function wrapFetch(original) {
  async function play(input, options) {
    const request = new Request(input, options);
    const url = new URL(request.url);
    const place = [...originOf(url), decodeURIComponent(url.pathname), url.search.slice(1)];
    const head = JSON.stringify([request.method, ...place, [...request.headers], false]);
    const body = Buffer.from(await request.clone().arrayBuffer());
    request.signal.throwIfAborted();
    const answer = await ask(head, body);
    if (!answer) return original(request, options?.dispatcher && { dispatcher: options.dispatcher });
    const report = new Report();
    report.send("H", head);
    report.send("Q", body);
    report.isSent = true;
    return respond(request, report, answer);
  }

  return function fetch(input, options) {
    const mayBeCall = isModelCall(String(input?.url ?? input)) || isMarked(options?.headers ?? input?.headers);
    return mayBeCall ? play(input, options) : original(input, options);
  };
}

// The `http` module's request gets a socket to `run`, in the place of the one that its agent has begun to open.
function wrapOnSocket(original) {
  return function onSocket(socket, ...rest) {
    const mayBeCall = isModelCall(this.path) || isMarked(this.getHeaders());
    if (this.socketPath || !mayBeCall) return original.call(this, socket, ...rest);
    const origin = originOf(new URL(`${this.protocol}//${this.getHeader("host") || this.host}`));
    if (socket && isProxied(socket) && isRead(origin)) return original.call(this, socket, ...rest);
    socket?.on("error", () => {}).destroy();
    const ours = net.connect(`${folder}/socket`);
    ours.write(event("R", JSON.stringify(origin)));
    ours.isRerouted = true;
    ours.on("free", ours.destroy);
    return original.call(this, ours);
  };
}

// What comes this far with `play` has passed `fetch` by: it is from the undici package, or a WebSocket.
function stop({ request, socket }) {
  if (!isModelCall(request.path, "sure_paths") || !(request.upgrade || request.method === "POST")) return;
  if (isProxied(socket) && isRead(originOf(new URL(request.origin)))) return;
  const report = new Report();
  report.send("U", new URL(request.origin).host);
  report.socket.destroy();
  socket.destroy(new Error("asgi-recorder cannot play this call, and has not sent it"));
}

guarded(() => {
  const { mode } = readPlan();
  http.ClientRequest.prototype.onSocket = wrapOnSocket(http.ClientRequest.prototype.onSocket);
  if (mode !== "record" && globalThis.fetch) globalThis.fetch = wrapFetch(globalThis.fetch);
  if (mode !== "play") return;
  require("diagnostics_channel").subscribe("undici:client:sendHeaders", (message) => guarded(() => stop(message)));
});
