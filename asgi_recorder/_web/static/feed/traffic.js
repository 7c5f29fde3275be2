// The summaries of the records that match the filters, kept current from the feed's event stream.

import { Refusal, request, sleep } from "../common/api.js";
import { LiveText } from "./live.js";
import { Reconciler } from "./reconcile.js";
import { readEvents } from "./sse.js";

const RETRY_MS = 200;
const MAX_RETRY_MS = 4000;
// Renewing finds a connection that died in silence, and lets go of a worker that is waiting to be recycled.
const RENEW_MS = 60_000;
const QUIET_MS = 2000;
const REANNOUNCE_MS = 2000;
const FINAL_STATUSES = [400, 401, 403];

export class Traffic {
  /** Summaries by id, finished ones in the order in which they ended. One in flight has a `live` text. */
  rows = new Map();
  /** Goes up whenever a row comes, goes or is replaced. */
  version = 0;
  filters = [];
  /** "connecting", "live", "reconnecting" or "refused"; `problem` is the error behind the last two. */
  state = "connecting";
  problem = null;
  stats = null;
  isLoaded = false;
  isDegraded = false;
  hasOtherWorkers = false;
  /** Records that were evicted before this page read them. */
  missed = 0;

  #onChange;
  #running = null;
  #reconciler = null;
  #loading = new Map();
  #lastEventId = null;
  #lastDeltaAt = -Infinity;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Starts afresh. The old rows stay until the new ones are all here. */
  load(filters) {
    Object.assign(this, { filters, isLoaded: false, missed: 0, problem: null, hasOtherWorkers: false });
    if (this.state === "refused") this.state = "connecting";
    this.#loading = new Map();
    this.#lastEventId = null;
    this.resume();
    this.#onChange();
  }

  /** Goes on from the last event that was read. */
  resume() {
    this.suspend();
    if (this.state === "refused") return;
    this.#running = new AbortController();
    this.#reconciler = new Reconciler(this, this.#running.signal);
    this.#follow(this.#running.signal);
  }

  suspend() {
    this.#running?.abort();
  }

  update(facts) {
    Object.assign(this, facts);
    this.#onChange();
  }

  put(row) {
    this.rows.delete(row.id);
    this.rows.set(row.id, row);
    this.update({ version: this.version + 1 });
  }

  remove(rows) {
    for (const row of rows) this.rows.delete(row.id);
    if (rows.length) this.update({ version: this.version + 1 });
  }

  inFlight() {
    return [...this.rows.values()].filter((row) => row.state === "in_flight");
  }

  /** Removes these rows after a while, unless news of them has come by then. */
  expire(rows, ms) {
    const since = performance.now();
    const isSilent = (row) => this.rows.get(row.id) === row && row.live.heardAt < since;
    if (rows.length) setTimeout(() => this.remove(rows.filter(isSilent)), ms);
  }

  async #follow(signal) {
    let failures = 0;
    while (!signal.aborted) {
      try {
        await this.#read(signal, () => (failures = 0));
      } catch (problem) {
        if (signal.aborted) return;
        if (FINAL_STATUSES.includes(problem.status)) {
          this.suspend();
          return this.update({ state: "refused", problem, rows: new Map(), version: this.version + 1 });
        }
        failures += 1;
        this.update({ state: "reconnecting", problem });
      }
      await sleep(Math.min(RETRY_MS * 2 ** failures, MAX_RETRY_MS), signal);
    }
  }

  async #read(signal, onEvent) {
    const connection = new AbortController();
    const hangUp = () => connection.abort();
    const renew = () => {
      if (performance.now() - this.#lastDeltaAt > QUIET_MS) hangUp();
      else timer = setTimeout(renew, QUIET_MS);
    };
    let timer = setTimeout(renew, RENEW_MS);
    signal.addEventListener("abort", hangUp);
    try {
      const flags = ["summary", "live", "include_existing"].map((name) => [name, "true"]);
      const headers = this.#lastEventId ? { "last-event-id": this.#lastEventId } : {};
      const response = await request("stream", [...this.filters, ...flags], { headers, signal: connection.signal });
      if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
        throw new Refusal(response.status, "Something other than the recorder answered. Reload the page.");
      }
      await readEvents(response, (event) => {
        if (signal.aborted) return;
        this.#lastEventId = event.id ?? this.#lastEventId;
        this.#take(event);
        onEvent();
      });
    } catch (error) {
      if (!connection.signal.aborted) throw error;
    } finally {
      clearTimeout(timer);
      signal.removeEventListener("abort", hangUp);
      hangUp();
    }
  }

  #take({ name, data }) {
    const row = data[0]?.records?.[0];
    if (name === "existing_request") {
      this.#loading.set(row.id, row);
    } else if (name === "connected") {
      this.#connect(data);
    } else if (name === "new_request") {
      this.put(row);
    } else if (name === "request_started" && (this.rows.get(row.id)?.state ?? "in_flight") === "in_flight") {
      this.put({ ...row, live: new LiveText(row.ttft_ms == null) });
    } else if (name === "delta") {
      this.#lastDeltaAt = performance.now();
      this.rows.get(data.id)?.live?.add(data);
      this.#onChange();
    } else if (name === "dropped" && data.count === null) {
      this.load(this.filters); // The server has restarted, so none of our rows can be trusted.
    } else if (name === "dropped") {
      this.update({ missed: this.missed + data.count });
    } else if (name === "degraded") {
      this.update({ isDegraded: data.degraded });
    }
  }

  #connect({ degraded }) {
    if (!this.isLoaded) this.update({ rows: this.#loading, version: this.version + 1, isLoaded: true });
    this.expire(this.inFlight(), REANNOUNCE_MS);
    this.update({ state: "live", problem: null, isDegraded: degraded === true });
    this.#reconciler.start();
  }
}
